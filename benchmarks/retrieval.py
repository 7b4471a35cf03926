"""Time and weigh the retrieval and multi-label heads: python -m benchmarks.retrieval [words]"""

import math
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

import dloss.torch as L
from benchmarks import limit, lm
from dloss.doctor import peak_mib

TOKENS, WIDTH, CLASSES, LISTED, SCALE = 8192, 128, 100_000, 8, 20.0
TIMED = 512, 2048  # tokens. At 8,192, eager PyTorch would hold 12 GiB.


def _inputs(tokens: int, classes: int) -> tuple[Tensor, Tensor, Tensor]:
    """Unit vectors, and distinct ids for each token."""
    x, w = (F.normalize(torch.randn(n, WIDTH)).requires_grad_() for n in (tokens, classes))
    band = classes // LISTED
    return x, w, torch.randint(band, (tokens, LISTED)) + band * torch.arange(LISTED)


def _excluding(x: Tensor, w: Tensor, ids: Tensor) -> Tensor:
    return L.linear_cross_entropy(x, w, ids[:, 0], logit_scale=SCALE, exclude=ids[:, 1:])


def _masking(x: Tensor, w: Tensor, ids: Tensor) -> Tensor:
    return F.cross_entropy(F.linear(SCALE * x, w).scatter_(1, ids[:, 1:], -math.inf), ids[:, 0])


def _dense(x: Tensor, w: Tensor, target: Tensor) -> Tensor:
    return F.binary_cross_entropy_with_logits(F.linear(x, w), target)


HEADS = {"multi-label": L.linear_binary_cross_entropy, "exclude": _excluding}


def _speedup(name: str, peer: Callable[..., Tensor], tokens: int, rounds: int) -> float:
    x, w, ids = _inputs(tokens, CLASSES)
    # The peers get their dense target ready made.
    target = torch.zeros(tokens, CLASSES).scatter_(1, ids, 1.0) if peer is _dense else ids
    compiled = torch.compile(peer, fullgraph=True, dynamic=False)
    steps = {
        lm.OURS: lm.step(HEADS[name], x, w, ids),
        "torch eager": lm.step(peer, x, w, target),
        "torch.compile": lm.step(compiled, x, w, target),
    }
    lm.check(steps[lm.OURS], steps["torch eager"], 1e-4)
    steps["limit: matmuls"] = limit.matmuls(3 * tokens * w.numel())
    ms = lm.times(f"{name}, {tokens}×{WIDTH}×{CLASSES}", steps, rounds)
    lm.over_limit(ms, 1.3)
    return min(ms["torch eager"], ms["torch.compile"]) / ms[lm.OURS]


def multi_label(tokens: int, rounds: int) -> None:
    speedup = _speedup("multi-label", _dense, tokens, rounds)
    lm.target(f"{speedup:.2f}× as fast as the best peer (target 1.5)", speedup >= 1.5)


def exclude(rounds: int) -> None:
    speedup = _speedup("exclude", _masking, TIMED[-1], rounds)
    lm.target(f"{speedup:.2f}× as fast as the best peer (target 1)", speedup >= 1)


def memory(name: str, rounds: int) -> None:
    print(f"\n{name}: memory beyond inputs and gradients, {TOKENS}×{WIDTH}×C")
    lm.step(HEADS[name], *_inputs(256, CLASSES))()  # compiles
    for classes in CLASSES, 10 * CLASSES:
        x, w, ids = _inputs(TOKENS, classes)
        if (peak := peak_mib(lm.step(HEADS[name], x, w, ids))) is not None:
            mib = peak - (x.nbytes + w.nbytes) / 2**20
            lm.target(f"C {classes}: {mib:.0f} MiB (target 256)", mib <= 256)


if __name__ == "__main__":
    lm.main(
        __doc__,
        {f"speed, multi-label, {tokens}": partial(multi_label, tokens) for tokens in TIMED}
        | {"speed, exclude": exclude}
        | {f"memory, {name}": partial(memory, name) for name in HEADS},
    )
