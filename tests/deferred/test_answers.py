"""Losses as people write them give the values and gradients of real logits, without them."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributions import Categorical

import dloss
import dloss.torch as L
from tests.deferred.twins import B, C, T, assert_fused, never_whole, projected_rows, results


@dloss.pointwise
def poisson(xp, x, y, *, scale=1.0):
    return scale * (xp.exp(x / 4) - y * x)


@dloss.pointwise
def positive_part(xp, x, y):
    return (x - y) ** 2, x > 0


def label(z, t):
    return z.gather(-1, t.y[..., None])[..., 0]


def teacher(t):
    return t.linear(t.x2, t.w2)


def flat(z):
    return z.reshape(-1, z.shape[-1])


def in_place(z, t):
    z = z[:, :-1]
    z /= 0.7
    z.add_(t.by_class).masked_fill_(torch.arange(C) == 3, -30.0)
    return z.logsumexp(-1)


def smoothed(z, t):
    """As `Trainer` smooths labels."""
    surprise = -F.log_softmax(z[..., :-1, :].contiguous(), dim=-1)
    picked = surprise.gather(dim=-1, index=t.y[..., 1:].unsqueeze(-1))
    spread = surprise.sum(dim=-1, keepdim=True, dtype=torch.float64)
    picked.masked_fill_(~t.mask[:, 1:, None], 0.0)
    return 0.9 * picked.sum() + 0.1 * spread.sum() / C


def clip(z, t, loss=F.cross_entropy):
    z, y = t.linear(t.x.view(-1, 4)[:C], t.w) * t.scale.exp(), torch.arange(C, device=z.device)
    return loss(z, y) + loss(z.T, y)


def metrics_first(z, t):
    with torch.no_grad():
        seen = z[:, :-1].logsumexp(-1), z.argmax(-1)
    return *seen, z.logsumexp(-1), label(z.log_softmax(-1), t)


def masked_class(z):
    return z.masked_fill(torch.arange(C) == 3, -math.inf)


STEPS = dict(
    views=lambda z, t: z.view(T, B, C).flatten(0, 1).unsqueeze(0).squeeze(0)[None, ...],
    transposed=lambda z, t: z.transpose(0, 1).contiguous().permute(2, 0, 1).movedim(0, -1),
    reshaped_copy=lambda z, t: z[:, 1:].reshape(-1, C),
    through_flat=lambda z, t: z.view(-1).view(-1, C),
    sliced=lambda z, t: z[1:, ::2],
    selected=lambda z, t: z[1],
    masked=lambda z, t: z[t.mask],
    masked_on_an_axis=lambda z, t: z[:, t.mask[0]],
    repeated=lambda z, t: z[torch.tensor([2, 0, 2])].index_select(1, torch.tensor([4, 4, 1])),
    expanded=lambda z, t: z[:, None].expand(-1, 2, -1, -1),
    chunked=lambda z, t: z.chunk(2, 1)[1],
    classes=lambda z, t: z[..., 1:10][..., ::2],
    numbers=lambda z, t: 1 - z * -2.5 / 3 + 4,
    learned=lambda z, t: z * t.scale.exp() + t.scale,
    by_token=lambda z, t: (z / t.by_token.exp() - t.by_batch)[:, 1:],
    by_class=lambda z, t: (t.by_class * z + t.by_class)[..., 2:],
    dense=lambda z, t: torch.where(t.dense > 0, z, t.dense),
    softcap=lambda z, t: 3 * torch.tanh(z / 3),
    log_softmax=lambda z, t: F.log_softmax(z, -1)[..., 1:],
    softmax=lambda z, t: z.transpose(1, 2).softmax(1).transpose(1, 2),
    two_heads=lambda z, t: z + 0.5 * teacher(t),
    neighbours=lambda z, t: z[:, 1:] - z[:, :-1],
    detached=lambda z, t: z * z.detach(),
    centred=lambda z, t: z - z.max(-1, keepdim=True).values,
)
QUESTIONS = dict(
    cross_entropy=lambda z, t: F.cross_entropy(flat(z), t.labels.flatten()),
    module=lambda z, t: nn.CrossEntropyLoss(reduction="none")(z.transpose(1, 2), t.labels),
    own_module=lambda z, t: L.CrossEntropyLoss(reduction="sum")(z.permute(0, 2, 1), t.labels),
    weighted=lambda z, t: F.cross_entropy(z.mT, t.labels, t.by_class.detach().exp()),
    learned_weights=lambda z, t: L.cross_entropy(z.mT, t.labels, t.by_class.exp()),
    smoothing=lambda z, t: F.cross_entropy(z.mT, t.labels, label_smoothing=0.2),
    both=lambda z, t: L.cross_entropy(z.mT, t.labels, t.by_class.exp(), label_smoothing=0.2),
    one_row=lambda z, t: F.cross_entropy(z[1, 2], t.y[1, 2]),
    all_ignored=lambda z, t: F.cross_entropy(z.mT, t.y * 0 - 100, reduction="sum"),
    probabilities=lambda z, t: F.cross_entropy(flat(z), flat(t.dense).softmax(-1)),
    of_a_teacher=lambda z, t: L.cross_entropy(z.mT, teacher(t).softmax(-1).mT, t.by_class.exp()),
    nll=lambda z, t: F.nll_loss(flat(z).log_softmax(1), t.labels.flatten()),
    nll_module=lambda z, t: L.NLLLoss(t.by_class.detach().exp())(z.mT, t.labels),
    gather=label,
    gather_many=lambda z, t: torch.gather(z.log_softmax(-1), 2, t.ids[:2, :4]),
    gather_probability=lambda z, t: label(z.softmax(-1), t),
    take_along=lambda z, t: torch.take_along_dim(z.softmax(-1).log(), t.y[..., None], dim=-1),
    indexed=lambda z, t: flat(z)[torch.arange(B * T), t.y.flatten()],
    masked_and_indexed=lambda z, t: z.log_softmax(-1)[t.mask, t.y[t.mask]],
    siglip=lambda z, t: F.logsigmoid(t.dense.sign() * (z * t.scale - 10)).sum(),
    one_class=lambda z, t: z.log_softmax(-1)[..., 4].exp(),
    one_listed=lambda z, t: z[..., [4]],
    gather_then_logsumexp=lambda z, t: label(z, t) - torch.logsumexp(z, dim=-1),
    softcap=lambda z, t: ((z := 2 * (z / 3).tanh()).logsumexp(-1), label(z, t), z.argmax(-1)),
    logsumexp_then_gather=lambda z, t: (z := z * t.by_class).logsumexp(-1) - label(z, t),
    row_by_row=lambda z, t: torch.stack([torch.special.logsumexp(row, -1) for row in z]),
    z_loss=lambda z, t: (L.cross_entropy(z[:, :-1].mT, t.labels[:, 1:]), z.logsumexp(-1) ** 2),
    sums=lambda z, t: (z.sum(-1), z.mean(axis=2, keepdims=True), z.sum((0, 2)), z.square().mean()),
    counts=lambda z, t: ((z > 0).sum(-1), z.isnan().any(), (z < 9).all(-1)),
    entropy=lambda z, t: -(z.softmax(-1) * z.log_softmax(-1)).sum(-1),
    entropy_by_exp=lambda z, t: (-(p := z.log_softmax(-1)).exp() * p).sum(-1),
    entropy_by_logits=lambda z, t: z.logsumexp(-1) - torch.sum(F.softmax(z, -1) * z, dim=-1),
    entropy_by_entr=lambda z, t: torch.special.entr(z.softmax(-1)).sum(-1),
    entropy_half_detached=lambda z, t: (z.softmax(-1).detach() * z.log_softmax(-1)).sum(-1),
    categorical=lambda z, t: ((d := Categorical(logits=z)).entropy(), d.log_prob(t.y)),
    by_hand=lambda z, t: label(z - z.logsumexp(-1, keepdim=True), t),
    max=lambda z, t: (*z.max(-1), *z.mT.min(1, keepdim=True), z.amax(-1), z.max(), z.amin((1, 2))),
    ties=lambda z, t: (z.clamp(max=0.5) + (z - z.detach())).max(),
    argmax=lambda z, t: (z.argmax(-1), z.logsumexp(-1), z.argmax(2, True), z.argmin(-1)),
    topk=lambda z, t: (*z.topk(3), *z.mT.topk(2, 1, largest=False)),
    kl=lambda z, t: F.kl_div(z.log_softmax(-1), teacher(t).softmax(-1), reduction="batchmean"),
    kl_broadcast=lambda z, t: F.kl_div(z[:1], t.dense.softmax(-1), reduction="batchmean"),
    kl_by_token=lambda z, t: L.kl_div(
        z.log_softmax(-1), teacher(t).log_softmax(-1), reduction="none", log_target=True
    ).sum(-1),
    kl_by_hand=lambda z, t: (z.softmax(-1) * (z.log_softmax(-1) - teacher(t).log_softmax(-1))).sum(
        2
    ),
    distillation=lambda z, t: L.distillation_loss(z, teacher(t), temperature=2.0, mask=t.mask),
    dense_teacher=lambda z, t: L.distillation_loss(t.dense, z, reduction="none"),
    bce=lambda z, t: nn.BCEWithLogitsLoss(pos_weight=t.by_class.detach())(z, t.dense.sigmoid()),
    bce_weighted=lambda z, t: (
        F.binary_cross_entropy_with_logits(z, t.dense.sigmoid(), reduction="none") * t.by_token
    ).sum(),
    bce_ignoring=lambda z, t: L.binary_cross_entropy_with_logits(
        z, t.dense.long(), ignore_index=-1, reduction="sum", normalize=True
    ),
    bce_flattened=lambda z, t: F.binary_cross_entropy_with_logits(
        z.view(-1), t.dense.sigmoid().view(-1)
    ),
    focal=lambda z, t: L.sigmoid_focal_loss(z, t.dense.sigmoid(), reduction="mean"),
    pointwise=lambda z, t: poisson(z, t.by_class, scale=t.scale, reduction="sum"),
    pointwise_counted=lambda z, t: positive_part(z, t.dense),
    in_place=in_place,
    smoothed=smoothed,
    clip=clip,
    own_clip=lambda z, t: clip(z, t, L.cross_entropy),
    columns=lambda z, t: (
        (z := t.linear(t.x[0], t.w, t.b) * t.by_class).log_softmax(0).diagonal().exp(),
        z[1:, 2:].logsumexp(0),
        z.mean(0),
    ),
    metrics_first=metrics_first,
    masked_class=lambda z, t: (
        label(masked_class(z).softmax(-1), t),
        masked_class(z).logsumexp(-1),
    ),
    masked_rows=lambda z, t: z.detach().masked_fill(t.mask[..., None], -math.inf).logsumexp(-1),
    few_rows=lambda z, t: (z[:, -1] @ t.by_class, z[0, 1].cumsum(0), z[1, 2, 3] * 2),
    no_rows=lambda z, t: z[t.mask & False].logsumexp(-1).sum(),
    like=lambda z, t: z.new_zeros(3) + torch.ones_like(z).sum(),
)


@pytest.mark.parametrize("step", STEPS)
def test_steps(step):
    def use(z, t):
        z = STEPS[step](z, t)
        return z.logsumexp(-1), z.sin().sum(-1), z.gather(-1, z.argmin(-1, keepdim=True))

    assert_fused(use)


@pytest.mark.exhaustive
@pytest.mark.parametrize("question", QUESTIONS)
def test_questions(question):
    assert_fused(QUESTIONS[question])


@pytest.mark.parametrize("question", QUESTIONS)
def test_questions_of_a_stored_product(question):
    def use(z, t):
        def linear(x, w, b=None):  # Wider features make the product smaller than its factors.
            return narrow(F.pad(x, (0, 20)), F.pad(w, (0, 20)), b)

        narrow, t.linear = t.linear, linear
        return QUESTIONS[question](linear(t.x, t.w, t.b), t)

    assert_fused(use, large=False)


def test_a_cast_sets_the_precision_of_what_follows():
    def use(z, t):
        wide = z.bfloat16().float().double().to("cpu")
        return wide.logsumexp(-1).detach() * 1e6 % 1, z.half().float().logsumexp(-1)

    assert_fused(use, torch.float32, 2e-3)


SOME = "cross_entropy", "smoothed", "logsumexp_then_gather", "entropy", "clip", "kl", "sums"


@pytest.mark.exhaustive
@pytest.mark.parametrize("question", SOME)
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 0.04)])
def test_narrower_dtypes(question, dtype, tolerance):
    assert_fused(QUESTIONS[question], dtype, tolerance)


@pytest.mark.parametrize("question", SOME)
def test_autocast(question):
    def use(z, t):
        with torch.autocast("cpu"):
            return QUESTIONS[question](t.linear(t.x, t.w, t.b), t)

    assert_fused(use, torch.float32, 0.04)


@pytest.mark.parametrize("question", [*SOME, "metrics_first"])
def test_without_kernels(question):
    with dloss.backend("formula"):
        assert_fused(QUESTIONS[question])


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("made_inside", [False, True])
def test_without_gradients(mode, made_inside):
    def use(z, t):
        with mode():
            names = *SOME, "max", "few_rows", "categorical", "kl_by_token", "columns"
            found = [QUESTIONS[name](t.linear(t.x, t.w) if made_inside else z, t) for name in names]
            found = [a for each in found for a in (each if isinstance(each, tuple) else [each])]
        return *[a.clone() for a in found], z.logsumexp(-1)

    assert_fused(use)


@pytest.mark.parametrize(
    ("question", "sweeps"),
    [
        ("gather_then_logsumexp", 2),
        ("logsumexp_then_gather", 3),
        ("by_hand", 4),
        *[(name, 2) for name in ("z_loss", "entropy_by_logits", "row_by_row", "smoothed")],
        ("sums", 5),
        ("max", 6),
    ],
)
def test_questions_share_sweeps(question, sweeps):
    """One backward unless one uses another's result, and as few forward as the kernels allow."""
    with never_whole(), projected_rows() as rows:
        results(QUESTIONS[question], L.deferred_linear)
    assert (sweeps - 1) * B * T < sum(rows) <= sweeps * B * T


def test_ignored_and_unread_rows_cost_nothing():
    def use(z, t):
        use.kept = int(t.mask.sum())
        return F.cross_entropy(z.mT, t.labels)

    with projected_rows() as rows:
        results(use, L.deferred_linear)
    assert sum(rows) == 2 * use.kept
    with projected_rows() as rows:
        results(lambda z, t: z[:, -1] @ t.by_class, L.deferred_linear)
    assert sum(rows) == 2 * B


@pytest.mark.parametrize("after_logsumexp", [False, True])
def test_a_confident_row_keeps_its_loss_and_gradient(after_logsumexp):
    x, weight = torch.tensor([[30.0], [40.0]], requires_grad=True), torch.tensor([[1.0], [0.0]])
    z = L.deferred_linear(x, weight)
    if after_logsumexp:
        z.logsumexp(-1)
    log_p, y = z.log_softmax(-1), torch.zeros(2, dtype=torch.long)
    loss = F.nll_loss(log_p, y, reduction="none")[:, None]
    (loss - 2 * log_p.gather(1, y[:, None])).sum().backward()
    true = torch.exp(-x.detach().double()).float()
    torch.testing.assert_close((loss, x.grad), (true, -3 * true), rtol=1e-5, atol=0)
