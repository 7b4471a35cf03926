"""A model with dloss's modules passes through the tools that PyTorch's own do."""

import contextlib
import copy
import functools
import io

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import dloss.torch as L
from dloss.torch import call_cache
from tests.processes import run
from tests.torch.calls import assert_same, labels, results, upstream
from tests.torch.test_modules import SHARED, T, X
from tests.torch.test_operands import LOSSES, every_loss

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")
DROPOUTS = dict(
    plain={},
    inplace=dict(inplace=True),
    axis=dict(axis=1),
    axes=dict(axis=(0, -1), mode="downscale_in_infer"),
)
every_dropout = pytest.mark.parametrize("options", DROPOUTS.values(), ids=DROPOUTS)


@pytest.fixture(autouse=True)
def _fresh():
    torch.manual_seed(0)
    torch.compiler.reset()


def check_dropout(module, options, training):
    """Of a `Dropout(0.75)`."""
    x, scale = torch.ones(8, 50, requires_grad=True), 0.25 if "mode" in options else 1
    y, dx = results(lambda x: module(x.clone()), [x])
    assert y.unique().tolist() == ([0, 4 * scale] if training else [scale])
    assert torch.equal(dx, y * upstream(y))
    assert torch.equal(y[0], y[1]) == (options.get("axis") == 1 or not training)


def scripted(module):
    file = io.BytesIO()
    torch.jit.save(torch.jit.script(module), file)
    return torch.jit.load(io.BytesIO(file.getvalue()))


@every_dropout
@pytest.mark.parametrize("tool", [torch.fx.symbolic_trace, scripted])
def test_a_traced_or_scripted_dropout_follows_eval(tool, options):
    model = tool(nn.Sequential(L.Dropout(0.75, **options)))
    check_dropout(model, options, True)
    check_dropout(model.eval(), options, False)


def test_fx_runs_a_hook_once():
    model = nn.Sequential(L.Dropout())
    model[0].register_forward_hook(lambda module, args, output: output + 1)
    assert torch.fx.symbolic_trace(model).eval()(torch.ones(1)) == 2


class Criterion(nn.Module):
    def __init__(self, loss):
        super().__init__()
        self.loss = loss

    def forward(self, x, target):
        return self.loss(x, target)


@pytest.mark.parametrize("tool", [torch.fx.symbolic_trace, scripted])
def test_traced_or_scripted_losses(tool):
    losses = [(getattr(L, name)(**options), target) for name, (options, target) in SHARED.items()]
    marked = T.detach().round().long() * labels(T)[:, None].clamp(-1, 1)
    losses += [
        (L.BCEWithLogitsLoss(ignore_index=-1, **options), marked)
        for options in ({}, dict(reduction="none", normalize=True))
    ]
    for loss, target in losses:
        for model in Criterion(loss), loss:
            assert_same(
                *(results(lambda x, m=m, t=target: m(x, t), [X]) for m in (tool(model), loss))
            )


def test_functions_under_torchscript():
    def loss(x, target):
        return L.cross_entropy(L.relu(L.dropout(x, 0.5, training=False)), target)

    functions = torch.jit.script(loss), loss
    assert_same(*(results(lambda x, f=f: f(x, labels(x)), [X]) for f in functions))


def test_functions_under_fx():
    def loss(x, w, y):
        z = L.linear(L.dropout(x, 0.3, seed=1), w)
        return (
            L.cross_entropy(z, y, label_smoothing=0.1)
            + L.distillation_loss(z, z * 2)
            + L.hsigmoid_loss(x, y, w)
            + L.linear_cross_entropy(x, w, y)
            + L.linear_log_probs(x, w, y).entropy.sum()
            + L.linear_distillation_loss(x, w, x * 2, w)
        )

    functions, inputs = (torch.fx.symbolic_trace(loss), loss), LOSSES["linear"].inputs()
    assert_same(*(results(lambda x, w, f=f: f(x, w, labels(x)), inputs) for f in functions), 0)


@every_dropout
@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_dropout_can_be_moved_to_eval(options, strict):
    model = nn.Sequential(L.Dropout(0.75, **options))
    model = torch.export.export(model, (torch.ones(8, 50),), strict=strict).module()
    check_dropout(model, options, True)
    assert "aten.dropout" in model.code
    pytest.importorskip("torchao.quantization.pt2e").move_exported_model_to_eval(model)
    check_dropout(model, options, False)


def quantize_eagerly(model, x):
    tools = torch.ao.quantization
    model = nn.Sequential(tools.QuantStub(), *model, tools.DeQuantStub()).eval()
    model.qconfig = tools.get_default_qconfig(torch.backends.quantized.engine)
    observed = tools.prepare(model)
    observed(x)
    return tools.convert(observed)


def quantize_by_fx(model, x):
    from torch.ao.quantization import get_default_qconfig_mapping, quantize_fx

    mapping = get_default_qconfig_mapping(torch.backends.quantized.engine)
    observed = quantize_fx.prepare_fx(model.eval(), mapping, (x,))
    observed(x)
    return quantize_fx.convert_fx(observed)


@pytest.mark.parametrize("quantize", [quantize_eagerly, quantize_by_fx])
@pytest.mark.parametrize("mode", ["upscale_in_train", "downscale_in_infer"])
def test_a_quantized_model(quantize, mode):
    model = nn.Sequential(nn.Linear(6, 16), L.Dropout(mode=mode), nn.Linear(16, 4, bias=False))
    x = torch.randn(64, 6)
    quantized = quantize(copy.deepcopy(model), x)
    for each in quantized, torch.jit.script(quantized):
        assert_same(each(x), model.eval()(x).detach(), 0.05)


def twice_dropped(x):
    return L.dropout(L.dropout(x).abs())


@pytest.mark.parametrize(
    ("budget", "checkpointed", "backend"),
    [
        (0, False, "aot_eager"),
        (0, True, "aot_eager"),
        (0.01, False, "aot_eager"),
        (1, True, "aot_eager"),
        (0, False, "inductor"),
    ],
)
def test_a_recomputed_dropout_keeps_its_mask(budget, checkpointed, backend):
    def block(x):
        return checkpoint(twice_dropped, x, use_reentrant=False) if checkpointed else L.dropout(x)

    compiled = torch.compile(lambda x: block(block(x)), backend=backend, fullgraph=True)
    x = torch.ones(500, requires_grad=True)
    with torch._functorch.config.patch(activation_memory_budget=budget):
        steps = [results(compiled, [x]) for _ in range(2)]
    assert not torch.equal(steps[0][0], steps[1][0])
    for y, dx in steps:
        assert torch.equal(dx, y * upstream(y))


def test_a_regions_memory_budget_keeps_the_mask():
    if not (region := getattr(torch.autograd.graph, "region_activation_memory_budget", None)):
        pytest.skip("this PyTorch has no regional budgets")

    def block(x):
        with region(0.0):
            return L.dropout(x)

    compiled = torch.compile(block, backend="aot_eager", fullgraph=True)
    y, dx = results(compiled, [torch.ones(64, requires_grad=True)])
    assert torch.equal(dx, y * upstream(y))


def flops(function, inputs):
    with FlopCounterMode(display=False) as counter:
        value = function(*inputs)
        if value.requires_grad:
            value.sum().backward()
    return counter.get_total_flops()


@pytest.mark.parametrize("trained", [(), (0,), (1,), (0, 1)])
def test_flops_are_those_of_the_unfused_loss(trained):
    x, w, teacher_x, teacher_w = (
        a.requires_grad_(i in trained) for i, a in enumerate(LOSSES["linear_distillation"].inputs())
    )
    unfused = flops(lambda: F.cross_entropy(x @ w.T, labels(x)), [])
    assert flops(LOSSES["linear"].function, [x, w]) == unfused == 120 * (1 + len(trained))
    assert flops(L.linear_distillation_loss, [x, w, teacher_x, teacher_w]) == unfused + 120


def test_flops_are_counted_whichever_is_imported_first():
    code = """
        import sys, torch, dloss.torch as L
        assert "torch.utils.flop_counter" not in sys.modules
        from torch.utils.flop_counter import FlopCounterMode
        with FlopCounterMode(display=False) as counter:
            x = torch.ones(9, 2, requires_grad=True)
            L.linear_log_probs(x, torch.ones(3, 2), torch.zeros(9).long()).entropy.sum().backward()
        print(counter.get_total_flops())
    """
    assert int(run(code)) == 4 * 2 * 9 * 2 * 3  # An entropy's gradient takes two more matmuls.


@every_loss
def test_a_checkpoint_may_hold_a_first_call_and_its_repeats(call):
    def block(*inputs):
        return call.function(*inputs).sin()

    call_cache.KNOWN.clear()
    call_cache._SEEN.clear()
    checkpointed = functools.partial(checkpoint, block, use_reentrant=False)
    found = [results(checkpointed, call.inputs()) for _ in range(3)]
    for each in found:
        assert_same(each, results(block, call.inputs()))


@every_loss
@pytest.mark.parametrize("counted", ["forward", "backward"])
def test_a_checkpoint_may_run_once_inside_a_mode_and_once_outside(call, counted):
    def counting(name):
        return FlopCounterMode(display=False) if name == counted else contextlib.nullcontext()

    def block(*inputs):
        return call.function(*inputs).sin()

    inputs = call.inputs()
    with counting("forward"):
        value = checkpoint(block, *inputs, use_reentrant=False)
    with counting("backward"):
        value.backward(upstream(value), retain_graph=True)
    value.backward(upstream(value))
    assert_same([a.grad / 2 for a in inputs], results(block, inputs)[1:])
