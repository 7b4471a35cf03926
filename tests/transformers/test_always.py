"""`always=True` fuses a loss that is written on `outputs.logits`, and leaves generation alone."""

import copy
import pickle
from functools import partial

import pytest
import torch
import torch.nn.functional as F

from dloss.transformers import NotFusedWarning, patch, unpatch
from tests.deferred.twins import in_small_chunks
from tests.transformers.models import (
    CLASS_COUNT,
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

IDS, LABELS = batch()["input_ids"], batch()["labels"]


def shifted(outputs):
    logits = outputs.logits[..., :-1, :].contiguous()
    return F.cross_entropy(logits.view(-1, CLASS_COUNT), LABELS[..., 1:].reshape(-1))


def preference(outputs):
    log_probs = outputs.logits[:, :-1].log_softmax(-1).gather(-1, IDS[:, 1:, None]).sum((1, 2))
    return -F.logsigmoid(0.1 * log_probs.diff()).mean()


def policy(outputs):
    log_probs = (outputs.logits / 0.7).log_softmax(-1)
    entropy = -(log_probs.exp() * log_probs).sum(-1)
    right = outputs.logits.detach().argmax(-1) % 2 == IDS % 2
    return (
        (right.float() - 1.4) * log_probs.gather(-1, IDS[..., None])[..., 0] + 0.1 * entropy
    ).mean()


LOSSES = dict(
    shifted=shifted,
    z_loss=partial(with_z_loss, labels=LABELS),
    preference=preference,
    policy=policy,
)


@pytest.mark.parametrize("family", ["phi", "gemma2"])
@pytest.mark.parametrize("loss", LOSSES)
def test_a_loss_of_the_users(family, loss):
    assert_fused_step(*twins(family, always=True), LOSSES[loss], labels=None)


def test_a_term_added_to_the_models_own_loss():
    assert_fused_step(*twins(always=True), lambda outputs: outputs.loss + policy(outputs))


def test_a_teacher_and_a_student():
    def distil(student, teacher):
        with torch.no_grad():
            taught = teacher(IDS).logits
        log_probs = (student(IDS).logits / 2).log_softmax(-1)
        loss = F.kl_div(log_probs, (taught / 2).softmax(-1), reduction="batchmean")
        (-1.7 * loss).backward()
        return [loss, *gradients(student)]

    patched, stock = zip(twins("phi", always=True), twins("gemma2", always=True), strict=True)
    with no_logits():
        got = distil(*patched)
    assert_close(got, distil(*stock))


def test_detached_logits_outlive_a_step():
    patched, stock = twins(always=True)
    optimizer = torch.optim.AdamW(patched.parameters(), fused=True)
    with in_small_chunks():
        outputs = patched(IDS)
        kept = outputs.logits.detach()
    shifted(outputs).backward()
    optimizer.step()
    with no_logits():
        got = kept.logsumexp(-1)
    assert_close([got], [stock(IDS).logits.logsumexp(-1)])


@pytest.mark.parametrize("options", [{}, {"use_cache": False}, {"num_beams": 2}], ids=str)
@pytest.mark.parametrize("family", ["llama", "seq2seq/t5"])
def test_generation_is_unchanged(family, options):
    models, kinds = [model.eval() for model in twins(family, always=True)], set()
    models[0].lm_head.register_forward_hook(lambda module, args, logits: kinds.add(type(logits)))
    assert torch.equal(*(model.generate(IDS, max_new_tokens=4, **options) for model in models))
    assert kinds == {torch.Tensor}


@torch.no_grad()
def test_a_decoding_loop_of_the_users():
    def decode(model):
        ids, cache = IDS, None
        for _ in range(3):
            outputs = model(ids, past_key_values=cache)
            ids, cache = outputs.logits[:, -1:].argmax(-1), outputs.past_key_values
        return outputs.logits

    got, expected = map(decode, twins(always=True))
    assert type(got) is torch.Tensor and torch.equal(got, expected)


@pytest.mark.parametrize("always", [False, True])
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad])
def test_each_reason_for_reading_all_the_logits_is_named_once(always, mode):
    patched, stock = twins(always=always)
    with pytest.warns(NotFusedWarning, match="LlamaForCausalLM") as caught, mode():
        for _ in range(2):
            repr(patched(**batch()).logits)
            got, expected = (model(**batch()).logits.cumsum(-1) for model in (patched, stock))
            assert torch.equal(got, expected)
    assert [str(w.message).split()[-1] for w in caught] == ["__repr__", "cumsum"]


@pytest.mark.parametrize("large", [False, True])
def test_a_teacher_under_inference_mode(large):
    def distil(student, teacher):
        with torch.inference_mode():
            taught = teacher(IDS).logits
        loss = -(taught.softmax(-1) * student(IDS).logits.log_softmax(-1)).sum(-1).mean()
        (-1.7 * loss).backward()
        return [loss, *gradients(student)]

    patched, stock = zip(twins("phi", always=True), twins("gemma2", always=True), strict=True)
    with in_small_chunks(large):
        got = distil(*patched)
    assert_close(got, distil(*stock))


@pytest.mark.parametrize("training", [False, True])
def test_training_without_labels_names_always_once(training):
    patched, stock = (model.train(training) for model in twins())
    with pytest.warns(NotFusedWarning, match="always=True") as caught:
        for _ in range(2):
            assert_same_step(patched, stock, shifted, labels=None)
    assert len(caught) == 1


def test_inference_without_labels_is_not_taken_for_training():
    model = patch(tiny())
    with torch.no_grad():
        assert type(model(IDS).logits) is torch.Tensor
    assert type(model.eval()(IDS).logits) is torch.Tensor


def test_the_last_patch_decides_and_copies_keep_it():
    def defers(model):
        return type(model(IDS).logits) is not torch.Tensor

    model = patch(patch(tiny().eval()), always=True)
    step(model, shifted, labels=None)
    assert defers(model) and defers(copy.deepcopy(model))
    assert defers(pickle.loads(pickle.dumps(model)))
    assert not defers(patch(model))
    assert not defers(unpatch(patch(model, always=True)))
    assert b"dloss" not in pickle.dumps(model)


def test_always_is_a_boolean():
    with pytest.raises(TypeError, match="always must be True or False, got 'no'"):
        patch(tiny(), always="no")
