"""CTC with optax's signature."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from dloss.core import checks
from dloss.core.backends import choice
from dloss.core.docstrings import described
from dloss.core.errors import BadValue
from dloss.core.operator import Call
from dloss.jax.bridge import as_array, check_indices, run
from dloss.jax.settings import always_jit, with_shardings_inferred
from dloss.ops import lattice


@jax.jit
def _lengths(skipped: jax.Array, unused: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Frames of padding may lie anywhere, so each sample has them all and a mask."""
    frames = jnp.full(skipped.shape[0], skipped.shape[1])
    return frames, jnp.sum(~unused.astype(bool), axis=1), skipped.astype(bool)


def _bind(blank: int, x: jax.Array, y: Any, frames: Any, lengths: Any, skipped: Any) -> Call:
    return lattice.bind_ctc(
        x, y, frames, lengths, blank, "none", False,
        normalize=True, batch_first=True, skipped=skipped,
    )  # fmt: skip


@always_jit(statics=2)
def _losses(blank: int, backend: str, *arrays: jax.Array) -> jax.Array:
    def losses(*arrays: jax.Array) -> jax.Array:
        *operands, log_epsilon = arrays
        loss = run(
            _bind(blank, *operands), checks.work_dtype(arrays[0]), backend=backend, by_row=True
        )
        # optax sums in JAX's default float, and float16 could not hold its log_epsilon.
        loss = loss.astype(jnp.promote_types(loss.dtype, jnp.result_type(float)))
        return jnp.where(loss == jnp.inf, -log_epsilon.astype(loss.dtype), loss)

    return with_shardings_inferred(losses, arrays, [0])


@described()
def ctc_loss(
    logits: ArrayLike,
    logit_paddings: ArrayLike,
    labels: ArrayLike,
    label_paddings: ArrayLike,
    *,
    blank_id: int = 0,
    log_epsilon: ArrayLike = -1e5,
) -> jax.Array:
    """Connectionist temporal classification, with optax's signature.

    Args:
        logits: `[N, T, C]`. Their log-softmax gives the scores.
        logit_paddings: `[N, T]`, which is 1 at a frame of padding.
        labels: `[N, S]`, as integers or whole floats.
        label_paddings: `[N, S]`, which is 1 at padding. That comes last in a row.
        blank_id: The blank's class.
        log_epsilon: It stands for log 0: a sample with no path gives `-log_epsilon`.

    Returns:
        Each sample's loss, `[N]`. As in optax it is at least float32, or float64 under x64.

    Examples:
        >>> import dloss.jax as J
        >>> logits, labels = jnp.zeros((1, 2, 2)), jnp.array([[1]])
        >>> loss = J.ctc_loss(logits, jnp.zeros((1, 2)), labels, jnp.zeros((1, 1)))
        >>> f"{jnp.exp(-loss[0]):.2f}"  # 3 of the 4 paths spell [1].
        '0.75'
    """
    x, y, skipped, unused = map(as_array, (logits, labels, logit_paddings, label_paddings))
    checks.check_array("logits", x, checks.FLOATS)
    checks.check_array("labels", y, (*checks.INDICES, *checks.FLOATS))
    if x.ndim != 3:
        raise BadValue(f"logits has shape {x.shape}; expected [N, T, C]")
    if y.ndim != 2 or y.shape[0] != x.shape[0]:
        raise BadValue(f"labels has shape {y.shape}; expected [{x.shape[0]}, S]")
    checks.check_shape("logit_paddings", skipped, x.shape[:2], "one for each frame")
    checks.check_shape("label_paddings", unused, y.shape, "one for each label")
    blank = checks.check_integer("blank_id", blank_id, 0, x.shape[2] - 1)
    if checks.dtype_of(y) in checks.FLOATS:  # A fraction names no class.
        y = jnp.where(y == jnp.round(y), y, -1).astype(int)
    frames, lengths, skipped = _lengths(skipped, unused)
    check_indices(_bind(blank, x, y, frames, lengths, skipped))
    return _losses(blank, choice.name, x, y, frames, lengths, skipped, log_epsilon)
