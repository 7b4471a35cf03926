"""Look for cliffs: every option at many sizes, beside torch eager. python -m benchmarks.sweep"""

import argparse
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import dloss.torch as L
from benchmarks import timing
from benchmarks.steps import torch_step

SHAPES = [
    (8, 2), (32, 10), (101, 33), (5003, 2), (1009, 10), (601, 17), (101, 101), (3, 3371),
    (2003, 17), (67, 1001), (50021, 3), (4001, 65), (2, 131101), (1021, 1021), (257, 16411),
]  # fmt: skip
LARGE = 10_000  # elements, above which no case should be slower than torch eager


def _variants(rows: int, classes: int) -> dict[str, tuple[Any, ...]]:
    """Each is a function's name, its tensors and its options."""
    x, labels = 3 * torch.randn(rows, classes), torch.randint(classes, (rows,))
    t, w = torch.randn(rows, classes).softmax(1), torch.rand(classes) + 0.5
    bce, kl = "binary_cross_entropy_with_logits", {"reduction": "batchmean"}
    return {
        "BCE": (bce, [x, t], {}),
        "BCE, weights": (bce, [x, t], {"weight": w, "pos_weight": w}),
        "BCE, bfloat16": (bce, [x.bfloat16(), t.bfloat16()], {}),
        "BCE, underflow": (bce, [x - 85, 0 * t], {}),
        "cross entropy": ("cross_entropy", [x, labels], {}),
        "cross entropy, weights": ("cross_entropy", [x, labels, w], {}),
        "cross entropy, smoothing": ("cross_entropy", [x, labels], {"label_smoothing": 0.1}),
        "cross entropy, soft targets": ("cross_entropy", [x, t], {}),
        "cross entropy, bfloat16": ("cross_entropy", [x.bfloat16(), labels], {}),
        "cross entropy, float16": ("cross_entropy", [x.half(), labels], {}),
        "cross entropy, float64": ("cross_entropy", [x.double(), labels], {}),
        "cross entropy, underflow": ("cross_entropy", [10 * x, labels], {}),
        "NLL": ("nll_loss", [x, labels], {}),
        "KL": ("kl_div", [x, t], kl),
        "KL, log target": ("kl_div", [x, t.log()], kl | {"log_target": True}),
        "KL, float16": ("kl_div", [x.half(), t.half()], kl),
        "dropout": ("dropout", [x], {"p": 0.1}),
        "dropout, bfloat16": ("dropout", [x.bfloat16()], {"p": 0.1}),
    }


def _speedup(name: str, tensors: list[Tensor], options: dict[str, Any]) -> float:
    x, *rest = tensors
    upstream = torch.randn_like(x) if name == "dropout" else None

    def step(function: Callable[..., Tensor]) -> timing.Step:
        leaf = x.detach().requires_grad_()
        return torch_step(lambda x: function(x, *rest, **options), leaf, upstream=upstream)

    steps = {"dloss": step(getattr(L, name)), "torch": step(getattr(F, name))}
    ms = timing.medians(steps, rounds=7, turn=0.004)
    return ms["torch"] / ms["dloss"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help="run only cases with one of these in their name")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--json", type=Path, help="also write the results here")
    args = parser.parse_args()
    torch.set_num_threads(args.threads)
    torch.manual_seed(0)
    table: dict[str, list[float]] = {}
    for shape in SHAPES:
        for name, variant in _variants(*shape).items():
            if not args.words or any(word in name for word in args.words):
                table.setdefault(name, []).append(round(_speedup(*variant), 2))
    print(f"Times torch eager's speed, forward plus backward, on {args.threads} threads")
    for axis, title in enumerate(["rows", "columns"]):
        print(f"{title:>28}", *(f"{shape[axis]:6}" for shape in SHAPES))
    large = []
    for name, speedups in table.items():
        print(f"{name:28}", *(f"{speedup:6.2f}" for speedup in speedups))
        large += [s for s, (n, c) in zip(speedups, SHAPES, strict=True) if n * c > LARGE]
    slower = sum(speedup < 1 for speedup in large)
    verdict = "MISSED" if slower else "met"
    print(f"Above {LARGE:,} elements, {slower} of {len(large)} are slower (target 0, {verdict})")
    if args.json:
        args.json.write_text(json.dumps({"shapes": SHAPES, "speedups": table}))


if __name__ == "__main__":
    main()
