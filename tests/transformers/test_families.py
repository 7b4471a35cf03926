"""A patched model has the stock loss and gradients, whatever it does between head and loss."""

from functools import partial

import peft
import pytest
import torch
import torch.nn.functional as F
from transformers.trainer_pt_utils import LabelSmoother

from dloss.doctor import peak_mib
from dloss.transformers import NotFusedWarning, patch
from tests.transformers.models import (
    BATCH,
    CLASS_COUNT,
    CLASSES,
    LENGTH,
    assert_close,
    assert_fused_step,
    assert_same_step,
    batch,
    step,
    tiny,
    twins,
    with_z_loss,
)

pytestmark = pytest.mark.exhaustive

FAMILIES = dict(
    gpt2={},  # tied weights, dropout
    llama={},
    phi={},  # a bias
    opt={},  # `contiguous`
    mamba={},  # a cast
    gemma2=dict(final_logit_softcapping=2.0),
    recurrent_gemma=dict(logits_soft_cap=2.0),
    cohere=dict(logit_scale=0.3),
    granite=dict(logits_scaling=1.7),  # divides
    hyperclovax=dict(logits_scaling=1.7),  # multiplies
    mixtral=dict(output_router_logits=True, router_aux_loss_coef=0.5),  # adds to the loss in place
    qwen3_moe={},
    bert={},  # the head is nested in other layers
    bart={},  # has its own `CrossEntropyLoss`, and does not shift
)


@pytest.mark.parametrize("family", FAMILIES)
def test_loss_and_gradients(family):
    assert_fused_step(*twins(family, **FAMILIES[family]))


def with_a_picture():
    """The first four tokens of each row stand for a picture's patches."""
    ids = batch()["input_ids"].clamp(max=CLASS_COUNT - 2)
    ids[:, :4] = CLASS_COUNT - 1
    return dict(input_ids=ids, pixel_values=random(BATCH, 3, 32, 32))


def random(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


OTHER_KINDS = {
    "masked/bert": ({}, dict),
    "masked/roberta": ({}, dict),
    "masked/esm": ({}, dict),  # adds its bias after the head
    "masked/bart": ({}, dict),  # likewise, from a buffer
    "seq2seq/t5": ({}, dict),
    "speech/whisper": ({}, lambda: dict(input_ids=None, input_features=random(BATCH, 80, 40))),
    "seq2seq/qwen2_audio": (  # drops the padding's logits by a mask
        {},
        lambda: dict(attention_mask=(torch.arange(LENGTH).expand(BATCH, -1) < 9).long()),
    ),
    "vision/llava": (
        dict(image_token_index=CLASS_COUNT - 1, vision_config=dict(patch_size=16)),
        with_a_picture,
    ),
}


@pytest.mark.parametrize("family", OTHER_KINDS)
def test_other_kinds_of_model(family):
    options, make = OTHER_KINDS[family]
    patched, stock = twins(family, **options)
    assert_fused_step(patched, stock, **make())
    objective, inputs = partial(with_z_loss, labels=batch()["labels"]), make() | dict(labels=None)
    if stock.config.is_encoder_decoder:
        inputs["decoder_input_ids"] = batch(1)["input_ids"]
    assert_fused_step(patch(patched, always=True), stock, objective, **inputs)


@pytest.mark.parametrize(
    "between",
    [
        lambda z: 2.0 * torch.tanh(0.3 * z / 2.0),
        lambda z: (z.double().tanh() * 3 / 2).float(),
        lambda z: z.flatten(0, 1).mul(0.5).reshape(z.shape),
    ],
)
def test_steps_compose(between):
    models = twins()
    for model in models:
        model.lm_head.register_forward_hook(lambda module, args, z: between(z))
    assert_same_step(*models)


@pytest.mark.parametrize(
    "inputs",
    [
        dict(num_items_in_batch=7),
        dict(num_items_in_batch=torch.tensor(50)),
        dict(shift_labels=batch(5)["labels"]),
        dict(shift_labels=batch(5)["labels"], num_items_in_batch=7),
        dict(labels=batch()["labels"].clamp(min=1), ignore_index=1),
        dict(labels=batch()["labels"][:, -4:], logits_to_keep=4),
        dict(attention_mask=torch.arange(LENGTH).expand(BATCH, -1) > 2),
        dict(return_dict=False),
    ],
    ids="+".join,
)
def test_arguments_of_the_call(inputs):
    assert_same_step(*twins(), lambda outputs: outputs[0], **inputs)


def test_labels_by_position():
    ids, (patched, stock) = batch()["input_ids"], twins()
    got, expected = (model(ids, None, None, None, None, ids).loss for model in (patched, stock))
    assert_close([got], [expected])


def test_a_batch_with_no_labels_left():
    model, labels = patch(tiny()), torch.full((BATCH, LENGTH), -100)
    assert step(model, labels=labels)[0].isnan()
    loss, gradients = step(model, labels=labels, num_items_in_batch=5)
    assert loss == 0 and not any(g.any() for g in gradients)


def test_a_label_out_of_range():
    with pytest.raises(IndexError, match=str(CLASS_COUNT)):
        step(patch(tiny()), labels=torch.full((BATCH, LENGTH), CLASS_COUNT))


def test_a_loss_function_of_the_users():
    def loss_function(logits, labels, vocab_size, **_):
        weight = torch.linspace(0.5, 2, vocab_size)
        options = dict(weight=weight, label_smoothing=0.1, reduction="none")
        losses = F.cross_entropy(logits.flatten(0, 1), labels.flatten(), **options)
        return losses @ torch.linspace(-1, 2, len(losses))

    patched, stock = tiny(), tiny()
    patched.loss_function = stock.loss_function = loss_function
    assert_same_step(patch(patched), stock)


@pytest.mark.parametrize("trained", ["lm_head", "model"])
def test_frozen_parts(trained):
    models = twins("phi")
    for model in models:
        getattr(model.requires_grad_(False), trained).requires_grad_(True)
    assert_same_step(*models)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("autocast", [False, True])
def test_half_precision(dtype, autocast):
    patched, stock = twins("gemma2", final_logit_softcapping=4.0)
    if not autocast:
        patched, stock = patched.to(dtype), stock.to(dtype)
    with torch.autocast("cpu", dtype, enabled=autocast):
        assert_same_step(patched, stock, tolerance=3 * torch.finfo(dtype).eps)
        got, expected = (model(**batch()) for model in (patched, stock))
    assert got.loss != got.loss.to(dtype), "the loss has the precision of float32"
    with pytest.warns(NotFusedWarning, match="read by equal"):
        assert got.logits.dtype == dtype and torch.equal(got.logits, expected.logits)


def test_double_precision():
    assert_same_step(*(model.double() for model in twins()), tolerance=1e-5)


def test_second_derivatives():
    models = twins("gemma2", final_logit_softcapping=2.0, attn_implementation="eager")

    def second(model):
        first = torch.autograd.grad(model(**batch()).loss, model.parameters(), create_graph=True)
        return torch.autograd.grad(sum(g.square().sum() for g in first), model.parameters())

    with pytest.warns(NotFusedWarning, match="create_graph=True"):
        got = second(models[0])
    assert_close(got, second(models[1]))


@pytest.mark.parametrize("case", ["llama", "masked/bart", "own loss", "smoothed", "lora"])
def test_the_logits_are_never_held(case):
    classes, shape = 50_000, (64, 64)
    family = case if case in CLASSES else "llama"
    model = patch(tiny(family, vocab_size=classes), always=case in ("own loss", "smoothed"))
    if case == "lora":
        model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["lm_head"]))

    def train(ids):
        if case in ("own loss", "smoothed"):
            loss = (
                with_z_loss if case == "own loss" else partial(LabelSmoother(), shift_labels=True)
            )
            loss(model(ids), ids).backward()
        else:
            model(ids, labels=ids).loss.backward()

    ids = torch.randint(classes, shape)
    train(ids[:2])
    used = peak_mib(lambda: train(ids))
    if used is None:
        pytest.skip("this system has no resettable peak of memory")
    assert used < 0.5 * ids.numel() * classes * 4 / 2**20
