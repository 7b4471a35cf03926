"""What cannot be fused keeps the stock results, and says so once."""

import peft
import pytest
import torch

from dloss.transformers import NotFusedWarning, patch
from tests.transformers.models import (
    CLASS_COUNT,
    assert_close,
    assert_same_step,
    batch,
    tiny,
    twins,
)
from tests.transformers.test_logits import Reversed


def assert_ordinary(patched, stock, reason=None):
    with pytest.warns(NotFusedWarning, match=reason) as caught:
        assert_same_step(patched, stock)
        assert_same_step(patched, stock)
    assert sum(w.category is NotFusedWarning for w in caught) == 1


class Doubled(torch.autograd.Function):
    forward = staticmethod(lambda ctx, z: z * 1.0)
    backward = staticmethod(lambda ctx, g: 2 * g)


def watched(z):
    z.register_hook(lambda g: 3 * g)
    return z


FUSED = dict(
    shift=lambda z: z + torch.linspace(0, 1, CLASS_COUNT),
    scale_by_class=lambda z: z * torch.linspace(0, 1, CLASS_COUNT),
    negative_cap=lambda z: z.tanh() * -2,
    two_caps=lambda z: (3 * z.tanh()).tanh(),
    square=lambda z: z * z,
    floor=lambda z: z.div(2, rounding_mode="floor") + z,
    in_place=lambda z: z.mul_(0.5),
    transposed=lambda z: z.transpose(0, 1).contiguous(),
)
BETWEEN = FUSED | dict(
    reversed_gradient=Reversed.apply,
    doubled_gradient=Doubled.apply,
    detached=lambda z: z.detach().requires_grad_(),
    hook=watched,
)


@pytest.mark.parametrize("between", BETWEEN)
def test_steps_between_the_head_and_its_loss(between):
    models = twins()
    for model in models:
        model.lm_head.register_forward_hook(lambda module, args, z: BETWEEN[between](z))
        # Something to train even where the logits are cut off from the model.
        model.extra = torch.nn.Parameter(torch.tensor(2.0))
        model.register_forward_hook(lambda m, args, out: setattr(out, "loss", out.loss * m.extra))
    (assert_same_step if between in FUSED else assert_ordinary)(*models)


@pytest.mark.parametrize("patch_first", [False, True])
def test_an_adapter_on_the_head(patch_first):
    def adapt(model):
        torch.manual_seed(0)
        config = peft.LoraConfig(target_modules=["q_proj", "lm_head"], init_lora_weights=False)
        return peft.get_peft_model(model, config)

    patched, stock = map(adapt, twins() if patch_first else (tiny(), tiny()))
    assert_ordinary(patch(patched), stock, "LlamaForCausalLM on the ordinary path")


def test_a_second_loss_on_the_logits():
    assert_same_step(*twins("bamba", z_loss_coefficient=0.1, mamba_d_head=16))


def test_a_backward_hook_on_the_head():
    models = twins()
    for model in models:
        model.lm_head.register_full_backward_pre_hook(lambda module, g: (2 * g[0],))
    assert_ordinary(*models)


def test_a_model_without_a_head():
    models = twins()
    for model in models:
        model.get_output_embeddings = lambda: None
    assert_ordinary(*models, "no language-model head")


def test_calling_forward_directly():
    patched, stock = twins()
    with pytest.warns(NotFusedWarning, match="called directly"):
        assert torch.equal(patched.forward(**batch()).loss, stock(**batch()).loss)


def test_torch_func():
    def gradients(model):
        def loss(parameters):
            return torch.func.functional_call(model, parameters, kwargs=batch()).loss

        return list(torch.func.grad(loss)(dict(model.named_parameters())).values())

    patched, stock = twins()
    with pytest.warns(NotFusedWarning, match="transformed"):
        assert_close(gradients(patched), gradients(stock))
