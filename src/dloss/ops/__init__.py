"""The operators, one folder each. Nothing here knows about autograd."""
