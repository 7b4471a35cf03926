import pytest
import torch
from torch import func
from torch.autograd import forward_ad, gradcheck, gradgradcheck
from torch.utils.checkpoint import checkpoint

import dloss
import dloss.torch as L
from dloss.core.operator import Operator
from tests import contract, table
from tests.torch.calls import CALLS, assert_same, every_call, results, upstream
from tests.torch.front import bound, front, to_numpy, to_torch

TIGHT = dict(atol=1e-7, rtol=1e-6)


def scalar(function):
    return lambda *inputs: (lambda value: (value * upstream(value)).sum())(function(*inputs))


@every_call
def test_first_order_in_both_modes_and_batched(call):
    options = dict(check_forward_ad=True, check_batched_grad=True, check_batched_forward_grad=True)
    assert gradcheck(call.function, call.inputs(), **options, **TIGHT)


@every_call
def test_second_order(call):
    assert gradgradcheck(call.function, call.inputs(3), check_fwd_over_rev=True, **TIGHT)


@every_call
def test_third_order(call):
    def gradients(*inputs):
        return results(lambda *a: call.function(*a).sin(), inputs, create_graph=True)[1:]

    assert gradgradcheck(gradients, call.inputs(3), fast_mode=True, **TIGHT)


def test_derivatives_at_zero():
    """softplus has the derivatives 1/2, 1/4, 0 and −1/8 there."""
    one, label = torch.ones(1, 1, dtype=torch.float64), torch.tensor([0])
    for softplus in (
        lambda x: L.binary_cross_entropy_with_logits(x, 0 * one),
        lambda x: L.cross_entropy(torch.cat([0 * one, x], 1), label),
        lambda x: L.hsigmoid_loss(x, label, one),
    ):
        for differentiated in softplus, lambda x, f=softplus: func.vmap(f)(x[None])[0]:
            x = (0 * one).requires_grad_()
            value = differentiated(x)
            for true in 0.5, 0.25, 0, -0.125:
                (value,) = torch.autograd.grad(value, x, create_graph=True)
                assert value.item() == pytest.approx(true, abs=1e-15)


def test_kl_mixed_derivative_is_minus_one_even_at_a_zero_target():
    x, t = torch.tensor([-1.0, -2.0]), torch.tensor([0.0, 0.4])
    kl = L.KLDivLoss(reduction="sum")
    for (_, xt), (tx, tt) in (
        torch.autograd.functional.hessian(kl, (x, t)),
        func.hessian(kl, (0, 1))(x, t),
    ):
        assert_same([xt, tx], [-torch.eye(2)] * 2)
        assert tt.isfinite().all() and tt[1, 1] == pytest.approx(2.5)


def _finite(case):
    arguments = case.arguments("float64")
    return all(to_torch(a).isfinite().all() for a in arguments.values() if contract.is_float(a))


@pytest.mark.parametrize("case", list(filter(_finite, table.CASES)), ids=str)
def test_func_keeps_the_contract(case):
    def through_func(operator, arguments, g, wrt):
        function, leaves = bound(operator, arguments, wrt)
        value, pullback = func.vjp(function, *leaves)
        return to_numpy(value), [to_numpy(d) for d in pullback(to_torch(g))]

    contract.check(through_func, case, "float32")


@pytest.mark.parametrize(
    "case", [c for c in table.CASES if "masked classes" in c.name or "anything" in c.name], ids=str
)
def test_masked_and_ignored_inputs_have_finite_second_derivatives(case):
    arguments = case.arguments("float64")
    function, (x,) = bound(case.operator, arguments, case.wrt(arguments)[:1])
    (dx,) = torch.autograd.grad(function(x).sum(), x, create_graph=True)
    (second,) = torch.autograd.grad((dx * upstream(dx)).sum() + 0 * x.nan_to_num(0, 0, 0).sum(), x)
    assert second.isfinite().all() and not second[~x.isfinite()].any()
    assert second.any() or case.operator == "nll_loss"


@every_call
def test_func_transforms_agree_with_autograd(call):
    inputs, loss = tuple(call.inputs()), scalar(call.function)
    every = tuple(range(len(inputs)))
    gradients = results(call.function, inputs)[1:]
    assert_same(func.grad(loss, every)(*inputs), gradients)
    assert_same(func.jacfwd(loss, every)(*inputs), gradients)
    tangents = tuple(map(upstream, inputs))
    slope = sum((d * t).sum() for d, t in zip(gradients, tangents, strict=True))
    assert_same(func.jvp(loss, inputs, tangents)[1], slope)
    hessian = torch.autograd.functional.hessian(loss, inputs)
    assert_same(func.hessian(loss, every)(*inputs), hessian)


@every_call
def test_vmap_of_grad(call):
    samples = [call.inputs(seed=seed) for seed in range(3)]
    gradient = func.grad(scalar(call.function), tuple(range(len(samples[0]))))
    batched = func.vmap(gradient)(*map(torch.stack, zip(*samples, strict=True)))
    for i, inputs in enumerate(samples):
        assert_same([d[i] for d in batched], results(call.function, inputs)[1:])


def test_per_sample_gradients_over_labels():
    x, labels = torch.randn(6, 3, dtype=torch.float64), torch.tensor([0, 4, 2, 2, 1, 3])
    weight = torch.randn(5, 3, dtype=torch.float64, requires_grad=True)
    for loss in (
        lambda w, x, label: L.cross_entropy(w @ x, label),
        lambda w, x, label: L.hsigmoid_loss(x[None], label[None], w, sparse=True),
    ):
        each = func.vmap(func.grad(loss), (None, 0, 0))(weight, x, labels)
        for i in range(6):
            (single,) = torch.autograd.grad(loss(weight, x[i], labels[i]), weight)
            assert_same(each[i], single.to_dense())


def test_vmap_follows_its_randomness_flag():
    x = torch.ones(2, 200)
    assert torch.equal(*func.vmap(L.dropout, randomness="same")(x))
    assert not torch.equal(*func.vmap(L.dropout, randomness="different")(x))
    with pytest.raises(RuntimeError, match="randomness"):
        func.vmap(L.dropout)(x)


def test_plain_tensors_in_a_dual_level_keep_their_gradients():
    x = CALLS["cross_entropy"].inputs()
    with forward_ad.dual_level():
        inside = results(CALLS["cross_entropy"].function, x)
    assert_same(inside, results(CALLS["cross_entropy"].function, x))


@every_call
def test_ordinary_training_stays_on_the_kernels(call, monkeypatch):
    with dloss.backend("formula"):
        wanted = results(call.function, call.inputs())
    monkeypatch.delattr(Operator, "evaluate")
    monkeypatch.delattr(Operator, "differentiate")
    assert_same(results(call.function, call.inputs()), wanted)


def test_a_named_backend_runs_or_raises():
    with dloss.backend("cpu"), pytest.raises(RuntimeError, match="cannot run under torch.func"):
        func.grad(CALLS["cross_entropy"].function)(*CALLS["cross_entropy"].inputs())
    with dloss.backend("cpu"), pytest.raises(RuntimeError, match="cannot run tensors on meta"):
        L.dropout(torch.ones(3, device="meta"))


@every_call
def test_backward_twice(call):
    inputs = call.inputs()
    value = call.function(*inputs)
    first = torch.autograd.grad(value, inputs, upstream(value), retain_graph=True)
    second = torch.autograd.grad(value, inputs, -2 * upstream(value))
    assert_same(first, results(call.function, inputs)[1:], 0)
    assert_same(second, [-2 * d for d in first], 0)


@every_call
def test_inference_mode(call):
    with torch.inference_mode():
        value = call.function(*(a.detach().clone() for a in call.inputs()))
    assert_same(value, results(call.function, call.inputs())[0], 0)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_repeats_the_mask(reentrant):
    def block(x):
        return L.cross_entropy(L.dropout(x, 0.5).sin(), torch.arange(8))

    def gradient(function):
        torch.manual_seed(0)
        x = torch.randn(8, 40, requires_grad=True)
        function(x).backward()
        return x.grad

    plain = gradient(block)
    assert 0.3 < (plain == 0).float().mean() < 0.7
    assert_same(gradient(lambda x: checkpoint(block, x, use_reentrant=reentrant)), plain, 0)


@every_call
@pytest.mark.parametrize("backend", ["cpu", "formula"])
def test_the_value_may_change_in_place(call, backend):
    with dloss.backend(backend):
        changed = results(lambda *inputs: call.function(*inputs).div_(4), call.inputs())
        assert_same(changed, [a / 4 for a in results(call.function, call.inputs())])


@pytest.mark.parametrize("name", [name for name in CALLS if "dropout" not in name])
def test_a_saved_input_changed_in_place_raises(name):
    for changed in range(len(CALLS[name].inputs())):
        inputs = [a.clone() for a in CALLS[name].inputs()]
        value = CALLS[name].function(*inputs)
        inputs[changed].mul_(2)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            value.sum().backward()


def test_dropout_in_place_follows_autograd_rules():
    leaf = torch.ones(4, 9, requires_grad=True)
    with pytest.raises(RuntimeError, match="leaf Variable"):
        L.dropout(leaf, inplace=True)
    assert leaf.eq(1).all()
    whole = leaf * 3
    part = whole[1:3, ::2]
    assert L.dropout(part, inplace=True, seed=1) is part
    whole.backward(upstream(whole))
    assert_same(leaf.grad, upstream(whole) * whole.detach(), 1e-6)
    assert set(part.flatten().tolist()) == {0, 6}
    with pytest.raises(ValueError, match="share no memory"):
        L.dropout(torch.ones(1).expand(5), inplace=True)


def test_saved_tensor_hooks_and_resizable_results():
    case = next(case for case in table.CASES if case.name == "wide rows")
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, torch.clone):
        contract.check(front, case, "float32")
    x = torch.ones(2**21)
    assert L.dropout(x).resize_(2**22).numel() == x.resize_(2**22).numel()
