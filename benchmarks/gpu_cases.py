"""The work that is timed on a GPU, in dloss and in each peer."""

import importlib.util
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

import dloss.torch as L
from dloss import Tree, pointwise
from dloss.losses import softmax_focal_loss

HALF = torch.bfloat16
P = 0.1


class Work(NamedTuple):
    ours: Callable[..., Tensor]
    theirs: Callable[..., Tensor]
    tensors: tuple[Tensor, ...]
    moved: int | None  # bytes that the two passes must read and write, if the inputs are to survive
    others: Mapping[str, Callable[..., Tensor]] = {}  # further peers
    upstream: Tensor | None = None
    matmuls: Callable[[], object] | None = None  # the floor, where that is not the bytes
    has_long_sums: bool = False  # whether single elements of the peer's may lose their digits


class Case(NamedTuple):
    name: str
    make: Callable[..., Work]
    sizes: tuple[int, ...]
    tiny: tuple[int, ...]
    bandwidth: float | None = None  # the target, as a share of a copy's
    over_eager: float | None = None  # the target, as times the speed of torch eager
    over_peers: float = 1  # the target, as times the speed of the fastest peer
    most_ms: Mapping[str, float] = {}  # the target, on a card with this in its name


def _liger(name: str, label: str = "Liger-Kernel", **options: Any) -> dict[str, Any]:
    if not (torch.cuda.is_available() and importlib.util.find_spec("liger_kernel")):
        print(f"{label} is left out: it needs a GPU and the package liger-kernel")
        return {}
    functions = importlib.import_module("liger_kernel.transformers.functional")
    return {label: partial(getattr(functions, f"liger_{name}"), **options)}


def _logits(*shape: int) -> Tensor:
    return torch.randn(shape, dtype=HALF).mul_(3).requires_grad_()


def cross_entropy(rows: int, classes: int) -> Work:
    x, labels = _logits(rows, classes), torch.randint(classes, (rows,))
    liger = _liger("cross_entropy")
    moved = 3 * x.nbytes + 2 * labels.nbytes
    return Work(L.cross_entropy, F.cross_entropy, (x, labels), moved, liger)


def bce(*shape: int) -> Work:
    x, y = _logits(*shape), torch.rand(shape, dtype=HALF).round_()
    functions = L.binary_cross_entropy_with_logits, F.binary_cross_entropy_with_logits
    return Work(*functions, (x, y), 5 * x.nbytes)


def poisson(*shape: int) -> Work:
    x, y = _logits(*shape), torch.rand(shape, dtype=HALF).mul_(4).floor_()
    ours = pointwise(lambda xp, x, y: xp.exp(x) - y * x)
    return Work(ours, F.poisson_nll_loss, (x, y), 5 * x.nbytes)


def kl(*shape: int) -> Work:
    x, t = (torch.randn(shape, dtype=HALF) for _ in "xt")
    ours, theirs = (partial(module.kl_div, reduction="batchmean") for module in (L, F))
    tensors = x.log_softmax(1).requires_grad_(), t.softmax(1)
    return Work(ours, theirs, tensors, 4 * x.nbytes, _liger("kl_div", reduction="batchmean"))


def dropout(*shape: int) -> Work:
    x, g = _logits(*shape), torch.randn(shape, dtype=HALF)
    return Work(partial(L.dropout, p=P), partial(F.dropout, p=P), (x,), 4 * x.nbytes, upstream=g)


def hsigmoid(samples: int, width: int, classes: int) -> Work:
    table, code = (torch.as_tensor(a) for a in Tree.complete(classes).paths())
    x, labels = torch.randn(samples, width), torch.randint(classes, (samples,))
    weight, bias = torch.randn(classes - 1, width) / width**0.5, torch.randn(classes - 1)
    # The peers are given each sample's path ready made.
    nodes, bits, live = table[labels].clamp(min=0), code[labels].float(), table[labels] >= 0

    def gathered(x: Tensor, labels: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        z = torch.bmm(F.embedding(nodes, weight), x[..., None]) + F.embedding(nodes, bias[:, None])
        losses = F.binary_cross_entropy_with_logits(z[..., 0], bits, reduction="none")
        return (losses * live).sum() / samples

    moved = 3 * x.nbytes + weight.nbytes + 2 * len(nodes.unique()) * weight[0].nbytes
    tensors = x.requires_grad_(), labels, weight.requires_grad_(), bias.requires_grad_()
    return Work(L.hsigmoid_loss, gathered, tensors, moved)


def distillation(*shape: int) -> Work:
    def theirs(student: Tensor, teacher: Tensor) -> Tensor:
        log_q, log_p = student.log_softmax(-1), teacher.log_softmax(-1)
        return F.kl_div(log_q, log_p, reduction="batchmean", log_target=True)

    x = _logits(*shape)
    return Work(L.distillation_loss, theirs, (x, _logits(*shape).detach()), 5 * x.nbytes)


def focal(rows: int, classes: int) -> Work:
    def theirs(z: Tensor, labels: Tensor) -> Tensor:
        loss = F.cross_entropy(z, labels, reduction="none")
        return (torch.expm1(-loss) ** 2 * loss).mean()

    x, labels = _logits(rows, classes), torch.randint(classes, (rows,))
    return Work(softmax_focal_loss, theirs, (x, labels), 3 * x.nbytes + 2 * labels.nbytes)


def ctc(frames: int, batch: int, classes: int, length: int) -> Work:
    """With int32 targets on the CPU and no padding, PyTorch takes cuDNN's."""
    x, targets = torch.randn(frames, batch, classes), torch.randint(1, classes, (batch, length))
    lengths = [frames] * batch, [length] * batch

    def loss(module: Any, labels: Tensor, x: Tensor) -> Tensor:
        return module.ctc_loss(x.log_softmax(-1), labels, *lengths)

    cudnn = {"cuDNN": partial(loss, F, targets.flatten().int().cpu())}
    functions = partial(loss, L, targets), partial(loss, F, targets)
    return Work(*functions, (x.requires_grad_(),), None, cudnn, has_long_sums=True)


def transducer(batch: int, frames: int, length: int, classes: int) -> Work:
    """The peer is the recursion in PyTorch's operations, with a scan along each frame."""
    x = torch.randn(batch, frames, length + 1, classes).requires_grad_()
    targets = torch.randint(classes - 1, (batch, length))
    lengths = torch.full((batch,), frames), torch.full((batch,), length)

    def theirs(x: Tensor) -> Tensor:
        log_p, index = x.log_softmax(-1), targets[:, None, :, None].expand(-1, frames, -1, -1)
        emitted = F.pad(log_p[:, :, :-1].gather(3, index)[..., 0].double().cumsum(2), (1, 0))
        emitted, blanks = emitted.unbind(1), log_p[..., -1].unbind(1)
        alpha = emitted[0]
        for own, blank in zip(emitted[1:], blanks, strict=False):
            alpha = own + (alpha + blank - own).logcumsumexp(1)
        return -(alpha + blanks[-1])[:, -1].mean().float()

    def ours(x: Tensor) -> Tensor:
        return L.rnnt_loss(x, targets, *lengths)

    return Work(ours, theirs, (x,), 3 * x.nbytes, has_long_sums=True)


def head(tokens: int, width: int, classes: int) -> Work:
    x, w = torch.randn(tokens, width, dtype=HALF), torch.randn(classes, width, dtype=HALF)
    w, labels = w.div_(width**0.5), torch.randint(classes, (tokens,))
    # Rows that are not whole vectors would slow the matmuls.
    slopes = torch.randn(tokens, classes + -classes % 64, dtype=HALF).softmax(1)[:, :classes]
    z = torch.empty_strided(slopes.shape, slopes.stride(), dtype=HALF)

    @torch.no_grad()
    def matmuls() -> object:
        return torch.mm(x, w.T, out=z), slopes @ w, slopes.T @ x

    def theirs(x: Tensor, w: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy(F.linear(x, w), labels)

    name, whole = "fused_linear_cross_entropy", -(-classes // width)
    liger = _liger(name) | _liger(name, "Liger, one chunk", chunk_mem_const=whole)
    tensors = x.requires_grad_(), w.requires_grad_(), labels
    return Work(L.linear_cross_entropy, theirs, tensors, None, liger, matmuls=matmuls)


LARGE, TINY = (8192, 131072), (4, 64)
CASES = [
    Case("cross entropy", cross_entropy, LARGE, TINY, bandwidth=0.9),
    Case("BCE", bce, LARGE, TINY, bandwidth=0.9),
    Case("KL", kl, LARGE, TINY, bandwidth=0.9),
    Case("a user's Poisson", poisson, LARGE, TINY, bandwidth=0.9),
    Case("dropout", dropout, LARGE, (16, 128), bandwidth=0.9),
    Case("hsigmoid", hsigmoid, (8192, 256, 100_000), (4, 8, 5), over_eager=3),
    Case("cross entropy, long rows", cross_entropy, (2048, 262_144), (1, 128)),
    Case("cross entropy, unaligned rows", cross_entropy, (8192, 50257), (3, 37)),
    Case("cross entropy, short rows", cross_entropy, (2**24, 2), (64, 2)),
    Case("cross entropy, small", cross_entropy, (256, 1000), (2, 10)),
    Case("softmax focal, a user's row loss", focal, LARGE, TINY, bandwidth=0.9),
    Case("CTC", ctc, (500, 32, 32, 120), (6, 2, 4, 2), over_peers=2),
    Case("CTC, many classes", ctc, (250, 32, 5000, 30), (6, 2, 40, 2), over_peers=2),
    Case("transducer", transducer, (16, 32, 60, 4096), (2, 3, 2, 5)),
    Case("distillation", distillation, (4096, 131072), TINY),
    Case("head", head, (8192, 4096, 131072), (4, 8, 32), most_ms={"H100": 42}),
    Case("head, Llama 3", head, (4096, 4096, 128256), (4, 8, 32), most_ms={"H200": 17}),
    Case("head, many tokens", head, (16384, 2048, 128256), (20, 8, 32)),
    Case("head, GPT-2", head, (8192, 768, 50257), (20, 8, 37)),
]
