"""What all parts share: errors, files, numbers and progress."""
