"""`enable` and `disable`."""

import contextlib
import inspect
import io
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.functional import cross_entropy
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import dloss
import dloss.torch as L
from tests.processes import run

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")
LOSSES = "binary_cross_entropy_with_logits cross_entropy nll_loss kl_div ctc_loss"
LOSSES = [*LOSSES.split(), "mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss"]
MODULES = "BCEWithLogits CrossEntropy NLL KLDiv CTC MSE L1 SmoothL1 Huber"
LABELS = torch.arange(512)


@pytest.fixture(autouse=True)
def _restored():
    torch.manual_seed(0)
    dloss.report(reset=True)
    with L.disable():
        yield


def backends():
    return {row.operator: row.backend for row in dloss.report(reset=True).operators}


def with_gradient(function, x):
    x = x.detach().requires_grad_()
    value = function(x * 1)
    return value, *torch.autograd.grad(value.sum(), x)


def ctc(scores):
    return F.ctc_loss(scores, torch.ones(1, 1).long(), torch.tensor([1]), torch.tensor([1]))


def test_large_calls_are_dlosss_and_small_ones_pytorchs():
    z, signature = torch.randn(512, 512), inspect.signature(cross_entropy)
    expected = with_gradient(lambda z: nn.CrossEntropyLoss()(z, LABELS), z)
    with L.enable():
        assert_close(with_gradient(lambda z: cross_entropy(z, target=LABELS), z), expected)
        F.mse_loss(z[:2], z[2:4]), F.dropout(z)
        assert backends() == {"cross_entropy": "cpu", "mse_loss": "pytorch"}
        assert inspect.signature(F.cross_entropy) == signature
        with L.disable():
            F.cross_entropy(z, LABELS)
        with L.enable(dropout=True):
            nn.Dropout()(z)
        assert backends() == {"dropout": "cpu"}
    F.cross_entropy(z, LABELS)
    assert not backends() and not hasattr(F.cross_entropy, "__wrapped__")


@pytest.mark.parametrize("tool", [lambda f: f, torch.compile], ids=["eager", "compiled"])
def test_ctc_is_right_at_any_size(tool):
    torch.compiler.reset()
    L.enable()
    assert with_gradient(tool(ctc), torch.zeros(1, 1, 2))[1].tolist() == [[[0, -1]]]


@pytest.mark.parametrize("name", ["cross_entropy", "kl_div", "l1_loss"])
def test_inputs_may_be_overwritten_where_pytorch_allows_it(name):
    z, target = torch.randn(512, 512), torch.rand(512, 512)
    options = {"log_target": True, "reduction": "sum"} if name == "kl_div" else {}

    def loss(z):
        given = LABELS if name == "cross_entropy" else target.clone()
        value = getattr(F, name)(z, given, **options)
        z.zero_(), given is LABELS or given.zero_()
        return value

    expected = with_gradient(loss, z)
    with L.enable(), dloss.backend("cpu"):
        assert_close(with_gradient(loss, z), expected)
    assert backends() == {name: "cpu"}


@pytest.mark.parametrize("is_reentrant", [False, True])
@pytest.mark.parametrize("change", ["switch", "mode"])
def test_a_checkpoint_repeats_what_it_did(change, is_reentrant):
    def gradient(block):
        torch.manual_seed(0)
        x, t = torch.randn(64, requires_grad=True), torch.randn(64)
        with block:
            loss = checkpoint(lambda x: F.l1_loss(F.dropout(x), t), x, use_reentrant=is_reentrant)
        loss.backward()
        return x.grad

    expected = gradient(contextlib.nullcontext())
    with dloss.backend("cpu"):
        restore = L.enable(dropout=True)
        found = gradient(restore if change == "switch" else FlopCounterMode(display=False))
    assert_close(found, expected)


def test_ctcs_lengths_may_be_overwritten():
    L.enable()
    scores, lengths = torch.zeros(1, 1, 2, requires_grad=True), torch.ones(2, 1).long()
    loss = F.ctc_loss(scores, torch.ones(1, 1).long(), *lengths)
    lengths.zero_()
    assert torch.autograd.grad(loss, scores)[0].tolist() == [[[0, -1]]]


def outcome(call):
    with warnings.catch_warnings(action="ignore"):
        try:
            return call()
        except Exception as error:
            return f"{type(error)}: {error}"


@pytest.mark.parametrize(
    "call",
    [
        lambda z: F.cross_entropy(z, LABELS + 1),
        lambda z: F.cross_entropy(z, LABELS[1:]),
        lambda z: F.cross_entropy(z, LABELS, label_smoothing=-1.0),
        lambda z: F.cross_entropy(z, LABELS, torch.ones(512).double()),
        lambda z: F.cross_entropy(z, LABELS, reduction="median"),
        lambda z: F.cross_entropy(z, LABELS, input=z),
        lambda z: F.cross_entropy(z, LABELS, smoothing=1),
        lambda z: F.cross_entropy(z),
        lambda z: F.cross_entropy(z.numpy(), LABELS),
        lambda z: F.cross_entropy(z, LABELS, None, False),
        lambda z: F.binary_cross_entropy_with_logits(z.double(), z.sigmoid()),
        lambda z: F.binary_cross_entropy_with_logits(z, (z > 0).long()),
        lambda z: F.binary_cross_entropy_with_logits(z, z[0]),
        lambda z: F.kl_div(z, z.exp().expand(3, -1, -1), reduction="batchmean"),
        lambda z: F.mse_loss(z, z[0]),
        lambda z: F.l1_loss(z.cfloat(), z.T.cfloat()),
        lambda z: F.smooth_l1_loss(z, z.T, beta=0.0),
        lambda z: F.huber_loss(z, z.T, delta=-1.0),
        lambda z: F.ctc_loss(z[:3, None, :4], torch.tensor([[0, 1]]), [3], [2]),
        lambda z: F.cross_entropy(z.to("meta"), LABELS.to("meta")).shape,
        lambda z: torch.func.vmap(F.cross_entropy)(z, LABELS),
        lambda z: torch.autocast("cpu")(F.kl_div)(z.bfloat16(), z.softmax(1), reduction="sum"),
    ],
)
def test_results_and_errors_stay_pytorchs(call):
    z = torch.randn(512, 512)
    expected = outcome(lambda: call(z))
    L.enable()
    found = outcome(lambda: call(z))
    if isinstance(expected, torch.Tensor):
        assert_close(found, expected)
    else:
        assert found == expected


def test_subclasses_and_modes_see_pytorchs_function_and_then_get_dloss():
    seen = []

    class Tagged(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, *rest):
            seen.append(func)
            return super().__torch_function__(func, *rest)

    z = torch.randn(512, 512).as_subclass(Tagged)
    with L.enable(), torch.device("cpu"):
        assert type(F.cross_entropy(z, LABELS)) is Tagged
    assert seen == [cross_entropy] and backends() == {"cross_entropy": "cpu"}


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.dropout, self.loss = nn.Dropout(0.5), nn.CrossEntropyLoss()

    def forward(self, z, labels):
        return self.loss(self.dropout(z), labels) + F.mse_loss(z, z.sigmoid())


def scripted(model, args):
    torch.jit.save(torch.jit.script(model), file := io.BytesIO())
    return torch.jit.load(io.BytesIO(file.getvalue()))


TOOLS = {
    "script": scripted,
    "trace": torch.jit.trace,
    "fx": lambda model, args: torch.fx.symbolic_trace(model),
    "export": lambda model, args: torch.export.export(model, args).module(),
    "strict": lambda model, args: torch.export.export(model, args, strict=True).module(),
    "compile": lambda model, args: torch.compile(model, fullgraph=True, backend="aot_eager"),
}


@pytest.mark.parametrize("tool", TOOLS)
def test_tools_keep_working_and_store_no_dloss(tool):
    model, z = Model().eval(), torch.randn(512, 512)
    expected = with_gradient(lambda z: model(z, LABELS), z)
    L.enable(dropout=True)
    made = TOOLS[tool](model, (z, LABELS))
    assert_close(with_gradient(lambda z: made(z, LABELS), z), expected)
    assert "dloss::" not in (graph := str(getattr(made, "graph", ""))) and "ops.dloss" not in graph


@pytest.mark.exhaustive
def test_assigning_dropout_by_hand_does_not_recurse():
    code = """
        import torch, torch.nn.functional as F, dloss.torch as L
        F.dropout, model, x = L.dropout, torch.nn.Dropout(), torch.ones(1000)
        for made in torch.jit.script(model), torch.export.export(model, (x,)).module():
            print(made(x).unique().tolist())
    """
    assert run(code).splitlines() == ["[0.0, 2.0]"] * 2


def compare(function, x):
    """With a named back end, dloss takes calls of any size."""
    expected = with_gradient(function, x)
    with L.enable(), dloss.backend("cpu"):
        found = with_gradient(function, x)
    nan = expected[1].isnan()  # PyTorch has it where dloss has the limit.
    assert_close(found[0], expected[0], rtol=1e-9, atol=1e-12, equal_nan=True)
    assert_close(found[1][~nan], expected[1][~nan], rtol=1e-9, atol=1e-12)


@pytest.mark.exhaustive
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", LOSSES)
def test_opinfo_samples(name):
    from torch.testing._internal.common_methods_invocations import op_db

    (info,) = (op for op in op_db if op.full_name == f"nn.functional.{name}")
    for s in info.sample_inputs("cpu", torch.float64):
        before = (lambda x: x.log_softmax(-1)) if name == "ctc_loss" else (lambda x: x)
        compare(lambda x, s=s, f=before: getattr(F, name)(f(x), *s.args, **s.kwargs), s.input)
    assert (name, "cpu") in {row[:2] for row in dloss.report().operators}


@pytest.mark.exhaustive
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", MODULES.split())
def test_moduleinfo_samples(name):
    from torch.testing._internal.common_modules import module_db

    (info,) = (each for each in module_db if each.module_cls is getattr(nn, f"{name}Loss"))
    options = dict(device="cpu", dtype=torch.float64, requires_grad=False, training=True)
    for sample in info.module_inputs_func(info, **options):
        made, given = sample.constructor_input, sample.forward_input
        module = info.module_cls(*made.args, **made.kwargs)

        def loss(x, module=module, given=given):
            return module(
                x.log_softmax(-1) if name == "CTC" else x, *given.args[1:], **given.kwargs
            )

        compare(loss, given.args[0])
    assert "cpu" in {row.backend for row in dloss.report().operators}
