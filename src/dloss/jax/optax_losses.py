"""Five of optax's losses, with its signatures and unreduced results."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from numpy.lib.array_utils import normalize_axis_tuple

from dloss.core import checks
from dloss.core.docstrings import described
from dloss.core.primitives import as_flags
from dloss.jax.bridge import Number, as_array, run
from dloss.jax.custom import run_loss_function
from dloss.jax.settings import with_shardings_inferred
from dloss.losses import bce, cross_entropy, focal, kl_div

Axes = int | tuple[int, ...] | None
# optax has no ignore_index. This label of padding also marks the rows that `where` leaves out.
_LEFT_OUT = -100


def _axes(axis: Axes, rank: int) -> tuple[tuple[int, ...], list[int]]:
    """The axes of the classes, and the others."""
    axes = tuple(range(rank)) if axis is None else normalize_axis_tuple(axis, rank, "axis")
    return axes, [k for k in range(rank) if k not in axes]


def _mask(where: ArrayLike, shape: tuple[int, ...], axes: tuple[int, ...]) -> jax.Array:
    """`where` has an entry for each class of each row, or one for each row."""
    where = jnp.asarray(where, bool)
    by_row = where.ndim not in (0, len(shape))
    return jnp.broadcast_to(jnp.expand_dims(where, axes) if by_row else where, shape)


def _classes_second(a: jax.Array, axes: tuple[int, ...]) -> jax.Array:
    """As [N, C] or [N, C, d], which moves no data if the classes' axes adjoin."""
    first = min(axes, default=a.ndim)
    last = first + len(axes)
    a = jnp.moveaxis(a, axes, tuple(range(first, last)))
    parts = a.shape[:first], a.shape[first:last], a.shape[last:]
    return a.reshape([math.prod(part) for part in parts[: 2 + bool(parts[2])]])


def _by_row(
    targets: Callable[..., Any], x: jax.Array, labels: Any, axis: Axes, where: ArrayLike | None
) -> jax.Array:
    """Cross entropy along `axis`. `targets(labels, mask, axes, rows)` arranges the labels."""
    axes, others = _axes(axis, x.ndim)

    def losses(x: jax.Array, labels: Any, where: Any) -> jax.Array:
        mask = None if where is None else _mask(where, x.shape, axes)
        if mask is not None:  # A row with no class left gets finite logits, and no target.
            x = jnp.where(mask, x, jnp.where(mask.any(axes, keepdims=True), -jnp.inf, 0))
        scores = _classes_second(x, axes)
        target = targets(labels, mask, axes, scores.shape[:1] + scores.shape[2:])
        loss = run(cross_entropy.bind(scores, target, None, _LEFT_OUT, "none", 0.0), by_row=True)
        return loss.reshape([x.shape[k] for k in others])

    return with_shardings_inferred(losses, (x, labels, as_array(where)), others)


@described("binary_cross_entropy_with_logits")
def sigmoid_binary_cross_entropy(logits: ArrayLike, labels: ArrayLike) -> jax.Array:
    """Binary cross entropy of logits, with optax's signature.

    Here w and p are 1.

    Args:
        labels: Probabilities, integers or booleans, which broadcast with the logits.

    Returns:
        Each element's loss, in the dtype of the logits.

    Examples:
        >>> import dloss.jax as J
        >>> print(jax.grad(J.sigmoid_binary_cross_entropy)(0.0, 1.0))
        -0.5
    """
    x = as_array(logits)
    dtype = checks.check_array("logits", x, checks.FLOATS)
    x, y = jnp.broadcast_arrays(x, as_array(labels, x))
    return run(bce.bind(x, y, None, "none", None, None, False), dtype, by_row=True)


@described()
def sigmoid_focal_loss(
    logits: ArrayLike, labels: ArrayLike, *, alpha: Number | None = None, gamma: Number = 2.0
) -> jax.Array:
    """Binary cross entropy that weighs hard examples more, with optax's signature.

    Args:
        labels: Probabilities, integers or booleans, which broadcast with the logits.
        alpha: α, the weight of the positives, at most 1. None gives a = 1.

    Returns:
        Each element's loss, in the dtype of the logits, or of an α or γ that is a wider array.

    Examples:
        >>> import dloss.jax as J
        >>> f"{J.sigmoid_focal_loss(-2.0, 1.0, alpha=0.25):.4f}"
        '0.4125'
    """
    x, alpha = as_array(logits), -1.0 if alpha is None else alpha
    dtype = checks.check_array("logits", x, checks.FLOATS)
    typed = [a for a in (alpha, gamma) if isinstance(a, jax.Array) and not a.weak_type]
    dtype = checks.promote(dtype, *map(checks.dtype_of, typed))
    return run_loss_function(focal.of(("logits", "labels"), x, labels, alpha, gamma, "none"), dtype)


@described("softmax_cross_entropy")
def softmax_cross_entropy(
    logits: ArrayLike, labels: ArrayLike, axis: Axes = -1, where: ArrayLike | None = None
) -> jax.Array:
    """Cross entropy of logits against probabilities, with optax's signature.

    Args:
        labels: Probabilities, which broadcast with the logits.

    Examples:
        >>> import dloss.jax as J
        >>> print(jax.grad(J.softmax_cross_entropy)(jnp.zeros(2), jnp.array([0.25, 0.75])))
        [ 0.25 -0.25]
    """
    x = as_array(logits)
    checks.check_array("logits", x, checks.FLOATS)
    t = as_array(labels, x)
    t = as_flags(jnp, t) if t.dtype == bool else t
    x, t = jnp.broadcast_arrays(x, t if checks.dtype_of(t) in checks.FLOATS else t.astype(x.dtype))

    def targets(t: jax.Array, mask: Any, axes: tuple[int, ...], _: Any) -> jax.Array:
        return _classes_second(t if mask is None else jnp.where(mask, t, 0), axes)

    return _by_row(targets, x, t, axis, where)


@described("softmax_cross_entropy")
def softmax_cross_entropy_with_integer_labels(
    logits: ArrayLike,
    labels: ArrayLike,
    axis: int | tuple[int, ...] = -1,
    where: ArrayLike | None = None,
) -> jax.Array:
    """Cross entropy of logits against labels, with optax's signature.

    Args:
        labels: One for each row, counted through several axes in row-major order. −100 is
            padding, and gives 0. A row that `where` leaves out may have any label.

    Examples:
        >>> import dloss.jax as J
        >>> logits = jnp.array([20.0, 0.0, 0.0])
        >>> f"{J.softmax_cross_entropy_with_integer_labels(logits, 0):.2e}"  # optax gives 0.
        '4.12e-09'
    """
    x, labels = as_array(logits), as_array(labels)
    checks.check_array("logits", x, checks.FLOATS)
    checks.check_array("labels", labels, checks.INDICES)
    others = _axes(axis, x.ndim)[1]
    own = tuple(x.shape[k] for k in others)
    shape = checks.broadcast_shape(labels.shape, own) or own
    if len(shape) != len(own) or checks.broadcast_shape(labels.shape, shape) is None:
        checks.check_shape("labels", labels, own, "the shape of logits without its classes")
    if shape != own:  # One row of logits meets several labels.
        sizes = dict(enumerate(x.shape)) | dict(zip(others, shape, strict=True))
        x = jnp.broadcast_to(x, tuple(sizes.values()))

    def targets(labels: Any, mask: Any, axes: tuple[int, ...], rows: tuple[int, ...]) -> Any:
        labels = (np if isinstance(labels, np.ndarray) else jnp).broadcast_to(labels, shape)
        if mask is not None:
            if isinstance(labels, np.ndarray):  # JAX would cut a bad label to 32 bits, and mend it.
                labels = labels.astype(np.int64).clip(-(2**31), 2**31 - 1)
            labels = jnp.where(mask.any(axes), labels.astype(int), _LEFT_OUT)
        return labels.reshape(rows)

    return _by_row(targets, x, labels, axis, where)


@described("kl_div")
def kl_divergence(
    log_predictions: ArrayLike, targets: ArrayLike, axis: Axes = -1, where: ArrayLike | None = None
) -> jax.Array:
    """Kullback-Leibler divergence from log-probabilities, with optax's signature.

    Args:
        log_predictions: Log-probabilities.
        axis: The axis or axes to sum over.
        where: Booleans for the elements to keep.

    Returns:
        Each row's divergence.

    Examples:
        >>> import dloss.jax as J
        >>> print(J.kl_divergence(jnp.array([-jnp.inf, -2.0]), jnp.array([0.0, 1.0])))
        2.0
    """
    x = as_array(log_predictions)
    t = as_array(targets, x)
    dtype = checks.promote(
        checks.check_array("log_predictions", x, checks.FLOATS),
        checks.check_array("targets", t, checks.FLOATS),
    )
    if where is not None:
        x, t = jnp.where(where, x, 0), jnp.where(where, t, 0)
    x, t = (a[None] for a in jnp.broadcast_arrays(x, t))  # The new axis is the one for vmap.
    summed = tuple(k + 1 for k in _axes(axis, x.ndim - 1)[0])
    call = kl_div.bind(x, t, "none", False)
    return run(call, checks.work_dtype(x, t), by_row=True, summed=summed)[0].astype(dtype)
