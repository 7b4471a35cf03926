"""Time dloss.paddle beside Paddle's own functions: python -m benchmarks.paddle [words]"""

import argparse
import os
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import paddle
import paddle.nn.functional as F
from paddle import Tensor

import dloss.paddle as P
from benchmarks import timing

THREADS = 2


class Case(NamedTuple):
    name: str
    function: str
    arguments: Callable[[], dict[str, Any]]
    target: float | None = None  # times Paddle's speed


def _leaf(*shape: int, scale: float = 3) -> Tensor:
    x = scale * paddle.randn(shape)
    x.stop_gradient = False
    return x


def bce(*shape: int) -> dict[str, Any]:
    return {"logit": _leaf(*shape), "label": paddle.rand(shape).round()}


def cross_entropy(*shape: int) -> dict[str, Any]:
    label = paddle.randint(0, shape[1], (shape[0], *shape[2:]))
    return {"input": _leaf(*shape), "label": label, "axis": 1}


def kl(*shape: int) -> dict[str, Any]:
    label = F.softmax(paddle.randn(shape))
    return {"input": _leaf(*shape), "label": label, "reduction": "batchmean"}


def dropout(*shape: int) -> dict[str, Any]:
    return {"x": _leaf(*shape), "p": 0.1}


def hsigmoid(samples: int, width: int, classes: int) -> dict[str, Any]:
    return {
        "input": _leaf(samples, width, scale=1),
        "label": paddle.randint(0, classes, (samples, 1)),
        "num_classes": classes,
        "weight": _leaf(classes - 1, width, scale=width**-0.5),
        "bias": _leaf(classes - 1, 1, scale=1),
    }


_BCE = "binary_cross_entropy_with_logits"
CASES = [
    Case("BCE 4096×4096", _BCE, partial(bce, 4096, 4096), 2),
    Case("cross entropy 1024×50257", "cross_entropy", partial(cross_entropy, 1024, 50257), 2),
    Case("KL 512×32000", "kl_div", partial(kl, 512, 32000), 2),
    Case("dropout 4096×4096", "dropout", partial(dropout, 4096, 4096), 2),
    Case(
        "hsigmoid 8192×256, 100,000 classes",
        "hsigmoid_loss",
        partial(hsigmoid, 8192, 256, 100_000),
        5,
    ),
    Case("cross entropy 65536×10", "cross_entropy", partial(cross_entropy, 65536, 10), 2),
    Case("cross entropy 8×21×256×256", "cross_entropy", partial(cross_entropy, 8, 21, 256, 256), 2),
    Case("BCE 256×1000", _BCE, partial(bce, 256, 1000)),
    Case("cross entropy 256×1000", "cross_entropy", partial(cross_entropy, 256, 1000)),
    Case("BCE 32×10", _BCE, partial(bce, 32, 10)),
    Case("cross entropy 32×10", "cross_entropy", partial(cross_entropy, 32, 10)),
]


def _measure(case: Case) -> None:
    arguments = case.arguments()
    leaves = [a for a in arguments.values() if isinstance(a, Tensor) and not a.stop_gradient]
    upstream = paddle.randn(getattr(P, case.function)(**arguments).shape)

    def step(function: Callable[..., Tensor]) -> list[Tensor]:
        for leaf in leaves:
            leaf.clear_gradient(set_to_zero=False)
        function(**arguments).backward(upstream)
        return [leaf.grad for leaf in leaves]

    ours, theirs = (partial(step, getattr(module, case.function)) for module in (P, F))
    if case.function != "dropout":  # Refuse to time a wrong result. Paddle's is wrong at x = 0.
        for a, b in zip([d.numpy() for d in ours()], [d.numpy() for d in theirs()], strict=True):
            assert np.mean(abs(a - b) > 1e-4 * abs(b).max()) < 1e-6, case.name
    large = leaves[0].size > 10**6
    ms = timing.medians(
        {"dloss": ours, "Paddle": theirs}, *((3, timing.LONG_TURN) if large else ())
    )
    speedup, verdict = ms["Paddle"] / ms["dloss"], ""
    if case.target:
        verdict = f"(target {case.target}, {'met' if speedup >= case.target else 'MISSED'})"
    times = f"{ms['dloss']:9.3f} ms, Paddle {ms['Paddle']:9.3f} ms"
    print(f"{case.name:36}{times} {speedup:6.2f}× {verdict}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help="run only cases with one of these in their name")
    parser.add_argument("--threads", type=int, default=THREADS, help="for Paddle and for dloss")
    args = parser.parse_args()
    paddle.base.core.set_num_threads(args.threads)
    os.environ["OMP_NUM_THREADS"] = str(args.threads)
    paddle.seed(0)
    for case in CASES:
        if not args.words or any(word in case.name for word in args.words):
            _measure(case)


if __name__ == "__main__":
    main()
