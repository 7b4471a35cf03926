"""Operators with and without faults, each written once for PyTorch and JAX."""

from benchmarks.zoo.correct import CORRECT
from benchmarks.zoo.faulty import FAULTY

__all__ = ["CORRECT", "FAULTY"]
