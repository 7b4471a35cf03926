"""The operators on JAX arrays, with the NumPy front end's arguments."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from dloss.core import checks
from dloss.elementwise import bce
from dloss.elementwise import kl_div as _kl_div
from dloss.jax.bridge import as_array, run
from dloss.jax.numbers import Number, as_number
from dloss.ops import cross_entropy as _cross_entropy
from dloss.ops import distillation, hsigmoid, nll
from dloss.ops import dropout as _dropout
from dloss.ops.hsigmoid.tree import Tree, all_links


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
    """weight·(pos_weight·y·softplus(−x) + (1−y)·softplus(x)), for logits x and targets y.

    Elements whose target is `ignore_index` are left out. `normalize` divides by the number kept.
    """
    x = as_array(input)
    y, w, p = (as_array(a, x) for a in (target, weight, pos_weight))
    return run(bce.bind(x, y, w, reduction, p, ignore_index, normalize))


def cross_entropy(
    input: ArrayLike,
    target: ArrayLike,
    weight: ArrayLike | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: Number = 0.0,
) -> jax.Array:
    """−log softmax(input)[target], for logits [C] or [N, C, ...].

    `target` holds class indices, or probabilities in the shape of `input`. An index out of range
    raises, or gives NaN where it is traced.
    """
    x, t = as_array(input), as_array(target)
    smoothing = as_number("label_smoothing", label_smoothing)
    return run(_cross_entropy.bind(x, t, as_array(weight, x), ignore_index, reduction, smoothing))


def nll_loss(
    input: ArrayLike,
    target: ArrayLike,
    weight: ArrayLike | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
) -> jax.Array:
    """−input[target], for log-probabilities [C] or [N, C, ...] and class indices."""
    x = as_array(input)
    return run(nll.bind(x, as_array(target), as_array(weight, x), ignore_index, reduction))


def kl_div(
    input: ArrayLike, target: ArrayLike, reduction: str = "mean", log_target: bool = False
) -> jax.Array:
    """t·(log t − input), for log-probabilities `input` and probabilities t.

    `reduction="batchmean"` gives the divergence per sample; `"mean"` divides by every element.
    """
    x = as_array(input)
    return run(_kl_div.bind(x, as_array(target, x), reduction, log_target))


def distillation_loss(
    student_logits: ArrayLike,
    teacher_logits: ArrayLike,
    *,
    divergence: str = "forward_kl",
    temperature: Number = 1.0,
    mask: ArrayLike | None = None,
    reduction: str = "mean",
    beta: float = 0.5,
) -> jax.Array:
    """A divergence between the softmaxes of two models' [..., C] logits, each over `temperature`.

    It is "forward_kl", KL(teacher‖student); "reverse_kl"; or "jensen_shannon", and is not
    multiplied by the temperature's square. Tokens where `mask` is 0 are left out. `beta` is the
    teacher's share of Jensen-Shannon's mixture.
    """
    s, temperature = as_array(student_logits), as_number("temperature", temperature)
    t, mask = as_array(teacher_logits, s), as_array(mask)
    call = distillation.bind(s, t, mask, divergence, temperature, reduction, beta)
    return run(call, class_axis=-1)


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
    """−log P(target | input), where each node on the target's path is a logistic regression.

    `input` is [N, D], `weight` [nodes, D] and `bias` [nodes]. The paths come from `tree`, from
    `path_table` and `path_code` (one row a sample), or else from the complete tree.
    """
    if sparse:
        raise ValueError("sparse=True is not supported: in JAX a gradient has its input's type")
    x, limit = as_array(input), as_number("clip", clip)
    call = hsigmoid.bind(
        x, as_array(target), as_array(weight, x), as_array(bias, x), tree, as_array(path_table),
        as_array(path_code), ignore_index, reduction, limit, sparse, all_links,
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
    """Zero each element with probability `p`. Only training needs a `key`.

    `"upscale_in_train"` divides the rest by 1 − p in training; `"downscale_in_infer"` multiplies by
    1 − p in evaluation. The mask varies along `axis`, by default all axes. `jax.random.key(n)`
    gives the mask that the other front ends make from `seed=n`.
    """

    def make_key() -> jax.Array:
        if key is None:
            raise TypeError("dropout needs a key in training, such as key=jax.random.key(0)")
        return _words(key)

    if inplace:
        raise ValueError("inplace=True is not supported: JAX arrays cannot change")
    call = _dropout.bind(jnp.asarray(input), as_number("p", p), training, mode, axis, make_key)
    return call.arrays[0] if _dropout.is_identity(call) else run(call)
