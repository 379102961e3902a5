"""Models that others made, each with a few inputs like those that it meets in service."""
