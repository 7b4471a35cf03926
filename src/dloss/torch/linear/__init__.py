"""Losses of a language model's head that never hold its logits."""
