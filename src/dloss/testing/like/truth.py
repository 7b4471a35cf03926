"""The true value and gradients of a call, and how large the terms are that make them."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from dloss.core.operator import Call, SparseRows
from dloss.core.primitives import log_softmax
from dloss.testing.calls.precision import finite
from dloss.testing.like.definitions import Definition

ROW_SUMS = "row sums"  # a reduction that dloss lacks, and that optax's KL divergence has
# What a function like linear_log_probs may return.
COLUMNS = ("log-probabilities", "log-probabilities and entropies", "all three results")
_NUDGE = 1e-7
_LOGITS = ("input", "student_logits", "teacher_logits")


class Truth(NamedTuple):
    value: np.ndarray
    scale: np.ndarray  # see `sensitivity`


def sensitivity(
    plain: dict[Any, np.ndarray],
    nudged: Callable[[], dict[Any, np.ndarray]],
    nudge: float,
    tries: int,
) -> dict[Any, np.ndarray]:
    """Each result's own size, or what a relative error of 1 in every input would do to it."""
    scale = {key: np.abs(a) for key, a in plain.items()}
    for _ in range(tries):
        for key, a in nudged().items():
            scale[key] = np.maximum(scale[key], finite(np.abs(a - plain[key])) / nudge)
    return scale


def is_float(a: Any) -> bool:
    return isinstance(a, np.ndarray) and a.dtype.kind == "f"


def _seen(value: np.ndarray, view: str) -> np.ndarray:
    if view in COLUMNS:
        return np.moveaxis(value, -1, 0)[: COLUMNS.index(view) + 1]
    return value.sum(-1) if view == ROW_SUMS else value


def _unseen(g: np.ndarray, shape: tuple[int, ...], view: str) -> np.ndarray:
    """The upstream gradient of the value, from that of its view."""
    if view in COLUMNS:
        return np.stack([*g, *np.zeros((shape[-1] - len(g), *shape[:-1]))], -1)
    return np.broadcast_to(g[..., None] if view == ROW_SUMS else g, shape)


def _solve(call: Call, arrays: list[Any], g: Any, view: str, mask: Any) -> dict[str, np.ndarray]:
    op, _, options = call
    value = np.asarray(op.evaluate(np, arrays, options), float) * mask
    results = {"value": _seen(value, view)}
    if g is not None:
        g = _unseen(g.reshape(results["value"].shape), value.shape, view) * mask
        wanted = [is_float(a) for a in arrays]
        gradients = op.differentiate(np, np.asarray(g, arrays[0].dtype), arrays, options, wanted)
        for name, gradient in zip(op.arrays, gradients, strict=True):
            if gradient is not None:
                results[name] = (
                    gradient.to_dense() if isinstance(gradient, SparseRows) else gradient
                )
    return {name: np.asarray(a, float).ravel() for name, a in results.items()}


def _bound(definition: Definition, arguments: dict[str, Any]) -> tuple[Call, str]:
    view = arguments.get("reduction", "")
    call = definition.call(arguments | {"reduction": "none"} if view == ROW_SUMS else arguments)
    if call.op.check_indices:
        call.op.check_indices(np, *call.arrays, call.options)
    if call.op.linear:  # Dropout: the function under test draws its own mask.
        call = call._replace(arrays=(call.arrays[0], None))
    return call, view


def value(definition: Definition, arguments: dict[str, Any]) -> np.ndarray:
    call, view = _bound(definition, arguments)
    return _solve(call, list(call.arrays), None, view, 1.0)["value"]


def results(
    definition: Definition, arguments: dict[str, Any], g: np.ndarray, mask: Any, wide: bool
) -> dict[str, Truth]:
    """The value, and each floating array's gradient by name. `wide` asks for more than float64."""
    call, view = _bound(definition, arguments)
    plain = _solve(call, list(call.arrays), g, view, mask)
    arrays = [a.astype(np.longdouble) if is_float(a) else a for a in call.arrays]
    true = _solve(call, arrays, g, view, mask) if wide else plain
    rng = np.random.default_rng(0)

    def nudged(name: str, a: Any) -> Any:
        if not is_float(a):
            return a
        size = np.maximum(np.abs(finite(a)), 1 if name in _LOGITS else 0)
        size = size * (a != np.round(a)) if name == "target" else size  # Labels are exact.
        return a + _NUDGE * size * rng.uniform(-1, 1, a.shape)

    def again() -> dict[str, np.ndarray]:
        return _solve(call, [*map(nudged, call.op.arrays, call.arrays)], nudged("", g), view, mask)

    scale = {
        k: np.maximum(a, np.abs(true[k])) for k, a in sensitivity(plain, again, _NUDGE, 6).items()
    }
    if call.op.name == "distillation_loss":
        for name, terms in _divergence_terms(call, g).items():
            scale[name] = np.maximum(scale[name], terms)
    return {name: Truth(true[name], scale[name]) for name in true}


def _divergence_terms(call: Call, g: np.ndarray) -> dict[str, np.ndarray]:
    """A divergence's gradient is p·(log(p / q) − KL). Both terms move together under a nudge."""
    s, t = (x / call.options.temperature for x in call.arrays[:2])
    rows = s[..., :1]
    g = g.reshape(rows.shape) if call.options.reduction == "none" else g
    g = g / (rows.size if call.options.reduction == "mean" else 1) / call.options.temperature
    size = np.abs(g) * np.ptp(finite(s - t), axis=-1, keepdims=True)
    pairs = zip(call.op.arrays, (s, t), strict=False)
    return {name: (size * np.exp(log_softmax(np, x))).ravel() for name, x in pairs}
