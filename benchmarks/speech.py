"""Time the speech losses beside their peers on the CPU: python -m benchmarks.speech [parts]

A peer that is not installed is left out. torchaudio is one: no extra of dloss brings it.
"""

import argparse
import functools
import importlib.util
import os
from collections.abc import Callable
from typing import Any

import numpy as np

from benchmarks import HAS_PADDLE, timing
from benchmarks.cpu import THREADS

Steps = dict[str, Callable[[], Any]]  # each gives its gradients

CTC = {"characters": (500, 32, 32, 120), "word pieces": (250, 32, 5000, 30)}  # T, N, C, U
RNNT = {"characters": (150, 16, 29, 40), "word pieces": (150, 8, 1024, 30)}
JOINER = 250, 18, 1024, 60  # Its logits take 1.05 GiB.
WIDTH = 512
CTC_TARGET, RNNT_TARGET, JOINER_MIB = 5, 4, 300


def _indices(frames: int, batch: int, classes: int, labels: int) -> list[np.ndarray]:
    """No sample is padded, and the blank is class 0."""
    targets = np.random.default_rng(0).integers(1, classes, (batch, labels), np.int32)
    return [targets, np.full(batch, frames, np.int32), np.full(batch, labels, np.int32)]


def _normal(*shape: int) -> np.ndarray:
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def _torch_ctc(x: np.ndarray, indices: list[np.ndarray], with_softmax: bool) -> Steps:
    import torch

    import dloss.torch

    scores = torch.tensor(x).log_softmax(2).requires_grad_()
    given = [torch.tensor(a) for a in indices]

    def step(ops: Any) -> Any:
        loss = ops.ctc_loss(scores.log_softmax(2) if with_softmax else scores, *given, 0, "sum")
        return torch.autograd.grad(loss, scores)

    both = {"dloss.torch": dloss.torch, "torch": torch.nn.functional}
    return {name: functools.partial(step, ops) for name, ops in both.items()}


def _jax_ctc(x: np.ndarray, indices: list[np.ndarray]) -> Steps:
    import jax
    import jax.numpy as jnp
    import optax

    import dloss.jax

    logits, labels = jnp.array(x.swapaxes(0, 1)), jnp.array(indices[0])
    given = logits, jnp.zeros(logits.shape[:2]), labels, jnp.zeros(labels.shape)

    def step(ops: Any) -> Callable[[], Any]:
        compiled = jax.jit(jax.value_and_grad(lambda *args: ops.ctc_loss(*args).sum()))
        return lambda: jax.block_until_ready(compiled(*given))[1:]

    return {"dloss.jax": step(dloss.jax), "optax": step(optax)}


def _paddle_ctc(x: np.ndarray, indices: list[np.ndarray]) -> Steps:
    import paddle

    import dloss.paddle

    logits = paddle.to_tensor(x, stop_gradient=False)
    given = [paddle.to_tensor(a if a.ndim == 2 else a.astype(np.int64)) for a in indices]

    def step(ops: Any) -> Any:
        return paddle.grad(ops.ctc_loss(logits, *given, 0, "sum"), logits)

    both = {"dloss.paddle": dloss.paddle, "paddle": paddle.nn.functional}
    return {name: functools.partial(step, ops) for name, ops in both.items()}


def _checked(steps: Steps) -> Steps:
    """Refuse to time a wrong result. The peers' float32 recursions err by some 1e-3."""
    ours, *others = (step() for step in steps.values())
    for theirs in others:
        for a, b in zip(ours, theirs, strict=True):
            np.testing.assert_allclose(np.asarray(a), np.asarray(b), 0, 1e-2 * float(abs(b).max()))
    return steps


def _measured(title: str, steps: Steps, rounds: int = 5) -> dict[str, float]:
    print(f"\n{title}", flush=True)
    ms = timing.medians(steps, rounds, timing.LONG_TURN)
    for name, time in ms.items():
        print(f"    {name:32}{time:10.1f} ms", flush=True)
    return ms


def _judge(ms: dict[str, float], ours: str, target: float) -> None:
    peers = [name for name in ms if not name.startswith("dloss")]
    if peers:
        peer = min(peers, key=ms.__getitem__)
        ratio = ms[peer] / ms[ours]
        verdict = "met" if ratio >= target else "MISSED"
        print(f"{ours}: {ratio:.1f}× {peer} (target {target}, {verdict})")


def ctc(names: list[str]) -> None:
    """PyTorch's takes log-probabilities. optax's and Paddle's include the log-softmax."""
    for name in names:
        shape = CTC[name]
        x, indices = _normal(*shape[:3]), _indices(*shape)
        _checked(_torch_ctc(x, indices, with_softmax=True))  # Only there is PyTorch's right.
        steps = _torch_ctc(x, indices, with_softmax=False)
        if importlib.util.find_spec("optax"):
            steps |= _checked(_jax_ctc(x, indices))
        if HAS_PADDLE:
            steps |= _checked(_paddle_ctc(x, indices))
        ms = _measured(
            "CTC, {}: {} frames, batch {}, {} classes, {} labels".format(name, *shape), steps
        )
        for ours in (name for name in ms if name.startswith("dloss")):
            _judge(ms, ours, CTC_TARGET)


def _transducers() -> dict[str, Callable[..., Any]]:
    import dloss.torch

    if not importlib.util.find_spec("torchaudio"):
        print("\ntorchaudio is not installed")
        return {"dloss": dloss.torch.rnnt_loss}
    import torchaudio

    return {"dloss": dloss.torch.rnnt_loss, "torchaudio": torchaudio.functional.rnnt_loss}


def rnnt(names: list[str]) -> None:
    import torch

    def step(loss: Callable[..., Any], x: Any, given: list[Any]) -> Any:
        return torch.autograd.grad(loss(x, *given, 0), x)

    losses = _transducers()
    for name in names:
        frames, batch, classes, labels = shape = RNNT[name]
        x = torch.tensor(_normal(batch, frames, labels + 1, classes), requires_grad=True)
        given = [torch.tensor(a) for a in _indices(*shape)]
        steps = {who: functools.partial(step, loss, x, given) for who, loss in losses.items()}
        title = "Transducer, {}: {} frames, batch {}, {} classes, {} labels".format(name, *shape)
        _judge(_measured(title, _checked(steps)), "dloss", RNNT_TARGET)


def joiner(_: list[str]) -> None:
    import torch

    import dloss.torch
    from benchmarks import limit
    from dloss.doctor import peak_mib

    frames, batch, classes, labels = JOINER
    arrays = _normal(batch, frames, WIDTH), _normal(batch, labels + 1, WIDTH)
    arrays += _normal(classes, WIDTH) * WIDTH**-0.5, _normal(classes)
    e, p, w, b = leaves = [torch.tensor(a, requires_grad=True) for a in arrays]
    given = [torch.tensor(a) for a in _indices(*JOINER)]

    def fused() -> Any:
        loss = dloss.torch.linear_rnnt_loss(e, p, w, *given, bias=b, blank=0)
        return torch.autograd.grad(loss, leaves)

    def unfused() -> Any:
        logits = torch.nn.functional.linear(torch.tanh(e[:, :, None] + p[:, None]), w, b)
        return torch.autograd.grad(dloss.torch.rnnt_loss(logits, *given, 0), leaves)

    steps = _checked({"dloss": fused, "unfused, on dloss's rnnt_loss": unfused})
    title = "Joiner: {} frames, batch {}, {} classes, {} labels, width {}".format(*JOINER, WIDTH)
    pairs = int(given[1].long() @ (given[2].long() + 1))  # of a frame and a position, unpadded
    ms = _measured(title, steps | {"limit": limit.matmuls(3 * pairs * w.numel())}, rounds=1)
    over = ms["dloss"] / ms.pop("limit")
    print(f"dloss: {over:.2f}× the limit (target 1.3, {'met' if over <= 1.3 else 'MISSED'})")
    _judge(ms, "dloss", 1)
    ours, theirs = map(peak_mib, steps.values())
    if ours is not None:
        verdict = "met" if ours <= JOINER_MIB else "MISSED"
        print(f"dloss: {ours:.0f} MiB (target {JOINER_MIB}, {verdict}); unfused: {theirs:.0f} MiB")


def main() -> None:
    parts = {part.__name__: part for part in (ctc, rnnt, joiner)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts), help=f"of {', '.join(parts)}")
    parser.add_argument("--vocabulary", choices=CTC, help="run only this one")
    args = parser.parse_args()
    if unknown := set(args.parts) - set(parts):
        parser.error(f"there is no part {unknown.pop()!r}")
    if hasattr(os, "sched_setaffinity"):  # JAX takes every core that it can see.
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:THREADS])
    os.environ["OMP_NUM_THREADS"] = str(THREADS)  # dloss.paddle follows it.
    if HAS_PADDLE and "ctc" in args.parts:  # Importing it later would leave PyTorch one thread.
        import paddle

        paddle.base.core.set_num_threads(THREADS)
    import torch

    torch.set_num_threads(THREADS)
    print(f"Forward plus backward in float32, on {THREADS} threads")
    for name in args.parts:
        parts[name]([args.vocabulary] if args.vocabulary else list(CTC))


if __name__ == "__main__":
    main()
