"""What a model is for, how much of that a result has lost, and whether that is within budget."""
