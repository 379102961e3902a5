"""What the samples show of a model's inside."""
