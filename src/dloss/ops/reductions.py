"""The last step of a reduction, and the first of its gradient, for the kernels."""

import math


def reduced(total: float, reduction: str, count: float) -> float:
    return total if reduction == "sum" else total / count if count else math.nan


def share(reduction: str, count: float) -> float:
    """The derivative of the reduction by each term."""
    return 1.0 if reduction in ("none", "sum") else 1 / count if count else 0.0
