"""What the losses of recent papers do to their logits, beyond softmax and gather."""

import math

import pytest
import torch
import torch.nn.functional as F

from tests.deferred.twins import B, C, T, assert_fused, assert_same, projected_rows

ROWS = torch.arange(B * T)


def assigned(z, index, value):
    z[index] = value
    return z


def loss(z, t):
    return z.logsumexp(-1), z.softmax(-1).square().sum(-1)


def margin(z, t):
    z, y = z.flatten(0, 1), t.y.flatten()
    z[ROWS, y] -= t.scale
    return F.cross_entropy(z, y)


def ranking(z, t):
    anchors, others = t.x.flatten(0, 1), t.dense.flatten(0, 1)[:, :4]
    scores = torch.cat([t.linear(anchors, a) * 20 for a in (t.x2.flatten(0, 1)[:, :4], others)], 1)
    return F.cross_entropy(scores, ROWS), scores.T.logsumexp(0)


def teacher(t):
    return t.linear(t.x2, t.w2)


FUSED = {
    "first classes": lambda z, t: loss(assigned(z, (..., slice(3)), -math.inf), t),
    "listed classes": lambda z, t: loss(assigned(z, (slice(None), slice(None), [0, -2]), 1), t),
    "classes by a mask": lambda z, t: loss(assigned(z, (..., t.by_class > 0), t.scale), t),
    "padding": lambda z, t: loss(assigned(z, ~t.mask, 0.0), t),
    "threshold": lambda z, t: loss(assigned(z, z < 0.3, -5.0), t),
    "labels": lambda z, t: loss(assigned(z.flatten(0, 1), (ROWS, t.y.flatten()), -math.inf), t),
    "labels of some rows": lambda z, t: loss(
        assigned(z, (torch.tensor([2, 0]), torch.tensor([1, -1]), t.y[0, :2]), t.b[:2]), t
    ),
    "margin": margin,
    "accumulate": lambda z, t: loss(
        z.flatten(0, 1).index_put((ROWS, t.y.flatten()), t.by_token.flatten(), True), t
    ),
    "scatter": lambda z, t: loss(z.scatter(-1, t.y[..., None], t.by_token), t),
    "scatter_": lambda z, t: loss(z.scatter_(2, t.ids, -2.0), t),
    "scatter_add": lambda z, t: loss(z.scatter_add(-1, t.ids, t.dense[..., :3]), t),
    "ranking": ranking,
    "a positive before": lambda z, t: loss(torch.cat([t.by_token, z], -1), t),
    "rows of one head": lambda z, t: loss(torch.cat([z[1:], z[:2]]), t),
    "rows of two heads": lambda z, t: loss(torch.cat([z[:, 1:], teacher(t).detach(), z * 2], 1), t),
    "stack": lambda z, t: loss(torch.stack([z, teacher(t)], 1), t),
    "masked_select": lambda z, t: loss(z.masked_select(t.mask[..., None]).view(-1, C), t),
    "by a dense mask": lambda z, t: loss(
        torch.masked_select(z, t.mask[..., None].expand_as(z).clone()).view(-1, C), t
    ),
    "spreads": lambda z, t: (z.std(-1), z.var(2, unbiased=False, keepdim=True), z.mT.std(1)),
    "norms": lambda z, t: (z.norm(dim=-1), torch.norm(z, 1, 2), torch.linalg.norm(z, 3, -1, True)),
    "logit norm": lambda z, t: loss(z / torch.linalg.vector_norm(z, dim=-1, keepdim=True), t),
    "class means": lambda z, t: (
        z.softmax(-1).mean((0, 1)),
        z.flatten(0, 1).softmax(1).sum(0, True),
    ),
    "one sample's": lambda z, t: z[:1].softmax(-1).mean(1),
    "class counts": lambda z, t: ((z > 0).sum((0, 1)), z.sum((0, 1))),
    "regression": lambda z, t: (F.mse_loss(z, teacher(t)), F.huber_loss(z, t.dense, delta=0.5)),
}
WHOLE = {
    "a list for a tuple": lambda z, t: assigned(z, [[0, 1], [0, 0]], -9.0) * 1,
    "two classes of a row": lambda z, t: assigned(z, ([0, 0], [1, 1], [2, 3]), t.b[:2]) * 1,
    "a block": lambda z, t: assigned(z, (slice(None), slice(1, 5), slice(9)), 0.0) * 1,
    "a vector": lambda z, t: assigned(z, (..., slice(3)), t.b[:3]) * 1,
    "scatter over tokens": lambda z, t: z.scatter(1, t.ids[:, :1] % T, 0.0) * 1,
    "rows beside real ones": lambda z, t: torch.cat([z, t.dense]) * 1,
    "single elements": lambda z, t: z.masked_select(t.dense > 0),
    "a matrix's norm": lambda z, t: (torch.linalg.norm(z, 1, (1, 2)), z.norm(), z.std((0, 2))),
}


@pytest.mark.parametrize("name", FUSED)
def test_it_stays_fused(name):
    assert_fused(FUSED[name])


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", [*WHOLE, *FUSED])
def test_it_is_right_on_few_tokens_or_unfused(name):
    assert_same((WHOLE | FUSED)[name], large=name in WHOLE)


def test_rows_of_one_head_are_projected_once():
    with projected_rows() as rows, torch.no_grad():
        assert_fused(lambda z, t: torch.cat([z[1:], z[:1]]).amax(-1))
    assert sum(rows) == B * T


@pytest.mark.filterwarnings("ignore::dloss.torch.NotFusedWarning")
@pytest.mark.parametrize(
    "use",
    [
        lambda z, t: z.scatter(-1, t.ids + C, 0.0),
        lambda z, t: assigned(z, (..., C), 0.0),
        lambda z, t: assigned(z, ([0], [0], [C]), t.scale),
        lambda z, t: torch.cat([z, z[:1]], -1),
    ],
)
def test_a_bad_index_or_shape_raises_at_once(use):
    def caught(z, t):
        with pytest.raises((RuntimeError, IndexError)):
            use(z, t)
        return z.sum(-1)

    assert_same(caught)
