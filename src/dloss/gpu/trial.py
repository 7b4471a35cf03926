"""Compare a pass's kernels with the formula, on a small case that takes the same compiled code.

The small case has the real one's dtypes, options and order of axes. Its sizes and strides keep
their remainders by 16, which Triton compiles for, and shrink while the same kernels are launched.
An operator's `gpu.py` may have `resized(call, shapes)`, for options and shapes that must follow,
and `fill_indices(call, draw)`, for integers that must be valid.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dloss.core import engines
from dloss.core.operator import Arrays, Call, Framework, SparseRows, replaced
from dloss.gpu.recording import Queue, planned

_MULTIPLE = 16
_STEPS = sorted({0} | {k << i for k in (1, 3) for i in range(24)})  # multiples that a size tries
_MOST_ELEMENTS = 2**24  # If only a larger case has the same kernels, a similar one is checked.
_TOLERANCE = 5e-4  # beyond rounding: of an element's size, and of the mean size


class Case(NamedTuple):
    """A forward pass, or with `g` a backward pass. That has no value among its `results`."""

    call: Call
    results: Arrays
    g: Any = None
    gradients: Arrays = ()

    def arguments(self) -> tuple[Any, ...]:
        _, arrays, options = self.call
        if self.g is None:
            return arrays, self.results, options
        return self.g, arrays, self.results[1:], self.gradients, options

    def plan(self) -> Callable[..., None]:
        return getattr(self.call.op.gpu, "forward" if self.g is None else "backward").__wrapped__

    def map(self, function: Callable[[Tensor], Tensor]) -> "Case":
        def each(arrays: Arrays) -> Any:
            return tuple([function(a) if isinstance(a, Tensor) else a for a in arrays])

        call = self.call._replace(arrays=each(self.call.arrays))
        return Case(call, each(self.results), each([self.g])[0], each(self.gradients))

    def is_partial(self) -> bool:
        """Whether it is a shard's part of a loss, which has no formula."""
        return getattr(getattr(self.call.options, "described", None), "exchanged", None) is not None


def _like(a: Any, shape: Sequence[int]) -> Any:
    """On the meta device, with the order, gaps and alignment that `a` has."""
    if not isinstance(a, Tensor):
        return a and SparseRows(tuple(shape))
    strides, dense, own = [0] * a.ndim, 1, 1
    for axis in sorted(range(a.ndim), key=a.stride().__getitem__):
        if step := a.stride(axis):
            strides[axis] = own + (step != dense) * ((step - own - 1) % _MULTIPLE + 1)
            if a.shape[axis] > 1:
                dense, own = step * a.shape[axis], strides[axis] * shape[axis]
    start = a.data_ptr() % _MULTIPLE // a.itemsize
    memory = torch.empty(start + own, dtype=a.dtype, device="meta")
    return memory.as_strided(shape, strides, start)


def _resized(case: Case, sizes: dict[int, int]) -> Case | None:
    def mapped(arrays: Arrays) -> list[Any]:
        return [None if a is None else [sizes.get(n, n) for n in a.shape] for a in arrays]

    op, arrays, options = case.call
    hook = getattr(op.gpu, "resized", lambda call, shapes: (shapes, options))
    if not (found := hook(case.call, mapped(arrays))):
        return None
    shapes, options = found
    call = Call(op, tuple(map(_like, arrays, shapes)), options)
    own = [result.shape for result in op.results(call.arrays, options)]
    own = [own[0], *mapped(case.results[1:])] if case.is_partial() else own
    results, gradients = map(_like, case.results, own), map(_like, case.gradients, shapes)
    return Case(call, tuple(results), _like(case.g, own[0]), tuple(gradients))


def _elements(case: Case) -> int:
    return max(a.numel() for a in (*case.call.arrays, *case.results) if a is not None)


def _smallest(case: Case, kernels: set[Any]) -> Case:
    sizes = {n: n for a in case.call.arrays if a is not None for n in a.shape}
    best: Any = _resized(case, sizes)
    for must_match in True, True, False:
        for n in sorted(sizes, reverse=True):
            smaller = [m for k in _STEPS if 2 <= (m := n % _MULTIPLE + k * _MULTIPLE) < sizes[n]]
            for m in smaller if must_match or _elements(best) > _MOST_ELEMENTS else ():
                small = _resized(case, sizes | {n: m})
                if small and (not must_match or kernels <= _queue(small).kernels):
                    best, sizes[n] = small, m
                    break
    return best


def _queue(case: Case) -> Queue:
    return planned(case.plan(), case.arguments())


def _whole(a: Tensor) -> Tensor:
    """All of its memory."""
    return a.as_strided((a.untyped_storage().nbytes() // a.itemsize,), (1,), 0)


def _copy(a: Tensor, device: Any) -> Tensor:
    return _whole(a).to(device, copy=True).as_strided(a.shape, a.stride(), a.storage_offset())


def _filled(case: Case, real: Case, spread: float | None) -> Case:
    """Floats lie between 0 and 1, or in the first array up to `spread` beyond. With None, and in
    an array with no axes, they are the real call's. The outputs are random, so that a kernel which
    writes nothing cannot pass."""
    generator = torch.Generator().manual_seed(0)

    def draw(a: Tensor, low: float, high: float) -> Tensor:
        values = torch.rand(_whole(a).shape, generator=generator, dtype=torch.float64)
        values = low + (high - low) * values
        _whole(a).copy_(values if a.is_floating_point() else values.floor())
        return a

    def new(like: Tensor) -> Tensor:
        a = torch.empty_like(_whole(like), device="cpu")
        a = a.as_strided(like.shape, like.stride(), like.storage_offset())
        return draw(a, 0.05, 0.95 if a.is_floating_point() else 2)

    case = case.map(new)
    draw(case.call.arrays[0], 0.05 - (spread or 0), 0.95 + (spread or 0))
    for a, own in zip(case.call.arrays, real.call.arrays, strict=True):
        if a is not None and (not a.ndim or (spread is None and a.is_floating_point())):
            corner = tuple(
                slice(n if step else 1) for n, step in zip(a.shape, a.stride(), strict=True)
            )
            a[corner] = own[corner].cpu()
    getattr(case.call.op.gpu, "fill_indices", lambda *_: None)(case.call, draw)
    return case


def _by_formula(framework: Framework, case: Case, dtype: str) -> list[Tensor]:
    """The value, and then any gradients."""
    wide = case.map(lambda a: a.to(getattr(torch, dtype)) if a.is_floating_point() else a)
    call = wide.call._replace(options=replaced(wide.call.options, dtype=dtype))
    value, *saved = engines.forward(framework, call, "formula")
    if case.g is None:
        return [value]
    wanted = [a is not None for a in case.gradients]
    return _dense([value, *engines.backward(framework, call, "formula", saved, wide.g, wanted)])


def _by_cpu_kernels(framework: Framework, case: Case) -> list[Any]:
    case, kernels = case.map(functools.partial(_copy, device="cpu")), case.call.op.cpu
    (kernels.forward if case.g is None else kernels.backward)(framework, *case.arguments())
    return _dense([*case.results, *case.gradients])


def _dense(arrays: Arrays) -> list[Tensor]:
    """Those that are present, on the CPU."""

    def dense(a: Any) -> Tensor:
        is_sparse = isinstance(a, SparseRows)
        return a.values.new_zeros(a.shape).index_copy_(0, a.rows, a.values) if is_sparse else a

    return [dense(a).cpu() for a in arrays if a is not None]


def _difference(got: Tensor, want: Tensor, tolerance: float, floor: float) -> str | None:
    """At a kink, a rounding may choose the other side. So one element in 1,000 may be far off."""
    info, want = torch.finfo(got.dtype), want.double()
    is_equal = (got == want.to(got.dtype)) | (got.isnan() & want.isnan())
    gap = (got - want).abs().nan_to_num(math.inf, math.inf).masked_fill(is_equal, 0)
    gap, size = (gap - info.tiny * info.eps - floor).clamp(min=0), want.abs().nan_to_num(0, 0)
    outliers = (gap > (info.eps / 2 + tolerance) * size + tolerance * size.mean()).sum()
    if outliers <= got.numel() // 1000 and gap.norm() <= 0.02 * size.norm():
        return None
    worst = gap.argmax()
    return (
        f"{outliers} of {got.numel()} results differ from the formula's, such as "
        f"{got.flatten()[worst]:.7g} for {want.flatten()[worst]:.7g}"
    )


def _first_difference(case: Case, found: Arrays, wanted: Arrays, tolerance: float) -> str | None:
    """`wanted` may begin with a value that was not found. A gradient that is a sum may cancel to
    0, so it is allowed the rounding of terms that are as large as that value's."""
    x, terms = case.call.arrays[0], 1 + float(wanted[0].abs().nan_to_num(0, 0).sum())
    for got, want in zip(found, wanted[-len(found) :], strict=True):
        is_sum = case.g is not None and 0 < got.numel() < x.numel()
        if said := _difference(got, want, tolerance, 1e-5 * terms / got.numel() if is_sum else 0):
            return said
    return None


def _with_reference(framework: Framework, small: Case, real: Case) -> tuple[Case, Arrays]:
    """The case with values, and its true results. A user's loss may be undefined or unstable on
    some values, which float32's formula shows. If it is so on all, there are no results."""
    if real.is_partial():
        return (case := _filled(small, real, 3)), _by_cpu_kernels(framework, case)
    for spread in 3, 0, None:
        case = _filled(small, real, spread)
        narrow, wide = (_by_formula(framework, case, dtype) for dtype in ("float32", "float64"))
        is_finite = all(a.isfinite().all() for a in wide)
        if is_finite and not _first_difference(case, narrow, wide, _TOLERANCE / 10):
            return case, wide
    return case, ()


def _launch(case: Case, device: torch.device) -> None:
    _queue(case).run_on(case.arguments(), device)


def check(framework: Framework, real: Case, kernels: set[Any]) -> None:
    """Raise unless the kernels run on the small case, and their results are right."""
    case, wanted = _with_reference(framework, _smallest(real, kernels), real)
    device = real.call.arrays[0].device
    case = case.map(functools.partial(_copy, device=device))
    if case.g is not None and not real.is_partial():
        value = framework.new_value(case.call)
        _launch(Case(case.call, (value, *case.results[1:])), device)
    _launch(case, device)
    found = case.results[:1] if case.g is None else case.gradients
    found = _dense((*case.results, *case.gradients) if real.is_partial() else found)
    if wanted and (said := _first_difference(case, found, wanted, _TOLERANCE)):
        raise AssertionError(said)
