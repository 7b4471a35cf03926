"""CTC with optax's signature. docs/speech.md defines it."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from dloss.core import checks
from dloss.core.errors import BadValue
from dloss.jax.bridge import as_array, run
from dloss.jax.sharding import with_shardings_inferred
from dloss.ops import lattice


def ctc_loss(
    logits: ArrayLike,
    logit_paddings: ArrayLike,
    labels: ArrayLike,
    label_paddings: ArrayLike,
    *,
    blank_id: int = 0,
    log_epsilon: ArrayLike = -1e5,
) -> jax.Array:
    """Each sample's −log P(labels), for `logits` [N, T, C] and `labels` [N, S].

    The paddings are [N, T] and [N, S], and 1 where there is padding; that of the labels comes last.
    `log_epsilon` stands for log 0: a sample with no path gives `-log_epsilon`, and no gradient.
    """
    x, y, skipped, unused = map(as_array, (logits, labels, logit_paddings, label_paddings))
    checks.check_array("logits", x, checks.FLOATS)
    checks.check_array("labels", y, checks.INDICES)
    if x.ndim != 3:
        raise BadValue(f"logits has shape {x.shape}; expected [N, T, C]")
    if y.ndim != 2 or len(y) != len(x):
        raise BadValue(f"labels has shape {y.shape}; expected [{len(x)}, S]")
    checks.check_shape("logit_paddings", skipped, x.shape[:2], "one for each frame")
    checks.check_shape("label_paddings", unused, y.shape, "one for each label")
    blank = checks.check_integer("blank_id", blank_id, 0, x.shape[2] - 1)

    def losses(x: jax.Array, y: Any, skipped: Any, unused: Any) -> jax.Array:
        lengths = jnp.full(len(x), x.shape[1]), jnp.sum(unused == 0, axis=1)
        call = lattice.bind_ctc(
            x, y, *lengths, blank, "none", False,
            normalize=True, batch_first=True, skipped=skipped != 0,
        )  # fmt: skip
        loss = run(call, by_row=True)
        return jnp.where(loss == jnp.inf, -jnp.asarray(log_epsilon, loss.dtype), loss)

    return with_shardings_inferred(losses, (x, y, skipped, unused), [0])
