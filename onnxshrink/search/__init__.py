"""Choosing among the moves that passes offer, by measuring a few plans."""
