"""The operators with `paddle.nn.functional`'s signatures. As there, `name` serves static graphs."""

import math
import warnings
from collections.abc import Sequence
from typing import Any

import paddle
from paddle import Tensor
from paddle.utils.decorator_utils import param_one_alias

from dloss.core import checks
from dloss.core.errors import BadValue
from dloss.core.primitives import cast, divide
from dloss.elementwise import bce, focal
from dloss.elementwise import kl_div as _kl_div
from dloss.ops import dropout as _dropout
from dloss.ops import hsigmoid
from dloss.ops.hsigmoid.tree import Tree, all_links
from dloss.paddle import namespace as xp
from dloss.paddle.array import Array, as_array
from dloss.paddle.bridge import run, untraced
from dloss.paddle.pointwise import run_pointwise

_IGNORED = -100
_NO_LABEL = -(2**63)


@untraced
def binary_cross_entropy_with_logits(
    logit: Tensor,
    label: Tensor,
    weight: Tensor | None = None,
    reduction: str = "mean",
    pos_weight: Tensor | None = None,
    name: str | None = None,
) -> Tensor:
    """weight·(pos_weight·y·softplus(−x) + (1−y)·softplus(x)), for logits x and labels y.

    As in Paddle, a label of −100 gives no loss, but counts in the mean.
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
def sigmoid_cross_entropy_with_logits(
    x: Tensor,
    label: Tensor,
    pos_weight: Tensor | None = None,
    normalize: bool = False,
    ignore_index: int = -100,
) -> Tensor:
    """Paddle's raw operator: (1−y)·x + v·softplus(−x) for each element, with v the `pos_weight`.

    That v is 1 + (p−1)·y for the `pos_weight` p of `binary_cross_entropy_with_logits`. Elements
    whose label is `ignore_index` give 0, and `normalize` divides by the number of the others.
    """
    logit, y, v = (
        as_array("x", x),
        as_array("label", label),
        as_array("pos_weight", pos_weight, True),
    )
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
def sigmoid_focal_loss(
    logit: Tensor,
    label: Tensor,
    normalizer: Tensor | None = None,
    alpha: float = 0.25,
    gamma: float = 2.0,
    reduction: str = "sum",
    name: str | None = None,
) -> Tensor:
    """a·m^gamma times the binary cross entropy of logits x and labels y, over `normalizer`.

    m = y·sigmoid(−x) + (1−y)·sigmoid(x), and a = alpha·y + (1−alpha)·(1−y), or 1 for alpha < 0.
    """
    if normalizer is not None and as_array("normalizer", normalizer).shape not in ((), (1,)):
        raise BadValue(f"normalizer has shape {tuple(normalizer.shape)}; expected () or (1,)")
    names = "logit", "label", "normalizer"
    return run_pointwise(focal.of(names, logit, label, alpha, gamma, reduction, normalizer))


@untraced
def kl_div(
    input: Tensor,
    label: Tensor,
    reduction: str = "mean",
    log_target: bool = False,
    name: str | None = None,
) -> Tensor:
    """t·(log t − input), for log-probabilities `input` and the probabilities t in `label`."""
    x, t = as_array("input", input), as_array("label", label)
    return run(_kl_div.bind(x, t, reduction, log_target)).tensor


def _flat(column: Array | None) -> Array | None:
    """Paddle gives a vector the shape [N, 1]."""
    if column is not None and column.shape[1:] == (1,):
        return column.reshape(column.shape[:1])
    return column


@untraced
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
    """−log P(label | input) as [N, 1], where each node on the path is a logistic regression.

    The paths are those of the complete tree of `num_classes` leaves, or the rows of `path_table`
    and `path_code`. Gradients are dense: `is_sparse=True` warns of that.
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
def dropout(
    x: Tensor,
    p: float | Tensor = 0.5,
    axis: int | Sequence[int] | None = None,
    training: bool = True,
    inplace: bool = False,
    mode: str = "upscale_in_train",
    name: str | None = None,
) -> Tensor:
    """Zero each element with probability `p`, by a mask that `paddle.seed` decides.

    `"upscale_in_train"` divides the rest by 1 − p in training; `"downscale_in_infer"` multiplies by
    1 − p in evaluation. The mask varies along `axis`, by default all axes.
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
