"""Score the checker beside gradcheck and check_grads, and time it on a million elements."""

import argparse
import time
from collections.abc import Callable

import jax
import jax.test_util
import torch
import torch.nn.functional as F
from torch.autograd import gradcheck, gradgradcheck

from benchmarks.zoo import CORRECT, FAULTY
from benchmarks.zoo.specimen import Specimen
from dloss.testing import check_gradients

SECONDS = 5  # for a million elements


def by_dloss(specimen: Specimen, dtype: str, seed: int) -> str:
    fn, args = specimen.in_torch(dtype, seed)
    return check_gradients(fn, *args, order=specimen.order, seed=seed).status


def by_gradcheck(specimen: Specimen, dtype: str, seed: int) -> str:
    fn, args = specimen.in_torch(dtype, seed)
    checks = (gradcheck, gradgradcheck)[: specimen.order]
    return _status(lambda: [check(fn, args) for check in checks])


def by_check_grads(specimen: Specimen, dtype: str, seed: int) -> str:
    if not specimen.jax:
        return "absent"
    with jax.enable_x64(True):
        fn, args = specimen.in_jax(dtype, seed)
        return _status(lambda: jax.test_util.check_grads(fn, args, specimen.order, modes=["rev"]))


def _status(check: Callable[[], object]) -> str:
    try:
        check()
    except (AssertionError, RuntimeError):
        return "failed"
    return "passed"


CHECKERS = {"dloss": by_dloss, "gradcheck": by_gradcheck, "check_grads": by_check_grads}


def score(name: str, dtype: str, seeds: range) -> None:
    faulty, correct = (
        [(s, CHECKERS[name](s, dtype, seed)) for s in group for seed in seeds]
        for group in (FAULTY, CORRECT)
    )

    def share(results: list[tuple[Specimen, str]], status: str) -> str:
        statuses = [each for _, each in results if each != "absent"]
        return f"{statuses.count(status):3} of {len(statuses)}"

    line = f"{dtype:9}{name:12} found {share(faulty, 'failed')}"
    print(f"{line}, false alarms {share(correct, 'failed')}", flush=True)
    if name == "dloss":
        wrong = [(s, status) for s, status in faulty if status != "failed"]
        wrong += [(s, status) for s, status in correct if status != "passed"]
        for specimen, status in wrong:
            print(f"    {status}: {specimen}")
        if dtype in ("float64", "float32"):
            print(f"    every fault and no false alarm: {'missed' if wrong else 'met'}")


def timings() -> None:
    x = torch.randn(1000, 1000, requires_grad=True)
    for fn, *rest in (
        (F.cross_entropy, torch.randint(1000, (1000,))),
        (F.binary_cross_entropy_with_logits, torch.rand(1000, 1000)),
        (F.relu,),
    ):
        start = time.perf_counter()
        report = check_gradients(fn, x, *rest)
        took = time.perf_counter() - start
        verdict = "met" if report.ok and took < SECONDS else "missed"
        print(
            f"{fn.__name__} 1000x1000: {report.calls} calls, {took:.1f} s; {SECONDS} s: {verdict}"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dtypes", nargs="*", default=["float64", "float32"])
    parser.add_argument("--checkers", nargs="*", choices=CHECKERS, default=list(CHECKERS))
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--no-timing", action="store_true")
    options = parser.parse_args()
    torch.manual_seed(0)
    for dtype in options.dtypes:
        for name in options.checkers:
            score(name, dtype, range(options.seeds))
    if not options.no_timing:
        timings()


if __name__ == "__main__":
    main()
