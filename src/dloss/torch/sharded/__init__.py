"""The operators on DTensors, which `torch/distributed.py` imports when it meets the first."""
