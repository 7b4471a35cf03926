"""The linear losses under autocast, the compiler, torch.func and checkpointing."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import dloss.torch as L
from tests.lm import calls
from tests.lm.calls import CALLS, each_function, every_call

F32, F64 = torch.float32, torch.float64


def compiling(**options):
    def wrap(call):
        torch.compiler.reset()
        compiled = torch.compile(lambda *arrays: call(L, *arrays), fullgraph=True, **options)
        return lambda _, *arrays: compiled(*arrays)

    return wrap


@every_call
def test_one_graph(name):
    calls.check(name, F32, wrap=compiling(backend="aot_eager"))


@pytest.mark.exhaustive
@calls.each_other_form
def test_one_graph_for_the_other_forms(form):
    calls.check_other_form(form, F32, wrap=compiling(backend="aot_eager"))


@pytest.mark.exhaustive
@calls.each_other_form
def test_the_other_forms_in_onnx(form):
    runtime = pytest.importorskip("onnxruntime")
    call, arrays = calls.other_form(*form)

    class Loss(torch.nn.Module):
        def forward(self, *arrays):
            return call(L, *arrays)

    given = tuple(a.float() for a in arrays)
    model = torch.onnx.export(Loss().eval(), given, dynamo=True, verbose=False).model_proto
    inputs = {i.name: a.numpy() for i, a in zip(model.graph.input, given, strict=True)}
    (got,) = runtime.InferenceSession(model.SerializeToString()).run(None, inputs)
    calls.assert_close([torch.tensor(got)], [call(calls.REFERENCE, *arrays)], F32)


def test_one_graph_for_features_alone():
    calls.check("each_token", F32, [0], compiling(backend="aot_eager"))


def test_inductor_with_a_transposed_half_precision_head():
    call, make = CALLS["plain"]
    x, w = make(torch.bfloat16)
    arrays = [x, w.T.contiguous().T]
    got = calls.results(compiling()(call), L, arrays)
    assert all(map(torch.equal, got, calls.results(call, L, arrays)))


def test_dynamic_shapes_compile_once():
    def call(m, x, w, target):
        return m.linear_cross_entropy(x, w, target, softcap=3.0)

    compiled = compiling(backend="aot_eager", dynamic=True)(call)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for tokens in 5, 9:
            arrays = [*calls.head(F32, tokens=(tokens,))[:2], calls.labels(tokens=(tokens,))]
            got = calls.results(compiled, L, arrays, [0, 1])
            calls.assert_close(got, calls.results(call, calls.REFERENCE, arrays, [0, 1]), F32)


def test_a_compiled_backward_may_run_twice():
    call, make = CALLS["everything"]
    leaves = [a.requires_grad_() for a in make(F32)]
    with torch._functorch.config.patch(donated_buffer=False):
        loss = compiling(backend="aot_eager")(call)(L, *leaves)
        for gain in 3.0, -0.5:
            got = torch.autograd.grad(loss, leaves, gain * calls.upstream(loss), retain_graph=True)
            calls.assert_close(got, calls.expected(call, leaves, gain=gain)[1:], F32)


@each_function
@pytest.mark.parametrize("compiled", [False, True])
def test_autocast_multiplies_in_half_precision_and_returns_float32(name, compiled):
    call, make = CALLS[name]
    with torch.autocast("cpu", torch.bfloat16):
        got = calls.results(
            compiling(backend="aot_eager")(call) if compiled else call, L, make(F32)
        )
    true = calls.expected(call, make(F32))
    assert all(a.dtype == F32 for a in got)
    calls.assert_close(got, true, torch.bfloat16)
    assert calls.error(got[1], true[1]) > 1e-4


@each_function
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_without_gradients(name, mode):
    call, make = CALLS[name]
    leaves = [a.requires_grad_() for a in make(F32)]
    with mode():
        value = call(L, *leaves)
    assert not value.requires_grad
    assert torch.equal(value, call(L, *leaves))


@each_function
def test_torch_func(name):
    call, make = CALLS[name]
    x, *others = make(F64)
    g = calls.upstream(call(L, x, *others))

    def results(module):
        def loss(x):
            return (call(module, x, *others) * g).sum()

        slope = torch.func.grad(loss)
        batch = torch.stack([x, x.flip(0)])
        return torch.func.vmap(slope)(batch), *torch.func.jvp(slope, (x,), (x.flip(1),))

    calls.assert_close(results(L), results(calls.REFERENCE), F64)


def test_torch_func_keeps_the_slope_of_a_saturated_softcap():
    def loss(x):
        return L.linear_cross_entropy(x, torch.eye(2, 1), torch.tensor(1), softcap=2.0)

    for x in torch.tensor([[1.0], [14], [-40]]):
        u = x.double() / 2
        true = (2 * u.tanh()).sigmoid() / u.cosh() ** 2
        torch.testing.assert_close(torch.func.grad(loss)(x), true.float(), rtol=1e-5, atol=0)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_and_accumulation(reentrant):
    call, make = CALLS["everything"]
    leaves = [a.requires_grad_() for a in make(F32)]
    for _ in range(2):
        loss = checkpoint(lambda *a: call(L, *a), *leaves, use_reentrant=reentrant)
        loss.backward(calls.upstream(loss))
    calls.assert_close([a.grad for a in leaves], calls.expected(call, leaves, gain=2.0)[1:], F32)


def test_results_may_be_changed_in_place():
    def divided(call):
        return lambda m, *arrays: call(m, *arrays).mul_(2).div_(2)

    calls.check("each_token", F32, wrap=divided)
    calls.check("plain", F32, wrap=divided)


def test_a_head_changed_before_backward_raises():
    call, make = CALLS["each_token"]
    x, w, b = (a.requires_grad_() for a in make(F32))
    loss = call(L, x, w, b).sum()
    with torch.no_grad():
        w += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
