"""Compare a call with the operator that `like=` names, by its formula in a wider precision."""

import dataclasses
import inspect
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

import dloss
from dloss.compiler import calls
from dloss.core.operator import Call, SparseRows
from dloss.core.primitives import log_softmax
from dloss.heads import cross_entropy as linear_cross_entropy
from dloss.heads import distillation as linear_distillation
from dloss.heads import log_probs as linear_log_probs
from dloss.ops import lattice
from dloss.testing import cases, findings
from dloss.testing.findings import Fault
from dloss.testing.point import PRECISIONS, Point, Precision, finite, peak, rms
from dloss.testing.reference import Truth, mismatch, sensitivity
from dloss.testing.report import UsageError

ROW_SUMS = "row sums"  # a reduction that dloss lacks, and that optax's KL divergence has
# What a function like linear_log_probs may return.
COLUMNS = ("log-probabilities", "log-probabilities and entropies", "all three results")
_NUDGE = 1e-7
_SCORES = ("input", "student_logits", "teacher_logits")  # Their rounding is at least that of 1.
_SINGLE = PRECISIONS["float32"]


class Definition(NamedTuple):
    bind: Callable[..., Any]  # takes the arguments by name, with their defaults
    cases: Callable[[np.random.Generator], Iterator[cases.Case]]
    leading: tuple[str, ...]  # the arrays that every such function takes, in the usual order
    required: tuple[str, ...]  # those whose gradients no function may leave out

    @property
    def defaults(self) -> dict[str, Any]:
        parameters = inspect.signature(self.bind).parameters.values()
        return {p.name: p.default for p in parameters if p.kind != p.VAR_KEYWORD}

    @property
    def matmul(self) -> bool:
        return self.leading[1:2] in (("linear_weight",), ("student_weight",))

    def call(self, arguments: dict[str, Any]) -> Call:
        bound = self.bind(**arguments)
        return bound if isinstance(bound, Call) else bound.call


def _focal(
    input: Any, target: Any, alpha: float = 0.25, gamma: float = 2, reduction: str = "none"
) -> Call:
    """Results are reported by their arrays' names, which a pointwise call lacks."""
    call = inspect.unwrap(dloss.sigmoid_focal_loss)(input, target, alpha, gamma, reduction).call
    return call._replace(op=_FOCAL)


def _linear_cross_entropy(
    input: Any, linear_weight: Any, target: Any, linear_bias: Any = None, weight: Any = None,
    reduction: str = "mean", ignore_index: int = -100, label_smoothing: float = 0.0,
    logit_scale: float = 1.0, softcap: float | None = None, z_loss: float = 0.0,
) -> Call:  # fmt: skip
    return linear_cross_entropy.bind(**locals())


def _linear_log_probs(
    input: Any, linear_weight: Any, target: Any, linear_bias: Any = None, ignore_index: int = -100,
    logit_scale: float = 1.0, softcap: float | None = None, **view: str,
) -> Call:  # fmt: skip
    arrays = input, linear_weight, target, linear_bias
    return linear_log_probs.bind(*arrays, ignore_index, logit_scale, softcap)


def _linear_distillation(
    student_input: Any, student_weight: Any, teacher_input: Any, teacher_weight: Any,
    student_bias: Any = None, teacher_bias: Any = None, divergence: str = "forward_kl",
    temperature: float = 1.0, mask: Any = None, reduction: str = "mean",
) -> Call:  # fmt: skip
    student = student_input, student_weight, student_bias
    teacher = teacher_input, teacher_weight, teacher_bias
    return linear_distillation.bind(student, teacher, mask, divergence, temperature, reduction)


_PAIR, _LOGITS = ("input", "target"), ("student_logits", "teacher_logits")
_FOCAL = dataclasses.replace(calls.OP, arrays=(*_PAIR, *calls.OP.arrays[2:]))
_HEAD = ("input", "linear_weight", "target"), ("input", "linear_weight", "linear_bias")
_HEADS = linear_distillation.STUDENT[:2] + linear_distillation.TEACHER[:2]
DEFINITIONS = {
    operator.__name__: Definition(inspect.unwrap(operator), make, leading, required)
    for operator, make, leading, required in (
        (dloss.binary_cross_entropy_with_logits, cases.bce, _PAIR, ("input",)),
        (dloss.cross_entropy, cases.cross_entropy, _PAIR, ("input",)),
        (dloss.nll_loss, cases.nll, _PAIR, ("input",)),
        (dloss.kl_div, cases.kl_div, _PAIR, _PAIR),
        (dloss.hsigmoid_loss, cases.hsigmoid, (*_PAIR, "weight"), ("input", "weight", "bias")),
        (dloss.dropout, cases.dropout, ("input",), ("input",)),
        (dloss.distillation_loss, cases.distillation, _LOGITS, _LOGITS[:1]),
        (dloss.ctc_loss, cases.ctc, lattice.CTC.arrays[:4], ("log_probs",)),
    )
} | {
    "sigmoid_focal_loss": Definition(_focal, cases.focal, _PAIR, ("input",)),
    "linear_cross_entropy": Definition(_linear_cross_entropy, cases.linear_cross_entropy, *_HEAD),
    "linear_log_probs": Definition(_linear_log_probs, cases.linear_log_probs, *_HEAD),
    "linear_distillation_loss": Definition(
        _linear_distillation, cases.linear_distillation, _HEADS, linear_distillation.STUDENT
    ),
}
_SHORT = {"bce": "binary_cross_entropy_with_logits", "hsigmoid": "hsigmoid_loss"}


def named(like: str) -> tuple[str, Definition]:
    name = _SHORT.get(like, like)
    if name not in DEFINITIONS:
        raise UsageError(f"like must be one of {', '.join(DEFINITIONS)}; got {like!r}")
    return name, DEFINITIONS[name]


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
        for name, G in zip(op.arrays, gradients, strict=True):
            if G is not None:
                results[name] = G.to_dense() if isinstance(G, SparseRows) else G
    return {name: np.asarray(a, float).ravel() for name, a in results.items()}


def _bound(definition: Definition, arguments: dict[str, Any]) -> tuple[Call, str]:
    view = arguments.get("reduction", "")
    call = definition.call(arguments | {"reduction": "none"} if view == ROW_SUMS else arguments)
    if call.op.check_indices:
        call.op.check_indices(np, *call.arrays, call.options)
    if call.op.linear:  # Dropout: the function under test draws its own mask.
        call = call._replace(arrays=(call.arrays[0], None))
    return call, view


def true_value(definition: Definition, arguments: dict[str, Any]) -> np.ndarray:
    call, view = _bound(definition, arguments)
    return _solve(call, list(call.arrays), None, view, 1.0)["value"]


def _true_results(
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
        size = np.maximum(np.abs(finite(a)), 1 if name in _SCORES else 0)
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


def _bounds(p: Precision, true: Truth, usual: float, matmul: bool) -> tuple[np.ndarray, ...]:
    """The error that dloss's contract allows, and the error of a plain computation.

    The latter subtracts terms of the `usual` size, and may do so in float32. No more is asked
    of an operator with a `matmul`.
    """
    double = p.name == "float64"
    tight = (1e-12 if double else 1e-5) * true.scale + 1e3 * (p if double else _SINGLE).tiny
    if p.half:
        tight = tight + p.eps * (np.maximum(np.abs(true.value), p.tiny) / 2)
    rounding = 2 * p.eps if p.half else 16 * _SINGLE.eps
    loose = tight + 1e-5 * true.scale + rounding * (true.scale + usual)
    return loose if matmul else tight, loose


def _mask_of(point: Point, arguments: dict[str, Any]) -> Any:
    """The elements that a dropout kept. None of its inputs is 0."""
    if not arguments.get("training"):
        return 1.0
    kept = point.run.out.reshape(point.values[0].shape) != 0
    return kept if 0 < arguments["p"] < 1 else 1.0 - arguments["p"]


class Comparison:
    """Compares a call with the definition, and tells a wrong result from an inexact one."""

    def __init__(self, definition: Definition, arguments: dict[str, Any], ours: list[str]) -> None:
        """`ours` has the operator's name for each of the function's arrays."""
        self.definition, self.arguments, self.ours = definition, arguments, ours
        self.usual: dict[int | None, float] = {}  # kept while an input is cut down
        self.error = 0.0  # the largest in any element so far, relative to the size of its terms

    def faults(self, point: Point) -> Iterator[Fault]:
        arguments = self.arguments | dict(zip(self.ours, point.values, strict=True))
        count = true_value(self.definition, arguments).size
        if count != point.out.size:
            why = f"The function returns {point.out.size} numbers, and the definition {count}."
            yield Fault(point, None, "wrong shape", why)
            return
        mask, wide = _mask_of(point, arguments), point.precision.name == "float64"
        true = _true_results(self.definition, arguments, point.g, mask, wide)
        fault = self._judge(point, None, true["value"]) or _bad_mask(point, mask, arguments)
        if fault:
            yield fault
        if (fault is None or fault.warning) and point.all_finite:
            for slot in point.subject.wrt:
                name = self.ours[slot]
                due = slot in point.subject.offered or name in self.definition.required
                if due and name in true:
                    yield from filter(None, [self._judge(point, slot, true[name])])

    def _judge(self, point: Point, slot: int | None, true: Truth) -> Fault | None:
        p, expected = point.precision, true.value
        got = point.run.out if slot is None else point.gradients[slot]
        flushed = max(1e3 * _SINGLE.tiny, p.tiny)  # The contract lets tiny results be flushed.
        self.error = max(self.error, peak((np.abs(got - expected) - flushed).clip(0) / true.scale))
        gain = 1.0 if slot is None else peak(point.g)
        usual = gain * self.usual.setdefault(slot, peak(expected) / (gain or 1))
        tight, loose = _bounds(p, true, usual, self.definition.matmul)
        allowed = point.subject.tolerance * (np.abs(finite(expected)) + rms(finite(expected)))
        tight, loose = tight + allowed, loose + allowed
        if slot is not None and expected.any():
            name, sharpest = point.subject.slots[slot].name, np.nanmin(loose / np.abs(expected))
            resolution = point.report.resolution
            resolution[name] = min(resolution.get(name, 1.0), float(sharpest))
        if (inexact := mismatch(point, slot, expected, tight)) is None:
            return None
        why = "It is close beside the other entries, but has lost its own digits."
        inexact = replace(inexact, cause="loss of accuracy", message=why, warning=True)
        return mismatch(point, slot, expected, loose) or inexact

    def smallest(self, fault: Fault) -> Fault:
        def retry(smaller: Point, element: int | None) -> Fault | None:
            try:
                found = list(self.faults(smaller))
            except (ValueError, IndexError):  # The operator does not take these shapes.
                return None
            for again in found:
                mild = again.cause == "loss of accuracy"
                if again.slot == fault.slot and mild == (fault.cause == "loss of accuracy"):
                    return again.explained_as(fault)
            return None

        return fault if fault.element is None else findings.smallest(fault, retry)


def _bad_mask(point: Point, mask: Any, arguments: dict[str, Any]) -> Fault | None:
    if not np.ndim(mask):
        return None
    axis, p = arguments.get("axis"), arguments["p"]
    if axis is not None:
        others = tuple(k for k in range(mask.ndim) if k not in np.atleast_1d(axis) % mask.ndim)
        if (mask.any(others) != mask.all(others)).any():
            why = f"The mask should vary along axis {axis} alone."
            return Fault(point, None, "wrong mask", why)
        mask = mask.any(others)
    dropped = 1 - mask.mean()
    if abs(dropped - p) > 6 * (p * (1 - p) / mask.size) ** 0.5 + point.precision.eps:
        why = "The share of dropped elements is off."
        return Fault(point, None, "wrong mask", why, None, p, dropped)
    return None
