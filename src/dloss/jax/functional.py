"""The operators on JAX arrays, with the NumPy front end's arguments."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from dloss.core import checks
from dloss.core.docstrings import described
from dloss.jax.bridge import Number, as_array, as_number, run
from dloss.losses import bce, distillation, nll
from dloss.losses import cross_entropy as _cross_entropy
from dloss.losses import kl_div as _kl_div
from dloss.ops import dropout as _dropout
from dloss.ops import hsigmoid
from dloss.ops.hsigmoid.tree import Tree, all_links

_DEEPEST = 30  # the levels of a complete tree whose nodes int32 can number


@described()
def binary_cross_entropy_with_logits(
    input: ArrayLike,
    target: ArrayLike,
    weight: ArrayLike | None = None,
    reduction: str = "mean",
    pos_weight: ArrayLike | None = None,
    *,
    ignore_index: int | None = None,
    normalize: bool = False,
) -> jax.Array:
    """Binary cross entropy of logits.

    Examples:
        >>> import dloss.jax as J
        >>> print(jax.grad(J.binary_cross_entropy_with_logits)(jnp.zeros(2), jnp.array([0, 1])))
        [ 0.25 -0.25]
    """
    x = as_array(input)
    y, w, p = (as_array(a, x) for a in (target, weight, pos_weight))
    return run(bce.bind(x, y, w, reduction, p, ignore_index, normalize))


@described()
def cross_entropy(
    input: ArrayLike,
    target: ArrayLike,
    weight: ArrayLike | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: Number = 0.0,
) -> jax.Array:
    """Cross entropy of logits, against labels or probabilities.

    Examples:
        >>> import dloss.jax as J
        >>> print(jax.grad(J.cross_entropy)(jnp.zeros((1, 2)), jnp.array([1])))
        [[ 0.5 -0.5]]
    """
    x, t = as_array(input), as_array(target)
    smoothing = as_number("label_smoothing", label_smoothing)
    return run(_cross_entropy.bind(x, t, as_array(weight, x), ignore_index, reduction, smoothing))


@described()
def nll_loss(
    input: ArrayLike,
    target: ArrayLike,
    weight: ArrayLike | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
) -> jax.Array:
    """Negative log likelihood of labels.

    Examples:
        >>> import dloss.jax as J
        >>> print(J.nll_loss(jnp.array([[-1.0, -2.0]]), jnp.array([1])))
        2.0
    """
    x = as_array(input)
    return run(nll.bind(x, as_array(target), as_array(weight, x), ignore_index, reduction))


@described()
def kl_div(
    input: ArrayLike, target: ArrayLike, reduction: str = "mean", log_target: bool = False
) -> jax.Array:
    """Kullback-Leibler divergence from log-probabilities.

    Examples:
        >>> import dloss.jax as J
        >>> print(J.kl_div(jnp.array([-1.0, -2.0]), jnp.array([0.0, 1.0]), reduction="sum"))
        2.0
    """
    x = as_array(input)
    return run(_kl_div.bind(x, as_array(target, x), reduction, log_target))


@described()
def distillation_loss(
    student_logits: ArrayLike,
    teacher_logits: ArrayLike,
    *,
    divergence: str = "forward_kl",
    temperature: Number = 1.0,
    mask: ArrayLike | None = None,
    reduction: str = "mean",
    beta: Number = 0.5,
) -> jax.Array:
    """A divergence between a student's and a teacher's softmax.

    Examples:
        >>> import dloss.jax as J
        >>> f"{J.distillation_loss(jnp.zeros(2), jnp.array([0, -jnp.inf])):.4f}"
        '0.6931'
    """
    s, temperature = as_array(student_logits), as_number("temperature", temperature)
    t, mask = as_array(teacher_logits, s), as_array(mask)
    call = distillation.bind(
        s, t, mask, divergence, temperature, reduction, as_number("beta", beta)
    )
    return run(call, class_axis=-1)


def _complete_paths(labels: jax.Array, nodes: Any) -> tuple[jax.Array, jax.Array]:
    """The default tree as a path table, for an export that leaves its size and depth open."""
    checks.check_array("target", labels, checks.INDICES)
    labels, classes = jnp.asarray(labels, int), nodes + 1
    steps = hsigmoid.formula.climb(jnp, labels, None, classes, _DEEPEST)
    in_range = ((labels >= 0) & (labels < classes))[..., None]
    return jnp.where(in_range, steps >> 1, classes), steps & 1


@described()
def hsigmoid_loss(
    input: ArrayLike,
    target: ArrayLike | None,
    weight: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    tree: Tree | None = None,
    path_table: ArrayLike | None = None,
    path_code: ArrayLike | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    clip: Number | None = None,
    sparse: bool = False,
) -> jax.Array:
    """Hierarchical sigmoid: a loss over C classes at a cost of log C.

    Args:
        sparse: It must be False: in JAX a gradient has its input's type.

    Examples:
        >>> import dloss.jax as J
        >>> loss = J.hsigmoid_loss(jnp.ones((1, 8)), jnp.array([2]), jnp.zeros((3, 8)))
        >>> f"{jnp.exp(-loss):.2f}"  # 3 nodes tell 4 classes apart.
        '0.25'
    """
    if sparse:
        raise ValueError("sparse=True is not supported: in JAX a gradient has its input's type")
    x, limit = as_array(input), as_number("clip", clip)
    y, w, table, code = (
        as_array(target),
        as_array(weight, x),
        *map(as_array, (path_table, path_code)),
    )
    by_default = tree is None and table is None and code is None
    if by_default and np.ndim(w) == 2 and jax.export.is_symbolic_dim(w.shape[0]):
        table, code = _complete_paths(y, w.shape[0])
    call = hsigmoid.bind(
        x, y, w, as_array(bias, x), tree, table, code, ignore_index, reduction, limit, sparse,
        all_links,
    )  # fmt: skip
    if isinstance(limit, checks.Traced):  # Out of range it is NaN, which would just clip nothing.
        return run(call) * jnp.where(jnp.isnan(call.options.clip), jnp.nan, 1.0)
    return run(call)


@jax.jit  # One by one, its steps would take most of an eager call's time.
def _words(key: jax.Array) -> jax.Array:
    """The seed's low and high word."""
    words = jax.random.key_data(key)
    if words.ndim != 1:
        raise ValueError(f"key has shape {words.shape[:-1]}; expected one key, of shape ()")
    return words[::-1][:2]


@described()
def dropout(
    input: ArrayLike,
    p: Number = 0.5,
    training: bool = True,
    inplace: bool = False,
    *,
    mode: str = "upscale_in_train",
    axis: int | Sequence[int] | None = None,
    key: jax.Array | None = None,
) -> jax.Array:
    """Zero elements at random.

    Args:
        inplace: It must be False.
        key: Needed in training. `jax.random.key(n)` gives the other front ends' mask of `seed=n`.

    Examples:
        >>> import dloss.jax as J
        >>> print(jnp.unique(J.dropout(jnp.ones(100), p=0.5, key=jax.random.key(7))))
        [0. 2.]
    """

    def make_key() -> jax.Array:
        if key is None:
            raise TypeError("dropout needs a key in training, such as key=jax.random.key(0)")
        return _words(key)

    if inplace:
        raise ValueError("inplace=True is not supported: JAX arrays cannot change")
    call = _dropout.bind(jnp.asarray(input), as_number("p", p), training, mode, axis, make_key)
    return call.arrays[0] if _dropout.is_identity(call) else run(call)
