"""Tensors that PyTorch takes though a kernel cannot, and tensors whose memory belies them."""

import contextlib

import pytest
import torch
import torch.nn.functional as F
from torch.utils.flop_counter import FlopCounterMode

import dloss
import dloss.torch as L
from tests.torch.calls import CALLS, Call, assert_same, labels, results, upstream

LOSSES = {name: call for name, call in CALLS.items() if "dropout" not in name} | {
    "distillation": Call(L.distillation_loss, lambda n: [(n, 5), (n, 5)]),
    "linear": Call(
        lambda x, w: L.linear_cross_entropy(x, w, labels(x)), lambda n: [(n, 3), (5, 3)]
    ),
    "log_probs": Call(
        lambda x, w: L.linear_log_probs(x, w, labels(x)).entropy, lambda n: [(n, 3), (5, 3)]
    ),
    "linear_distillation": Call(L.linear_distillation_loss, lambda n: [(n, 3), (5, 3)] * 2),
}
every_loss = pytest.mark.parametrize("call", LOSSES.values(), ids=LOSSES)
ROUTES = dict(
    direct=contextlib.nullcontext,
    operators=lambda: FlopCounterMode(display=False),
    formula=lambda: dloss.backend("formula"),
)
every_route = pytest.mark.parametrize("route", ROUTES.values(), ids=ROUTES)


def shrink(a):
    a.untyped_storage().resize_(a.nbytes - 1)


DAMAGE = dict(
    freed=(lambda a: a.untyped_storage().resize_(0), "freed or shrunk"),
    shrunk=(shrink, "freed or shrunk"),
    shape=(lambda a: setattr(a, "data", a.data[:1]), "data was replaced"),
    dtype=(lambda a: setattr(a, "data", a.data.half()), "data was replaced"),
)


@every_loss
@every_route
def test_damage_before_backward_raises(call, route):
    for damage, message in DAMAGE.values():
        for i in range(len(call.inputs())):
            inputs = call.inputs()
            with route():
                value = call.function(*inputs)
                damage(inputs[i])
                with pytest.raises(RuntimeError, match=message):
                    value.backward(upstream(value))


@pytest.mark.parametrize("name", LOSSES | CALLS)
def test_a_shrunk_storage_raises_in_forward(name):
    call = (LOSSES | CALLS)[name]
    call.function(*call.inputs())
    for i in range(len(call.inputs()) * (name != "dropout_inplace")):
        inputs = call.inputs()
        shrink(inputs[i])
        with pytest.raises(RuntimeError, match="freed or shrunk"):
            call.function(*inputs)


@pytest.mark.parametrize("name", ["cross_entropy_soft", "dropout", "log_probs"])
def test_views_are_held_to_their_last_element(name):
    call = (LOSSES | CALLS)[name]
    x, *others = call.inputs()
    view = torch.stack([x, x], -1)[..., 1]
    assert_same(call.function(view, *others), call.function(x, *others))
    view.untyped_storage().resize_(2 * x.nbytes - 1)
    with pytest.raises(RuntimeError, match="freed or shrunk"):
        call.function(view, *others)


@pytest.mark.parametrize("name", ["cross_entropy_soft", "dropout"])
def test_a_shrunk_upstream_gradient_raises(name):
    value = CALLS[name].function(*CALLS[name].inputs())
    g = upstream(value)
    shrink(g)
    with pytest.raises(RuntimeError, match="freed or shrunk"):
        value.backward(g)


@pytest.mark.parametrize("damage", DAMAGE)
def test_damage_before_a_compiled_backward_raises(damage):
    call, (damage, message) = CALLS["hsigmoid"], DAMAGE[damage]
    inputs = call.inputs()
    value = torch.compile(call.function, backend="aot_eager", fullgraph=True)(*inputs)
    damage(inputs[1])
    with pytest.raises(RuntimeError, match=message):
        value.backward()


@every_loss
def test_storage_may_be_freed_and_refilled_as_under_fsdp(call):
    inputs = call.inputs()
    value = call.function(*inputs)
    for a, again in zip(inputs, call.inputs(), strict=True):
        a.untyped_storage().resize_(0)
        a.untyped_storage().resize_(a.nbytes)
        a.data.copy_(again)
    assert_same(results(lambda *_: value, inputs), results(call.function, call.inputs()), 0)


@every_loss
@every_route
def test_constants_made_under_inference_mode(call, route):
    x, *others = call.inputs()
    with torch.inference_mode():
        frozen = [a.clone() for a in others]
    with route():
        value = call.function(x, *frozen)
    with torch.inference_mode():  # A teacher may write its next batch to the same buffer.
        for a in frozen:
            a.zero_()
    assert_same(results(lambda _: value, [x]), results(lambda x: call.function(x, *others), [x]))


def test_a_cpu_scalar_beside_device_tensors():
    x, two = torch.zeros(3, 4, device="meta", requires_grad=True), torch.tensor(2.0)
    for loss in (
        L.binary_cross_entropy_with_logits(x, x, two, pos_weight=two),
        L.kl_div(x, two),
        L.kl_div(two, x),
        L.cross_entropy(x[0], torch.tensor(1)),
    ):
        assert torch.autograd.grad(loss, x)[0].is_meta
    with pytest.raises(ValueError, match="weight is on cpu"):
        L.binary_cross_entropy_with_logits(x, x, two[None])


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("sparse", [torch.Tensor.to_sparse, torch.Tensor.to_sparse_csr])
def test_sparse_tensors_stand_for_their_dense_values(sparse):
    x, t = CALLS["kl_div"].inputs()
    t = t.detach() * (t > 0.6).detach()
    wanted = results(lambda x: F.cross_entropy(x, t), [x])
    assert_same(results(lambda x: L.cross_entropy(x, sparse(t)), [x]), wanted)
    wanted = results(lambda w: F.cross_entropy(t @ w.T, labels(t) % 4), [x])
    got = results(lambda w: L.linear_cross_entropy(sparse(t), w, labels(t) % 4), [x])
    assert_same(got, wanted)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
@pytest.mark.parametrize("layout", [torch.strided, torch.jagged])
def test_dropout_of_nested_tensors(layout):
    torch.manual_seed(0)
    parts = [torch.ones(n, 40, requires_grad=True) for n in (3, 5)]
    nested = torch.nested.as_nested_tensor(parts, layout=layout)
    outputs = L.Dropout(0.75)(nested).unbind()
    gradients = torch.autograd.grad(sum(a.sum() for a in outputs), parts)
    assert_same(gradients, outputs, 0)
    assert outputs[1].unique().tolist() == [0, 4]
    with pytest.raises(TypeError, match="seed needs a dense input"):
        L.dropout(nested, seed=1)


@pytest.mark.parametrize(
    "convert",
    [torch.Tensor.to_sparse, torch.Tensor.cfloat, lambda a: a.to(torch.float8_e5m2)],
)
def test_dropout_that_drops_nothing_takes_any_tensor(convert):
    x = convert(torch.ones(3))
    assert L.dropout(x, training=False) is x and L.dropout(x, 0.0) is x


def test_dropout_that_drops_all_takes_integers():
    assert torch.equal(L.dropout(torch.arange(3), 1.0), torch.zeros(3, dtype=torch.long))


@pytest.mark.parametrize("name", ["bce", "cross_entropy", "hsigmoid", "linear"])
def test_a_subclass_stays_itself(name):
    class Tagged(torch.Tensor):
        pass

    call = LOSSES[name]
    x, *others = call.inputs()
    got = results(lambda x: call.function(x.as_subclass(Tagged), *others), [x])
    assert type(got[0]) is Tagged
    wanted = results(lambda x: call.function(x, *others), [x])
    assert_same([a.as_subclass(torch.Tensor) for a in got], wanted)
