"""Find the wrong gradient in a function of PyTorch, JAX, Paddle or NumPy arrays."""

from dloss.testing.checking import assert_gradients, check_gradients
from dloss.testing.report import Finding, Report, UsageError

__all__ = ["Finding", "Report", "UsageError", "assert_gradients", "check_gradients"]
