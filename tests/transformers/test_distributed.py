"""FSDP2 and DDP on two processes, patched beside stock."""

import sys
import warnings

import torch
import torch.distributed as dist
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

from dloss.transformers import NotFusedWarning
from tests.transformers.models import assert_close, batch, twins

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


LAYOUTS = {
    "root": ("gemma2", sharded(lambda m: []), 1e-4),
    "root, resharded": ("gemma2", sharded(lambda m: [], reshard_after_forward=True), 1e-4),
    "head": ("phi", sharded(lambda m: [m.lm_head]), 1e-4),
    "tail": ("llama", sharded(tail), 1e-4),
    "tied tail": ("gemma2", sharded(tail), 1e-4),
    "tail, kept": ("llama", sharded(tail, reshard_after_forward=False), 1e-4),
    "bfloat16": ("gemma2", sharded(tail, mp_policy=BFLOAT16), 3e-2),
    "ddp": ("gemma2", DistributedDataParallel, 1e-4),
    "ddp, unused": ("phi", lambda m: DistributedDataParallel(m, find_unused_parameters=True), 1e-4),
}


def train(model):
    """Two steps of two batches each, the last with a loss on the logits too; then an evaluation."""
    optimizer, results = torch.optim.SGD(model.parameters(), lr=0.01), []
    for index in range(4):
        outputs = model(**batch(2 * index + dist.get_rank()))
        (outputs.loss + (outputs.logits.square().mean() if index == 3 else 0)).backward()
        results += [outputs.loss.detach(), outputs.logits.detach()]
        if index % 2:
            gradients = (p.grad for p in model.parameters())
            results += [g.full_tensor() if isinstance(g, DTensor) else g.clone() for g in gradients]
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
        assert_close(*(train(wrap(model)) for model in twins(family)), tolerance)
    dist.destroy_process_group()


def test_every_layout(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")
    torch.multiprocessing.spawn(worker, ((tmp_path / "store").as_uri(),), nprocs=2)
