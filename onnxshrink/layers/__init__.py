"""Every stored weight as a matrix, with its grid and its cost."""
