"""The losses of a linear head, which never hold its logits. Nothing here imports a framework."""
