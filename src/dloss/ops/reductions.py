"""The first step of a reduction's gradient, for the kernels."""


def share(reduction: str, count: float) -> float:
    """The derivative of the reduction by each term."""
    return 1.0 if reduction in ("none", "sum") else 1 / count if count else 0.0
