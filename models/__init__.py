"""Recipes that build the benchmark workloads and the shipped example."""
