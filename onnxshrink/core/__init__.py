"""What a pass may ask for: the job, its settings, and the context of one pass."""
