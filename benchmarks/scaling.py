"""Start-up, and growth with the size of the work: python -m benchmarks.scaling"""

import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable

import torch

import dloss.torch as L
from benchmarks import timing
from benchmarks.steps import torch_step
from dloss.doctor import peak_mib

FIRST_CALLS = {
    "BCE": "binary_cross_entropy_with_logits(x, x.detach())",
    "cross entropy": "cross_entropy(x, labels)",
    "KL": "kl_div(x, x.detach())",
    "dropout": "dropout(x).sum()",
    "hsigmoid": "hsigmoid_loss(x, labels, x)",
}


def _seconds(setup: str, statement: str, cache: str) -> float:
    program = f"{setup}\nimport time\nt = time.perf_counter()\n{statement}\n"
    command = [sys.executable, "-c", program + "print(time.perf_counter() - t)"]
    return float(subprocess.check_output(command, env=os.environ | {"DLOSS_CACHE_DIR": cache}))


def _report(what: str, figure: float, unit: str, limit: float) -> None:
    verdict = "met" if figure <= limit else "MISSED"
    print(f"{what:58}{figure:7.2f}{unit} (at most {limit}, {verdict})", flush=True)


def start_up() -> None:
    setup = "import torch, dloss.torch as L\n"
    setup += "x, labels = torch.rand(64, 64, requires_grad=True), torch.arange(64)"
    with tempfile.TemporaryDirectory() as cache:
        imports = [_seconds("", "import dloss", cache) for _ in range(5)]
        _report("import dloss", statistics.median(imports), " s", 0.5)
        for name, call in FIRST_CALLS.items():
            for state, limit in ("ever", 5), ("once cached", 1):
                seconds = _seconds(setup, f"L.{call}.backward()", cache)
                _report(f"{name}, first forward and backward {state}", seconds, " s", limit)


def _leaf(*shape: int) -> torch.Tensor:
    return torch.rand(shape, requires_grad=True)


def _hsigmoid(times: int) -> timing.Step:
    samples, classes = 8192 * times, 100_000 * times
    labels = torch.randint(classes, (samples,))
    return torch_step(L.hsigmoid_loss, _leaf(samples, 256), labels, _leaf(classes - 1, 256))


WORK: dict[str, Callable[[int], timing.Step]] = {
    "BCE": lambda times: torch_step(
        L.binary_cross_entropy_with_logits, x := _leaf(4096 * times, 4096), x.detach().round()
    ),
    "cross entropy": lambda times: torch_step(
        L.cross_entropy, _leaf(1024 * times, 50257), torch.randint(50257, (1024 * times,))
    ),
    "KL": lambda times: torch_step(L.kl_div, x := _leaf(512 * times, 32000), x.detach() / 2),
    "dropout": lambda times: torch_step(
        L.dropout, x := _leaf(4096 * times, 4096), upstream=x.detach() / 2
    ),
    "hsigmoid": _hsigmoid,
}


def growth() -> None:
    """The limit leaves room for caches, which hold more of the smaller work."""
    for name, make in WORK.items():
        steps = {"once": make(1), "tenfold": make(10)}
        ms = timing.medians(steps, 3, 2 * timing.LONG_TURN)
        _report(f"{name}, time of ten times the work", ms["tenfold"] / ms["once"], "×", 15)
        small, large = map(peak_mib, steps.values())
        if small and large:
            _report(f"{name}, memory of ten times the work", large / small, "×", 11)


def _sparse_step(classes: int) -> timing.Step:
    head, x = L.HSigmoid(64, classes, sparse=True), _leaf(1024, 64)
    optimizer = torch.optim.SGD(head.parameters(), 0.01)

    def step() -> None:
        optimizer.zero_grad()
        head(x, torch.randint(classes, (len(x),))).backward()
        optimizer.step()

    return step


def main() -> None:
    torch.set_num_threads(2)
    start_up()
    growth()
    ms = timing.medians({"few": _sparse_step(100_000), "many": _sparse_step(10_000_000)})
    what = f"sparse SGD step, 10^7 classes over 10^5 ({ms['few']:.2f} ms)"
    _report(what, ms["many"] / ms["few"], "×", 3)


if __name__ == "__main__":
    main()
