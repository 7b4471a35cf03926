"""Calling the function under test: its arrays, its random state, and the sizes of its rounding."""
