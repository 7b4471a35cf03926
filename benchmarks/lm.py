"""Time the language-model losses beside their peers: python -m benchmarks.lm [words]"""

import argparse
import math
import os
from collections.abc import Callable, Mapping
from functools import partial

import numpy as np
import threadpoolctl
import torch
import torch.nn.functional as F
from torch import Tensor

import dloss.torch as L
from benchmarks import limit, rows, timing
from benchmarks.timing import Step
from dloss.cpu.target import has_bfloat16, is_x86
from dloss.doctor import peak_mib
from dloss.losses import margin_cross_entropy

THREADS = 2
GPT2 = TOKENS, WIDTH, CLASSES = 2048, 768, 50257  # GPT-2's head
CHUNKS = 256, 512, 1024, 2048  # tried for PyTorch's chunked loss
TURN = 0.5  # seconds: a quick step repeats, as in training, on the pages that it has just freed
OURS = "dloss"


def step(function: Callable[..., Tensor], *args: Tensor) -> Step:
    leaves = [a for a in args if a.requires_grad]
    return lambda: (loss := function(*args), *torch.autograd.grad(loss, leaves))


def random_head(
    tokens: int, width: int, classes: int, **kind: object
) -> tuple[Tensor, Tensor, Tensor]:
    x, w = torch.randn(tokens, width, **kind), torch.randn(classes, width, **kind) / width**0.5
    return (
        x.requires_grad_(),
        w.requires_grad_(),
        torch.randint(classes, (tokens,)),
    )


def check(ours: Step, theirs: Step, tolerance: float) -> None:
    """Refuse to time a wrong result."""
    for a, b in zip(ours(), theirs(), strict=True):
        assert (a.float() - b.float()).norm() <= tolerance * b.float().norm()


def times(title: str, steps: Mapping[str, Step], rounds: int) -> dict[str, float]:
    ms = timing.medians(steps, rounds, TURN)
    print(f"\n{title}")
    for name, time in ms.items():
        print(f"    {name:32}{time:9.1f} ms{time / ms[OURS]:7.2f}×", flush=True)
    return ms


def target(what: str, met: bool) -> None:
    print(f"  {what}: {'met' if met else 'MISSED'}", flush=True)


def _unfused(x: Tensor, w: Tensor, labels: Tensor) -> Tensor:
    return F.cross_entropy(F.linear(x, w), labels)


def _linear_steps(*args: Tensor) -> dict[str, Step]:
    functions = {
        OURS: L.linear_cross_entropy,
        "torch eager": _unfused,
        "torch.compile": torch.compile(_unfused, fullgraph=True, dynamic=False),
    }
    sizes = dict.fromkeys(min(size, len(args[0])) for size in CHUNKS)
    for size in sizes if hasattr(F, "linear_cross_entropy") else ():  # It came with 2.13.
        options = torch.nn.LinearCrossEntropyOptions(batch_chunk_size=size, chunking_method=None)
        functions[f"torch chunked, {size}"] = partial(F.linear_cross_entropy, options=options)
    return {name: step(function, *args) for name, function in functions.items()}


def over_limit(ms: Mapping[str, float], most: float) -> None:
    over = ms[OURS] / max(time for name, time in ms.items() if name.startswith("limit"))
    target(f"{over:.2f}× the limit (target {most})", over <= most)


def linear(
    shape: tuple[int, int, int], most: float, rounds: int, dtype: torch.dtype = torch.float32,
    trained: bool = True, offset: int = 0,
) -> None:  # fmt: skip
    """A weight from a safetensors file may lie at any `offset` in bytes."""
    if dtype == torch.bfloat16 and is_x86() and not has_bfloat16():
        return print("\nbfloat16 is skipped: without instructions for it, a peer takes minutes")
    x, w, labels = random_head(*shape, dtype=dtype)
    if offset:
        memory = bytearray(offset + w.nbytes)
        w = torch.frombuffer(memory, dtype=dtype, offset=offset).view_as(w).copy_(w.detach())
    steps = _linear_steps(x, w.requires_grad_(trained), labels)
    check(steps[OURS], steps["torch eager"], 1e-5 if dtype == torch.float32 else 2e-2)
    limits = {
        "limit: matmuls": limit.matmuls((2 + trained) * math.prod(shape)),
        "limit: the weight's bytes": limit.one_pass(w, trained),
    }
    notes = [dtype, *["frozen"] * (not trained), *["at an odd address"] * bool(offset)]
    title = ", ".join(map(str, ["linear_cross_entropy", "×".join(map(str, shape)), *notes]))
    ms = times(title, steps | limits, rounds)
    over_limit(ms, most)
    speedup = min(ms[name] for name in steps if name != OURS) / ms[OURS]
    target(f"{speedup:.2f}× as fast as the best peer (target 1)", speedup >= 1)


def policy(width: int, rounds: int) -> None:
    """A user's loss, through its `linear`."""
    x, w, action = random_head(TOKENS, width, CLASSES)
    others = action, -torch.rand(TOKENS) - math.log(CLASSES), torch.randn(TOKENS)

    def unfused(x: Tensor, w: Tensor, *others: Tensor) -> Tensor:
        return rows.torch_policy(F.linear(x, w), *others)

    functions = {OURS: rows.policy.linear, "torch eager": unfused}
    functions["torch.compile"] = torch.compile(unfused, fullgraph=True, dynamic=False)
    steps = {name: step(function, x, w, *others) for name, function in functions.items()}
    check(steps[OURS], steps["torch eager"], 1e-4)
    steps["limit: matmuls"] = limit.matmuls(3 * TOKENS * w.numel())
    over_limit(times(f"a policy loss, {TOKENS}×{width}×{CLASSES}", steps, rounds), 1.3)


def arcface(rounds: int) -> None:
    x, w, labels = random_head(256, 512, 100_000)
    x, w = (F.normalize(a.detach()).requires_grad_() for a in (x, w))

    def unfused(x: Tensor, w: Tensor, labels: Tensor) -> Tensor:
        cosines, at = F.linear(x, w), labels[:, None]
        own = torch.cos(cosines.gather(1, at).acos() + 0.5)
        return F.cross_entropy(64 * cosines.scatter(1, at, own), labels)

    functions = {OURS: margin_cross_entropy.linear, "torch eager": unfused}
    functions["torch.compile"] = torch.compile(unfused, fullgraph=True, dynamic=False)
    functions["linear_cross_entropy"] = partial(L.linear_cross_entropy, logit_scale=64.0)
    steps = {name: step(function, x, w, labels) for name, function in functions.items()}
    check(steps[OURS], steps["torch eager"], 1e-4)
    ms = times("ArcFace, 256×512×100,000", steps, rounds)
    over = ms[OURS] / ms["linear_cross_entropy"]
    target(f"{over:.2f}× linear_cross_entropy (target 1.1)", over <= 1.1)


def memory() -> None:
    print(f"\nlinear_cross_entropy's memory beyond inputs and gradients, N×{WIDTH}×{CLASSES}")
    for dtype in torch.float32, torch.bfloat16:
        step(L.linear_cross_entropy, *random_head(256, WIDTH, CLASSES, dtype=dtype))()  # compiles
        for tokens in TOKENS, 10 * TOKENS:
            x, w, labels = random_head(tokens, WIDTH, CLASSES, dtype=dtype)
            peak = peak_mib(step(L.linear_cross_entropy, x, w, labels))
            if peak is not None:
                mib = peak - (x.nbytes + w.nbytes) / 2**20
                target(f"N {tokens}, {dtype}: {mib:.0f} MiB (target 256)", mib <= 256)


def _forward_kl(student: Tensor, teacher: Tensor) -> Tensor:
    log_q, log_p = student.log_softmax(-1), teacher.log_softmax(-1)
    return F.kl_div(log_q, log_p, reduction="batchmean", log_target=True)


def _jensen_shannon(student: Tensor, teacher: Tensor) -> Tensor:
    log_q, log_p = student.log_softmax(-1), teacher.log_softmax(-1)
    log_m = torch.logaddexp(log_q, log_p) - np.log(2)
    return (
        sum(F.kl_div(log_m, a, reduction="batchmean", log_target=True) for a in (log_q, log_p)) / 2
    )


def distillation(rounds: int) -> None:
    teacher, other = (3 * torch.randn(512, CLASSES) for _ in range(2))
    cases = [
        ("forward_kl", _forward_kl, "unrelated", other),
        # A small KL takes a third pass.
        ("forward_kl", _forward_kl, "close", teacher + other / 30),
        ("reverse_kl", lambda student, teacher: _forward_kl(teacher, student), "unrelated", other),
        ("jensen_shannon", _jensen_shannon, "unrelated", other),
    ]
    for divergence, peer, distance, student in cases:
        student.requires_grad_()
        functions = {
            OURS: partial(L.distillation_loss, divergence=divergence),
            "torch eager": peer,
            "torch.compile": torch.compile(peer, fullgraph=True, dynamic=False),
        }
        steps = {name: step(f, student, teacher) for name, f in functions.items()}
        check(steps[OURS], steps["torch.compile"], 1e-3)
        ms = times(
            f"distillation_loss, 512×{CLASSES}, {divergence}, {distance} logits", steps, rounds
        )
        speedup = min(ms[name] for name in steps if name != OURS) / ms[OURS]
        target(f"{speedup:.2f}× as fast as the best peer (target 3)", speedup >= 3)


def main(about: str | None, cases: Mapping[str, Callable[[int], None]]) -> None:
    """Run the cases that the command line chooses. Each is given its rounds."""
    parser = argparse.ArgumentParser(description=about)
    parser.add_argument("words", nargs="*", help="run only cases with one of these in their name")
    parser.add_argument("--rounds", type=int, default=3, help="turns that each rival gets")
    args = parser.parse_args()
    torch.manual_seed(0)
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:THREADS])
    torch.set_num_threads(THREADS)
    chosen = [run for name, run in cases.items() if any(w in name for w in args.words or [""])]
    if not chosen:
        parser.error(f"no case has any of {args.words} in its name; there are {list(cases)}")
    with threadpoolctl.threadpool_limits(THREADS, "blas"):
        for run in chosen:
            run(args.rounds)


if __name__ == "__main__":
    main(
        __doc__,
        {
            "linear float32": partial(linear, GPT2, 1.1),
            "linear bfloat16": partial(linear, GPT2, 0.65, dtype=torch.bfloat16),
            "linear odd address": partial(linear, GPT2, 1.1, offset=2),
            "narrow 64": partial(linear, (TOKENS, 64, 50_000), 1.25),
            "narrow 128": partial(linear, (TOKENS, 128, 100_000), 1.25),
            **{
                f"few {tokens} {kind}": partial(
                    linear, (tokens, *GPT2[1:]), 1.3, trained=kind == "trained"
                )
                for tokens in (64, 256)
                for kind in ("trained", "frozen")
            },
            "policy": partial(policy, WIDTH),
            "ArcFace": arcface,
            "memory": lambda _: memory(),
            "distillation": distillation,
        },
    )
