"""Checks against the definition of a dloss operator, for `like=`. `trial.py` runs them."""
