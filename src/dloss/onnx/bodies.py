"""Bodies for the operators of ONNX Runtime's training build, and for ONNX's own two losses.

A body serves one combination of dtypes, attributes and omitted inputs, at any rank and size.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx

from dloss.core import checks
from dloss.onnx import cross_entropy, shapes, tensor
from dloss.onnx import namespace as xp
from dloss.onnx.bridge import widened
from dloss.onnx.tensor import Recording, Tensor

Attributes = Mapping[str, Any]
Outputs = dict[str, Tensor]


class _Options(NamedTuple):
    reduction: str
    ignore_index: int | Tensor


def _scalar(x: Tensor) -> Tensor:
    """The training build also takes a scalar with the shape [1]."""
    return tensor.node("Reshape", x, tensor.vector([]), ndim=0)


def _options(attributes: Attributes, ignore_index: Tensor | None) -> _Options:
    reduction = attributes.get("reduction", b"mean").decode(errors="replace")
    checks.check_choice("reduction", reduction, checks.REDUCTIONS)
    if ignore_index is None:  # The training build's kernels then ignore the label −1.
        return _Options(reduction, attributes.get("ignore_index", -1))
    return _Options(reduction, xp.astype(_scalar(ignore_index), "int64"))


def _output_type(attributes: Attributes, like: Tensor) -> str:
    if "output_type" not in attributes:
        return checks.dtype_of(like)
    name = onnx.TensorProto.DataType.Name(attributes["output_type"])
    checks.check_choice("output_type", name, ("FLOAT", "DOUBLE", "FLOAT16", "BFLOAT16"))
    return str(onnx.helper.tensor_dtype_to_np_dtype(attributes["output_type"]))


def _loss(attributes: Attributes, x: Tensor, label: Tensor, w: Any, ignored: Any = None) -> Outputs:
    dtype = _output_type(attributes, x)
    x, w = widened([x, w], dtype)
    x, label, w = shapes.labelled(x, label, w)
    log_p = cross_entropy.log_softmax(xp, x)
    loss = cross_entropy.nll_forward(xp, log_p, label, w, _options(attributes, ignored))
    return {"output": xp.astype(loss, dtype), "log_prob": xp.astype(log_p, dtype)}


def _loss_grad(
    attributes: Attributes, g: Tensor, log_p: Tensor, label: Tensor, w: Any, ignored: Any = None,
    bias: Any = None,
) -> Outputs:  # fmt: skip
    dtype = _output_type(attributes, log_p)
    g, log_p, w, bias = widened([g, log_p, w, bias], dtype)
    options = _options(attributes, ignored)
    if options.reduction == "none":
        g = xp.checked(g, xp.sizes(label), "dY must have the shape of the labels")
    else:
        g = _scalar(g)
    dx = cross_entropy.from_log_prob(xp, g, *shapes.labelled(log_p, label, w), options)
    return {"d_logits": xp.astype(dx if bias is None else dx + bias, dtype)}


def _nll(attributes: Attributes, x: Tensor, label: Tensor, w: Any, ignored: Any = None) -> Outputs:
    wide, w = widened([x, w])
    wide, label, w = shapes.labelled(wide, label, w)
    loss = cross_entropy.nll_forward(xp, wide, label, w, _options(attributes, ignored))
    return {"loss": xp.astype(loss, x.dtype)}


def _dropout_grad(_: Attributes, dy: Tensor, mask: Tensor, ratio: Any, training: Any) -> Outputs:
    if training is None:  # Dropout's default is evaluation, where it is the identity.
        return {"dx": dy}
    g, ratio = widened([dy, ratio])
    dx = xp.where(mask, g / (1 - (0.5 if ratio is None else _scalar(ratio))), 0.0)
    return {"dx": xp.astype(xp.where(_scalar(training), dx, g), dy.dtype)}


def _scale(attributes: Attributes, x: Tensor, scale: Tensor) -> Outputs:
    wide = widened([x, scale])[0]
    scale = xp.astype(_scalar(scale), wide.dtype)
    y = wide / scale if attributes.get("scale_down") else wide * scale
    return {"output": xp.astype(y, x.dtype)}


def _normal_cdf(x: Tensor) -> Tensor:
    if x.dtype != np.float64:
        return 0.5 + 0.5 * xp.erf(x * math.sqrt(0.5))
    # ONNX Runtime has no float64 Erf. This is the midpoint rule, with step h, for
    # erfc z = (2z/π)·∫ exp(−z² − t²) / (z² + t²) dt over t > 0, plus the residue of its pole while
    # z < π/h. The rule's error is about exp(−π²/h²) = 7e-18, and later terms are below that.
    z, h = xp.abs(x) * math.sqrt(0.5), 0.5
    terms = [math.exp(-t * t) / (z * z + t * t) for t in ((k + 0.5) * h for k in range(13))]
    pole = xp.where(z < math.pi / h, 1 / (1 + xp.exp(2 * math.pi / h * z)), 0.0)
    tail = h / math.pi * z * xp.exp(-z * z) * sum(terms[1:], terms[0]) + pole
    return xp.where(x > 0, 1 - tail, tail)


def _gelu_grad(g: Tensor, x: Tensor) -> Tensor:
    x = xp.where(xp.abs(x) > 40, 40 * xp.sign(x), x)  # The derivative is 0 or 1 from there on.
    return g * (_normal_cdf(x) + x * xp.exp(-0.5 * x * x) / math.sqrt(2 * math.pi))


def _activation(gradient: Callable[[Tensor, Tensor], Tensor]) -> Callable[..., Outputs]:
    return lambda _, dy, x: {"dX": xp.astype(gradient(*widened([dy, x])), dy.dtype)}


# (domain, operator): the body, and its inputs with "?" after the optional ones
_MS = "com.microsoft"
BODIES: dict[tuple[str, str], tuple[Callable[..., Outputs], str]] = {
    ("", "SoftmaxCrossEntropyLoss"): (_loss, "scores labels weights?"),
    ("", "NegativeLogLikelihoodLoss"): (_nll, "input target weight?"),
    (_MS, "SoftmaxCrossEntropyLossGrad"): (_loss_grad, "dY log_prob label weight?"),
    (_MS, "SoftmaxCrossEntropyLossInternal"): (_loss, "scores labels weights? ignore_index?"),
    (_MS, "SoftmaxCrossEntropyLossInternalGrad"): (
        _loss_grad,
        "dY log_prob label weight? ignore_index? bias?",
    ),
    (_MS, "NegativeLogLikelihoodLossInternal"): (_nll, "input target weight? ignore_index?"),
    (_MS, "NegativeLogLikelihoodLossInternal2"): (_nll, "input target weight? ignore_index?"),
    (_MS, "DropoutGrad"): (_dropout_grad, "dy mask ratio? training_mode?"),
    (_MS, "ReluGrad"): (_activation(lambda g, x: xp.where(x > 0, g, 0.0)), "dY X"),
    (_MS, "SigmoidGrad"): (_activation(lambda g, y: g * (y * (1 - y))), "dY Y"),
    (_MS, "TanhGrad"): (_activation(lambda g, y: g * ((1 - y) * (1 + y))), "dY Y"),
    (_MS, "GeluGrad"): (_activation(_gelu_grad), "dY X"),
    (_MS, "Scale"): (_scale, "input scale"),
}
# The dtypes of the inputs that are not floats.
_ALLOWED: dict[str, Sequence[str]] = {
    **dict.fromkeys(("label", "labels", "target", "ignore_index"), ("int64", "int32")),
    **dict.fromkeys(("mask", "training_mode"), ("bool",)),
    "scale": checks.NUMBERS,
}


def body(
    key: tuple[str, str],
    dtypes: Sequence[np.dtype | None],
    attributes: Attributes,
    used: Sequence[bool],
    opset: int,
) -> tuple[onnx.FunctionProto, list[np.dtype]]:
    """A function from the inputs that have a dtype to the outputs `used`, and those dtypes."""
    build, signature = BODIES[key]
    names = signature.split()
    if len(dtypes) > len(names):
        raise ValueError(f"it has {len(dtypes)} inputs, and takes at most {len(names)}")
    with Recording(key[1], opset) as recording:
        inputs: list[Tensor | None] = []
        for name, dtype in zip(names, [*dtypes, *[None] * len(names)], strict=False):
            if dtype is None and not name.endswith("?"):
                raise ValueError(f"its input {name} is missing")
            name = name.rstrip("?")
            # The kernels look at a rank only to tell [C] from [N, C, ...], so any above 1 will do.
            inputs.append(None if dtype is None else tensor.parameter(name, dtype, 2))
            if dtype is not None:
                checks.check_array(name, inputs[-1], _ALLOWED.get(name, checks.FLOATS))
        outputs = build(attributes, *inputs)
        if len(used) > len(outputs):
            raise ValueError(f"it has {len(used)} outputs, and gives at most {len(outputs)}")
        outputs = {name: x for (name, x), use in zip(outputs.items(), used, strict=False) if use}
        function = recording.close({name: x.value for name, x in outputs.items()})
    return function, [x.dtype for x in outputs.values()]
