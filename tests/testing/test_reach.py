"""Faults that the given arguments alone would not show, and right code that looks wrong."""

import copy

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import torch.nn.functional as F

from dloss.testing import UsageError, assert_gradients, check_gradients
from tests.testing.test_own import logits, with_backward


def function(forward, backward, **rules):
    """An autograd function whose backward gets the upstream gradients, and then the inputs."""

    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(*inputs)
        ctx.save_for_forward(*inputs)
        ctx.set_materialize_grads(False)

    methods = dict(forward=lambda *x: forward(*x), setup_context=setup_context, **rules)
    methods["backward"] = lambda ctx, *gs: backward(*gs, *ctx.saved_tensors)
    methods = {name: staticmethod(method) for name, method in methods.items()}
    return type("Custom", (torch.autograd.Function,), methods).apply


def found(*args, **options):
    return [(f.input, f.cause) for f in check_gradients(*args, **options).findings]


def test_a_parameter_is_checked_and_named():
    flip = function(lambda w: w.clone(), lambda g, w: -g)
    layer = torch.nn.Linear(3, 2)
    torch.nn.utils.parametrize.register_parametrization(layer, "weight", Through(flip))
    model, x = torch.nn.Sequential(layer, torch.nn.Tanh()), torch.randn(4, 3)
    (finding,) = check_gradients(model, x).findings
    assert (finding.input, finding.cause) == ("0.parametrizations.weight.original", "sign")
    exec(finding.reproduce, names := {"fn": model})
    assert names["grad"][finding.index].item() == pytest.approx(-finding.expected, rel=1e-3)


class Through(torch.nn.Module):
    def __init__(self, fn):
        super().__init__()
        self.fn = fn

    def forward(self, x):
        return self.fn(x)


def test_a_module_is_left_as_it_was():
    nn = torch.nn
    model, x = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Dropout()), torch.randn(5, 3)
    model[0].weight.grad = torch.ones(3, 3)
    state, generator = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    assert {"0.weight", "0.bias", "1.weight"} < assert_gradients(model, x).resolution.keys()
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert model.training and model[0].weight.grad.eq(1).all() and model[0].bias.grad is None
    assert torch.equal(generator, torch.get_rng_state())


def test_a_paddle_layers_parameter():
    paddle = pytest.importorskip("paddle")

    class Halved(paddle.nn.Linear):
        def forward(self, x):
            return x @ (self.weight + self.weight.detach()) + self.bias

    layer = Halved(3, 2)
    assert found(layer, paddle.randn([4, 3])) == [("weight", "constant factor")]
    assert layer.weight.grad is None


def test_forward_mode_and_vmap_rules():
    square = lambda x: x * x, lambda g, x: 2 * g * x
    jvp, vmap = lambda ctx, t: 2 * t * ctx.saved_tensors[0], lambda _, axes, x: (x * x, axes[0])
    x = torch.randn(3, 3)
    assert not assert_gradients(function(*square, jvp=jvp, vmap=vmap), x).notes
    assert found(function(*square, jvp=lambda ctx, t: 2 * t), x) == [("arg0", "forward mode")]
    assert found(function(*square, vmap=lambda _, axes, x: (x * x, 0)), x) == [("arg0", "vmap")]


def test_repeated_indices():
    def put(g, table, index):
        return torch.zeros_like(table).index_put((index,), g), None

    lookup = function(lambda table, index: table[index], put)
    (finding,) = check_gradients(lookup, torch.randn(5), torch.tensor([0, 3, 4])).findings
    assert finding.case.startswith("repeated indices")


def test_negative_values():
    (finding,) = check_gradients(function(torch.abs, lambda g, x: g), torch.rand(6) + 1).findings
    assert finding.case.startswith("both signs")


def test_a_ragged_last_tile():
    def whole_tiles(g, x):
        return g * x.exp() * (torch.arange(len(x)) < len(x) // 4 * 4)

    (finding,) = check_gradients(function(torch.exp, whole_tiles), torch.randn(8)).findings
    assert finding.case.startswith("a ragged size")


def test_an_unused_output():
    def both(a, b, x):
        return None if a is None or b is None else 2 * a + 3 * b

    report = check_gradients(function(lambda x: (2 * x, 3 * x), both), torch.randn(3))
    assert [f.cause for f in report.findings] == ["unused output"]


def test_a_fault_in_a_second_backward_does_not_hide_one_in_the_first():
    def in_place(g, x):
        return x.data.mul_(3 * g)

    causes = {c for _, c in found(function(torch.square, in_place), torch.randn(4))}
    assert causes == {"changed input", "second backward", "constant factor"}


def test_the_users_reference_and_a_tolerance():
    def quick(x):
        return F.gelu(x, approximate="tanh")

    x = torch.randn(40)
    assert_gradients(lambda x: x * x.sigmoid(), x, like=F.silu)
    assert found(quick, x, like=F.gelu)[0][0] == "value"
    assert_gradients(quick, x, like=F.gelu, tolerance=0.01)
    assert found(with_backward(quick, lambda g: 1.1 * g), x, like=F.gelu, tolerance=0.01)


@pytest.mark.parametrize(
    "fn", [F.cross_entropy, lambda x, _: F.gelu(x), lambda x, _: F.rms_norm(x, [11])]
)
def test_three_percent_in_bfloat16(fn):
    args = logits(torch.bfloat16)

    def in_no_other_dtype(x, labels):
        assert x.dtype == torch.bfloat16
        return fn(x, labels)

    for each in fn, in_no_other_dtype:
        assert_gradients(each, *args)
        assert found(with_backward(each, lambda grad: grad * 1.03), *args)


def test_shrinking_keeps_to_the_sizes_in_other_arguments():
    def kernel(x, count, scratch):
        seen.add((x.numel(), count, scratch.numel()))
        return x * x.detach()

    seen = set()
    assert found(kernel, torch.randn(4, 6), 24, torch.zeros(24, dtype=torch.int32))
    assert seen == {(24, 24, 24)}


@pytest.mark.parametrize(
    "make", [torch.Tensor.to_sparse, lambda x: x.to("meta"), torch.Tensor.to_mkldnn]
)
def test_an_array_that_it_cannot_handle(make):
    with pytest.raises(UsageError, match="no plain, dense array"):
        check_gradients(torch.relu, make(torch.ones(2, 2)))


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: F.layer_norm(x[:, :2], [2]),
        lambda x: F.layer_norm(x[:, :1], [1]),
        lambda x: F.layer_norm(8 * x[:, :1], [1], x[0, 1:2], x[0, 2:3]),
        lambda x: x.softmax(1).sum(1),
        lambda x: (x - x.mean(1, keepdim=True)).sum(1),
        lambda x: (x + 1e3).var(1),
        lambda x: (x.square().mean(), x.detach().max()),
    ],
    ids=[
        "two elements",
        "one",
        "one with weights",
        "a true zero",
        "a zero value",
        "cancelling terms",
        "a metric",
    ],
)
def test_right_gradients_that_look_wrong(fn):
    assert not found(fn, torch.randn(3, 4))


def test_the_expected_value_is_true_at_zeros():
    def norm(x):
        return x * (x.square().mean(-1, keepdim=True) + 1e-6).rsqrt()

    def without_epsilon(g, x):
        r = x.square().mean(-1, keepdim=True).rsqrt()
        return r * g - r**3 * x * (g * x).mean(-1, keepdim=True)

    (finding, *_) = check_gradients(function(norm, without_epsilon), torch.zeros(2, 4)).findings
    exec(finding.reproduce, names := {"fn": norm})
    assert names["grad"][finding.index].item() == pytest.approx(finding.expected, rel=0.02)


def shown(fn, *args):
    (finding, *_) = check_gradients(fn, *args).findings
    exec(finding.reproduce, names := {"fn": fn})
    assert float(names["grad"][finding.index]) == pytest.approx(finding.got, rel=1e-6)
    assert finding.got != pytest.approx(finding.expected, rel=1e-2)
    return finding.cause


def test_reproductions_show_their_faults():
    def by_memory(g, x):
        return g * 2 * x.as_strided(x.shape, torch.empty(x.shape).stride())

    assert shown(function(torch.square, by_memory), torch.randn(3, 4)) == "strides"
    assert shown(lambda x: {"a": x.sum(), "b": x * x.detach()}, torch.randn(3).double())

    def keyed(x, key):
        return {"out": x * jax.lax.stop_gradient(x) * jax.random.normal(key, x.shape, x.dtype)}

    with jax.enable_x64(True):
        x = jnp.asarray(np.array([0.5, 2.0]))
    try:
        assert shown(keyed, x, jax.random.key(3))
    finally:
        jax.config.update("jax_enable_x64", False)
