"""The operators with `paddle.nn.functional`'s signatures. As there, `name` serves static graphs."""

import math
import warnings
from collections.abc import Sequence
from typing import Any

import paddle
from paddle import Tensor
from paddle.utils.decorator_utils import param_one_alias

from dloss.core import checks
from dloss.core.docstrings import described
from dloss.core.errors import BadValue
from dloss.core.primitives import cast, divide
from dloss.losses import bce, focal
from dloss.losses import kl_div as _kl_div
from dloss.ops import dropout as _dropout
from dloss.ops import hsigmoid
from dloss.ops.hsigmoid.tree import Tree, all_links
from dloss.paddle import namespace as xp
from dloss.paddle.bridge import run, untraced
from dloss.paddle.custom import run_loss_function
from dloss.paddle.namespace import Array, as_array

_IGNORED = -100
_NO_LABEL = -(2**63)


@untraced
@described()
def binary_cross_entropy_with_logits(
    logit: Tensor,
    label: Tensor,
    weight: Tensor | None = None,
    reduction: str = "mean",
    pos_weight: Tensor | None = None,
    name: str | None = None,
) -> Tensor:
    """Binary cross entropy of logits.

    As in Paddle, a label of −100 gives no loss, but counts in the mean.

    Examples:
        >>> import dloss.paddle as P
        >>> logit = paddle.to_tensor([0.0, 0.0], stop_gradient=False)
        >>> P.binary_cross_entropy_with_logits(logit, paddle.to_tensor([0.0, 1.0])).backward()
        >>> logit.grad.tolist()
        [0.25, -0.25]
    """
    x, y = as_array("logit", logit), as_array("label", label)
    w, p = as_array("weight", weight, True), as_array("pos_weight", pos_weight, True)
    checks.check_shape("label", y, x.shape, "the shape of logit")
    shape = None if w is None else checks.broadcast_shape(x.shape, w.shape)
    if shape not in (None, x.shape):  # Paddle lets the weight enlarge the result.
        x, y = xp.broadcast_to(x, shape), xp.broadcast_to(y, shape)
    if reduction != "mean":
        return run(bce.bind(x, y, w, reduction, p, _IGNORED, False)).tensor
    call = bce.bind(x, y, w, "sum", p, _IGNORED, False)
    total = run(call, checks.work_dtype(*call.arrays))
    return cast(xp, divide(xp, total, math.prod(x.shape), math.nan), call.options.dtype).tensor


@untraced
@described("binary_cross_entropy_with_logits")
def sigmoid_cross_entropy_with_logits(
    x: Tensor,
    label: Tensor,
    pos_weight: Tensor | None = None,
    normalize: bool = False,
    ignore_index: int = -100,
) -> Tensor:
    """Paddle's raw operator for binary cross entropy.

    Here w is 1, and the loss is written (1 − y)·x + v·softplus(−x).

    Args:
        pos_weight: v, which is 1 + (p − 1)·y.
        normalize: Divide by the number of elements kept.
        ignore_index: Elements with this label give 0.

    Returns:
        Each element's loss.

    Examples:
        >>> import dloss.paddle as P
        >>> loss = P.sigmoid_cross_entropy_with_logits(paddle.zeros([2]), paddle.ones([2]))
        >>> f"{loss[0].item():.4f}"
        '0.6931'
    """
    logit, y = as_array("x", x), as_array("label", label)
    v = as_array("pos_weight", pos_weight, True)
    call = bce.bind(logit, y, None, "none", v, ignore_index, normalize)
    if v is None:
        return run(call).tensor
    # The sum of (1−y)·softplus(x) and (v−1+y)·softplus(−x), each of which is one side of a BCE.
    work, ignore_index = checks.work_dtype(*call.arrays), call.options.ignore_index
    y, v = cast(xp, y, work), cast(xp, v, work)
    ones = xp.where(y == ignore_index, _IGNORED, xp.ones_like(y.detach()))
    zero = xp.zeros((), work, y.device)
    negative = run(bce.bind(logit, y, None, "none", zero, ignore_index, normalize), work)
    positive = run(bce.bind(logit, ones, v - 1 + y, "none", None, _IGNORED, normalize), work)
    return cast(xp, negative + positive, call.options.dtype).tensor


@untraced
@described()
def sigmoid_focal_loss(
    logit: Tensor,
    label: Tensor,
    normalizer: Tensor | None = None,
    alpha: float = 0.25,
    gamma: float = 2.0,
    reduction: str = "sum",
    name: str | None = None,
) -> Tensor:
    """Binary cross entropy that weighs hard examples more.

    As in Paddle, a label of −100 gives no loss, but counts in the mean.

    Args:
        normalizer: A tensor that divides the loss: one number, or one for each of the last axis.

    Examples:
        >>> import dloss.paddle as P
        >>> f"{P.sigmoid_focal_loss(paddle.to_tensor([-2.0]), paddle.ones([1])).item():.4f}"
        '0.4125'
    """
    if normalizer is not None and as_array("normalizer", normalizer).ndim > 1:
        raise BadValue(f"normalizer has shape {tuple(normalizer.shape)}; expected at most one axis")
    names = "logit", "label", "normalizer"
    focal.check_pair(names, as_array("logit", logit), as_array("label", label))
    loss = focal.of(names, logit, label, alpha, gamma, reduction, normalizer, padded=True)
    return run_loss_function(loss)


@untraced
@described()
def kl_div(
    input: Tensor,
    label: Tensor,
    reduction: str = "mean",
    log_target: bool = False,
    name: str | None = None,
) -> Tensor:
    """Kullback-Leibler divergence from log-probabilities.

    Args:
        label: Probabilities, in the shape of the input.

    Examples:
        >>> import dloss.paddle as P
        >>> P.kl_div(paddle.to_tensor([-1.0, -2.0]), paddle.to_tensor([0.0, 1.0]), "sum").item()
        2.0
    """
    x, t = as_array("input", input), as_array("label", label)
    checks.check_shape("label", t, x.shape, "the shape of input")
    return run(_kl_div.bind(x, t, reduction, log_target)).tensor


def _flat(column: Array | None) -> Array | None:
    """Paddle gives a vector the shape [N, 1]."""
    if column is not None and column.shape[1:] == (1,):
        return column.reshape(column.shape[:1])
    return column


@untraced
@described()
def hsigmoid_loss(
    input: Tensor,
    label: Tensor,
    num_classes: int,
    weight: Tensor,
    bias: Tensor | None = None,
    path_table: Tensor | None = None,
    path_code: Tensor | None = None,
    is_sparse: bool = False,
    name: str | None = None,
) -> Tensor:
    """Hierarchical sigmoid: a loss over C classes at a cost of log C.

    Args:
        label: Class indices `[N]` or `[N, 1]`.
        num_classes: The leaves of the complete tree, which serves unless paths are given.
        bias: `[nodes]` or `[nodes, 1]`.
        is_sparse: The gradients stay dense, with a warning: Paddle takes no sparse one from Python.

    Returns:
        Each sample's loss, `[N, 1]`.

    Examples:
        >>> import dloss.paddle as P
        >>> x, label, weight = paddle.ones([1, 8]), paddle.to_tensor([2]), paddle.zeros([3, 8])
        >>> f"{paddle.exp(-P.hsigmoid_loss(x, label, 4, weight)).item():.2f}"
        '0.25'
    """
    if is_sparse:
        message = "is_sparse=True gives dense gradients: Paddle takes no sparse one from Python"
        warnings.warn(message, stacklevel=3)  # past `untraced`
    table, code = as_array("path_table", path_table, True), as_array("path_code", path_code, True)
    tree = Tree.complete(num_classes) if table is None and code is None else None
    call = hsigmoid.bind(
        as_array("input", input), _flat(as_array("label", label, tree is None)),
        as_array("weight", weight), _flat(as_array("bias", bias, True)), tree, table, code,
        _NO_LABEL, "none", None, False, all_links,
    )  # fmt: skip
    return run(call).tensor.unsqueeze(1)


@untraced
@param_one_alias(["x", "input"])
@described()
def dropout(
    x: Tensor,
    p: float | Tensor = 0.5,
    axis: int | Sequence[int] | None = None,
    training: bool = True,
    inplace: bool = False,
    mode: str = "upscale_in_train",
    name: str | None = None,
) -> Tensor:
    """Zero elements at random.

    `paddle.seed` decides the mask.

    Examples:
        >>> import dloss.paddle as P
        >>> P.dropout(paddle.ones([100]), p=0.5).unique().tolist()
        [0.0, 2.0]
    """

    def make_key() -> Array:
        return Array(paddle.randint(0, 2**31 - 1, [2]).to(x.place))

    rate: Any = p.item() if isinstance(p, Tensor) and p.stop_gradient and p.size == 1 else p
    call = _dropout.bind(as_array("x", x), rate, training, mode, axis, make_key)
    if _dropout.is_identity(call):
        return x
    out = run(call).tensor
    if not inplace:
        return out
    return paddle.where_(paddle.zeros_like(x, "bool"), x, out)  # Assignment fails at rank 0.
