"""A tensor that stands for a linear head's logits. docs/architecture.md describes its parts."""
