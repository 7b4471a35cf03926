"""The operators on NumPy arrays."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from dloss.core import checks
from dloss.core.docstrings import described
from dloss.core.errors import BadValue
from dloss.losses import bce, distillation, focal, nll
from dloss.losses import cross_entropy as _cross_entropy
from dloss.losses import kl_div as _kl_div
from dloss.numpy import custom
from dloss.numpy.bridge import Bound, as_array, as_floats, operator
from dloss.ops import dropout as _dropout
from dloss.ops import hsigmoid
from dloss.ops.hsigmoid.tree import Tree, all_links


@operator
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
) -> Bound:
    """Binary cross entropy of logits.

    Examples:
        >>> both = dloss.value_and_grad(dloss.binary_cross_entropy_with_logits)
        >>> both([0.0, 0.0], [0, 1], reduction="sum")[1]
        array([ 0.5, -0.5])
    """
    x, y, w, p = as_floats(input=input, target=target, weight=weight, pos_weight=pos_weight)
    return Bound(bce.bind(x, y, w, reduction, p, ignore_index, normalize))


@operator
@described()
def sigmoid_focal_loss(
    inputs: ArrayLike,
    targets: ArrayLike,
    alpha: float = 0.25,
    gamma: float = 2,
    reduction: str = "none",
) -> Bound:
    """Binary cross entropy that weighs hard examples more.

    Examples:
        >>> dloss.sigmoid_focal_loss([-2.0, 2.0], [1, 1]).round(4)
        array([0.4125, 0.0005])
    """
    x, y = as_floats(inputs=inputs, targets=targets)
    focal.check_pair(("inputs", "targets"), x, y)
    return custom.bind(focal.of(("inputs", "targets"), x, y, alpha, gamma, reduction))


@operator
@described()
def cross_entropy(
    input: ArrayLike,
    target: ArrayLike,
    weight: ArrayLike | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Bound:
    """Cross entropy of logits, against labels or probabilities.

    Examples:
        >>> dloss.value_and_grad(dloss.cross_entropy)([[0.0, 0.0]], [1])[1]
        array([[ 0.5, -0.5]])
    """
    x, w = as_floats(input=input, weight=weight)
    t = as_floats(input=x, target=target)[1] if np.shape(target) == np.shape(x) != (1,) else None
    t = as_array("target", target) if t is None else t
    return Bound(_cross_entropy.bind(x, t, w, ignore_index, reduction, label_smoothing))


@operator
@described()
def nll_loss(
    input: ArrayLike,
    target: ArrayLike,
    weight: ArrayLike | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
) -> Bound:
    """Negative log likelihood of labels.

    Examples:
        >>> dloss.nll_loss([[-1.0, -2.0], [-3.0, -4.0]], [1, 0], reduction="none")
        array([2., 3.])
    """
    x, w = as_floats(input=input, weight=weight)
    return Bound(nll.bind(x, as_array("target", target), w, ignore_index, reduction))


@operator
@described()
def kl_div(
    input: ArrayLike, target: ArrayLike, reduction: str = "mean", log_target: bool = False
) -> Bound:
    """Kullback-Leibler divergence from log-probabilities.

    Examples:
        >>> dloss.kl_div(np.log([0.5, 0.5]), [0.0, 1.0], reduction="none").round(4)
        array([0.    , 0.6931])
    """
    x, t = as_floats(input=input, target=target)
    return Bound(_kl_div.bind(x, t, reduction, log_target))


@operator
@described()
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
    """A divergence between a student's and a teacher's softmax.

    Examples:
        >>> print(dloss.distillation_loss([[0.0, 0.0]], [[0.0, -np.inf]]).round(4))
        0.6931
    """
    s, t = as_floats(student_logits=student_logits, teacher_logits=teacher_logits)
    return Bound(
        distillation.bind(s, t, as_array("mask", mask), divergence, temperature, reduction, beta)
    )


@operator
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
    clip: float | None = None,
    sparse: bool = False,
) -> Bound:
    """Hierarchical sigmoid: a loss over C classes at a cost of log C.

    A sparse gradient is a `SparseRows`.

    Examples:
        >>> x, weight = np.ones((1, 8)), np.zeros((3, 8))  # 3 nodes tell 4 classes apart.
        >>> print(np.exp(-dloss.hsigmoid_loss(x, [2], weight)).round(4))
        0.25
    """
    x, w, b = as_floats(input=input, weight=weight, bias=bias)
    table, code = as_array("path_table", path_table), as_array("path_code", path_code)
    call = hsigmoid.bind(
        x, as_array("target", target), w, b, tree, table, code,
        ignore_index, reduction, clip, sparse, all_links,
    )  # fmt: skip
    return Bound(call)


@operator
@described()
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
    """Zero elements at random.

    Examples:
        >>> out, pullback = dloss.vjp(dloss.dropout, np.ones(100), p=0.5, seed=7)
        >>> np.unique(out), np.array_equal(pullback(np.ones(100)), out)
        (array([0., 2.]), True)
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
