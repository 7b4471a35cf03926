"""`dloss.losses` beside the same losses in plain float64 PyTorch, and beside MONAI's and timm's."""

import importlib.util
import math
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import dloss
import dloss.torch as L
from dloss.losses import asymmetric_loss, dice_loss, margin_cross_entropy, softmax_focal_loss
from tests import contract
from tests.compiler.fronts import FRONTS, every_front
from tests.compiler.test_rowwise import with_gradients
from tests.deferred.twins import in_small_chunks, never_whole
from tests.marks import quick_only


def plain_dice(
    z, target, activation="softmax", ignore_index=-100, include_background=True, batch=False,
    alpha=0.5, beta=0.5, smooth=1e-5, cross_entropy=0.0, reduction="mean",
):  # fmt: skip
    if target.ndim < z.ndim:
        kept = (target.long() != ignore_index)[:, None].expand_as(z)
        t = F.one_hot(target.long() * kept[:, 0], z.shape[1]).movedim(-1, 1).to(z.dtype)
    else:
        kept, t = target.to(z.dtype) != ignore_index, target.to(z.dtype)
    p, axes = (
        z.softmax(1) if activation == "softmax" else z.sigmoid(),
        [0] * batch + [*range(2, z.ndim)],
    )
    both, false, missed = ((a * kept).sum(axes) for a in (p * t, p * (1 - t), (1 - p) * t))
    loss = 1 - (2 * both + smooth) / (2 * (both + alpha * false + beta * missed) + smooth)
    loss = loss if include_background else loss[..., 1:]
    if activation == "softmax":
        entropy = -t * z.log_softmax(1) * z.shape[1]
    else:
        entropy = F.binary_cross_entropy_with_logits(z, t, reduction="none")
    return _reduced(loss, reduction) + cross_entropy * entropy[kept].mean()


def _reduced(loss, reduction):
    return loss if reduction == "none" else getattr(loss, reduction)()


def plain_focal(z, target, weight=None, gamma=2.0, ignore_index=-100):
    each = F.cross_entropy(z, target.long(), reduction="none", ignore_index=ignore_index)
    kept = target.long() != ignore_index
    weights = torch.ones_like(each[kept]) if weight is None else weight[target.long()[kept]]
    return (weights * (1 - torch.exp(-each[kept])) ** gamma * each[kept]).sum() / weights.sum()


def plain_margin(c, target, margin1=1.0, margin2=0.5, margin3=0.0, scale=64.0):
    own = torch.cos(margin1 * c.acos() + margin2) - margin3
    return F.cross_entropy(scale * torch.where(F.one_hot(target, c.shape[1]) == 1, own, c), target)


def plain_asymmetric(z, y, gamma_neg=4.0, gamma_pos=1.0, clip=0.05, reduction="sum"):
    p, q, y = z.sigmoid(), (1 - z.sigmoid() + clip).clamp(max=1), y.to(z.dtype)
    miss, gamma = y * (1 - p) + (1 - y) * (1 - q), gamma_pos * y + gamma_neg * (1 - y)
    return _reduced(-(y * p.log() + (1 - y) * q.log()) * miss.clamp(min=1e-99) ** gamma, reduction)


RNG = np.random.default_rng(0)
IMAGES, VOLUMES = (2 * RNG.normal(size=shape) for shape in ((2, 4, 6, 7), (2, 3, 3, 4, 5)))
PIXELS = np.where(RNG.random((2, 6, 7)) < 0.2, 255, RNG.integers(4, size=(2, 6, 7))).astype("u1")
VOXELS, SOFT = RNG.integers(3, size=(2, 3, 4, 5)), RNG.random(IMAGES.shape)
MASKS = np.where(RNG.random(IMAGES.shape) < 0.1, 255, SOFT < 0.3).astype("u1")
COSINES, IDS = RNG.uniform(-0.95, 0.95, (9, 40)), RNG.integers(40, size=9)
DICE, FOCAL = (dice_loss, plain_dice), (softmax_focal_loss, plain_focal)
MARGIN, ASYMMETRIC = (margin_cross_entropy, plain_margin), (asymmetric_loss, plain_asymmetric)
CASES = {
    "Dice with cross entropy": (*DICE, [IMAGES, PIXELS], dict(ignore_index=255, cross_entropy=0.7)),
    "focal": (*FOCAL, [IMAGES, PIXELS, RNG.random(4)], dict(ignore_index=255, gamma=0.5)),
    "ArcFace": (*MARGIN, [COSINES, IDS], {}),
    "asymmetric": (*ASYMMETRIC, [IMAGES, SOFT < 0.3], {}),
    "Tversky": (*DICE, [VOLUMES, VOXELS], dict(alpha=0.3, beta=0.7, smooth=1.0, reduction="none")),
    "Dice of a batch": (
        *DICE,
        [VOLUMES, VOXELS],
        dict(batch=True, include_background=False, cross_entropy=1),
    ),
    "Dice of probabilities": (*DICE, [IMAGES, SOFT], dict(cross_entropy=2.0, reduction="sum")),
    "Dice of masks": (
        *DICE,
        [IMAGES, MASKS],
        dict(activation="sigmoid", ignore_index=255, cross_entropy=1),
    ),
    "sigmoid Dice of labels": (
        *DICE,
        [VOLUMES, VOXELS],
        dict(activation="sigmoid", cross_entropy=1),
    ),
    "focal of volumes": (*FOCAL, [VOLUMES, VOXELS], {}),
    "every margin": (
        *MARGIN,
        [COSINES, IDS],
        dict(margin1=1.35, margin2=0.2, margin3=0.1, scale=20),
    ),
    "soft asymmetric": (
        *ASYMMETRIC,
        [IMAGES, SOFT],
        dict(gamma_pos=0.0, clip=0.0, reduction="none"),
    ),
}
QUICK = list(CASES)[:4]


def check(front, case, dtype="float32"):
    ours, plain, arrays, options = CASES[case]
    with torch.no_grad():
        g = contract.upstream(plain(*map(torch.tensor, arrays), **options).shape, "float64")
    true = FRONTS["torch"](plain, arrays, g, **options)
    given = [a.astype(dtype) if a.dtype.kind == "f" else a for a in arrays]
    for got, wanted in zip(front(ours, given, g.astype(dtype), **options), true, strict=True):
        assert got.dtype == dtype and got.shape == wanted.shape and abs(wanted).max() > 1e-4
        np.testing.assert_allclose(
            got, wanted, atol=max(2e-5, 4 * np.finfo(dtype).eps) * abs(wanted).max()
        )


@every_front("numpy", "torch formula")
@pytest.mark.parametrize("case", CASES)
def test_equals_plain_pytorch(front, case):
    check(front, case)


@every_front("torch", "jax", "paddle", "torch.func", "triton")
@pytest.mark.parametrize("case", quick_only(CASES, QUICK))
def test_in_every_framework(front, case):
    check(front, case)


@pytest.mark.parametrize("case", QUICK)
def test_one_graph(case):
    ours, _, arrays, options = CASES[case]
    z, *others = map(torch.tensor, arrays)
    compiled = torch.compile(partial(ours, **options), backend="aot_eager", fullgraph=True)
    true = with_gradients(ours(z.requires_grad_(), *others, **options), z)
    assert_close(with_gradients(compiled(z, *others), z), true)


def test_dice_takes_images_as_they_come():
    z, labels = torch.tensor(IMAGES, dtype=torch.float32, requires_grad=True), torch.tensor(PIXELS)
    loss = partial(dice_loss, ignore_index=255, cross_entropy=1.0)
    true = with_gradients(loss(z, labels), z)
    for value in (
        loss(z.contiguous(memory_format=torch.channels_last), labels),
        loss(z, labels[:, None].float()),
        loss(z.permute(0, 2, 3, 1), labels.long(), axis=-1),
    ):
        assert_close(with_gradients(value, z), true)
    mask = labels == 1
    assert dice_loss(z[:, :1], mask, activation="sigmoid") == dice_loss(
        z[:, :1], mask[:, None], activation="sigmoid"
    )


def test_dice_sums_half_precision_in_float32():
    z, labels = (
        torch.randn(1, 2, 512, 512).half().requires_grad_(),
        torch.ones(1, 512, 512, dtype=torch.uint8),
    )
    loss = dice_loss(z, labels, cross_entropy=1.0)
    assert_close(loss, plain_dice(z.float(), labels, cross_entropy=1.0).half())


@pytest.mark.parametrize("smooth", [1e-5, 0])
def test_an_image_with_every_pixel_ignored(smooth):
    z, labels = torch.tensor(IMAGES, requires_grad=True), torch.tensor(PIXELS)
    loss = partial(dice_loss, ignore_index=255, cross_entropy=1.0, smooth=smooth)
    labels[0] = 255
    value, dz = with_gradients(loss(z, labels), z)
    assert value.isfinite() and not dz[0].any() and dz[1].abs().sum() > 0.01
    value, dz = with_gradients(loss(z, torch.full_like(labels, 255)), z)
    assert value == 0 and not dz.any()


@pytest.mark.parametrize("backend", ["cpu", "formula"])
@pytest.mark.parametrize(
    ("loss", "z", "target", "options", "value", "gradient"),
    [
        (softmax_focal_loss, [0, 0], 0, {}, 0.1732868, [-0.2982868, 0.2982868]),
        (
            softmax_focal_loss,
            [20, 0],
            0,
            {"gamma": 0.5},
            9.35762e-14,
            [-1.403643e-13, 1.403643e-13],
        ),
        (softmax_focal_loss, [20, 0], 0, {"gamma": 0.0}, 2.061154e-9, [-2.061154e-9, 2.061154e-9]),
        (softmax_focal_loss, [200, 0], 0, {"gamma": 0.01}, 0, [0, 0]),
        (softmax_focal_loss, [95, 0], 0, {"gamma": 0.01}, 0, [0, 0]),
        (softmax_focal_loss, [-200, 0], 0, {}, 200, [-1, 1]),
        (
            dice_loss,
            [[20], [0]],
            [0],
            {"smooth": 0, "batch": True, "beta": 1, "alpha": 0},
            1.030577e-9,
            [[-1.030577e-9], [1.030577e-9]],
        ),
        (
            margin_cross_entropy,
            [1, 1],
            0,
            {"margin2": 0.0, "margin3": 0.5, "scale": 2},
            1.3132617,
            [-1.4621172, 1.4621172],
        ),
        (
            asymmetric_loss,
            [-math.inf, math.inf, 20, -9],
            [0, 1, 1, 0],
            {},
            4.248354e-18,
            [0, 0, -8.496709e-18, 0],
        ),
    ],
)
def test_tails(loss, z, target, options, value, gradient, backend):
    with dloss.backend(backend):
        found = dloss.value_and_grad(loss)(np.float32([z]), np.array([target]), **options)
    for got, wanted in zip(found, (value, [gradient]), strict=True):
        np.testing.assert_allclose(got, wanted, rtol=1e-5, atol=1e-37)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_a_cosine_at_or_past_one(dtype):
    c = torch.tensor(
        [[1, 0.9], [-1, 0], [1.001, 0.9], [-1.001, 0]], dtype=dtype, requires_grad=True
    )
    each = margin_cross_entropy(c, torch.zeros(4, dtype=torch.long), reduction="none")
    (dc,) = torch.autograd.grad(each.sum(), c)
    assert (
        dc.isfinite().all()
        and dc.all()
        and torch.equal(dc[:2], dc[2:])
        and torch.equal(each[:2], each[2:])
    )


@pytest.mark.parametrize("name", ["ArcFace", "focal"])
def test_without_the_logits(name):
    ours, plain, *_ = CASES[name]
    x, w = (F.normalize(torch.tensor(RNG.normal(size=(n, 8)))).requires_grad_() for n in (9, 40))
    others = [
        torch.tensor(IDS),
        *[torch.rand(40, dtype=torch.float64, requires_grad=True)] * (name == "focal"),
    ]
    leaves = x, w, *others[1:]
    true = with_gradients(plain(x @ w.T, *others), *leaves)
    assert_close(with_gradients(ours.linear(x, w, *others), *leaves), true)
    with in_small_chunks(), never_whole():
        assert_close(with_gradients(ours(L.deferred_linear(x, w), *others), *leaves), true)
    arrays = [a.detach().numpy() for a in (x, w, *others)]
    value, pullback = dloss.vjp(ours.linear, *arrays, argnums=[0, 1, 3][: len(leaves)])
    found = value, *pullback(contract.upstream((), "float64"))
    assert_close(list(map(torch.tensor, found)), true)


def test_errors_name_the_cause():
    z, labels = torch.zeros(2, 3, 4), torch.zeros(2, 4, dtype=torch.long)
    for call, error, words in [
        (lambda: dice_loss(z, labels.T), ValueError, "target has shape"),
        (lambda: dice_loss(z, labels + 3), IndexError, "allowed are 0 to 2"),
        (lambda: dice_loss(z, labels, axis=0), ValueError, "samples must come first"),
        (lambda: dice_loss(z, labels, activation="relu"), ValueError, "activation"),
        (lambda: dice_loss(z[:, :1], labels), ValueError, "one class"),
        (lambda: softmax_focal_loss(z, labels, torch.ones(4)), ValueError, "weight has shape"),
        (lambda: asymmetric_loss(z, z[..., :1]), ValueError, "target has shape"),
    ]:
        with pytest.raises(error, match=words):
            call()


def test_numpy_refuses_a_step_that_it_cannot_differentiate():
    def joined(z):
        return 2 * softmax_focal_loss(z, [0]) / (1 - softmax_focal_loss(z[:, ::-1], [0]))

    z = torch.tensor([[0.3, -0.2]], dtype=torch.float64, requires_grad=True)
    true = 2 * plain_focal(z, torch.tensor([0])) / (1 - plain_focal(z, torch.tensor([1])))
    found = dloss.value_and_grad(joined)(z.detach().numpy())
    assert_close(list(map(torch.tensor, found)), [true.detach(), *torch.autograd.grad(true, z)])
    for step in np.exp, np.asarray, lambda a: np.concatenate([a, a]):
        with pytest.raises(TypeError):
            dloss.value_and_grad(lambda z, step=step: softmax_focal_loss(step(z), [0]))([[0.0, 1]])


def test_equals_monai():
    losses = pytest.importorskip("monai.losses")
    z, labels = torch.tensor(VOLUMES, requires_grad=True), torch.tensor(VOXELS)[:, None]
    both = dict(to_onehot_y=True, softmax=True)
    for theirs, options in [
        (losses.DiceLoss(**both), {}),
        (
            losses.DiceCELoss(**both, include_background=False, batch=True),
            dict(include_background=False, batch=True, cross_entropy=1),
        ),
        (losses.TverskyLoss(**both, alpha=0.3, beta=0.7), dict(alpha=0.3, beta=0.7, smooth=2e-5)),
    ]:
        assert_close(
            with_gradients(dice_loss(z, labels, **options), z), with_gradients(theirs(z, labels), z)
        )


def test_equals_timm():
    """Only its one file is loaded, since the package needs torchvision."""
    if (package := importlib.util.find_spec("timm")) is None:
        pytest.skip("timm is absent")
    path = Path(package.origin).parent / "loss" / "asymmetric_loss.py"
    spec = importlib.util.spec_from_file_location("asymmetric", path)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    z, y = (torch.tensor(a, dtype=torch.float32).view(12, -1) for a in (IMAGES, SOFT < 0.3))
    for reduction in "sum", "batchmean":
        theirs = module.AsymmetricLossMultiLabel(reduction=reduction)(z.requires_grad_(), y)
        ours = asymmetric_loss(z, y, reduction=reduction)
        assert_close(with_gradients(ours, z), with_gradients(theirs, z), rtol=5e-5, atol=1e-6)


def test_a_learnt_gamma_has_its_gradient_at_2():
    z, y, gamma = (
        torch.tensor(IMAGES),
        torch.zeros_like(torch.tensor(IMAGES)[:, 0]).long(),
        torch.tensor(2.0, requires_grad=True),
    )
    each = torch.nn.functional.cross_entropy(z, y, reduction="none")
    ours, plain = (
        softmax_focal_loss(z, y, gamma=gamma),
        ((-torch.expm1(-each)) ** gamma * each).mean(),
    )
    assert_close(with_gradients(ours, gamma), with_gradients(plain, gamma))


def test_masks_refuse_to_ignore_their_own_values():
    masks = SOFT < 0.3
    with pytest.raises(ValueError, match="every 0 out of the masks"):
        dice_loss(IMAGES, masks, ignore_index=0)
    assert dice_loss(IMAGES, masks, ignore_index=None) == dice_loss(IMAGES, masks) > 0
