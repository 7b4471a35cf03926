"""Score the checker beside gradcheck on outside backward passes, each with one mechanical fault.

docs/checker.md says what to install. Liger's kernels run in Triton's interpreter.
"""

import ast
import collections
import functools
import os
import random
import warnings
from collections.abc import Callable
from typing import Any

import torch

from benchmarks.checker import sweep
from benchmarks.checker.mutation import Source
from dloss.testing import check_gradients

os.environ["TRITON_INTERPRET"] = "1"
MOST = 12  # mutants of a function, drawn at random


def _x(*shape: int) -> torch.Tensor:
    return (2 * torch.randn(shape)).requires_grad_()


def _log_p() -> torch.Tensor:
    return _x(2, 6).log_softmax(1).detach()


def _timm(name: str, helper: str) -> tuple[Any, ...]:
    return f"timm/layers/activations_me.py:{name}AutoFn", lambda: [_x(4, 6)], f"{helper}_bwd"


def _liger(name: str, kind: str, arguments: Any, *helpers: str) -> tuple[Any, ...]:
    return f"liger_kernel.ops.{name}:Liger{kind}Function", arguments, *helpers


# The class, its arguments, and the other functions that hold its backward.
OUTSIDE = [
    (
        "transformers.models.bloom.modeling_bloom:GeLUFunction",
        lambda: [_x(4, 6)],
        "bloom_gelu_back",
    ),
    (
        "transformers.models.sew_d.modeling_sew_d:XSoftmax",
        lambda: [_x(4, 6), torch.rand(4, 6) < 0.8, -1],
    ),
    ("transformers.models.sew_d.modeling_sew_d:XDropout", lambda: [_x(4, 6), 0.3]),
    _timm("Swish", "swish"),
    _timm("Mish", "mish"),
    _timm("HardSigmoid", "hard_sigmoid"),
    _timm("HardSwish", "hard_swish"),
    _timm("HardMish", "hard_mish"),
    (
        "peft.tuners.loha.layer:HadaWeight",
        lambda: [_x(4, 2), _x(2, 5), _x(4, 2), _x(2, 5), torch.tensor(0.7)],
    ),
    ("peft.tuners.c3a.utils:BlockCircularConvolution", lambda: [_x(3, 8), _x(3, 2, 4)]),
    (
        "peft.tuners.randlora.layer:UniqueBaseGrad",
        lambda: [_x(3, 1, 5).detach(), _x(3, 2), _x(2, 5)],
    ),
    _liger(
        "softmax",
        "Softmax",
        lambda: [_x(2, 6)],
        "_softmax_backward",
        "_softmax_single_block_backward_kernel",
    ),
    _liger(
        "sparsemax",
        "Sparsemax",
        lambda: [_x(2, 6) / 4, -1],
        "_sparsemax_backward",
        "_sparsemax_backward_kernel",
    ),
    _liger(
        "relu_squared",
        "ReLUSquared",
        lambda: [_x(2, 6)],
        "relu_squared_backward",
        "_relu_squared_backward_kernel",
    ),
    _liger(
        "rms_norm",
        "RMSNorm",
        lambda: [_x(2, 6), _x(6), 1e-6, 0.0, "llama", False],
        "rms_norm_backward",
        "_rms_norm_backward_kernel",
    ),
    _liger(
        "layer_norm",
        "LayerNorm",
        lambda: [_x(2, 6), _x(6), _x(6), 1e-6],
        "layer_norm_backward",
        "_layer_norm_backward_kernel",
    ),
    _liger(
        "kl_div",
        "KLDivLoss",
        lambda: [_log_p().requires_grad_(), _log_p().exp()],
        "kldiv_backward_triton",
        "_kldiv_kernel_backward",
        "_kldiv_kernel_backward_scaled",
    ),
]


def _arguments(make: Callable[[], list[Any]], dtype: torch.dtype = torch.float32) -> list[Any]:
    torch.manual_seed(0)
    return [
        a.detach().to(dtype).requires_grad_(a.requires_grad)
        if torch.is_tensor(a) and a.is_floating_point()
        else a
        for a in make()
    ]


def _gradient(fn: Any, make: Callable[[], list[Any]]) -> torch.Tensor:
    out = fn(*(args := _arguments(make)))
    leaves = [a for a in args if getattr(a, "requires_grad", False)]
    found = torch.autograd.grad(out, leaves, 1.5 * torch.randn_like(out))
    return torch.cat([g.flatten() for g in found])


def _gradcheck(fn: Any, make: Callable[[], list[Any]]) -> bool:
    """In float64, as it asks, and with the generator seeded for each call."""

    def seeded(*args: Any) -> Any:
        torch.manual_seed(0)
        return fn(*[a.clone() if torch.is_tensor(a) else a for a in args])

    try:
        return torch.autograd.gradcheck(seeded, _arguments(make, torch.float64))
    except Exception:
        return False


def _job(source: Source, tree: ast.Module, make: Callable[[], list[Any]]) -> sweep.Row:
    fn, original = source.load(tree).apply, source.load(source.tree).apply
    if tree is not source.tree:
        true = _gradient(original, make)
        try:
            if torch.allclose(_gradient(fn, make), true, 1e-4, 1e-6 * true.abs().max().item()):
                return {"status": "unchanged"}
        except Exception:
            return {"status": "raises"}
    report = check_gradients(fn, *_arguments(make))
    findings = sorted({f"{f.subject}: {f.cause}" for f in report.findings})
    row = {"status": report.status, "findings": findings, "report": str(report)}
    return row | {"gradcheck": _gradcheck(fn, make)}


def jobs() -> sweep.Jobs:
    import triton.language as tl
    from triton.language.extra import libdevice

    libdevice.rsqrt = lambda x: tl.rsqrt(x)  # The interpreter has no libdevice.
    warnings.simplefilter("ignore")
    for target, make, *helpers in OUTSIDE:
        source = Source(target, tuple(helpers))
        mutants = list(source.mutants())
        drawn = random.Random(target).sample(mutants, min(MOST, len(mutants)))
        for name, tree in ("original", source.tree), *drawn:
            yield f"{source.name} {name}", functools.partial(_job, source, tree, make)


def summarize(rows: list[sweep.Row]) -> None:
    """A mutant is found only by a finding that its original lacks."""
    counts: collections.Counter[str] = collections.Counter()
    for row in rows:
        if row["name"].endswith(" original"):
            counts["originals"] += 1
            print(
                row["name"], row["status"], row.get("findings"), "gradcheck:", row.get("gradcheck")
            )
        elif "findings" not in row:
            counts[row["status"]] += 1
        else:
            (original,) = (r for r in rows if r["name"] == row["name"].split()[0] + " original")
            found = bool(set(row["findings"]) - set(original["findings"]))
            counts["found" if found else "missed"] += 1
            if not found:
                print(f"    missed: {row['name']}")
            verdict = "missed" if row["gradcheck"] else "found"
            counts["gradcheck " + (verdict if original["gradcheck"] else "fails the original")] += 1
    print(dict(counts))


if __name__ == "__main__":
    sweep.main(jobs, summarize)
