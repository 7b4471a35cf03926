"""Scores of the gradient checker: on its zoo, on the frameworks, and on mutated outside code."""
