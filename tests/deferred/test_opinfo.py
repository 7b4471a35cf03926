"""Each operator that PyTorch has samples of gives the same on deferred logits as on real ones."""

import itertools
import warnings

import pytest
import torch
from torch.testing._internal.common_methods_invocations import op_db

import dloss.torch as L
from dloss.torch.deferred.tensor import with_each

pytestmark = pytest.mark.exhaustive

# Their results are uninitialised memory, or lie outside the tensor that they are given.
UNDEFINED = "empty", "new_empty", "as_strided", "resize"
OPS = [
    op
    for op in op_db
    if torch.float64 in op.supported_dtypes("cpu") and not op.name.startswith(UNDEFINED)
]


def outcome(op, sample, linear):
    """The results, and the gradient of the input, which an identity head passes on unchanged."""
    x = sample.input.detach().clone().requires_grad_(op.supports_autograd)
    args, kwargs = with_each(
        torch.Tensor, lambda a: a.detach().clone(), (sample.args, sample.kwargs)
    )
    torch.manual_seed(0)
    found = op(linear(x, torch.eye(x.shape[-1], dtype=x.dtype)), *args, **kwargs)
    found = list(found) if isinstance(found, (tuple, list)) else [found]
    floats = [a for a in found if getattr(a, "requires_grad", False) and a.layout == torch.strided]
    terms = [(a * torch.arange(1, a.numel() + 1).view(a.shape).sin()).sum().real for a in floats]
    if terms:
        sum(terms).backward()
    return [a.clone() if isinstance(a, torch.Tensor) else a for a in found], x.grad


def fits(sample):
    x = sample.input
    if not isinstance(x, torch.Tensor) or x.layout != torch.strided or x.dtype != torch.float64:
        return False
    return x.ndim > 1 and x.shape[-1] > 1 and 0 < x.numel() < 5000 and x.isfinite().all()


@pytest.mark.parametrize("part", range(8))
def test_operators(part):
    wrong, count = {}, 0
    for op in OPS[part::8]:
        torch.manual_seed(0)
        samples = filter(fits, itertools.islice(op.sample_inputs("cpu", torch.float64), 60))
        for sample in itertools.islice(samples, 10):
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                try:
                    expected = outcome(op, sample, torch.nn.functional.linear)
                except Exception:  # It has no such derivative, or needs the sample's own strides.
                    continue
                try:
                    got, count = outcome(op, sample, L.deferred_linear), count + 1
                    torch.testing.assert_close(got, expected, equal_nan=True)
                except Exception as error:
                    wrong[op.full_name] = f"{sample.summary()}: {error!r}"[:400]
    assert count > 100 and not wrong, "\n".join(f"{k}: {v}" for k, v in wrong.items())
