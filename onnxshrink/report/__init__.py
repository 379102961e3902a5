"""What a run found, as data, in the terminal and as a page."""
