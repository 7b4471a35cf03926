"""Find the wrong gradient in a function of PyTorch, JAX, Paddle or NumPy arrays."""

# From a call to its report:
# 1. check.py reads the arguments, and subject.py calls the function through one of frameworks/.
#    A `Point` is one such call, with its gradients and their tolerances.
# 2. consistency.py holds the backward to itself. variations.py and resizing.py make more inputs.
# 3. own_forward.py holds it to the function's forward, along lines.py and at kinks.py. With `like`,
#    reference.py holds it to another function, or trial.py to definitions.py on cases.py.
# 4. findings.py shrinks a fault and puts it into words.

from dloss.testing.check import assert_gradients, check_gradients
from dloss.testing.report import Finding, Report, UsageError

__all__ = ["Finding", "Report", "UsageError", "assert_gradients", "check_gradients"]
