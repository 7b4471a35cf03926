"""Seeded calls of the linear losses, which run on `dloss.torch` or on its unfused `REFERENCE`."""

from functools import partial
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

import dloss.torch as L
from tests.unfused import Unfused

TOKENS, WIDTH, CLASSES = (3, 7), 12, 133


def chunks(size):
    return SimpleNamespace(batch_chunk_size=size)


def randn(seed, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)


def head(dtype, seed=0, width=WIDTH, classes=CLASSES, tokens=TOKENS):
    x, w, b = randn(seed, *tokens, width), randn(seed + 1, classes, width), randn(seed + 2, classes)
    return [a.to(dtype) for a in (x, 2 * w / width**0.5, b)]


def labels(classes=CLASSES, tokens=TOKENS):
    target = torch.randint(classes, tokens, generator=torch.Generator().manual_seed(3))
    target.view(-1)[1::4] = -100
    target.view(-1)[0], target.view(-1)[-1] = 0, classes - 1
    return target


def ids(count, seed=4, classes=CLASSES, tokens=TOKENS):
    """With padding, a repeated id, both ends of the range, and a row of padding alone."""
    found = torch.randint(classes, (*tokens, count), generator=torch.Generator().manual_seed(seed))
    rows = found.view(-1, count)
    rows[::2, 0], rows[::3, 1], rows[0, -2], rows[-1, -2] = -100, rows[::3, 2], classes - 1, 0
    rows[len(rows) // 2] = -100
    return found


REFERENCE = Unfused(torch, torch, F.linear, F.logsigmoid)
CHUNKS = chunks(8)  # The last of several is ragged.
TARGET, CLASS_WEIGHTS = labels(), randn(9, CLASSES).abs().float() + 0.2
EVERYTHING = dict(
    weight=CLASS_WEIGHTS, label_smoothing=0.1, logit_scale=0.7, softcap=3.0, z_loss=0.01
)


def _cross_entropy(bias=True, weight=None, **options):
    def call(m, x, w, b=None):
        return m.linear_cross_entropy(
            x, w, TARGET.to(x.device), linear_bias=b, options=CHUNKS,
            weight=None if weight is None else weight.to(x.device), **options,
        )  # fmt: skip

    return call, lambda dtype: head(dtype)[: 2 + bias]


def _log_probs(**options):
    def call(m, x, w, b):
        found = m.linear_log_probs(
            x, w, TARGET.to(x.device), linear_bias=b, options=CHUNKS, **options
        )
        return torch.cat([found[i][None] for i in range(3)])  # 2.8 cannot stack DTensors.

    return call, head


def _distillation(**options):
    def call(m, x, w, b, teacher_x, teacher_w, teacher_b):
        return m.linear_distillation_loss(
            x, w, teacher_x, teacher_w, student_bias=b, teacher_bias=teacher_b,
            mask=TARGET.to(x.device) >= 0, options=CHUNKS, **options,
        )  # fmt: skip

    return call, lambda dtype: head(dtype) + head(dtype, seed=5, width=5)


# By name: a function of a module and of float tensors, and a function that makes those tensors.
CALLS = {
    "plain": _cross_entropy(bias=False),
    "sum": _cross_entropy(reduction="sum", logit_scale=2.5, weight=CLASS_WEIGHTS),
    "everything": _cross_entropy(**EVERYTHING),
    "each_token": _cross_entropy(reduction="none", **EVERYTHING),
    "log_probs": _log_probs(),
    "capped_log_probs": _log_probs(logit_scale=0.7, softcap=3.0),
    "forward_kl": _distillation(temperature=2.0),
    "reverse_kl": _distillation(divergence="reverse_kl", reduction="sum"),
    "jensen_shannon": _distillation(divergence="jensen_shannon", reduction="none"),
}
every_call = pytest.mark.parametrize("name", CALLS)
each_function = pytest.mark.parametrize("name", ["everything", "capped_log_probs", "forward_kl"])


IDS, EXCLUDE = ids(5), ids(6, seed=5)
EXCLUDE[1, :, -1], EXCLUDE[2, :, -1] = TARGET[1], IDS[2, :, 3]  # These stay.


def _with(*more, heads=1):
    """The heads, and positive arrays of these shapes."""

    def make(dtype):
        others = [(randn(11 + i, *shape).abs() + 0.5).to(dtype) for i, shape in enumerate(more)]
        return [*head(dtype), *head(dtype, seed=5, width=5)[: 3 * (heads - 1)], *others]

    return make


def _excluded(m, x, w, b, weight=None, logit_scale=2.0, **options):
    return m.linear_cross_entropy(
        x, w, TARGET.to(x.device), linear_bias=b, weight=weight, logit_scale=logit_scale,
        exclude=EXCLUDE.to(x.device), options=CHUNKS, **options,
    )  # fmt: skip


def joined(found):
    """The results of `linear_log_probs` that have gradients, as one tensor."""
    return torch.cat([found[i].reshape(*found[1].shape, -1) for i in range(3)], -1)


def _several(m, x, w, b, logit_scale=1.0, **options):
    given = dict(linear_bias=b, logit_scale=logit_scale, options=CHUNKS, **options)
    given |= {name: a.to(x.device) for name, a in options.items() if name == "exclude"}
    return joined(m.linear_log_probs(x, w, IDS.to(x.device), **given))


def _binary(m, x, w, b, pos_weight=1.0, **options):
    return m.linear_binary_cross_entropy(
        x, w, IDS.to(x.device), linear_bias=b, pos_weight=pos_weight, options=CHUNKS, **options
    )


def _two_transforms(m, x, w, b, teacher_x, teacher_w, teacher_b, scale):
    return m.linear_distillation_loss(
        x, w, teacher_x, teacher_w, student_bias=b, teacher_bias=teacher_b, options=CHUNKS,
        mask=TARGET.to(x.device) >= 0, divergence="jensen_shannon", beta=0.2, temperature=0.8,
        student_logit_scale=scale, student_softcap=4.0, teacher_logit_scale=0.6,
        teacher_softcap=3.0,
    )  # fmt: skip


# Calls with lists of ids, or with scales that have gradients. They follow the heads.
MORE = {
    "excluded": (_excluded, head),
    "everything_excluded": (
        partial(_excluded, label_smoothing=0.1, softcap=3.0, z_loss=0.01),
        _with((CLASSES,), TOKENS),
    ),
    "several": (_several, head),
    "several_excluded": (partial(_several, softcap=3.0, exclude=EXCLUDE), _with(())),
    "binary": (partial(_binary, reduction="none"), _with((CLASSES,))),
    "scalar_bias": (_binary, lambda dtype: [*head(dtype)[:2], torch.tensor(-3.0, dtype=dtype)]),
    "two_transforms": (_two_transforms, _with(TOKENS, heads=2)),
}
every_other_call = pytest.mark.parametrize("name", MORE)


def upstream(value):
    """Signed, unequal, and exact in every dtype."""
    g = randn(7, *value.shape)
    return ((g + g.sign()) * 3).bfloat16().to(value)


def results(call, module, arrays, wanted=None, gain=1.0):
    """The value, then the gradients of the arrays at the positions `wanted`."""
    wanted = range(len(arrays)) if wanted is None else wanted
    arrays = [a.detach().requires_grad_(i in wanted) for i, a in enumerate(arrays)]
    value = call(module, *arrays)
    leaves = [arrays[i] for i in wanted]
    return value.detach(), *torch.autograd.grad(value, leaves, gain * upstream(value))


def expected(call, arrays, wanted=None, gain=1.0):
    return results(call, REFERENCE, [a.cpu().double() for a in arrays], wanted, gain)


def error(got, true):
    return float((got.cpu().double() - true).norm() / true.norm())


TOLERANCE = {torch.float64: 1e-13, torch.float32: 2e-6, torch.float16: 3e-3, torch.bfloat16: 2e-2}


def assert_close(got, true, dtype):
    for i, (a, b) in enumerate(zip(got, true, strict=True)):
        assert a.shape == b.shape
        assert error(a, b) <= TOLERANCE[dtype], f"result {i}"


def few_tokens(function, module, x, w, b):
    """A head with more features than tokens, whose logits wait for backward."""
    target = TARGET.to(x.device)
    if function == "log_probs":
        return torch.stack(tuple(module.linear_log_probs(x, w, target, linear_bias=b))[:3])
    if function == "distillation":
        teacher = x.detach().flip(-1), w.detach()
        return module.linear_distillation_loss(x, w, *teacher, student_bias=b, mask=target >= 0)
    return module.linear_cross_entropy(x, w, target, linear_bias=b, reduction=function, z_loss=0.01)


each_with_few_tokens = pytest.mark.parametrize(
    "function", ["mean", "none", "log_probs", "distillation"]
)


def check_few_tokens(function, dtype, wrap=lambda call: call, device="cpu"):
    arrays, call = [a.to(device) for a in head(dtype, width=48)], partial(few_tokens, function)
    assert_close(results(wrap(call), L, arrays), expected(call, arrays), dtype)


def other_form(soft, places, reduction):
    """Probabilities or several rows for each token, with class weights that have a gradient."""
    t = randn(3, 11, 37, *places)
    labels = torch.where(t[:, 0] > 0.7, -100, t.argmax(1))

    def call(m, x, w, b, weight, t=labels):
        options = dict(weight=weight, reduction=reduction, label_smoothing=0.1)
        if m is REFERENCE:
            z = F.linear(x, w.flatten(0, -2), b.flatten()).view(11, *b.shape)
            if not soft:  # PyTorch has no gradient for the weights of labels.
                kept = (t >= 0).double()
                t = F.one_hot(t.clamp(min=0), 37).movedim(-1, 1).double()
                count = ((t.movedim(1, -1) @ weight) * kept).sum()
            else:
                kept, count = 1, z[:, 0].numel()
            u = (0.9 * t + 0.1 / 37) * (3 * (z / 3).tanh()).log_softmax(1)
            losses = -(u.movedim(1, -1) @ weight) * kept
            return losses if reduction == "none" else losses.sum() / count
        t = t.to(x.device)
        return m.linear_cross_entropy(
            x, w, t, linear_bias=b, softcap=3.0, options=CHUNKS, **options
        )

    arrays = randn(0, 11, 4), randn(1, 37, *places, 4), randn(2, 37, *places), randn(4, 37).abs()
    return call, [*arrays, t.softmax(1)][: 4 + soft]


each_other_form = pytest.mark.parametrize(
    "form", [(True, (), "mean"), (False, (), "mean"), (True, (2,), "none"), (False, (2, 3), "mean")]
)


def check_other_form(form, dtype, device="cpu", wrap=lambda call: call):
    call, arrays = other_form(*form)
    arrays = [a.to(device, dtype) for a in arrays]
    assert_close(results(wrap(call), L, arrays), expected(call, arrays), dtype)


def check(name, dtype, wanted=None, wrap=lambda call: call, device="cpu"):
    call, make = (CALLS | MORE)[name]
    arrays = [a.to(device) for a in make(dtype)]
    got = results(wrap(call), L, arrays, wanted)
    assert_close(got, expected(call, arrays, wanted), dtype)
    assert all(gradient.dtype == dtype for gradient in got[1:])
    assert all(torch.equal(a.cpu(), b) for a, b in zip(arrays, make(dtype), strict=True)), (
        "an input changed"
    )
