"""What Python's built-in operations do, in terms of the access log."""
