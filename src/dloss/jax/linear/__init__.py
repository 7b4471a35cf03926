"""The losses of a linear head, a chunk of tokens at a time, so that few logits ever exist."""
