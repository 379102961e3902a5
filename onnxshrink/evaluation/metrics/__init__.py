"""The measures of a drop, one kind of model to a file."""
