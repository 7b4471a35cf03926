"""Time dloss.torch beside its peers on the CPU: python -m benchmarks.cpu [words]"""

import argparse
import json
import multiprocessing
import os
import sys
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

from benchmarks import HAS_PADDLE

THREADS = 2
# glibc keeps what is freed, in one heap of huge pages, so no step meets a fresh page.
_CACHING = {"mmap_max": 0, "trim_threshold": 2**40, "arena_max": 1, "hugetlb": 1}
# A process reads these as it starts, so each setting needs one of its own.
SETTINGS = {
    "as installed": "",
    "caching allocator": ":".join(f"glibc.malloc.{k}={v}" for k, v in _CACHING.items()),
}
HALF = 0.65  # the target for half precision, in times the float32 time
BUILT_IN = 1.15  # the target for a user's focal loss, in times the time of dloss's cross entropy


def _check(steps: dict[str, Any]) -> None:
    """Refuse to time a wrong result."""
    import torch

    for ours, theirs in zip(steps["dloss"](), steps["torch.compile"](), strict=True):
        bound = max(1e-4, 2 * torch.finfo(ours.dtype).eps) * theirs.abs().max().item()
        torch.testing.assert_close(ours, theirs, rtol=0, atol=bound)


def _measure(setting: str, words: Sequence[str], rounds: int) -> list[dict[str, Any]]:
    if HAS_PADDLE:
        import paddle

        paddle.base.core.set_num_threads(THREADS)
    import torch

    from benchmarks import cases, timing
    from dloss.doctor import peak_mib

    torch.set_num_threads(THREADS)
    rows = []
    for case in cases.CASES:
        if words and not any(word in case.name for word in words):
            continue
        torch.manual_seed(0)
        torch.compiler.reset()
        steps = case.steps()
        if case.comparable:
            _check(steps)
        large = sum(result.nbytes for result in steps[cases.OURS]()) > 2**24
        turns = (rounds, timing.LONG_TURN) if large else (2 * rounds - 1,)
        ms = timing.medians(steps, *turns)
        others = cases.OURS, cases.LIMIT, cases.BUILT_IN
        peers = {name: t for name, t in ms.items() if name not in others}
        peer = case.against or min(peers, key=peers.__getitem__)
        row = {
            "case": case.name,
            "setting": setting,
            "ms": ms,
            "peak_mib": {name: peak_mib(step) for name, step in steps.items()},
            "peer": peer,
            "speedup": ms[peer] / ms[cases.OURS],
            "target": case.targets[list(SETTINGS).index(setting)],
            "over_limit": ms[cases.OURS] / ms[cases.LIMIT],
            "most": case.most,
        }
        _show(row, rows)
        rows.append(row)
    return rows


def _verdict(target: float | None, met: bool) -> str:
    return f" (target {target}, {'met' if met else 'MISSED'})" if target else ""


def _show(row: dict[str, Any], earlier: Sequence[dict[str, Any]]) -> None:
    speedup, over, most = row["speedup"], row["over_limit"], row["most"]
    parts = [
        f"{speedup:.2f}× {row['peer']}{_verdict(row['target'], speedup >= row['target'])}",
        f"{over:.2f}× the limit{_verdict(most, over <= (most or 0))}",
    ]
    if built_in := row["ms"].get("cross entropy"):
        part = row["ms"]["dloss"] / built_in
        parts.append(f"{part:.2f}× dloss's cross entropy{_verdict(BUILT_IN, part <= BUILT_IN)}")
    for wide in earlier:
        if row["case"].endswith("float16") and row["case"].startswith(wide["case"] + " "):
            part = row["ms"]["dloss"] / wide["ms"]["dloss"]
            parts.append(f"{part:.2f} of float32's time{_verdict(HALF, part <= HALF)}")
    print(f"{row['case']}: {', '.join(parts)}")
    for name, ms in row["ms"].items():
        peak = "" if row["peak_mib"][name] is None else f"{row['peak_mib'][name]:8.0f} MiB"
        print(f"    {name:14}{ms:10.3f} ms{ms / row['ms']['dloss']:8.2f}×{peak}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help="run only cases with one of these in their name")
    parser.add_argument("--setting", choices=SETTINGS, help="run only this one")
    parser.add_argument("--rounds", type=int, default=5, help="turns for each large case")
    parser.add_argument("--json", type=Path, help="also write the results here")
    args = parser.parse_args()
    if hasattr(os, "sched_setaffinity"):  # JAX takes every core that it can see.
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:THREADS])
    rows = []
    for setting in [args.setting] if args.setting else SETTINGS:
        print(f"\n== {setting}: forward plus backward on {THREADS} threads ==", flush=True)
        os.environ["GLIBC_TUNABLES"] = SETTINGS[setting]
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            rows += process.submit(_measure, setting, args.words, args.rounds).result()
    if not rows:
        sys.exit(f"no case has any of {args.words} in its name")
    if args.json:
        args.json.write_text(json.dumps(rows, indent=1))


if __name__ == "__main__":
    main()
