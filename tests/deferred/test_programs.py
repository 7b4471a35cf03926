"""Whole random programs on deferred logits give the values and gradients of real logits.

DLOSS_TEST_PROGRAMS sets how many are drawn.
"""

import contextlib
import os
import re
import warnings

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.checkpoint import CheckpointError, checkpoint

import dloss.torch as L
from tests.deferred.test_chains import OTHER_STEPS, QUESTIONS, STEPS, ids, noise
from tests.deferred.test_tensor import Reversed
from tests.deferred.twins import in_small_chunks, projected_rows, tensors

OPERANDS = "x", "w", "b", "scale", "by_class", "x2", "w2"


class Marked(torch.autograd.Function):
    """It changes only the history of its argument."""

    forward = staticmethod(lambda ctx, z: ctx.mark_dirty(z) or z)
    backward = staticmethod(lambda ctx, g: 2 * g)


@torch.library.custom_op("dloss_tests::halve", mutates_args=())
def halve(a: torch.Tensor) -> None:
    """As a collective does, it writes without a word in its schema or a new version."""
    a.detach().numpy()[...] /= 2


def fused_step(a):
    parameter = a.detach()
    parameter.grad = noise(*a.shape)
    torch.optim.SGD([parameter], lr=0.3, fused=True).step()


def scaled(g):
    return g if g is None else 1.5 * g


def is_hookable(a):
    """PyTorch crashes on a view that was taken without gradients."""
    return a.grad_fn is not None or (a.requires_grad and not a._is_view())


HEADS = dict(
    factors=lambda t: t.linear(t.x, t.w, t.b),
    product=lambda t: t.linear(t.x[:1], t.w, t.b),  # It is smaller than its factors.
    matrix=lambda t: t.linear(t.x.flatten(0, 1), t.w),
    small_matrix=lambda t: t.linear(t.x[0], t.w, t.b),
    teacher=lambda t: t.linear(t.x2, t.w2),
)
WRITES = dict(
    untracked=torch.no_grad()(lambda a: a.mul_(0.9)),
    data=lambda a: a.data.sub_(0.25),
    detached=lambda a: a.detach().neg_(),
    numpy=lambda a: a.detach().numpy().__imul__(1.25),
    last_row=lambda a: a[-1].detach().numpy().__iadd__(1),
    collective=lambda a: halve(a.detach()),
    optimizer=lambda a: fused_step(a) if a.is_contiguous() else None,
    tracked=lambda a: a.mul_(1.1),
)
HISTORY = dict(
    freeze=lambda a: a.requires_grad_(False),
    thaw=lambda a: a.requires_grad_(True),
    detach=lambda a: a.detach_(),
    hook=lambda a: is_hookable(a) and a.register_hook(scaled),
    node_hook=lambda a: a.grad_fn.register_prehook(lambda gs: tuple(map(scaled, gs))),
    retain=lambda a: a.retain_grad(),
    marked=Marked.apply,
)
MORE_STEPS = dict(
    detach=lambda z, t: z.detach(),
    data=lambda z, t: z.data,
    last=lambda z, t: z[-1:],
    one_row=lambda z, t: z[(slice(-1, None),) * (z.ndim - 1)],
    unsqueeze_=lambda z, t: z.unsqueeze_(0) if z.ndim < 4 else z.squeeze_(0),
    transpose_=lambda z, t: z.transpose_(0, -2),
    masked_fill_=lambda z, t: z.masked_fill_(noise(*z.shape) > 0.8, -2.0),
    reversed=lambda z, t: Reversed.apply(z),
    result=lambda z, t: z - t.results[-1],
    earlier=lambda z, t: z * t.logits[0].tanh(),
    other_head=lambda z, t: z + t.linear(t.x2, t.w2),
)
MORE_QUESTIONS = dict(
    kept_axis=lambda z: z.logsumexp(-1, keepdim=True),
    columns=lambda z: z.logsumexp(0),
    element=lambda z: z[(-1,) * z.ndim] * 2,
    matmul=lambda z: z[..., -1, :] @ noise(z.shape[-1]),
    listed=lambda z: torch.tensor(z.tolist(), dtype=z.dtype),
    kl=lambda z: F.kl_div(z.log_softmax(-1), noise(*z.shape).abs(), reduction="sum"),
    reused_labels=lambda z: (z.gather(-1, (y := ids(z, 1))), y.numpy().fill(0))[0],
)
ALL_STEPS, ALL_QUESTIONS = STEPS | OTHER_STEPS | MORE_STEPS, QUESTIONS | MORE_QUESTIONS
MODES = dict(grad=contextlib.nullcontext, no_grad=torch.no_grad, inference=torch.inference_mode)


def pick(items, back):
    return items[-1 - back % len(items)]


def any_tensor(t, place):
    kind, back = place
    return pick(
        [getattr(t, name) for name in OPERANDS] if kind == "operands" else vars(t)[kind], back
    )


def backward(t, count):
    results = [a for a in t.results[-count:] if a.requires_grad]
    torch.autograd.backward(results, [noise(*a.shape) + 0.3 for a in results], retain_graph=True)


def checkpointed(t, step, question, back):
    def region(z):
        return ALL_QUESTIONS[question](STEPS[step](z, t))

    t.results.append(checkpoint(region, pick(t.logits, back), use_reentrant=False))


ACTIONS = dict(
    head=lambda t, name: t.logits.append(HEADS[name](t)),
    step=lambda t, name, back: t.logits.append(ALL_STEPS[name](pick(t.logits, back), t)),
    question=lambda t, name, back: t.results.append(ALL_QUESTIONS[name](pick(t.logits, back))),
    checkpoint=checkpointed,
    write=lambda t, name, place: WRITES[name](any_tensor(t, place)),
    history=lambda t, name, place: HISTORY[name](any_tensor(t, place)),
    backward=backward,
)


def run(program, linear):
    """Every tensor's elements at the end, and its gradient. `run.at` is the action under way."""
    t = tensors()
    t.linear, t.logits, t.results = linear, [], []
    for run.at, (mode, (action, *arguments)) in enumerate(program):  # noqa: B020
        with MODES[mode]():
            ACTIONS[action](t, *arguments)
        if mode == "inference" and action == "step" and t.logits[-1].requires_grad:
            # Whether such a view claims to need a gradient is an accident of PyTorch's.
            t.logits[-1] = t.logits[-1].detach()
    made = [*t.logits, *t.results, *(getattr(t, name) for name in OPERANDS)]
    gradients = [a.grad if a.is_leaf or a.retains_grad else None for a in made]
    return [(a.detach().clone(), torch.tensor(a.requires_grad)) for a in made], gradients


def real_linear(*args):
    """Some results of `F.linear` are views, on which PyTorch loses hooks after a write."""
    return F.linear(*args).clone()


def runnable(program):
    """Without the actions that PyTorch refuses on real logits; and what it gives then."""
    while True:
        try:
            return program, run(program, real_linear)
        except (RuntimeError, IndexError, AttributeError, TypeError, ZeroDivisionError, ValueError):
            program = program[: run.at] + program[run.at + 1 :]


def are_close(got, expected):
    torch.testing.assert_close(got, expected, rtol=1e-8, atol=1e-9, equal_nan=True)


def gradients_are_true(program, gradients):
    """PyTorch's own are not, if a tensor that it saved is written without a new version."""
    try:
        with torch.autograd.graph.saved_tensors_hooks(lambda a: a.detach().clone(), lambda a: a):
            are_close(run(program, real_linear)[1], gradients)
    except (AssertionError, RuntimeError):
        return False
    return True


def is_excused(program, error):
    """These may be refused: a bypassed gradient, reshaping or detaching in place beside a view, and
    a checkpoint whose input has been written."""
    actions = [action for _, action in program]
    kinds = [action[0] for action in actions]
    watches = any(action[0] == "history" and action[2][0] == "logits" for action in actions)
    if "no gradient with respect to its logits" in str(error):
        return watches
    if "squeeze_.d" in str(error) or "transpose_.d" in str(error):
        return "clone them first" in str(error)
    if re.search("detach(ed| views) in-place|new_fn INTERNAL", str(error)):
        return any(action[:2] == ("history", "detach") for action in actions)
    if isinstance(error, CheckpointError):
        return watches or (kinds.count("checkpoint") > 1 and ("write" in kinds or "step" in kinds))
    return "checkpoint" in kinds and "modified by an inplace operation" in str(error)


def check(program, large):
    program, (values, gradients) = runnable([*program, ("grad", ("backward", 9))])
    try:
        with in_small_chunks(large):
            got_values, got_gradients = run(program, L.deferred_linear)
    except RuntimeError as error:
        if not is_excused(program, error):
            raise
        return
    are_close(got_values, values)
    if gradients_are_true(program, gradients):
        are_close(got_gradients, gradients)


def programs():
    def action(name, *arguments):
        each = (st.sampled_from(list(a)) if isinstance(a, dict) else a for a in arguments)
        return st.tuples(st.just(name), *each)

    back = st.integers(0, 3)
    place = st.tuples(st.sampled_from(["logits", "results", "operands"]), st.integers(0, 6))
    head, question = action("head", HEADS), action("question", ALL_QUESTIONS, back)
    step = action("step", ALL_STEPS, back)
    others = st.one_of(
        *(head, action("checkpoint", STEPS, ALL_QUESTIONS, back)),
        *(action("write", WRITES, place), action("history", HISTORY, place)),
        action("backward", st.integers(1, 3)),
    )
    mode = st.sampled_from([*["grad"] * 8, *MODES])
    anything = st.sampled_from([step, question, others, others]).flatmap(lambda each: each)
    middle = st.lists(st.tuples(mode, anything), min_size=3, max_size=12)
    parts = st.tuples(st.tuples(mode, head), middle, st.tuples(st.just("grad"), question))
    return parts.map(lambda found: [found[0], *found[1], found[2]])


@pytest.mark.parametrize("large", [False, True])
@settings(max_examples=int(os.environ.get("DLOSS_TEST_PROGRAMS", 100)))
@given(programs())
def test_any_program_is_right(large, program):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        check(program, large)


@pytest.mark.parametrize("tokens", [1, 13])
def test_a_chunk_of_one_token_in_a_buffer_with_padded_rows(tokens):
    x = torch.randn(tokens, 8, dtype=torch.float64, requires_grad=True)
    w = torch.randn(5001, 8, dtype=torch.float64, requires_grad=True)
    y, upstream = torch.randint(5001, (tokens,)), torch.rand(tokens, dtype=torch.float64) + 2

    def gradients(linear):
        z = linear(x, w)
        losses = z.logsumexp(-1) - z.gather(1, y[:, None])[:, 0]
        return torch.autograd.grad(losses, (x, w), upstream)

    with in_small_chunks(), projected_rows() as rows:
        found = gradients(L.deferred_linear)
    assert rows[-1] == 1
    torch.testing.assert_close(found, gradients(F.linear))
