"""Run the same code on deferred and on real logits."""

import contextlib
import warnings
from types import SimpleNamespace
from unittest import mock

import torch
import torch.nn.functional as F

import dloss.torch as L
from dloss.heads import chunks
from dloss.torch.deferred import inputs, reductions, sources

B, T, D, C = 3, 5, 4, 11


def tensors(dtype=torch.float64, device="cpu"):
    """What a loss may use beside the logits. All the floats need a gradient."""
    generator = torch.Generator().manual_seed(0)
    shapes = dict(x=(B, T, D), w=(C, D), b=(C,), x2=(B, T, 6), w2=(C, 6), dense=(B, T, C))
    shapes |= dict(scale=(), by_token=(B, T, 1), by_batch=(B, 1, 1), by_class=(C,))
    floats = {name: torch.randn(shape, generator=generator) for name, shape in shapes.items()}
    y = torch.randint(C, (B, T), generator=generator).to(device)
    mask = torch.rand(B, T, generator=generator).to(device) < 0.6
    return SimpleNamespace(
        **{name: a.to(device, dtype).requires_grad_() for name, a in floats.items()},
        y=y,
        mask=mask,
        labels=y.masked_fill(~mask, -100),
        ids=torch.randint(C, (B, T, 3), generator=generator).to(device),
    )


def results(use, linear, dtype=torch.float64, device="cpu"):
    """The values, and every gradient under a random upstream one."""
    t = tensors(dtype, device)
    t.linear = linear
    found = use(linear(t.x, t.w, t.b), t)
    values = list(found) if isinstance(found, (tuple, list)) else [found]
    generator = torch.Generator().manual_seed(1)
    outputs = [a for a in values if a.requires_grad]
    upstream = [torch.randn(a.shape, generator=generator).to(a) for a in outputs]
    if outputs:
        torch.autograd.backward(outputs, upstream)
    gradients = {name: a.grad for name, a in vars(t).items() if isinstance(a, torch.Tensor)}
    return [a.detach() for a in values], gradients


@contextlib.contextmanager
def in_small_chunks(large=True):
    """If `large`, as if there were so many tokens that no result is worth computing at once."""
    with (
        mock.patch.object(sources, "outweighs", (lambda *_: False) if large else sources.outweighs),
        mock.patch.object(chunks, "most_tokens", lambda *_: 4),
        mock.patch.object(inputs, "TILE", 2),
        mock.patch.object(chunks, "block", lambda *_: 3),
    ):
        yield


@contextlib.contextmanager
def never_whole():
    failure = AssertionError("all the logits were computed")
    with warnings.catch_warnings(), mock.patch.object(reductions, "_at_once", side_effect=failure):
        warnings.simplefilter("error", L.NotFusedWarning)
        yield


@contextlib.contextmanager
def projected_rows():
    """A list that gets the rows of each chunk of logits that is made."""
    rows, begin = [], inputs.Logits.begin

    def counted(self, chunk):
        rows.append(chunk.stop - chunk.start)
        begin(self, chunk)

    with mock.patch.object(inputs.Logits, "begin", counted):
        yield rows


def assert_same(use, dtype=torch.float64, tolerance=1e-11, device="cpu", large=True):
    """Each tensor to a `tolerance` of its largest element, so zeros cannot pass."""
    with in_small_chunks(large):
        values, gradients = results(use, L.deferred_linear, dtype, device)
    expected, true_gradients = results(use, F.linear, dtype, device)
    pairs = dict(enumerate(zip(values, expected, strict=True)))
    pairs |= {name: (gradients[name], true) for name, true in true_gradients.items()}
    for name, (got, true) in pairs.items():
        if true is None or got is None:
            assert got is true, name
            continue
        finite = true[true.isfinite()].double()
        size = max(float(finite.abs().max()) if finite.numel() else 0, 1e-3)
        torch.testing.assert_close(
            got,
            true,
            rtol=0,
            atol=tolerance * size,
            equal_nan=True,
            msg=lambda m, n=name: f"{n}: {m}",
        )


def assert_fused(use, *args, **kwargs):
    with never_whole():
        assert_same(use, *args, **kwargs)
