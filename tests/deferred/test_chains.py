"""Random programs on deferred logits give what they give on real ones."""

import warnings

import torch
import torch.nn.functional as F
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import dloss.torch as L
from tests.deferred.twins import assert_fused, assert_same, results


def noise(*shape):
    """The same numbers on both runs."""
    return torch.arange(torch.Size(shape).numel(), dtype=torch.float64).mul(1.7).sin().view(shape)


def ids(z, count, axis=-1):
    shape = list(z.shape)
    shape[axis] = count
    return (noise(*shape).abs() * 997).long() % z.shape[axis]


def assigned(z, index, value):
    z[index] = value
    return z


# Each takes and gives tensors with at least one axis of tokens, and the classes last.
STEPS = dict(
    flatten=lambda z, t: z.reshape(-1, z.shape[-1]),
    unsqueeze=lambda z, t: z[:, None] if z.ndim < 4 else z,
    transpose=lambda z, t: z.transpose(0, -2),
    contiguous=lambda z, t: z.contiguous(),
    shift=lambda z, t: z[..., 1:, :] if z.shape[-2] > 1 else z,
    stride=lambda z, t: z[::2],
    mask=lambda z, t: z[noise(*z.shape[:-1]) > -0.6],
    repeat=lambda z, t: z[[0, -1, 0]],
    classes=lambda z, t: z[..., 1:] if z.shape[-1] > 3 else z,
    number=lambda z, t: z / 2 - 1,
    neg=lambda z, t: -z,
    learned=lambda z, t: z * t.scale,
    by_token=lambda z, t: z * (noise(*z.shape[:-1], 1) + t.scale),
    by_class=lambda z, t: z + t.by_class[: z.shape[-1]],
    softcap=lambda z, t: 2 * (z / 2).tanh(),
    log_softmax=lambda z, t: z.log_softmax(-1),
    softmax=lambda z, t: z.softmax(-1),
    across=lambda z, t: z.movedim(-1, 0).log_softmax(0).movedim(0, -1),
    half_detached=lambda z, t: z + z.detach(),
    normalized=lambda z, t: z - z.logsumexp(-1, keepdim=True),
    more_classes=lambda z, t: torch.cat([z[..., 2:], z[..., :2] * t.scale], -1),
    more_rows=lambda z, t: torch.cat([z, z.sin(), z[:1]]),
    scatter=lambda z, t: z.scatter(-1, ids(z, 1), noise(*z.shape[:-1], 1) * t.scale),
    banned=lambda z, t: assigned(z * 1, (..., 1), -3.0),
)
QUESTIONS = dict(
    cross_entropy=lambda z: F.cross_entropy(
        z.movedim(-1, 1), ids(z, 1)[..., 0], ignore_index=2, reduction="sum"
    ),
    smoothed=lambda z: L.cross_entropy(z.movedim(-1, 1), ids(z, 1)[..., 0], label_smoothing=0.1),
    nll=lambda z: F.nll_loss(z.movedim(-1, 1), ids(z, 1)[..., 0], reduction="none"),
    gather=lambda z: z.gather(-1, ids(z, 1)),
    gather_many=lambda z: z.gather(-1, ids(z, 3)),
    logsumexp=lambda z: z.logsumexp(-1),
    sum=lambda z: z.sum(-1),
    mean=lambda z: z.mean(),
    entropy=lambda z: (z.softmax(-1) * z.log_softmax(-1)).sum(-1),
    expectation=lambda z: (z.softmax(-1) * z).sum(-1),
    max=lambda z: z.max(-1).values,
    argmax=lambda z: z.argmax(-1),
    topk=lambda z: z.topk(2).values,
    norm=lambda z: z.norm(dim=-1),
    by_class=lambda z: z.softmax(-1).mean(list(range(z.ndim - 1))),
    bce=lambda z: F.binary_cross_entropy_with_logits(z, noise(*z.shape).abs()),
)
# These may need the real logits.
OTHER_STEPS = dict(
    scaled_in_place=lambda z, t: z.mul_(1.5),
    shifted_in_place=lambda z, t: z.add_(t.scale),
    row_in_place=lambda z, t: z[0].div_(2)[None],
    assigned=lambda z, t: z.__setitem__((..., 1), 0.25) or z,
    cumsum=lambda z, t: z.cumsum(-1),
    other_axis=lambda z, t: z.mT if z.shape[-2] > 2 else z,
    flat=lambda z, t: (z.reshape(-1) * 2).view(z.shape),
    cloned=lambda z, t: z.clone(),
)


def programs(steps):
    """Each step and question takes any earlier tensor, counted back from the last."""
    back = st.integers(0, 3)
    return st.tuples(
        st.lists(st.tuples(st.sampled_from(list(steps)), back), max_size=6),
        st.lists(st.tuples(st.sampled_from(list(QUESTIONS)), back), min_size=1, max_size=4),
        st.booleans(),
    )


def as_function(steps, questions, matrix):
    def use(z, t):
        made = [t.linear(t.x.flatten(0, 1), t.w, t.b) if matrix else z]
        for name, back in steps:
            made.append((STEPS | OTHER_STEPS)[name](made[-1 - back % len(made)], t))
        return [QUESTIONS[name](made[-1 - back % len(made)]) for name, back in questions]

    return use


@settings(max_examples=60)
@given(programs(STEPS))
def test_chains_never_need_the_logits(program):
    assert_fused(as_function(*program), tolerance=1e-9)


@settings(max_examples=60)
@given(programs(STEPS | OTHER_STEPS))
def test_any_chain_is_right(program):
    use = as_function(*program)
    try:
        results(use, F.linear)
    except RuntimeError as error:  # It changes what PyTorch's own backward pass needs.
        assume("inplace operation" not in str(error))
        raise
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", L.NotFusedWarning)
        assert_same(use, tolerance=1e-9)
