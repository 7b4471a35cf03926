"""`linear_rnnt_loss` against the joint tensor in float64."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

import dloss.torch as L
from dloss.heads.joiner import driver
from dloss.heads.matmul import Matmul
from tests.speech import truth
from tests.speech.batches import by_sample, upstream

FRAMES, LENGTHS = [19, 11, 1, 0], [4, 0, 3, 2]


def arguments(frames=FRAMES, lengths=LENGTHS, width=6, classes=70, spread=1.0):
    """The encoder, the predictor, the weight and the bias; then the labels and the lengths."""
    r, batch = np.random.default_rng(0), len(frames)
    shapes = (batch, max(frames), width), (batch, max(lengths) + 1, width), (classes, width)
    e, p, w, b = (r.standard_normal(shape).astype(np.float32) for shape in (*shapes, classes))
    targets = r.integers(classes - 1, size=(batch, max(lengths)))
    for n, (count, length) in enumerate(zip(frames, lengths, strict=True)):
        e[n, count:], p[n, length + 1 :], targets[n, length:] = np.nan, np.nan, -100
    return (e, p, spread * w, b), (targets, np.array(frames), np.array(lengths))


def true(floats, indices, g):
    e, p, w, b = (np.nan_to_num(a).astype(float) for a in floats)
    h = np.tanh(e[:, :, None] + p[:, None])
    losses, dz = truth.of_batch(h @ w.T + b, *indices, -1, normalize=True)
    dz = by_sample(g, dz)
    ds = dz @ w * (1 - h**2)
    return losses, ds.sum(2), ds.sum(1), np.einsum("ntuc,ntud->cd", dz, h), dz.sum((0, 1, 2))


def results(floats, indices, g, device="cpu", dtype=torch.float32, wrt=range(4), **options):
    leaves = [torch.tensor(a, dtype=dtype, device=device) for a in floats]
    wanted = [leaves[i].requires_grad_() for i in wrt]
    indices = [torch.tensor(a, device=device) for a in indices]
    value = L.linear_rnnt_loss(
        *leaves[:3], *indices, bias=leaves[3], **{"reduction": "none"} | options
    )
    found = torch.autograd.grad(value, wanted, torch.tensor(g, device=device).to(value.dtype))
    return [a.detach().double().cpu().numpy() for a in (value, *found)]


def assert_near(found, expected, tolerance=1e-5):
    for a, b in zip(found, expected, strict=True):
        assert_allclose(a, b, 0, tolerance * np.abs(b[np.isfinite(b)]).max())


@pytest.fixture
def small_chunks(monkeypatch):
    """They cut samples apart, and hold parts of several."""
    monkeypatch.setattr(driver, "_CPU_ROWS", 33)


def test_in_small_chunks(device, small_chunks):
    (floats, indices), g = arguments(), upstream(4)
    found = results(floats, indices, g, device)
    assert_near(found, true(floats, indices, g))
    assert not found[1][np.isnan(floats[0])].any() and not found[2][np.isnan(floats[1])].any()


@pytest.mark.parametrize("wrt", range(4))
def test_one_gradient_of_a_mean(wrt):
    floats, indices = arguments(FRAMES[:3], LENGTHS[:3])
    losses, *gradients = true(floats, indices, np.full(3, -0.6 / 3))
    found = results(floats, indices, -0.6, wrt=[wrt], reduction="mean")
    assert_near(found, [np.array(losses.mean()), gradients[wrt]])


def test_backward_leaves_out_only_what_no_path_passes(monkeypatch):
    (floats, indices), g, sizes = arguments([90, 70], [40, 25], spread=4.0), upstream(2), []
    packed = driver.packed

    def counting(wanted, size):
        wanted = list(wanted)
        sizes.append(sum(np.prod(patch.shape) for patch in wanted))
        return packed(wanted, size)

    monkeypatch.setattr(driver, "packed", counting)
    assert_near(results(floats, indices, g), true(floats, indices, g), 5e-5)
    assert sizes[0] == 90 * 41 + 70 * 26 and sizes[1] < sizes[0] / 2


def test_padding_costs_no_matmul(monkeypatch, small_chunks):
    (floats, indices), rows, multiply = arguments(), [], Matmul.__call__

    def counting(self, a, *others):
        rows.append(len(a))
        multiply(self, a, *others)

    monkeypatch.setattr(Matmul, "__call__", counting)
    L.linear_rnnt_loss(*map(torch.tensor, (*floats[:3], *indices)))
    assert sum(rows) == np.dot(FRAMES, np.add(LENGTHS, 1)) and max(rows) <= 33


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (dict(activation="gelu"), ValueError, "activation must be one of"),
        (dict(blank=70), ValueError, "blank must be between -70 and 69"),
        (dict(predictor=torch.zeros(4, 5, 7)), ValueError, r"expected \[4, U \+ 1, 6\]"),
        (dict(predictor=torch.zeros(4, 4, 6)), ValueError, "is 4 for sample 0; allowed are 0 to 3"),
        (dict(weight=torch.zeros(70, 5)), ValueError, r"weight has shape \(70, 5\)"),
        (dict(logit_lengths=[19, 20, 1, 0]), ValueError, "logit_lengths is 20 for sample 1"),
        (dict(targets=torch.full((4, 4), 69)), IndexError, "69 at position 0 of sample 0"),
    ],
)
def test_bad_arguments(change, error, message):
    floats, indices = arguments()
    names = "encoder", "predictor", "weight", "targets", "logit_lengths", "target_lengths"
    given = dict(zip(names, map(torch.tensor, (*floats[:3], *indices)), strict=True))
    with pytest.raises(error, match=message):
        L.linear_rnnt_loss(**given | change)


@pytest.mark.exhaustive
@pytest.mark.parametrize(("dtype", "scale"), [("bfloat16", 1), ("float16", 1), ("float16", 1e-7)])
def test_sweep_of_autocast(device, small_chunks, dtype, scale):
    """No worse than the unfused computation, and a small upstream gradient does not underflow."""
    (floats, indices), g = arguments(FRAMES[:3], LENGTHS[:3]), upstream(3)
    with torch.autocast(device, getattr(torch, dtype)):
        value, *found = results(floats, indices, scale * g, device)
    tolerance = 2 * torch.finfo(getattr(torch, dtype)).eps
    assert_near([value, *(a / scale for a in found)], true(floats, indices, g), tolerance)


@pytest.mark.exhaustive
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-12), (torch.bfloat16, 2**-6)])
def test_sweep_of_dtypes(small_chunks, dtype, tolerance):
    (floats, indices), g = arguments(), upstream(4)
    floats = [torch.tensor(a).to(dtype).double().numpy() for a in floats]
    assert_near(results(floats, indices, g, dtype=dtype), true(floats, indices, g), tolerance)
