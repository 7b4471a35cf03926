"""What `bind` could not check, since sizes are known only when the model runs.

ONNX broadcasts freely, so without these a wrong shape could give a wrong loss and no error.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from dloss.core import checks
from dloss.core.operator import Arrays
from dloss.onnx import namespace as xp
from dloss.onnx.tensor import Tensor


def _exactly(name: str, x: Tensor | None, shape: xp.Shape | Tensor, why: str) -> Any:
    return None if x is None else xp.checked(x, shape, f"{name} must have {why}")


def _stretched(sizes: Sequence[Tensor], others: Sequence[Tensor]) -> list[Tensor]:
    return [xp.where(size == 1, other, size) for size, other in zip(sizes, others, strict=True)]


def _bce(x: Tensor, y: Tensor, w: Tensor, p: Tensor, options: Any) -> Arrays:
    def factor(name: str, a: Tensor | None) -> Any:
        if a is None:
            return None
        sizes = zip(a.shape, x.shape[x.ndim - a.ndim :], strict=True)
        allowed = [xp.where(size == 1, 1, full) for size, full in sizes]
        return _exactly(name, a, allowed, "a shape that broadcasts to that of input")

    y = _exactly("target", y, x.shape, "the shape of input")
    return x, y, factor("weight", w), factor("pos_weight", p)


def labelled(x: Tensor, target: Tensor, w: Any, options: Any = None) -> tuple[Tensor, Tensor, Any]:
    """This holds whatever the number of axes after the classes."""
    axis, sizes = checks.class_axis(x), xp.sizes(x)
    if target.dtype.kind == "f":
        target = _exactly("target", target, sizes, "the shape of input")
    else:
        rows = xp.concat([sizes[:axis], sizes[axis + 1 :]])
        target = _exactly("target", target, rows, "one label for each row of input")
    return x, target, _exactly("weight", w, [x.shape[axis]], "one value for each class")


def _kl_div(x: Tensor, t: Tensor, options: Any) -> Arrays:
    """Broadcast both, and say so: their shapes are compared to find the value's."""
    rank = max(x.ndim, t.ndim)
    x, t = (a[(None,) * (rank - a.ndim)] for a in (x, t))
    shape = _stretched(x.shape, t.shape)
    x, t = xp.broadcast_to(x, shape), xp.broadcast_to(xp.astype(t, x.dtype), shape)
    t.shape = x.shape
    return x, t


def _hsigmoid(
    x: Tensor, target: Tensor, weight: Tensor, bias: Tensor, links: Tensor,
    table: Tensor, code: Tensor, options: Any,
) -> Arrays:  # fmt: skip
    (samples, width), nodes = x.shape, weight.shape[0]
    paths = () if table is None else (samples, table.shape[1])
    return (
        x,
        _exactly("target", target, [samples], "one label for each row of input"),
        _exactly("weight", weight, [nodes, width], "the width of input"),
        _exactly("bias", bias, [nodes], "one value for each row of weight"),
        links,
        _exactly("path_table", table, paths, "a row for each row of input"),
        _exactly("path_code", code, paths, "the shape of path_table"),
    )


def _dropout(x: Tensor, key: Tensor | None, options: Any) -> Arrays:
    return x, None if key is None else xp.astype(key, "uint32")  # Only these can be shifted.


def _distillation(student: Tensor, teacher: Tensor, mask: Tensor, options: Any) -> Arrays:
    teacher = _exactly("teacher", teacher, student.shape, "the shape of student")
    return student, teacher, _exactly("mask", mask, student.shape[:-1], "one value for each token")


def _bias(bias: Tensor | None, weight: Tensor) -> Any:
    return _exactly("bias", bias, weight.shape[:-1], "a value for each class")


def _head(x: Tensor, weight: Tensor, bias: Tensor, *rest: Any) -> Arrays:
    """The matmul and the reshaping of the target check the other sizes."""
    *arrays, _options = rest
    return x, weight, _bias(bias, weight), *arrays


def _two_heads(
    x: Tensor, weight: Tensor, bias: Tensor, y: Tensor, other: Tensor, its_bias: Tensor,
    *rest: Any,
) -> Arrays:  # fmt: skip
    bias, width = _bias(bias, weight), y.shape[-1]
    y = _exactly("teacher_input", y, (*x.shape[:-1], width), "the student's tokens")
    other = _exactly("teacher_weight", other, (weight.shape[0], width), "the student's classes")
    return x, weight, bias, y, other, _bias(its_bias, other), *rest[:-1]


class Rule(NamedTuple):
    prepare: Callable[..., Arrays]  # from an operator's arrays and options to the checked arrays
    stretched: tuple[str, ...] = ()  # the arrays that may be broadcast along an axis of length 1
    backward: bool = True  # whether its formula's backward pass can be recorded at unknown sizes


RULES = {
    "binary_cross_entropy_with_logits": Rule(_bce, ("weight", "pos_weight")),
    "cross_entropy": Rule(labelled),
    "nll_loss": Rule(labelled),
    "kl_div": Rule(_kl_div, ("input", "target")),
    "hsigmoid_loss": Rule(_hsigmoid),
    "dropout": Rule(_dropout),
    # Only `torch.onnx.export` reaches these. ONNX checks a pointwise loss's broadcasting itself.
    "distillation_loss": Rule(_distillation),
    "pointwise": Rule(lambda *arguments: arguments[:-1], backward=False),
    "rowwise": Rule(lambda *arguments: arguments[:-1], backward=False),
    "linear_cross_entropy": Rule(_head, backward=False),
    "linear_log_probs": Rule(_head, backward=False),
    "linear_distillation_loss": Rule(_two_heads, backward=False),
}
