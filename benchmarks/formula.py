"""Time and memory without kernels, beside PyTorch's: python -m benchmarks.formula [words]

It runs on the CPU what MPS, XPU and other devices without kernels run.
"""

import argparse
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

import dloss
import dloss.torch as L
from benchmarks import timing
from benchmarks.steps import torch_step
from dloss.doctor import peak_mib

THREADS = 2
MOST_TIME, MOST_MEMORY = 2, 1.25  # over PyTorch's
DTYPES = "float32", "bfloat16", "float16"


class Work(NamedTuple):
    ours: Callable[..., Tensor]
    theirs: Callable[..., Tensor]
    args: tuple[Any, ...]
    upstream: Tensor | None = None  # Only dropout has one, and its mask is not PyTorch's.


def _logits(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    return (3 * torch.randn(shape)).to(dtype).requires_grad_()


def _stock(name: str, *args: Tensor, **options: Any) -> Work:
    return Work(partial(getattr(L, name), **options), partial(getattr(F, name), **options), args)


def labelled(name: str, *shape: int, dtype: torch.dtype, **options: Any) -> Work:
    labels = torch.randint(shape[1], (shape[0], *shape[2:]))
    return _stock(name, _logits(shape, dtype), labels, **options)


def probabilities(*shape: int, dtype: torch.dtype) -> Work:
    return _stock("cross_entropy", _logits(shape, dtype), torch.randn(shape).softmax(1).to(dtype))


def bce(*shape: int, dtype: torch.dtype) -> Work:
    targets = torch.rand(shape).round().to(dtype)
    return _stock("binary_cross_entropy_with_logits", _logits(shape, dtype), targets)


def kl(*shape: int, dtype: torch.dtype) -> Work:
    x, t = torch.randn(shape).log_softmax(1).to(dtype), torch.randn(shape).softmax(1).to(dtype)
    return _stock("kl_div", x.requires_grad_(), t, reduction="batchmean")


@dloss.pointwise
def _poisson(xp: Any, x: Any, y: Any) -> Any:
    return xp.exp(x) - y * x


def poisson(*shape: int, dtype: torch.dtype) -> Work:
    args = _logits(shape, dtype), torch.randint(5, shape).to(dtype)
    return Work(_poisson, F.poisson_nll_loss, args)


def dropout(*shape: int, dtype: torch.dtype) -> Work:
    work = _stock("dropout", _logits(shape, dtype), p=0.1)
    return work._replace(upstream=torch.randn(shape, dtype=dtype))


def distillation(divergence: str, *shape: int, dtype: torch.dtype) -> Work:
    def theirs(student: Tensor, teacher: Tensor) -> Tensor:
        log_q, log_p = ((x / 2).log_softmax(-1) for x in (student, teacher))
        kl = partial(F.kl_div, reduction="batchmean", log_target=True)
        if divergence == "jensen_shannon":
            log_m = torch.logaddexp(log_q, log_p) - torch.tensor(2.0).log()
            return (kl(log_m, log_p) + kl(log_m, log_q)) / 2
        return kl(log_q, log_p) if divergence == "forward_kl" else kl(log_p, log_q)

    ours = partial(L.distillation_loss, divergence=divergence, temperature=2.0)
    return Work(ours, theirs, (_logits(shape, dtype), _logits(shape, dtype).detach()))


def hsigmoid(samples: int, width: int, classes: int, dtype: torch.dtype) -> Work:
    table, code = map(torch.from_numpy, dloss.Tree.complete(classes).paths())

    def gather_and_bmm(x: Tensor, labels: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        nodes, bits = table[labels], code[labels].to(x.dtype)
        nodes, live = nodes.clamp(min=0), (nodes >= 0).to(x.dtype)
        z = torch.bmm(F.embedding(nodes, weight), x[:, :, None])[..., 0] + bias[nodes]
        return F.binary_cross_entropy_with_logits(z, bits, live, reduction="none").sum(1).mean()

    x, weight = torch.randn(samples, width), torch.randn(classes - 1, width) / width**0.5
    x, weight, bias = (a.to(dtype).requires_grad_() for a in (x, weight, torch.randn(classes - 1)))
    labels = torch.randint(classes, (samples,))
    return Work(L.hsigmoid_loss, gather_and_bmm, (x, labels, weight, bias))


CASES: dict[str, Callable[..., Work]] = {
    "cross entropy 1024×32000": partial(labelled, "cross_entropy", 1024, 32000),
    "cross entropy, smoothed": partial(labelled, "cross_entropy", 1024, 32000, label_smoothing=0.1),
    "cross entropy, probabilities": partial(probabilities, 1024, 32000),
    "cross entropy 8×21×256×256": partial(labelled, "cross_entropy", 8, 21, 256, 256),
    "cross entropy 256×1000": partial(labelled, "cross_entropy", 256, 1000),
    "NLL 1024×32000": partial(labelled, "nll_loss", 1024, 32000),
    "forward KL 512×32000": partial(distillation, "forward_kl", 512, 32000),
    "reverse KL 512×32000": partial(distillation, "reverse_kl", 512, 32000),
    "Jensen-Shannon 512×32000": partial(distillation, "jensen_shannon", 512, 32000),
    "hsigmoid 8192×256, 100,000 classes": partial(hsigmoid, 8192, 256, 100_000),
    "BCE 4096×4096": partial(bce, 4096, 4096),
    "kl_div 512×32000": partial(kl, 512, 32000),
    "a user's Poisson loss 4096×4096": partial(poisson, 4096, 4096),
    "dropout 4096×4096": partial(dropout, 4096, 4096),
}


def _check(work: Work, ours: timing.Step) -> None:
    """Refuse to time a wrong result. The peer is too coarse in half precision, so it is widened."""
    args = [
        a.detach().float().requires_grad_(a.requires_grad) if a.is_floating_point() else a
        for a in work.args
    ]
    for got, wanted in zip(ours(), torch_step(work.theirs, *args)(), strict=True):
        info = torch.finfo(got.dtype)
        bound = max(1e-4, info.eps) * max(wanted.abs().max().item(), info.smallest_normal)
        torch.testing.assert_close(got.float(), wanted, rtol=0, atol=bound)


def _measure(name: str, work: Work, rounds: int) -> None:
    ours, theirs = (torch_step(f, *work.args, upstream=work.upstream) for f in work[:2])
    if work.upstream is None:
        _check(work, ours)
    ms = timing.medians({"dloss": ours, "torch": theirs}, rounds)
    ratio = ms["dloss"] / ms["torch"]
    line = f"{name:45}{ms['dloss']:8.1f}{ms['torch']:8.1f}{ratio:6.2f}×"
    missed = ratio > MOST_TIME and work.upstream is None
    own, other = peak_mib(ours), peak_mib(theirs)
    if own is not None and other:
        line += f"{own:8.0f}{other:8.0f}{own / other:6.2f}×"
        missed |= own > MOST_MEMORY * other
    print(line + "  MISSED" * missed, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help="run only cases with one of these in their name")
    parser.add_argument("--dtypes", nargs="+", choices=DTYPES, default=DTYPES)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    torch.set_num_threads(THREADS)
    print(f"Forward plus backward on {THREADS} threads: dloss, PyTorch, and their ratio.")
    print(f"{'':45}{f'ms (target {MOST_TIME}×)':>23}{f'MiB (target {MOST_MEMORY}×)':>23}")
    for name, make in CASES.items():
        if args.words and not any(word in name for word in args.words):
            continue
        for dtype in args.dtypes:
            torch.manual_seed(0)
            with dloss.backend("formula"):
                _measure(f"{name}, {dtype}", make(dtype=getattr(torch, dtype)), args.rounds)


if __name__ == "__main__":
    main()
