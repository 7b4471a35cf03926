"""Time the language-model losses beside their peers: python -m benchmarks.lm [words]"""

import argparse
import itertools
import os
from collections.abc import Callable, Mapping
from functools import partial

import numpy as np
import threadpoolctl
import torch
import torch.nn.functional as F
from torch import Tensor

import dloss.torch as L
from benchmarks import timing
from benchmarks.timing import Step
from dloss.cpu.target import has_bfloat16, is_x86
from dloss.doctor import peak_mib

THREADS = 2
TOKENS, WIDTH, CLASSES = 2048, 768, 50257  # GPT-2's head
CHUNKS = 256, 512, 1024, 2048  # tried for PyTorch's chunked loss
TURN = 0.5  # seconds: a quick step repeats, as in training, on the pages that it has just freed
OURS, PINNED = "dloss", "dloss, DLOSS_MATMUL=torch"


def step(function: Callable[..., Tensor], *args: Tensor) -> Step:
    leaves = [a for a in args if a.requires_grad]
    return lambda: (loss := function(*args), *torch.autograd.grad(loss, leaves))


def _pinned(run: Step) -> object:
    os.environ["DLOSS_MATMUL"] = "torch"
    try:
        return run()
    finally:
        del os.environ["DLOSS_MATMUL"]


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
    for size in CHUNKS if hasattr(F, "linear_cross_entropy") else ():  # It came with 2.13.
        options = torch.nn.LinearCrossEntropyOptions(batch_chunk_size=size, chunking_method=None)
        functions[f"torch chunked, {size}"] = partial(F.linear_cross_entropy, options=options)
    return {name: step(function, *args) for name, function in functions.items()}


def bare_matmuls(x: Tensor, w: Tensor) -> dict[str, Step]:
    """The three products whole, into memory that is already mapped."""
    tensors = x.detach(), w.detach(), x.new_zeros(len(x), len(w)), x.detach() * 0, w.detach() * 0

    def three(matmul: Callable[..., object], *arrays: Tensor | np.ndarray) -> None:
        x, w, z, dx, dw = arrays
        matmul(x, w.T, out=z)
        matmul(z, w, out=dx)
        matmul(z.T, x, out=dw)

    steps: dict[str, Step] = {"three matmuls, torch": partial(three, torch.mm, *tensors)}
    if x.dtype == torch.float32:
        steps["three matmuls, NumPy"] = partial(three, np.matmul, *map(np.from_dlpack, tensors))
    return steps


def linear(dtype: torch.dtype, rounds: int) -> None:
    if dtype == torch.bfloat16 and is_x86() and not has_bfloat16():
        return print("\nbfloat16 is skipped: without instructions for it, a peer takes minutes")
    x, w, labels = random_head(TOKENS, WIDTH, CLASSES, dtype=dtype)
    steps, bare = _linear_steps(x, w, labels), bare_matmuls(x, w)
    check(steps[OURS], steps["torch.compile"], 1e-5 if dtype == torch.float32 else 2e-2)
    extra = {PINNED: partial(_pinned, steps[OURS])} if dtype == torch.float32 else {}
    title = f"linear_cross_entropy, {TOKENS}×{WIDTH}×{CLASSES}, {dtype}"
    ms = times(title, steps | extra | bare, rounds)
    over = ms[OURS] / min(ms[name] for name in bare)
    speedup = min(ms[name] for name in steps if name != OURS) / ms[OURS]
    target(f"{over:.2f}× its three matmuls at their fastest (target 1.25)", over <= 1.25)
    target(f"{speedup:.2f}× as fast as the best peer (target 1)", speedup >= 1)
    if extra:
        speedup = ms["torch.compile"] / ms[PINNED]
        target(f"{speedup:.2f}× torch.compile on the same matmuls (target 1)", speedup >= 1)


def narrow(width: int, classes: int, rounds: int) -> None:
    """A recommender's head, beside its matmuls' operations at the rate of a square product."""
    args, square = random_head(TOKENS, width, classes), torch.randn(TOKENS, TOKENS)
    steps = dict(itertools.islice(_linear_steps(*args).items(), 3))
    check(steps[OURS], steps["torch.compile"], 1e-5)
    bare = {
        name.replace("matmuls", "squares"): s for name, s in bare_matmuls(square, square).items()
    }
    ms = times(f"linear_cross_entropy, {TOKENS}×{width}×{classes}", steps | bare, rounds)
    over = ms[OURS] / (min(ms[name] for name in bare) * width * classes / TOKENS**2)
    target(f"{over:.2f}× its three matmuls at the best rate (target 1.15)", over <= 1.15)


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
            "linear float32": partial(linear, torch.float32),
            "linear bfloat16": partial(linear, torch.bfloat16),
            "narrow 64": partial(narrow, 64, 50_000),
            "narrow 128": partial(narrow, 128, 100_000),
            "memory": lambda _: memory(),
            "distillation": distillation,
        },
    )
