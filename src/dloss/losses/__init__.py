"""The built-in losses, one to a file: each is its mathematics and its argument checks."""
