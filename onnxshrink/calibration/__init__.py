"""What the samples show of a model's inside: activations, their moments, and sensitivity."""
