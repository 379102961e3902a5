"""Reading a list of passes, running it, and handing back the result."""
