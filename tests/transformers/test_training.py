"""A patched model under the tools that people train with."""

import contextlib
from functools import partial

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
    assert_fused_step,
    assert_same_step,
    batch,
    gradients,
    no_logits,
    step,
    tiny,
    twins,
    with_z_loss,
)


def trainer(model, directory, compute_loss_func=None, **options):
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
    return Trainer(
        model, arguments, train_dataset=rows, eval_dataset=rows, compute_loss_func=compute_loss_func
    )


@pytest.mark.parametrize(
    ("options", "tolerance"),
    [
        ({}, 1e-3),
        pytest.param({"gradient_checkpointing": True}, 1e-3, marks=pytest.mark.exhaustive),
        ({"bf16": True}, 0.1),
        pytest.param({"label_smoothing_factor": 0.1}, 1e-3, marks=pytest.mark.exhaustive),
        pytest.param(
            {"label_smoothing_factor": 0.1, "bf16": True}, 0.1, marks=pytest.mark.exhaustive
        ),
        ({"compute_loss_func": with_z_loss}, 1e-3),
    ],
)
def test_trainer_takes_the_same_steps(tmp_path, options, tolerance):
    start, moves, losses = list(tiny("gemma2").parameters()), [], []
    always = bool(options.keys() & {"label_smoothing_factor", "compute_loss_func"})
    models = twins("gemma2", always, final_logit_softcapping=3.0)
    for model, watch in zip(models, (no_logits, contextlib.nullcontext), strict=True):
        with watch():
            losses.append(trainer(model, tmp_path, **options).train().training_loss)
        moves.append([p - q for p, q in zip(model.parameters(), start, strict=True)])
    assert losses[0] == pytest.approx(losses[1], rel=tolerance / 10)
    assert_close(*moves, tolerance)


@pytest.mark.parametrize("options", [{}, {"bf16": True}])
@pytest.mark.parametrize("always", [False, True])
def test_trainer_evaluates_with_metrics(tmp_path, options, always):
    seen, losses = [], []
    for model in twins(always=always):
        evaluator = trainer(model, tmp_path, **options)
        evaluator.compute_metrics = lambda result: seen.append(result.predictions) or {}
        with pytest.warns(NotFusedWarning) if not losses else contextlib.nullcontext():
            losses.append(evaluator.evaluate()["eval_loss"])
    assert losses[0] == pytest.approx(losses[1], rel=2e-3 if options else 1e-5)
    assert np.array_equal(*seen) and seen[0].ndim == 3


@pytest.mark.parametrize("options", [{}, {"label_smoothing_factor": 0.1}])
def test_trainer_evaluates_predicted_tokens_without_the_logits(tmp_path, options):
    def evaluate(model):
        evaluator, seen = trainer(model, tmp_path, **options), []
        evaluator.preprocess_logits_for_metrics = lambda logits, labels: logits.argmax(-1)
        evaluator.compute_metrics = lambda result: seen.append(result.predictions) or {}
        return evaluator.evaluate()["eval_loss"], seen

    patched, stock = twins(always=True)
    with no_logits():
        loss, tokens = evaluate(patched)
    expected_loss, expected = evaluate(stock)
    assert loss == pytest.approx(expected_loss, rel=1e-5) and np.array_equal(tokens, expected)


def test_trainer_without_always_is_told(tmp_path):
    with pytest.warns(NotFusedWarning, match="always=True") as caught:
        trainer(patch(tiny()), tmp_path, label_smoothing_factor=0.1).train()
    assert sum(w.category is NotFusedWarning for w in caught) == 1


def on_the_head(**options):
    targets = dict(target_modules=["q_proj", "lm_head"], init_lora_weights=False)
    return peft.LoraConfig("CAUSAL_LM", **targets | options)


ADAPTERS = dict(
    lora=lambda: peft.LoraConfig("CAUSAL_LM", init_lora_weights=False),
    lora_and_head=lambda: peft.LoraConfig("CAUSAL_LM", modules_to_save=["lm_head"]),
    lora_on_the_head=on_the_head,
    lora_with_dropout=lambda: on_the_head(lora_dropout=0.2, lora_alpha=20, lora_bias=True),
    dora=lambda: on_the_head(use_dora=True),
    ia3=lambda: peft.IA3Config(
        "CAUSAL_LM", target_modules=["lm_head"], feedforward_modules=[], init_ia3_weights=False
    ),
    prompt=lambda: peft.PromptTuningConfig("CAUSAL_LM", num_virtual_tokens=2),
)


@pytest.mark.parametrize("adapter", ADAPTERS)
@pytest.mark.parametrize("patch_first", [False, True])
def test_peft(adapter, patch_first):
    def adapt(model):
        step(model)
        return peft.get_peft_model(model, ADAPTERS[adapter]())

    patched = adapt(patch(tiny())) if patch_first else patch(adapt(tiny()))
    # DoRA's weights pass through the adapter as if they were 32 tokens.
    (assert_same_step if adapter == "dora" else assert_fused_step)(patched, adapt(tiny()))
    assert type(patched(**batch()).logits) is not torch.Tensor
    assert not any(module._forward_pre_hooks for module in unpatch(patched).modules())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_two_adapters_on_the_head_under_a_loss_of_the_users(dtype):
    def adapt(model):
        torch.manual_seed(0)
        model = peft.get_peft_model(model.to(dtype), on_the_head())
        model.add_adapter("second", on_the_head(r=3))
        model.base_model.set_adapter(["default", "second"])
        return model

    objective = partial(with_z_loss, labels=batch()["labels"])
    tolerance = max(1e-4, 6 * torch.finfo(dtype).eps)
    assert_fused_step(*map(adapt, twins(always=True)), objective, tolerance=tolerance, labels=None)


def test_trainable_tokens_of_a_tied_head():
    def adapt(model):
        torch.manual_seed(0)
        return peft.get_peft_model(model, peft.LoraConfig(trainable_token_indices=[3, 4]))

    assert_fused_step(*map(adapt, twins(tie_word_embeddings=True)))


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(reentrant):
    patched, stock = twins("gpt2")
    patched.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_same_step(patched, stock)


def test_checkpointing_the_whole_model():
    patched, stock = twins("gemma2")
    (-1.7 * checkpoint(patched, use_reentrant=False, **batch()).loss).backward()
    assert_close(gradients(patched), step(stock)[1])


@pytest.mark.exhaustive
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


@pytest.mark.exhaustive
@pytest.mark.parametrize("family", ["gemma2", "masked/bart"])
def test_compile_under_a_loss_of_the_users(family):
    torch.compiler.reset()
    patched, stock = (model.eval() for model in twins(family, always=True))
    compiled = torch.compile(patched, backend="eager")
    objective = partial(with_z_loss, labels=batch()["labels"])
    assert_fused_step(compiled, stock, objective, labels=None)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_same_step(compiled, stock, objective, labels=None)
    assert_fused_step(compiled, stock)


def test_compile_without_labels_is_told():
    torch.compiler.reset()
    patched, stock = twins(num_hidden_layers=1)
    compiled = torch.compile(patched, backend="eager", fullgraph=True)
    with pytest.warns(NotFusedWarning, match="always=True"):
        assert_same_step(compiled, stock, lambda out: out.logits.square().mean(), labels=None)


def test_compile_as_one_graph():
    torch.compiler.reset()
    patched, stock = twins(num_hidden_layers=1)
    step(patched)
    compiled = torch.compile(patched, backend="eager", fullgraph=True)
    ids = batch()["input_ids"]
    with torch.no_grad():
        assert torch.equal(
            compiled(ids, use_cache=False).logits, stock(ids, use_cache=False).logits
        )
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
