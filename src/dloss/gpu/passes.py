"""Run an operator's pass by its kernels, which are checked the first time that they run on a card.

A loss with a kernel that fails is computed by its formula from then on, in both passes: a backward
kernel could not use what the formula has saved.
"""

import contextlib
import functools
import hashlib
import os
import warnings
from collections.abc import Callable
from typing import Any

import torch
import triton

from dloss.core import engines, usage
from dloss.core.backends import choice
from dloss.core.operator import Arrays, Call, Framework, SparseRows
from dloss.cpu import cache
from dloss.extras import version
from dloss.gpu import trial
from dloss.gpu.launch import INTERPRETED, is_capturing
from dloss.gpu.recording import Queue, recorded
from dloss.gpu.trial import Case

_passed: set[str] = set()
_failed: dict[Any, str] = {}  # by `_loss`, the reason
_named: dict[Any, bool] = {}  # by `_loss`, whether its last forward pass demanded the kernels


def _loss(call: Call) -> Any:
    op, arrays, options = call
    text = options.spec(arrays).text if hasattr(options, "spec") else getattr(options, "text", None)
    dtypes = [None if a is None else a.dtype for a in arrays]
    return op.name, text(arrays) if callable(text) else text, arrays[0].device, *dtypes


@functools.cache
def _setting(device: torch.device) -> str:
    card = "Triton's interpreter" if INTERPRETED or device.type != "cuda" else None
    runtime = f"ROCm {torch.version.hip}" if torch.version.hip else f"CUDA {torch.version.cuda}"
    return (
        f"{card or torch.cuda.get_device_name(device)}, {runtime}, torch {torch.__version__}, "
        f"Triton {triton.__version__}, dloss {version('dloss')}"
    )


def _check(framework: Framework, case: Case, queue: Queue) -> None:
    """Raise unless these kernels have passed, in this process or in an earlier one."""
    device, source = case.call.arrays[0].device, cache.digest(case.call.op.gpu.__name__)
    known = source, _setting(device), sorted(map(repr, queue.kernels)), queue.alignments
    name = hashlib.sha256(repr(known).encode()).hexdigest()
    path = cache.directory() / f"{name}.passed"
    if name not in _passed and not (source and os.path.exists(path)):
        if is_capturing(device):
            raise RuntimeError("a CUDA graph is being captured; run the step once before that")
        with framework.unobserved(device), usage.uncounted():
            trial.check(framework, case, queue.kernels)
        with contextlib.suppress(OSError):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.touch()
    _passed.add(name)


def _is_trusted(framework: Framework, case: Case, queue: Queue) -> bool:
    call, x = case.call, case.call.arrays[0]
    loss = _loss(call)
    if case.g is None:
        _named[loss] = choice.name == "triton"
    is_new = loss not in _failed
    is_due = x.numel() and not x.is_meta and os.environ.get("DLOSS_CHECK_KERNELS") != "0"
    if is_new and is_due and not queue.is_checked:
        try:
            _check(framework, case, queue)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # Triton's compiler and the driver have their own kinds.
            layouts = [(a.dtype, tuple(a.shape), a.stride()) for a in call.arrays if a is not None]
            _failed[loss] = (
                f"dloss's {'forward' if case.g is None else 'backward'} kernel for "
                f"{usage.name_of(call)} failed its first check: {type(error).__name__}: {error}\n"
                f"setting: {_setting(x.device)}\narrays: {layouts}\noptions: {call.options}"
            )
    queue.is_checked = loss not in _failed
    if not queue.is_checked and (_named.get(loss) or case.is_partial()):
        raise RuntimeError(_failed[loss])
    if not queue.is_checked and is_new:
        advice = "That loss now runs in PyTorch's operations, more slowly. Please report this."
        warnings.warn(f"{_failed[loss]}\n{advice}", RuntimeWarning, stacklevel=2)
    return queue.is_checked


def _by_formula(framework: Framework, case: Case) -> None:
    value, *saved = engines.forward(framework, case.call, "formula")
    if case.g is None:
        case.results[0].copy_(value)
        return
    wanted = [a is not None for a in case.gradients]
    found = engines.backward(framework, case.call, "formula", saved, case.g, wanted)
    for out, gradient in zip(case.gradients, found, strict=True):
        if isinstance(out, SparseRows):
            out.rows, out.values = gradient.rows, gradient.values
        elif out is not None:
            out.copy_(gradient)


def _run(framework: Framework, plan: Callable[..., None], case: Case) -> Queue | None:
    """Return its queue, which can run on other tensors of the same layouts and alignment."""
    queue, tensors = recorded(plan, case.arguments())
    if (_failed or not queue.is_checked) and not _is_trusted(framework, case, queue):
        _by_formula(framework, case)
        return None
    queue.run(tensors, tensors[0].device)
    return queue


def forward_pass(plan: Callable[[Arrays, Arrays, Any], None]) -> Callable[..., Queue | None]:
    """An operator's `gpu.forward`, from its `plan(arrays, results, options)` on Buffers."""

    @functools.wraps(plan)
    def run(framework: Framework, call: Call, results: Arrays) -> Queue | None:
        return _run(framework, plan, Case(call, results))

    return run


def backward_pass(plan: Callable[..., None]) -> Callable[..., Queue | None]:
    """Its `gpu.backward`, from its `plan(g, arrays, saved, gradients, options)`."""

    @functools.wraps(plan)
    def run(framework: Framework, call: Call, g: Any, saved: Arrays, gradients: Arrays) -> Any:
        return _run(framework, plan, Case(call, (None, *saved), g, gradients))

    return run
