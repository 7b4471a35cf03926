"""Write `data/operators/`, as commit 4d8e8d3 did. Never write its files again.

PYTHONPATH=<a checkout of that commit>/src python -m tests.released.write_operators
"""

import gzip
import io
import pickle

import onnx
import torch
from torch.fx.experimental.proxy_tensor import make_fx

import dloss
import dloss.onnx
import dloss.torch as L
from tests.processes import ROOT
from tests.released import uses

FOLDER = uses.DATA / "operators"
INPUTS = tuple(uses.INPUTS.values())
TREE = dloss.Tree.huffman(uses.COUNTS)


def of_classes(x, t, w, head, y, rate):
    """What a forward operator saves depends on its reduction, its target and its input's rank."""
    maps, soft_maps, pixels = x.view(3, 5, 2), t.view(3, 2, 5).mT, y.view(3, 2)
    calls = {
        "cross_entropy": (L.cross_entropy, (x, y), {}),
        "cross_entropy weighted": (L.cross_entropy, (x, y, w), {}),
        "cross_entropy smoothed": (L.cross_entropy, (x, y), dict(label_smoothing=0.1)),
        "cross_entropy of maps": (L.cross_entropy, (maps, pixels, w), dict(label_smoothing=0.1)),
        "cross_entropy of probabilities": (L.cross_entropy, (x, t), {}),
        "cross_entropy of soft maps": (
            L.cross_entropy, (maps, soft_maps, w), dict(label_smoothing=0.1),
        ),
        "nll_loss": (L.nll_loss, (x, y), {}),
        "nll_loss weighted": (L.nll_loss, (x, y, w), {}),
        "nll_loss of maps": (L.nll_loss, (maps, pixels.clamp(0), w), dict(ignore_index=3)),
    }  # fmt: skip
    return {
        f"{name}, {reduction}": loss(*arrays, reduction=reduction, **options)
        for name, (loss, arrays, options) in calls.items()
        for reduction in ("mean", "sum", "none")
    }


def for_onnx(x, t, w, head, y, rate):
    """The losses whose backward operator has an ONNX form."""
    return of_classes(x, t, w, head, y, rate) | {
        "bce": L.binary_cross_entropy_with_logits(x, t, w, pos_weight=head[0].exp()),
        "kl_div": L.kl_div(x, t, reduction="batchmean"),
        "hsigmoid": L.hsigmoid_loss(x, y, head[:4], w[:4], tree=TREE),
        "dropout": L.dropout(x, 0.3, seed=7),
        "distillation": L.distillation_loss(x, t, divergence="jensen_shannon", beta=0.3),
    }


def every_loss(x, t, w, head, y, rate):
    frames, joint, *words = uses.utterances(x)
    encoder, predictor, positives = x.view(2, 3, 5), t.view(2, 3, 5), y[:, None].clamp(0)
    log_probs = L.linear_log_probs(x, head, y, linear_bias=w)
    with dloss.backend("formula"):
        expression = L.sigmoid_focal_loss(x, t, reduction="sum")
    return for_onnx(x, t, w, head, y, rate) | {
        "cross_entropy in bfloat16": L.cross_entropy(x.bfloat16(), y),
        "cross_entropy in float64": L.cross_entropy(x.double(), y, w.double()),
        "cross_entropy of one row": L.cross_entropy(x[0], y[0]),
        "bce normalized": L.binary_cross_entropy_with_logits(
            x, torch.where(t > 0.2, 1.0, -1.0), reduction="none", ignore_index=-1, normalize=True
        ),
        "focal": L.sigmoid_focal_loss(x, t, gamma=1.5),
        "expression": expression,
        "pointwise": uses._ranked(x, y[:, None], torch.arange(5), t.detach(), margin=w[0]),
        "ctc": L.ctc_loss(frames, *words),
        "rnnt": L.rnnt_loss(joint, *words),
        "linear_rnnt": L.linear_rnnt_loss(encoder, predictor, head, *words, bias=w),
        "linear_cross_entropy": L.linear_cross_entropy(x, head, y, linear_bias=w, z_loss=0.1),
        "linear_cross_entropy, none": L.linear_cross_entropy(x, head, t, reduction="none"),
        "linear_log_probs": torch.stack(log_probs[:3]),
        "linear_bce": L.linear_binary_cross_entropy(x, head, positives, linear_bias=w),
        "linear_distillation": L.linear_distillation_loss(x, head, t.detach(), head.detach().T),
        "scheduled cross_entropy": L.cross_entropy(x, y, w, label_smoothing=rate),
        "scheduled distillation": L.distillation_loss(x, t, temperature=8 * rate),
        "scheduled hsigmoid": L.hsigmoid_loss(x, y, head[:4], clip=4 * rate),
        "scheduled dropout": L.dropout(x, rate, seed=7),
        "scheduled linear_cross_entropy": L.linear_cross_entropy(x, head, y, softcap=8 * rate),
        "scheduled linear_log_probs": L.linear_log_probs(x, head, y, logit_scale=rate).log_prob,
        "scheduled linear_distillation": L.linear_distillation_loss(
            x, head, t.detach(), head.detach().T, temperature=8 * rate
        ),
    }


class Losses(torch.nn.Module):
    def forward(self, x, t, w, head, y, rate):
        return every_loss(x, t, w, head, y, rate)


def training_step(losses):
    return make_fx(lambda *inputs: uses.run_named(losses, *inputs))(*INPUTS)


def store(name, save, thing):
    """PyTorch stores a graph as uncompressed JSON, which would take a megabyte."""
    save(thing, file := io.BytesIO())
    (FOLDER / f"{name}.gz").write_bytes(gzip.compress(file.getvalue(), mtime=0))


def store_program(name, module):
    program = torch.export.export(module, INPUTS)
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # It holds the writer's paths.
    store(name, torch.export.save, program)


def store_onnx():
    step = training_step(for_onnx)
    names = list(uses.INPUTS)
    outputs = [f"{name}.{i}" for name, each in step(*INPUTS).items() for i in range(len(each))]
    model = torch.onnx.export(step.eval(), INPUTS, input_names=names, output_names=outputs)
    proto = model.model_proto
    for node in proto.graph.node:
        del node.metadata_props[:]  # They hold the writer's paths.
    store("step.onnx", onnx.save, proto)
    training = onnx.load(ROOT / "tests/onnx/data/mlp_training.onnx")
    store("expanded.onnx", onnx.save, dloss.onnx.expand(training))


if __name__ == "__main__":
    FOLDER.mkdir()
    torch.manual_seed(0)
    schemas = [str(s) for s in torch._C._jit_get_all_schemas() if s.name.startswith("dloss::")]
    store("schemas.txt", lambda text, file: file.write(text.encode()), "\n".join(sorted(schemas)))
    public = {(m.__name__, name): getattr(m, name) for m in (dloss, L) for name in m.__all__}
    store("names.pickle", pickle.dump, {key: a for key, a in public.items() if callable(a)})
    layers = uses.AllLayers()
    results = uses.run_named(every_loss, *INPUTS) | {"layers": uses.run(layers)}
    store("results.pt", torch.save, results)
    store("layers.pickle", torch.save, layers)
    store_program("losses.pt2", Losses())
    store_program("step.pt2", training_step(every_loss))
    store_onnx()
