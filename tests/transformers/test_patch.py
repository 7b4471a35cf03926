"""`patch` touches one model and its calls with labels, and `unpatch` leaves no trace."""

import copy
import inspect
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import accelerate
import pytest
import torch

from dloss.transformers import NotFusedWarning, patch, unpatch
from tests.transformers.models import assert_close, assert_same_step, batch, step, tiny, twins


def is_deferred(model):
    return type(model(**batch()).logits) is not torch.Tensor


def test_only_that_instance_changes():
    stock, model = tiny(), tiny()
    assert patch(model) is model
    assert is_deferred(model) and not is_deferred(stock)
    assert model.loss_function != stock.loss_function
    assert inspect.signature(model.forward) == inspect.signature(stock.forward)
    assert list(model.state_dict()) == list(stock.state_dict())


def test_every_model_in_a_module_is_patched():
    models = dict(encoder=tiny().model, teacher=tiny(), student=tiny("gpt2"))
    holder = patch(torch.nn.ModuleDict(models))
    assert is_deferred(holder.teacher) and is_deferred(holder.student)
    assert b"dloss" not in pickle.dumps(holder.encoder) + pickle.dumps(unpatch(holder))


def test_a_model_without_a_head_is_told():
    with pytest.warns(NotFusedWarning, match="LlamaModel .* no language-model head"):
        patch(tiny().model)


def test_calls_without_labels_are_unchanged():
    (patched, stock), ids = twins(), batch()["input_ids"]
    step(patched)
    logits = patched.eval()(ids, labels=None).logits
    assert type(logits) is torch.Tensor and torch.equal(logits, stock(ids).logits)
    assert type(patched.lm_head(torch.ones(2, 32))) is torch.Tensor
    assert torch.equal(*(model.generate(ids, max_new_tokens=5) for model in (patched, stock)))


def test_unpatch_leaves_no_trace():
    model = tiny()
    step(patch(patch(model)))
    assert unpatch(unpatch(model)) is model
    assert not is_deferred(model)
    assert vars(model).keys() == vars(tiny()).keys()
    assert b"dloss" not in pickle.dumps(model)
    assert is_deferred(patch(model))


def test_unpatch_keeps_the_users_loss_function():
    before, after = tiny(), patch(tiny())
    before.loss_function = after.loss_function = print
    assert unpatch(patch(before)).loss_function is print
    assert unpatch(after).loss_function is print


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copy_is_patched_and_independent(duplicate):
    patched, stock = twins("gpt2")
    step(patched)
    twin = duplicate(patched)
    torch.nn.init.zeros_(patched.lm_head.weight)
    assert is_deferred(twin)
    assert_same_step(twin, stock)
    assert not is_deferred(unpatch(twin)) and is_deferred(patched)


def test_save_pretrained_writes_the_stock_files(tmp_path):
    for name, model in zip("ab", twins("gpt2"), strict=True):
        step(model)
        model.save_pretrained(tmp_path / name)
    a, b = ({f.name: f.read_bytes() for f in (tmp_path / name).iterdir()} for name in "ab")
    assert a == b and "model.safetensors" in a


def test_resizing_the_vocabulary():
    models = twins()
    for model in models:
        step(model)
        model.resize_token_embeddings(140, mean_resizing=False)
    assert_same_step(*models)


def test_a_parametrized_head():
    models = twins()
    for model in models:
        torch.nn.utils.parametrizations.weight_norm(model.lm_head)
    assert_same_step(*models)


def test_a_head_whose_operands_change_once_it_returns():
    def spoil(head, args, logits):
        head.weight.data = torch.empty(0)
        args[0].data.zero_()

    patched, stock = twins()
    patched.lm_head.register_forward_hook(spoil)
    with torch.no_grad():
        got, expected = patched(**batch()), stock(**batch())
    assert_close([got.loss, got.logits], [expected.loss, expected.logits])


def test_weights_offloaded_by_accelerate():
    with torch.no_grad():
        got, expected = (accelerate.cpu_offload(m, "cpu")(**batch()) for m in twins())
    assert_close([got.loss, got.logits], [expected.loss, expected.logits])


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_a_call_that_fails(error):
    def fail(*_):
        raise error

    patched, stock = twins()
    with patched.model.norm.register_forward_hook(fail), pytest.raises(error):
        step(patched)
    assert type(patched.eval()(batch()["input_ids"]).logits) is torch.Tensor
    assert_same_step(patched, stock)


def test_threads_with_and_without_labels():
    def meet(*_):
        together.wait()

    (patched, stock), together = twins(), threading.Barrier(2, timeout=300)
    patched.eval().model.norm.register_forward_hook(meet)
    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(lambda labels: patched(**batch() | labels), [{}, {"labels": None}])
    assert type(second.logits) is torch.Tensor and type(first.logits) is not torch.Tensor
    assert_close([first.loss], [stock(**batch()).loss])


@pytest.mark.parametrize("function", [patch, unpatch])
@pytest.mark.parametrize("model", ["gpt2", torch.nn.Linear(1, 1)])
def test_something_else_is_refused(function, model):
    with pytest.raises(TypeError, match=f"PreTrainedModel.*got {type(model).__name__}"):
        function(model)
