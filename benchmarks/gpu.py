"""Check and time dloss.torch beside its peers on a GPU: python -m benchmarks.gpu [words]"""

import argparse
import json
import math
import multiprocessing
import os
import sys
import time
import traceback
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import torch
import triton
from torch import Tensor

import dloss
from benchmarks import timing
from benchmarks.gpu_cases import CASES, Case, P, Work

OURS, EAGER = "dloss", "torch eager"
MATMULS = "three matmuls"
_QUEUED_S = 0.05  # of steps between waits for the GPU, so that launching overlaps running
_CASE_BYTES = 12 * 2**30  # about what a large case holds while it compiles


def _step(function: Callable[..., Tensor], tensors: Sequence[Tensor], g: Tensor | None) -> Any:
    """`backward` would copy a gradient that shares memory with its input, as Liger's does."""
    leaves = [a for a in tensors if a.requires_grad]

    def step() -> tuple[Tensor, ...]:
        value = function(*tensors)
        return value.detach(), *torch.autograd.grad(value, leaves, g)

    return step


def _copies(tensors: Sequence[Tensor], dtype: torch.dtype | None = None) -> list[Tensor]:
    return [
        a.detach().to(dtype if a.is_floating_point() else None, copy=True).requires_grad_(wanted)
        for a, wanted in ((a, a.requires_grad) for a in tensors)
    ]


def _check(work: Work) -> None:
    """Refuse to time a wrong result. The reference is PyTorch's, from float32 copies."""
    got = _step(work.ours, work.tensors, work.upstream)()
    if work.upstream is None:
        wanted = _step(work.theirs, _copies(work.tensors, torch.float32), None)()
    else:  # Dropout has a mask of its own, which both passes must share.
        kept = (got[0] != 0) | (got[1] != 0)
        dropped = 1 - kept.sum().item() / kept.numel()
        if abs(dropped - P) > 1e-4 + 2 / math.sqrt(kept.numel()):
            raise AssertionError(f"dropout dropped {dropped:.4f} of its input, not {P}")
        wanted = [a.detach().float() * kept / (1 - P) for a in (*work.tensors, work.upstream)]
    for ours, theirs in zip(got, wanted, strict=True):
        if work.matmuls or work.has_long_sums:  # Single elements may lose every digit.
            error = ((ours - theirs).norm() / theirs.norm()).item()
            if not error < 1e-2:
                raise AssertionError(f"a result is not close: it errs by {error:.1e} of its norm")
            continue
        rtol, largest = max(1e-4, torch.finfo(ours.dtype).eps), theirs.abs().max().item()
        atol = (1e-5 if ours.dtype == torch.float32 else 1e-6) * largest
        for pair in zip(*(a.flatten().split(2**27) for a in (ours, theirs)), strict=True):
            torch.testing.assert_close(*pair, rtol=rtol, atol=atol, check_dtype=False)


def _times(steps: dict[str, timing.Step], tiny: bool) -> dict[str, float]:
    def queued(step: timing.Step, count: int) -> float:
        begun = time.perf_counter()
        for _ in range(count):
            step()
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        return time.perf_counter() - begun

    counts = dict.fromkeys(steps, 1)
    for name, step in {} if tiny else steps.items():
        counts[name] = math.ceil(_QUEUED_S / min(queued(step, 1) for _ in range(3)))
    batches = {name: partial(queued, step, counts[name]) for name, step in steps.items()}
    times = timing.medians(batches, 1, 1e-3) if tiny else timing.medians(batches, 5)
    return {name: ms / counts[name] for name, ms in times.items()}


def _peak_mib(step: timing.Step) -> float | None:
    """How far one step raises the memory allocated on the GPU."""
    if not torch.cuda.is_available():
        return None
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    step()
    return (torch.cuda.max_memory_allocated() - before) / 2**20


def _copy_bandwidth(tiny: bool) -> float:
    """Bytes read plus bytes written, each millisecond."""
    source, destination = torch.randn(2, 2**10 if tiny else 2**29)
    return 2 * source.nbytes / _times({"copy": lambda: destination.copy_(source)}, tiny)["copy"]


def _work(case: Case, tiny: bool) -> Work:
    torch.manual_seed(0)
    torch.compiler.reset()
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        return case.make(*(case.tiny if tiny else case.sizes))


def _steps(work: Work) -> dict[str, timing.Step]:
    backend = "inductor" if torch.cuda.is_available() else "aot_eager"
    compiled = torch.compile(lambda *a: work.theirs(*a), backend=backend, dynamic=False)
    functions = {OURS: work.ours, EAGER: work.theirs, "torch.compile": compiled}
    steps = {name: _step(f, work.tensors, work.upstream) for name, f in functions.items()}
    for name, function in work.others.items():  # Liger overwrites its logits.
        step = _step(function, _copies(work.tensors), None)
        try:
            step()
            steps[name] = step
        except Exception as error:  # Its releases differ in their options.
            print(f"{name} is left out: {error!r}")
    return steps


def _compile(case: Case, tiny: bool) -> None:
    """Leave the case's kernels, and its peers', in their caches on disk."""
    with dloss.backend("triton"):
        steps = _steps(_work(case, tiny))
        del steps[EAGER]
        while steps:
            steps.popitem()[1]()
    torch.compiler.reset()  # It holds on to tensors.
    torch.cuda.empty_cache()
    print(f"compiled {case.name}", flush=True)


def _compile_in_parallel(cases: Sequence[Case], tiny: bool) -> None:
    room = 1 if tiny else torch.cuda.mem_get_info()[0] // _CASE_BYTES
    workers = max(1, min(room, os.cpu_count() or 1))
    with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn")) as pool:
        jobs = {case.name: pool.submit(_compile, case, tiny) for case in cases}
    for name, job in jobs.items():
        if job.exception():  # Timing the case will try again, alone.
            print(f"{name} did not compile: {job.exception()!r}")


def _measure(case: Case, card: str, bandwidth: float, tiny: bool) -> dict[str, Any]:
    work, sizes = _work(case, tiny), case.tiny if tiny else case.sizes
    _check(work)
    steps = _steps(work)
    ms = _times(steps | ({MATMULS: work.matmuls} if work.matmuls else {}), tiny)
    peer = min(list(steps)[1:], key=ms.__getitem__)
    targets: dict[str, Any] = {f"times the speed of {peer}": (ms[peer] / ms[OURS], case.over_peers)}
    if work.moved:
        targets["of the copy bandwidth"] = work.moved / ms[OURS] / bandwidth, case.bandwidth
    for name, most in case.most_ms.items():
        if name in card:
            targets[f"times the speed that {most} ms needs"] = most / ms[OURS], 1
    if case.over_eager:
        targets[f"times the speed of {EAGER}"] = ms[EAGER] / ms[OURS], case.over_eager
    peaks = {name: _peak_mib(step) for name, step in steps.items()}
    return {"case": case.name, "sizes": sizes, "ms": ms, "peak_mib": peaks, "targets": targets}


def _show(row: dict[str, Any], judged: bool) -> None:
    print(row["case"], "×".join(map(str, row["sizes"])))
    for name, ms in row["ms"].items():
        peak = row["peak_mib"].get(name)
        print(f"    {name:17}{ms:10.3f} ms" + ("" if peak is None else f"{peak:8.0f} MiB"))
    for what, (figure, target) in row["targets"].items():
        verdict = "not judged" if not judged else "met" if figure >= (target or 0) else "MISSED"
        note = f" (target {target}, {verdict})" if target else ""
        print(f"    {figure:.2f} {what}{note}", flush=True)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("words", nargs="*", help="run only cases with one of these in their name")
    parser.add_argument("--tiny", action="store_true", help="only see that it runs, at tiny sizes")
    parser.add_argument("--json", type=Path, help="also write the results here")
    parser.add_argument("--compile", action="store_true", help="only compile, in parallel")
    args = parser.parse_args(argv)
    cases = [c for c in CASES if not args.words or any(word in c.name for word in args.words)]
    if not cases:
        sys.exit(f"no case has any of {args.words} in its name")
    interpreted = triton.knobs.runtime.interpret
    if not (args.tiny if interpreted else torch.cuda.is_available()):
        sys.exit("this needs a CUDA GPU and no TRITON_INTERPRET, or TRITON_INTERPRET=1 and --tiny")
    if args.compile:
        return _compile_in_parallel(cases, args.tiny)
    card = "Triton's interpreter" if interpreted else torch.cuda.get_device_name()
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        bandwidth = _copy_bandwidth(args.tiny)
    setting = f"{card}, torch {torch.__version__}, Triton {triton.__version__}"
    print(f"{setting}: forward plus backward; a copy moves {bandwidth / 1e6:.0f} GB/s")
    rows, failed = [], {}
    for case in cases:
        try:
            with dloss.backend("triton"):
                rows.append(_measure(case, card, bandwidth, args.tiny))
            _show(rows[-1], judged=not args.tiny)
        except Exception as error:  # Time on a GPU is scarce, so the other cases still run.
            traceback.print_exc()
            failed[case.name] = str(error)
        if args.json:  # after each case, in case the run is cut short
            results = {"setting": setting, "copy_gb_s": bandwidth / 1e6, "cases": rows}
            args.json.write_text(json.dumps(results | {"failed": failed}, indent=1))
    if failed:
        sys.exit("\n".join(f"{name} failed: {why}" for name, why in failed.items()))


if __name__ == "__main__":
    main()
