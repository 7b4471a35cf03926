"""FSDP2 and DDP on two processes, patched beside stock."""

import sys
import warnings

import peft
import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

from dloss.transformers import NotFusedWarning
from tests.transformers.models import assert_close, batch, no_logits, twins, with_z_loss

pytestmark = pytest.mark.exhaustive

BFLOAT16 = MixedPrecisionPolicy(torch.bfloat16, torch.float32)


def sharded(units, **options):
    def wrap(model):
        for unit in (*model.model.layers, *units(model), model):
            fully_shard(unit, **options)
        return model

    return wrap


def tail(model):
    """The units that Accelerate makes."""
    shared = [model.model.embed_tokens] if model.config.tie_word_embeddings else []
    return [[model.model.norm, *shared, model.lm_head]]


def replicated(**options):
    def wrap(model):
        model.spare = torch.nn.Parameter(torch.ones(1))  # unused, so its gradient stays None
        return DistributedDataParallel(model, **options)

    return wrap


def adapted(wrap):
    def adapt(model):
        torch.manual_seed(0)
        config = peft.LoraConfig(target_modules=["q_proj", "lm_head"], init_lora_weights=False)
        return wrap(peft.get_peft_model(model, config).get_base_model())

    return adapt


LAYOUTS = {
    "root": ("gemma2", sharded(lambda m: []), 1e-4),
    "root, resharded": ("gemma2", sharded(lambda m: [], reshard_after_forward=True), 1e-4),
    "head": ("phi", sharded(lambda m: [m.lm_head]), 1e-4),
    "tail": ("llama", sharded(tail), 1e-4),
    "tied tail": ("gemma2", sharded(tail), 1e-4),
    "tail, kept": ("llama", sharded(tail, reshard_after_forward=False), 1e-4),
    "bfloat16": ("gemma2", sharded(tail, mp_policy=BFLOAT16), 3e-2),
    "ddp": ("gemma2", DistributedDataParallel, 1e-4),
    "ddp, unused": ("phi", replicated(find_unused_parameters=True), 1e-4),
    "ddp, unused, capped": ("gemma2", replicated(find_unused_parameters=True), 1e-4),
    "ddp, static": ("phi", replicated(static_graph=True), 1e-4),
    "ddp, lora": ("llama", adapted(replicated(find_unused_parameters=True)), 1e-4),
    "head, lora": ("llama", adapted(sharded(lambda m: [m.lm_head])), 1e-4),
}


def gradients(model):
    found = (p.grad for p in model.parameters())
    return [
        g.full_tensor() if isinstance(g, DTensor) else g if g is None else g.clone() for g in found
    ]


def train_on_the_loss(model, always):
    """Three steps that read no logits. With `always`, the loss is computed outside the model."""
    optimizer, results = torch.optim.SGD(model.parameters(), lr=0.01), []
    for index in range(3):
        inputs = batch(2 * index + dist.get_rank())
        labels = inputs.pop("labels") if always else None
        outputs = model(**inputs)
        loss = with_z_loss(outputs, labels) if always else outputs.loss
        (-1.7 * loss).backward()
        results += [loss.detach(), *gradients(model)]
        optimizer.step()
        optimizer.zero_grad()
    return results


def train(model):
    """Two steps of two batches each, the last with a loss on the logits too; then an evaluation."""
    optimizer, results = torch.optim.SGD(model.parameters(), lr=0.01), []
    for index in range(4):
        outputs = model(**batch(2 * index + dist.get_rank()))
        (outputs.loss + (outputs.logits.square().mean() if index == 3 else 0)).backward()
        results += [outputs.loss.detach(), outputs.logits.detach()]
        if index % 2:
            results += gradients(model)
            optimizer.step()
            optimizer.zero_grad()
    with torch.no_grad():
        outputs = model(**batch())
    return [*results, outputs.loss, outputs.logits]


def worker(rank, store):
    torch.set_num_threads(1)
    warnings.simplefilter("error", NotFusedWarning)
    dist.init_process_group("gloo", init_method=store, rank=rank, world_size=2)
    for name, (family, wrap, tolerance) in LAYOUTS.items():
        print(name, flush=True)
        if "static" not in name:  # Its last loss would change the graph.
            assert_close(*(train(wrap(model)) for model in twins(family)), tolerance)
        for always in False, True:
            patched, stock = map(wrap, twins(family, always))
            with no_logits():
                results = train_on_the_loss(patched, always)
            assert_close(results, train_on_the_loss(stock, always), tolerance)
    dist.destroy_process_group()


def test_every_layout(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")
    torch.multiprocessing.spawn(worker, ((tmp_path / "store").as_uri(),), nprocs=2)
