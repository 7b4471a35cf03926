"""Checks of a backward against its own forward. `search.py` runs them."""
