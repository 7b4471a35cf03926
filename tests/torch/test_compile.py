import io

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils._python_dispatch import TorchDispatchMode

import dloss
import dloss.torch as L
from tests.torch.calls import CALLS, TREE, assert_same, every_call, labels, results


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


class Model(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


class Network(torch.nn.Module):
    """Every operator, between other layers."""

    def __init__(self):
        super().__init__()
        self.linear, self.head = torch.nn.Linear(3, 5), L.HSigmoid(5, TREE)
        self.losses = torch.nn.ModuleList([L.CrossEntropyLoss(), L.NLLLoss()])

    def forward(self, x):
        h = L.dropout(self.linear(x), 0.2, seed=3)
        total = self.head(h, labels(x)) + sum(loss(h, labels(x)) for loss in self.losses)
        return total + L.binary_cross_entropy_with_logits(h.T, h.T.cos()) + L.kl_div(h, h.exp())


@pytest.mark.exhaustive
@every_call
def test_one_graph_serves_every_batch_size(call):
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(call.function, backend=counter, fullgraph=True, dynamic=True)
    for batch in 7, 11, 40:
        inputs = call.inputs(batch)
        with torch._dynamo.config.patch(error_on_recompile=True):
            assert_same(results(compiled, inputs), results(call.function, inputs), 0)
    assert "torch.ops.dloss" in counter.graphs[-1].code


def test_dynamic_shapes_leave_a_default_number_constant():
    counter, call = CompileCounterWithBackend("eager"), CALLS["cross_entropy"]
    torch.compile(call.function, backend=counter, fullgraph=True, dynamic=True)(*call.inputs())
    assert "cross_entropy.default" in counter.graphs[-1].code


def test_inductor():
    torch.manual_seed(0)
    network = Network()
    compiled = torch.compile(network, fullgraph=True, dynamic=True)
    for batch in 7, 12:
        x, parameters = torch.randn(batch, 3), list(network.parameters())
        got, wanted = (results(lambda *_, f=f, x=x: f(x), parameters) for f in (compiled, network))
        assert_same(got, wanted, 1e-5)


def test_compiled_dropout_draws_a_new_mask_each_call_and_uses_it_in_backward():
    twice = torch.compile(
        lambda x: (L.dropout(x), L.dropout(x)), backend="aot_eager", fullgraph=True
    )
    x = torch.ones(200, requires_grad=True)
    (a, b), (c, _) = twice(x), twice(x)
    assert not torch.equal(a, b) and not torch.equal(a, c)
    assert_same(torch.autograd.grad((a + 3 * b).sum(), x), a + 3 * b)


def test_options_may_change_between_compiled_calls():
    def loss(x, p, smoothing, ignored, seed):
        h = L.dropout(x, p, seed=seed)
        return L.cross_entropy(
            h, labels(x).abs() % 5, None, None, ignored, label_smoothing=smoothing
        )

    compiled, (x,) = (
        torch.compile(loss, backend="aot_eager", fullgraph=True),
        CALLS["dropout"].inputs(),
    )
    for options in (0.1, 0.1, 0, 1), (0.2, 0.3, 3, 2), (0.4, 0.0, 4, 3):
        got, wanted = (results(lambda x, f=f, o=options: f(x, *o), [x]) for f in (compiled, loss))
        assert_same(got, wanted, 0)


@pytest.mark.parametrize(
    "loss",
    [
        lambda x, w: L.cross_entropy(x @ w.T, labels(x)),
        lambda x, w: L.linear_cross_entropy(x, w, labels(x)),
    ],
)
def test_one_graph_under_autocast(loss):
    inputs = [a.requires_grad_() for a in torch.rand(2, 5, 3).unbind()]
    eager = torch.autocast("cpu")(loss)
    compiled = torch.autocast("cpu")(torch.compile(loss, backend="aot_eager", fullgraph=True))
    assert compiled(*inputs).dtype == torch.float32
    assert_same(results(compiled, inputs), results(eager, inputs), 0)


def test_compiled_formula_and_func():
    call = CALLS["cross_entropy_smoothed"]
    wanted = results(call.function, call.inputs())
    with dloss.backend("formula"):
        compiled = torch.compile(call.function, backend="aot_eager", fullgraph=True)
        assert_same(results(compiled, call.inputs()), wanted)
    gradient = torch.func.grad(call.function)
    compiled = torch.compile(gradient, backend="aot_eager", fullgraph=True)
    assert_same(compiled(*call.inputs()), gradient(*call.inputs()))


def test_a_compiled_layer_follows_a_loaded_tree():
    head, x = L.HSigmoid(3, TREE), torch.randn(4, 3)
    compiled = torch.compile(head, backend="aot_eager", fullgraph=True)
    before = compiled(x, labels(x))
    head.load_state_dict(L.HSigmoid(3, dloss.Tree.huffman([1, 9, 2, 4, 1])).state_dict())
    assert compiled(x, labels(x)) == head(x, labels(x)) != before


def test_a_compiled_call_raises_for_a_bad_label():
    compiled = torch.compile(L.cross_entropy, backend="aot_eager", fullgraph=True)
    with pytest.raises(IndexError, match=r"target\[1\] is 3"):
        compiled(torch.zeros(2, 3), torch.tensor([0, 3]))


def test_sparse_gradients_stay_sparse_under_compile():
    head = L.HSigmoid(3, 50, sparse=True)
    torch.compile(head, backend="aot_eager")(torch.ones(2, 3), torch.tensor([0, 1])).backward()
    assert head.weight.grad.is_sparse and head.weight.grad.to_dense().any()


@every_call
def test_export(call):
    batch = torch.export.Dim("batch")
    shapes = tuple({0: batch} if shape[0] is None else None for shape in call.shapes(None))
    program = torch.export.export(
        Model(call.function), tuple(call.inputs(7)), dynamic_shapes=(shapes,)
    )
    inputs = call.inputs(12)
    assert_same(results(program.module(), inputs), results(call.function, inputs), 0)


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_network_survives_a_file(strict):
    if strict and torch.__version__ < "2.12":
        pytest.skip("strict export cannot take a custom tree")
    network, x, file = Network(), torch.randn(6, 3, requires_grad=True), io.BytesIO()
    torch.export.save(torch.export.export(network, (x,), strict=strict).run_decompositions(), file)
    file.seek(0)
    assert_same(results(torch.export.load(file).module(), [x]), results(network, [x]), 1e-5)


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "dloss":
            self.calls.append((op, args))
        return op(*args, **kwargs or {})


@every_call
def test_opcheck(call):
    with Recorder() as recorder:
        results(call.function, call.inputs())
    assert len(recorder.calls) == 2
    for op, args in recorder.calls:
        differentiable = "backward" not in op.name()
        args = torch.utils._pytree.tree_map_only(
            torch.Tensor,
            lambda a, d=differentiable: a.detach().requires_grad_(d and a.is_floating_point()),
            args,
        )
        assert set(torch.library.opcheck(op, args).values()) == {"SUCCESS"}
