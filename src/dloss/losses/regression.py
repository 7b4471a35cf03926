"""Squared, absolute and Huber errors."""

from typing import Any


def mse_loss(xp: Any, input: Any, target: Any) -> Any:
    return xp.square(input - target)


def l1_loss(xp: Any, input: Any, target: Any) -> Any:
    return abs(input - target)


def huber_loss(xp: Any, input: Any, target: Any, *, delta: Any) -> Any:
    gap = input - target
    return xp.where(abs(gap) < delta, 0.5 * gap * gap, delta * (abs(gap) - 0.5 * delta))


def smooth_l1_loss(xp: Any, input: Any, target: Any, *, beta: Any) -> Any:
    gap = input - target
    return xp.where(abs(gap) < beta, 0.5 / beta * gap * gap, abs(gap) - 0.5 * beta)
