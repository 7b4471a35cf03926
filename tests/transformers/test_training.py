"""A patched model under the tools that people train with."""

import contextlib

import numpy as np
import peft
import pytest
import torch
from torch._dynamo.testing import AotEagerAndRecordGraphs
from torch.utils.checkpoint import checkpoint
from transformers import Trainer, TrainingArguments

from dloss.transformers import NotFusedWarning, patch, unpatch
from tests.transformers.models import (
    assert_close,
    assert_same_step,
    batch,
    gradients,
    step,
    tiny,
    twins,
)


def trainer(model, directory, **options):
    data = batch(size=8)
    rows = [
        dict(input_ids=i, labels=t) for i, t in zip(data["input_ids"], data["labels"], strict=True)
    ]
    arguments = TrainingArguments(
        directory,
        use_cpu=True,
        per_device_train_batch_size=2,
        per_device_eval_batch_size=3,
        gradient_accumulation_steps=2,
        max_steps=3,
        optim="sgd",
        learning_rate=1.0,
        disable_tqdm=True,
        **options,
    )
    return Trainer(model, arguments, train_dataset=rows, eval_dataset=rows)


@pytest.mark.parametrize(
    ("options", "tolerance"),
    [({}, 1e-3), ({"gradient_checkpointing": True}, 1e-3), ({"bf16": True}, 0.1)],
)
def test_trainer_takes_the_same_steps(tmp_path, options, tolerance):
    start, moves, losses = list(tiny("gemma2").parameters()), [], []
    for model in twins("gemma2", final_logit_softcapping=3.0):
        losses.append(trainer(model, tmp_path, **options).train().training_loss)
        moves.append([p - q for p, q in zip(model.parameters(), start, strict=True)])
    assert losses[0] == pytest.approx(losses[1], rel=tolerance / 10)
    assert_close(*moves, tolerance)


@pytest.mark.parametrize("options", [{}, {"bf16": True}])
def test_trainer_evaluates_with_metrics(tmp_path, options):
    seen, losses = [], []
    for model in twins():
        evaluator = trainer(model, tmp_path, **options)
        evaluator.compute_metrics = lambda result: seen.append(result.predictions) or {}
        losses.append(evaluator.evaluate()["eval_loss"])
    assert losses[0] == pytest.approx(losses[1], rel=2e-3 if options else 1e-5)
    assert np.array_equal(*seen) and seen[0].ndim == 3


ADAPTERS = dict(
    lora=lambda: peft.LoraConfig("CAUSAL_LM", init_lora_weights=False),
    lora_and_head=lambda: peft.LoraConfig("CAUSAL_LM", modules_to_save=["lm_head"]),
    prompt=lambda: peft.PromptTuningConfig("CAUSAL_LM", num_virtual_tokens=2),
)


@pytest.mark.parametrize("adapter", ADAPTERS)
@pytest.mark.parametrize("patch_first", [False, True])
def test_peft(adapter, patch_first):
    def adapt(model):
        step(model)
        return peft.get_peft_model(model, ADAPTERS[adapter]())

    patched = adapt(patch(tiny())) if patch_first else patch(adapt(tiny()))
    assert_same_step(patched, adapt(tiny()))
    assert type(patched(**batch()).logits) is not torch.Tensor
    assert not any(module._forward_pre_hooks for module in unpatch(patched).modules())


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(reentrant):
    patched, stock = twins("gpt2")
    patched.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_same_step(patched, stock)


def test_checkpointing_the_whole_model():
    patched, stock = twins("gemma2")
    (-1.7 * checkpoint(patched, use_reentrant=False, **batch()).loss).backward()
    assert_close(gradients(patched), step(stock)[1])


def test_compile():
    torch.compiler.reset()
    patched, stock = twins("gemma2", num_hidden_layers=1)
    backend = AotEagerAndRecordGraphs()
    compiled = torch.compile(patched, backend=backend)
    assert_same_step(compiled, stock)
    assert any("down_proj" in graph.code and "embed" in graph.code for graph in backend.graphs)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_same_step(compiled, stock, lambda out: out.loss + out.logits.square().mean())
        assert type(compiled(**batch()).logits) is not torch.Tensor


def test_compile_as_one_graph():
    torch.compiler.reset()
    patched, stock = twins(num_hidden_layers=1)
    step(patched)
    compiled = torch.compile(patched, backend="eager", fullgraph=True)
    ids = batch()["input_ids"]
    assert torch.equal(compiled(ids, use_cache=False).logits, stock(ids, use_cache=False).logits)
    with pytest.warns(NotFusedWarning, match="fullgraph"):
        assert_same_step(compiled, stock)


@pytest.mark.parametrize("fullgraph", [False, True])
def test_compile_forward_alone(fullgraph):
    torch.compiler.reset()
    patched, stock = twins(num_hidden_layers=1)
    patched.forward = torch.compile(patched.forward, backend="eager", fullgraph=fullgraph)
    with pytest.warns(NotFusedWarning) if fullgraph else contextlib.nullcontext():
        assert_same_step(patched, stock)


def test_export():
    patched, stock = twins(num_hidden_layers=1)
    step(patched)
    with pytest.warns(NotFusedWarning, match="exported"):
        exported = torch.export.export(patched, (), batch()).module()
    assert_close([exported(**batch(1)).loss], [stock(**batch(1)).loss])
