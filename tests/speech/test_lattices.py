"""CTC and the transducer on every back end, beyond the cases of `tests/table.py`."""

import math
import os

import ml_dtypes
import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

import dloss.torch as L
from dloss.core.backends import choice
from dloss.ops import lattice
from dloss.torch.bridge import run
from tests import contract
from tests.speech.batches import Batch, by_sample, drawn, padded, small, upstream
from tests.speech.truth import of_batch
from tests.torch.front import to_numpy, to_torch

both = pytest.mark.parametrize("transducer", [False, True], ids=["ctc", "rnnt"])
either_way = pytest.mark.parametrize("normalize", [False, True], ids=["scores", "logits"])


def loss_of(x, targets, frames, lengths, blank, normalize=False, reduction="none", **options):
    if x.ndim == 4:
        options |= dict(reduction=reduction, fused_log_softmax=normalize)
        return L.rnnt_loss(x, targets, frames, lengths, blank, **options)
    if normalize:  # As JAX and Paddle call it.
        return run(
            lattice.bind_ctc(x, targets, frames, lengths, blank, reduction, False, None, True, True)
        )
    return L.ctc_loss(x.transpose(0, 1), targets, frames, lengths, blank, reduction, **options)


def results(batch, device, g, **options):
    x, *indices = (to_torch(a, device) for a in batch[:4])
    value = loss_of(x.requires_grad_(), *indices, batch.blank, **options)
    (dx,) = torch.autograd.grad(value, x, torch.tensor(g, dtype=value.dtype, device=device))
    assert_array_equal(to_numpy(x).astype(float), batch.x.astype(float))
    assert value.dtype == dx.dtype == x.dtype
    return to_numpy(value).astype(float), to_numpy(dx).astype(float)


def check(batch, device, normalize=False, long=False, tolerance=1e-5):
    g = upstream(len(batch.x)).astype(batch.x.dtype).astype(float)
    losses, dx = results(batch, device, g, normalize=normalize)
    expected, grads = of_batch(*batch, normalize)
    assert_allclose(losses, expected, tolerance)
    if long:
        assert_allclose(dx / by_sample(g, np.ones_like(dx)), grads, 0, tolerance)
    else:  # A log-softmax's gradient subtracts, but a posterior keeps its digits however small.
        assert_allclose(dx, by_sample(g, grads), tolerance, tolerance / 10 if normalize else 1e-37)
    assert not dx[np.isnan(batch.x)].any()


@both
def test_the_two_truths_agree(transducer):
    x, *rest = batch = small(transducer, float)
    names = "targets", "logit_lengths" if transducer else "input_lengths", "target_lengths", "blank"
    given = dict(logits=x) if transducer else dict(log_probs=x.swapaxes(0, 1))
    given |= dict(zip(names, rest, strict=True), reduction="none")
    operator = "rnnt_loss" if transducer else "ctc_loss"
    g, value, gradients = contract.expected(operator, given, "float64")
    losses, dx = of_batch(*batch, normalize=transducer)
    dx = by_sample(g, dx) if transducer else by_sample(g, dx).swapaxes(0, 1)
    contract.assert_true(losses, value, "float64", "value")
    contract.assert_true(dx, *gradients.values(), "float64", "gradient")


def test_known_values(device):
    def ctc(*frames):
        x = np.array([frames], np.float32)
        return results(padded(x, [[1]], [len(frames)], [1], 0), device, [1.0])

    loss, dx = ctc([0, 0])
    assert (loss.tolist(), dx.tolist()) == ([0], [[[0, -1]]])
    loss, dx = ctc(*np.log([[0.5, 0.5]] * 2))
    assert_allclose([*loss, *dx.ravel()], [math.log(4 / 3), -1 / 3, -2 / 3, -1 / 3, -2 / 3], 1e-6)
    batch = padded(np.zeros((1, 2, 2, 2), np.float32), [[0]], [2], [1], -1)
    assert_allclose(results(batch, device, [1.0], normalize=True)[0], math.log(4), 1e-6)


def test_ctc_of_logits(device):
    batch = small(False)
    batch.x[:3] *= 6
    batch.x[0, 1:3, batch.blank] = batch.x[1, :, 0] = -np.inf
    check(batch, device, normalize=True)


@both
def test_no_labels(device, transducer):
    batch = small(transducer)
    check(batch._replace(targets=batch.targets[:, :0], lengths=0 * batch.lengths), device)


def test_a_sample_with_no_path_changes_no_other(device):
    batch, g = small(False), upstream(8)
    losses, grads = of_batch(*batch)
    assert np.isinf(losses).tolist() == [False] * 5 + [True] * 3
    found, dx = results(batch, device, np.where(np.isinf(losses), np.nan, g), zero_infinity=True)
    assert_allclose(found, np.where(np.isinf(losses), 0, losses), 1e-5)
    assert_allclose(dx, by_sample(g, grads), 1e-5)
    assert results(batch, device, 1.0, reduction="mean")[0] == np.inf


@both
@either_way
def test_nan_spreads_to_its_own_sample_alone(device, transducer, normalize):
    batch, g = small(transducer), upstream(8)
    clean = results(batch, device, g, normalize=normalize)
    batch.x[1, 2, ..., batch.blank] = np.nan
    losses, dx = results(batch, device, g, normalize=normalize)
    assert np.isnan(losses[1]) and np.isnan(dx[1]).any() and not dx[1, 5].any()
    for a, b in zip((losses, dx), clean, strict=True):
        assert_array_equal(np.delete(a, 1, 0), np.delete(b, 1, 0))


BAD = [
    ("frames", 1, 7, ValueError, "_lengths is 7 for sample 1; allowed are 0 to 6"),
    ("frames", 1, -1, ValueError, "_lengths is -1 for sample 1"),
    ("lengths", 1, 4, ValueError, "target_lengths is 4 for sample 1; allowed are 0 to 3"),
    ("lengths", 1, -(2**40), ValueError, f"target_lengths is -{2**40} for sample 1"),
    ("targets", (1, 2), 5, IndexError, "has 5 at position 2 of sample 1; allowed are 0 to 4"),
    ("targets", (1, 0), -(2**40), IndexError, "position 0 of sample 1"),
    ("targets", (1, 1), 2, IndexError, "has 2 at position 1 of sample 1; .* except the blank 2"),
]


@both
@pytest.mark.parametrize(("name", "at", "value", "error", "message"), BAD)
def test_a_bad_sample_raises_or_is_nan(device, transducer, name, at, value, error, message):
    batch, g = small(transducer), upstream(8)
    getattr(batch, name)[at] = value
    if choice.name != "triton":
        with pytest.raises(error, match=message):
            results(batch, device, g)
        return
    (losses, dx), (expected, grads) = results(batch, device, g), of_batch(*small(transducer))
    assert np.isnan(losses[1]) and np.isnan(dx[1]).all()
    assert_allclose(np.delete(losses, 1), np.delete(expected, 1), 1e-5)
    assert_allclose(np.delete(dx, 1, 0), np.delete(by_sample(g, grads), 1, 0), 1e-5)


@pytest.mark.parametrize("count", [14, 16])
def test_labels_end_to_end_must_add_up(device, count):
    batch = small(False)._replace(targets=np.ones(count, int))
    if choice.name == "triton":
        assert np.isnan(results(batch, device, upstream(8))[0]).all()
        return
    with pytest.raises(ValueError, match=f"{count} labels end to end, but target_lengths has 15"):
        results(batch, device, upstream(8))


@both
def test_several_vectors_of_positions(device, transducer):
    check(drawn(transducer, [9 if transducer else 45, 40], [35, 17], 5), device, long=True)


@pytest.mark.exhaustive
@both
@pytest.mark.parametrize("spread", [0.1, 1.0, 8.0])
def test_five_thousand_frames(device, transducer, spread):
    if choice.name == "triton" and device == "cpu":
        pytest.skip("the interpreter takes minutes")
    if choice.name == "formula" and spread != 1:
        pytest.skip("one long run of the formula is enough")
    batch = drawn(transducer, [5000, 4100], [150 if transducer else 900, 60], 5, spread)
    check(batch, device, transducer, long=True)


@pytest.mark.exhaustive
@both
@pytest.mark.parametrize("classes", [5, 37, 300, 2100])
def test_sweep_of_classes(device, transducer, classes):
    batch = drawn(
        transducer, [35, 21] if classes < 2000 else [4], [17, 3][: 1 + (classes < 2000)], classes
    )
    check(batch._replace(lengths=np.minimum(batch.lengths, batch.frames // 2)), device, True, True)


@pytest.mark.exhaustive
@both
@pytest.mark.parametrize("dtype", [np.float64, np.float16, ml_dtypes.bfloat16])
def test_sweep_of_dtypes(device, transducer, dtype):
    if choice.name == "triton" and dtype is np.float64:
        pytest.skip("the Triton kernels take no float64")
    batch = small(transducer, dtype=dtype)
    if dtype is np.float64:
        return check(batch, device, transducer, tolerance=1e-12)
    g, eps = upstream(8).astype(dtype).astype(float), float(ml_dtypes.finfo(dtype).eps)
    losses, dx = results(batch, device, g, normalize=transducer)
    expected, grads = of_batch(*batch, transducer)
    assert_allclose(losses, expected, 0.51 * eps)  # rounded once
    assert_allclose(dx, by_sample(g, grads), 0.51 * eps, 1e-6)


@pytest.mark.exhaustive
@both
def test_sweep_of_strides_and_index_dtypes(device, transducer):
    batch, g = small(transducer), upstream(8)
    expected = results(batch, device, g, normalize=transducer)
    x, *indices = (to_torch(a, device) for a in batch[:4])
    x = x.transpose(0, -1).contiguous().transpose(0, -1).requires_grad_()
    kinds = torch.int8, torch.int32, torch.uint8
    indices = [torch.stack([a, a], -1).to(k)[..., 1] for a, k in zip(indices, kinds, strict=True)]
    value = loss_of(x, *indices, batch.blank, transducer)
    (dx,) = torch.autograd.grad(value, x, to_torch(np.repeat(g, 2), device).float()[::2])
    for a, b in zip((value, dx), expected, strict=True):
        assert_allclose(to_numpy(a), b, 1e-6, 1e-7)


@both
def test_any_thread_count_gives_the_same_bits(transducer):
    batch, before = (
        drawn(transducer, [90, 70, 80, 50] * 2, [30, 9, 20, 1] * 2, 5),
        torch.get_num_threads(),
    )
    found = []
    try:
        for count in 1, 3:
            torch.set_num_threads(count)
            found.append(results(batch, "cpu", -0.7, reduction="mean"))
    finally:
        torch.set_num_threads(before)
    for a, b in zip(*found, strict=True):
        assert_array_equal(a, b)


@pytest.mark.skipif(not os.environ.get("DLOSS_TEST_HUGE"), reason="set DLOSS_TEST_HUGE")
def test_logits_past_two_to_the_31_elements():
    """It needs 9 GiB. The last sample lies wholly past that limit."""
    x = torch.zeros(2**7 + 1, 16, 4, 2**18, dtype=torch.bfloat16)
    x[-1] = torch.randn(x.shape[1:], generator=torch.Generator().manual_seed(0))
    indices = torch.tensor([[2**18 - 2, 0, 5]]).expand(len(x), 3), [16] * len(x), [3] * len(x)
    losses = L.rnnt_loss(x.requires_grad_(), *indices, reduction="none")
    (dx,) = torch.autograd.grad(losses, x, torch.full_like(losses, -2))
    last = Batch(x[-1:].detach().float().numpy(), *(np.array(a[-1:]) for a in indices), -1)
    expected, grads = of_batch(*last, normalize=True)
    assert_allclose(losses[-1].item(), expected[0], 2**-8)
    assert_allclose(dx[-1:].float().numpy(), -2 * grads, 2**-8, 1e-7)
