"""The operators on NumPy arrays. docs/operators.md defines them."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from dloss.core import checks
from dloss.core.errors import BadValue
from dloss.elementwise import bce, focal
from dloss.elementwise import kl_div as _kl_div
from dloss.numpy import pointwise
from dloss.numpy.bridge import Bound, as_array, as_floats, operator
from dloss.ops import cross_entropy as _cross_entropy
from dloss.ops import distillation, hsigmoid, nll
from dloss.ops import dropout as _dropout
from dloss.ops.hsigmoid.tree import Tree, all_links


@operator
def binary_cross_entropy_with_logits(
    input: ArrayLike,
    target: ArrayLike,
    weight: ArrayLike | None = None,
    reduction: str = "mean",
    pos_weight: ArrayLike | None = None,
    *,
    ignore_index: int | None = None,
    normalize: bool = False,
) -> Bound:
    """weight·(pos_weight·y·softplus(−x) + (1−y)·softplus(x)), for logits x and targets y.

    Elements whose target is `ignore_index` are left out. `normalize` divides by the number kept.
    """
    x, y, w, p = as_floats(input=input, target=target, weight=weight, pos_weight=pos_weight)
    return Bound(bce.bind(x, y, w, reduction, p, ignore_index, normalize))


@operator
def sigmoid_focal_loss(
    inputs: ArrayLike,
    targets: ArrayLike,
    alpha: float = 0.25,
    gamma: float = 2,
    reduction: str = "none",
) -> Bound:
    """a·m^gamma times the binary cross entropy of logits x and targets y.

    m = y·sigmoid(−x) + (1−y)·sigmoid(x), and a = alpha·y + (1−alpha)·(1−y), or 1 for alpha < 0.
    """
    return pointwise.bind(focal.of(("inputs", "targets"), inputs, targets, alpha, gamma, reduction))


@operator
def cross_entropy(
    input: ArrayLike,
    target: ArrayLike,
    weight: ArrayLike | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Bound:
    """−log softmax(input)[target], for logits [C] or [N, C, ...].

    `target` holds class indices, or probabilities in the shape of `input`.
    """
    x, w = as_floats(input=input, weight=weight)
    t = as_floats(input=x, target=target)[1] if np.shape(target) == np.shape(x) != (1,) else None
    t = as_array("target", target) if t is None else t
    return Bound(_cross_entropy.bind(x, t, w, ignore_index, reduction, label_smoothing))


@operator
def nll_loss(
    input: ArrayLike,
    target: ArrayLike,
    weight: ArrayLike | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
) -> Bound:
    """−input[target], for log-probabilities [C] or [N, C, ...] and class indices."""
    x, w = as_floats(input=input, weight=weight)
    return Bound(nll.bind(x, as_array("target", target), w, ignore_index, reduction))


@operator
def kl_div(
    input: ArrayLike, target: ArrayLike, reduction: str = "mean", log_target: bool = False
) -> Bound:
    """t·(log t − input), for log-probabilities `input` and probabilities t.

    `reduction="batchmean"` gives the divergence per sample; `"mean"` divides by every element.
    """
    x, t = as_floats(input=input, target=target)
    return Bound(_kl_div.bind(x, t, reduction, log_target))


@operator
def distillation_loss(
    student_logits: ArrayLike,
    teacher_logits: ArrayLike,
    *,
    divergence: str = "forward_kl",
    temperature: float = 1.0,
    mask: ArrayLike | None = None,
    reduction: str = "mean",
    beta: float = 0.5,
) -> Bound:
    """How far softmax(student_logits / T) is from softmax(teacher_logits / T), for [..., C] logits.

    `divergence` is "forward_kl", KL(teacher‖student); "reverse_kl"; or "jensen_shannon". It is
    never negative, and is not multiplied by T². Tokens where `mask` is 0 are left out, also of the
    mean's count. A class is masked by a logit of −inf. `beta` is the teacher's share of
    Jensen-Shannon's mixture.
    """
    s, t = as_floats(input=student_logits, teacher_logits=teacher_logits)
    return Bound(
        distillation.bind(s, t, as_array("mask", mask), divergence, temperature, reduction, beta)
    )


@operator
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
    clip: float | None = None,
    sparse: bool = False,
) -> Bound:
    """−log P(target | input), where each node on the target's path is a logistic regression.

    `input` is [N, D], `weight` [nodes, D] and `bias` [nodes]. The paths come from `tree`, from
    `path_table` and `path_code` (one row a sample), or else from the complete tree. With `sparse`,
    the gradients of `weight` and `bias` are `SparseRows`.
    """
    x, w, b = as_floats(input=input, weight=weight, bias=bias)
    table, code = as_array("path_table", path_table), as_array("path_code", path_code)
    call = hsigmoid.bind(
        x, as_array("target", target), w, b, tree, table, code,
        ignore_index, reduction, clip, sparse, all_links,
    )  # fmt: skip
    return Bound(call)


@operator
def dropout(
    input: ArrayLike,
    p: float = 0.5,
    training: bool = True,
    inplace: bool = False,
    *,
    mode: str = "upscale_in_train",
    axis: int | Sequence[int] | None = None,
    seed: int | None = None,
) -> Bound:
    """Zero each element with probability `p`.

    `"upscale_in_train"` divides the rest by 1 − p in training; `"downscale_in_infer"` multiplies by
    1 − p in evaluation. The mask varies along `axis`, by default all axes. Without a `seed`, one is
    drawn from `numpy.random`.
    """

    def make_key() -> np.ndarray:
        if seed is None:
            return np.random.randint(2**32, size=2, dtype=np.int64)
        return np.array(_dropout.seed_words(seed), np.int64)

    x = as_array("input", input, np.float64)
    call = _dropout.bind(x, p, training, mode, axis, make_key)
    checks.check_array("input", x, checks.FLOATS)
    if inplace and (
        not x.flags.writeable or _dropout.repeats(x.shape, x.strides) or x is not input
    ):
        raise BadValue(
            "inplace=True needs a writable, aligned, native array that repeats no element"
        )
    return Bound(call, x if inplace else None)
