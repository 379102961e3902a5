"""The measures of how far a result has moved from the original."""
