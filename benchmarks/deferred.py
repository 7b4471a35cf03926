"""Time losses that are written out on deferred logits: python -m benchmarks.deferred [words]"""

import argparse
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

import dloss.torch as L
from benchmarks import timing
from benchmarks.lm import random_head, step, target
from dloss.doctor import peak_mib

Loss = Callable[[Tensor, Tensor], Tensor]
HEAD = 1024, 768, 50257  # GPT-2's


def _label(z: Tensor, y: Tensor) -> Tensor:
    return z.gather(-1, y[:, None])[:, 0]


def _policy(z: Tensor, y: Tensor) -> Tensor:
    log_p = z.log_softmax(-1)
    entropy = -(log_p.exp() * log_p).sum(-1)
    return -(_label(log_p, y) * y.sin() + 0.01 * entropy).mean()


def _smoothed(z: Tensor, y: Tensor) -> Tensor:
    surprise = -z.log_softmax(-1)
    return (0.9 * _label(surprise, y) + 0.1 * surprise.mean(-1)).mean()


LOSSES: dict[str, Loss] = {
    "cross entropy": F.cross_entropy,
    "token weights": lambda z, y: -(_label(z.log_softmax(-1), y) * y.cos()).mean(),
    "logsumexp - gather": lambda z, y: (z.logsumexp(-1) - _label(z, y)).mean(),
    "z-loss": lambda z, y: F.cross_entropy(z, y) + 1e-4 * z.logsumexp(-1).square().mean(),
    "label smoothing": _smoothed,
    "policy with entropy": _policy,
    "softcap": lambda z, y: F.cross_entropy(30 * (z / 30).tanh(), y),
    "squared probabilities": lambda z, y: ((z / 2).softmax(-1) ** 2).sum(-1).mean(),
}


def _written(loss: Loss, linear: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda x, w, y: loss(linear(x, w).float(), y)


def _mapped(x: Tensor, w: Tensor, y: Tensor) -> Tensor:
    return L.linear_map(partial(L.cross_entropy, reduction="none"), x, w, y).mean()


def speed(dtype: torch.dtype, head: tuple[int, ...], names: list[str], rounds: int) -> None:
    args = random_head(*head, dtype=dtype)
    steps = {"linear_cross_entropy": step(L.linear_cross_entropy, *args)}
    for name in names:
        ours, stock = (
            step(_written(LOSSES[name], f), *args) for f in (L.deferred_linear, F.linear)
        )
        for a, b in zip(ours(), stock(), strict=True):  # Refuse to time a wrong result.
            assert (a - b).float().norm() <= 4 * torch.finfo(dtype).eps ** 0.7 * b.float().norm()
        steps |= {name: ours, f"{name}, real logits": stock}
    ms = timing.medians(steps | {"linear_map": step(_mapped, *args)}, rounds, 0)
    print(f"\n{'×'.join(map(str, head))}, {dtype}")
    for name, time in ms.items():
        print(f"    {name:36}{time:9.0f} ms{time / ms['linear_cross_entropy']:7.2f}×")
    worst = max(ms[name] for name in names) / ms["linear_cross_entropy"]
    target(f"at most {worst:.2f}× linear_cross_entropy (target 1.4)", worst <= 1.4)
    slower = [name for name in names if ms[name] > ms[f"{name}, real logits"]]
    target(f"slower than real logits: {', '.join(slower) or 'none'}", not slower)


def _clip(a: Tensor, b: Tensor, scale: Tensor) -> Tensor:
    z, y = L.deferred_linear(a, b) * scale, torch.arange(len(a))
    return F.cross_entropy(z, y) + F.cross_entropy(z.T, y)


def _held(title: str, most: int, loss: Callable[..., Tensor], *args: Tensor) -> None:
    few = [a[:64] if a.shape[:1] == args[0].shape[:1] else a for a in args]
    step(loss, *few)()  # compiles
    if (peak := peak_mib(step(loss, *args))) is not None:
        mib = peak - sum(a.nbytes for a in args if a.requires_grad) / 2**20
        target(f"{title}: {mib:.0f} MiB (target {most})", mib <= most)


def memory(names: list[str]) -> None:
    print(
        "\nMemory beyond inputs and gradients, N×64×50257, where 4,200 tokens' logits take 805 MiB"
    )
    losses = {name: _written(LOSSES[name], L.deferred_linear) for name in names}
    for name, loss in (losses | {"linear_map": _mapped}).items():
        for tokens in 4200, 42000:
            _held(f"{name}, N {tokens}", 400, loss, *random_head(tokens, 64, 50257))
    a, b, _ = random_head(16384, 384, 16384)
    _held("CLIP, 16384×384", 256, _clip, a, b, torch.tensor(2.0, requires_grad=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help="float32, bfloat16, memory; by default all")
    parser.add_argument("--losses", nargs="+", default=list(LOSSES), choices=list(LOSSES))
    parser.add_argument("--head", nargs=3, type=int, default=HEAD, help="tokens, width, classes")
    parser.add_argument("--rounds", type=int, default=3, help="turns that each rival gets")
    args = parser.parse_args()
    torch.manual_seed(0)
    for word in args.words or ("float32", "bfloat16", "memory"):
        if word == "memory":
            memory(args.losses)
        else:
            speed(getattr(torch, word), args.head, args.losses, args.rounds)


if __name__ == "__main__":
    main()
