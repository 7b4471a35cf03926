import subprocess
import sys

import numpy as np
import onnx
import pytest
import torch

import dloss
import dloss.torch as L
from tests.losses import robust
from tests.onnx.front import session

pytestmark = pytest.mark.filterwarnings("ignore")


class Everything(torch.nn.Module):
    def __init__(self, dynamo):
        super().__init__()
        self.dynamo, self.weight = dynamo, torch.nn.Parameter(torch.rand(5) + 0.5)
        self.huffman = L.HSigmoid(5, dloss.Tree.huffman([1, 2, 3, 4, 9]), reduction="none")
        self.complete, self.drop = L.HSigmoid(5, 5, clip=3.0), L.Dropout(mode="downscale_in_infer")

    def forward(self, x, y):
        finite, t = x.clamp(-25, 25), (x > 0).float()
        return (
            L.cross_entropy(x, y, reduction="none"),
            L.cross_entropy(finite, y, self.weight, label_smoothing=0.1),
            L.cross_entropy(x, t, reduction="sum"),
            L.nll_loss(x.double() if self.dynamo else x, y, self.weight),
            L.kl_div(x, t, reduction="batchmean"),
            L.binary_cross_entropy_with_logits(x, t, pos_weight=self.weight, reduction="none"),
            L.sigmoid_focal_loss(x, t, gamma=1.5),
            robust(finite, self.weight, t[:, :1], delta=2.0),
            self.huffman(finite / 9, y),
            self.complete(finite / 9, y),
            self.drop(x),
            L.dropout(x, 0.3, self.dynamo, seed=2**40 + 1),
        )


class Heads(torch.nn.Module):
    def __init__(self, dynamo):
        super().__init__()
        self.student, self.teacher = torch.nn.Linear(5, 6), torch.nn.Linear(5, 6)

    def forward(self, x, y):
        x, (w, b), (v, _) = x.clamp(-3, 3), self.student.parameters(), self.teacher.parameters()
        return (
            L.distillation_loss(self.student(x), self.teacher(x), mask=y >= 0, temperature=2.0),
            L.linear_cross_entropy(x, w, y, linear_bias=b, softcap=3.0, z_loss=0.1),
            L.linear_distillation_loss(x, w, x, v, divergence="jensen_shannon", reduction="none"),
            *(a for a in L.linear_log_probs(x, w, y) if a is not None),
        )


class Masked(torch.nn.Module):
    def forward(self, x):
        return L.dropout(x, seed=1)


def batch(rows):
    """With a confident row, a masked class and an ignored label."""
    x, y = 3 * torch.randn(rows, 5), torch.randint(4, (rows,))
    x[0], y[0], x[1, 4], y[2] = torch.tensor([20.0, 0, 0, 0, 0]), 0, -torch.inf, -100
    return x, y


def assert_agrees(path, model, x, y):
    onnx.checker.check_model(path, full_check=True)
    results = session(path).run(None, {"x": x.numpy(), "y": y.numpy()})
    for got, eager in zip(results, model(x, y), strict=True):
        np.testing.assert_allclose(got, eager.detach().numpy(), 1e-5, strict=True)


@pytest.mark.parametrize("dynamo", [pytest.param(True, marks=pytest.mark.exhaustive), False])
@pytest.mark.parametrize("module", [Everything, Heads])
def test_export_agrees_with_eager_at_another_batch_size(tmp_path, module, dynamo):
    torch.manual_seed(0)
    model, path = module(dynamo).eval(), tmp_path / "model.onnx"
    sizes = {"x": {0: "N"}, "y": {0: "N"}}
    how = dict(dynamic_shapes=sizes) if dynamo else dict(dynamic_axes=sizes)
    torch.onnx.export(model, batch(3), path, input_names=["x", "y"], dynamo=dynamo, **how)
    assert_agrees(path, model, *batch(7))


def test_exported_program_with_fixed_sizes(tmp_path):
    torch.manual_seed(0)
    model, path = Everything(dynamo=True).eval(), tmp_path / "model.onnx"
    torch.onnx.export(torch.export.export(model, batch(4)), (), path, opset_version=23)
    assert_agrees(path, model, *batch(4))


@pytest.mark.parametrize(
    ("module", "inputs"),
    [(Everything(dynamo=True), batch(3)), (Masked(), [torch.ones(2)])],
)
def test_torchscript_refuses_what_it_would_get_wrong(tmp_path, module, inputs):
    with pytest.raises(RuntimeError, match="pass dynamo=True"):
        torch.onnx.export(module, tuple(inputs), tmp_path / "model.onnx", dynamo=False)


def test_dropout_in_training_draws_a_new_mask_each_run():
    x = torch.ones(4000)
    running = session(torch.onnx.export(L.Dropout(0.75), (x,)).model_proto)
    first, second = (running.run(None, {"input": x.numpy()})[0] for _ in range(2))
    assert set(first) == {0, 4} and abs(first.mean() - 1) < 0.2 and (first != second).any()


@pytest.mark.exhaustive
def test_translations_wait_for_the_exporter_or_join_it():
    """The other tests import dloss.torch before the exporter's table; this one imports it after."""
    script = """
import torch
import torch.onnx._internal.exporter._torchlib.ops
import dloss.torch as L
program = torch.onnx.export(L.BCEWithLogitsLoss().eval(), (torch.ones(2), torch.ones(2)))
assert program(torch.tensor([30.0, -30.0]), torch.tensor([1.0, 0.0]))[0] > 0
"""
    subprocess.run([sys.executable, "-c", script], check=True)
    script = "import sys, dloss.torch; assert not {'onnx', 'onnxscript'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)
