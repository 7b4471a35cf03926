"""A function is not traced again only if nothing that it reads can have changed."""

import math
from types import SimpleNamespace

import pytest
import torch

import dloss
from dloss.compiler import calls, purity

SCALE, SETTINGS, SCALES = 2.0, SimpleNamespace(scale=2.0), [2.0]


def helper(x):
    return SCALE * x


def with_closure():
    scale = 2.0

    def change():
        nonlocal scale
        scale = 3.0

    return (lambda xp, x: scale * x), change


def value_and_gradient(loss):
    x = torch.ones(4, requires_grad=True)
    value = loss(x)
    return value.item(), torch.autograd.grad(value, x)[0].sum().item()


CHANGES = {
    "global": (lambda xp, x: SCALE * x, lambda m: m.setitem(globals(), "SCALE", 3.0)),
    "helper's global": (lambda xp, x: helper(x), lambda m: m.setitem(globals(), "SCALE", 3.0)),
    "helper": (lambda xp, x: helper(x), lambda m: m.setitem(globals(), "helper", lambda x: 3 * x)),
    "helper's code": (
        lambda xp, x: helper(x),
        lambda m: m.setattr(helper, "__code__", (lambda x: 3 * x).__code__),
    ),
    "comprehension": (
        lambda xp, x: sum([SCALE * x for _ in range(1)]),
        lambda m: m.setitem(globals(), "SCALE", 3.0),
    ),
    "attribute": (lambda xp, x: SETTINGS.scale * x, lambda m: m.setattr(SETTINGS, "scale", 3.0)),
    "list": (lambda xp, x: SCALES[0] * x, lambda m: SCALES.__setitem__(0, 3.0)),
    "builtin": (lambda xp, x: abs(2 * x), lambda m: m.setitem(globals(), "abs", lambda a: 1.5 * a)),
}


@pytest.mark.parametrize("name", [*CHANGES, "closure"])
def test_an_edit_takes_effect_at_once(name, monkeypatch):
    function, change = CHANGES.get(name) or with_closure()
    loss = dloss.pointwise(function)
    assert [value_and_gradient(loss) for _ in range(4)] == [(2, 2)] * 4
    change(monkeypatch) if name in CHANGES else change()
    assert [value_and_gradient(loss) for _ in range(4)] == [(3, 3)] * 4


def test_a_pure_function_is_not_traced_again_but_reads_its_numbers(monkeypatch):
    loss = dloss.pointwise(lambda xp, x, *, by=1.0: math.sqrt(4) * by * helper(x))
    for by in 1.0, 2.5, 1.0, 2.5:
        assert value_and_gradient(lambda x, by=by: loss(x, by=by)) == (4 * by, 4 * by)
    monkeypatch.delattr(calls, "trace")
    assert value_and_gradient(lambda x: loss(x, by=2.5)) == (10, 10)


def test_a_learnt_or_changing_tensor_is_never_a_constant():
    loss, by = dloss.pointwise(lambda xp, x, *, by: by * x), torch.tensor(1.0, dtype=torch.float64)
    for step in range(4):
        assert value_and_gradient(lambda x, step=step: loss(x, by=by.fill_(step))) == (step, step)


def test_a_function_with_effects_has_no_snapshot():
    count = 0

    def counts(xp, x):
        nonlocal count
        count += 1
        return count * x

    def imports(xp, x):
        import random

        return random.random() * x

    assert purity.snapshot(counts) is purity.snapshot(imports) is None


def test_a_tensors_value_may_choose_the_formula():
    loss = dloss.pointwise(lambda xp, x, *, by: by * x if by else 5 * x)
    for by, expected in [(0.0, 5)] * 4 + [(2.0, 2)] * 4:
        assert value_and_gradient(lambda x, by=by: loss(x, by=torch.tensor(by))) == (expected,) * 2


def test_one_tensor_for_two_keywords_and_the_sign_of_zero():
    loss, one = (
        dloss.pointwise(lambda xp, x, *, a, b: b * x * x + xp.atan(x / a)),
        torch.tensor(1.0),
    )
    for a, b in [(one, one)] * 4 + [(one * 0, one)] + [(0.0, 1.0)] * 4 + [(-0.0, 1.0)]:
        true = b + math.atan(math.copysign(math.inf, a) if not a else 1)
        assert loss(torch.ones(4), a=a, b=b).item() == pytest.approx(float(true))
