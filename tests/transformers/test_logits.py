"""`outputs.logits` of a patched model is the stock tensor, or an error that says why not."""

import contextlib
import copy
import pickle
from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.testing._internal.two_tensor import TwoTensor

import dloss.torch as L
from dloss.torch.deferred import sources
from dloss.transformers import patch
from tests.transformers.models import (
    CLASS_COUNT,
    assert_close,
    assert_same_step,
    batch,
    tiny,
    twins,
)

# Most of these read all the logits.
pytestmark = pytest.mark.filterwarnings("ignore::dloss.torch.NotFusedWarning")


@pytest.fixture(autouse=True, params=["product", "factors"])
def fused_unless_expected(request):
    """In place of conftest's. The tensor owns either of the two."""
    with contextlib.ExitStack() as stack:
        if request.param == "factors":
            stack.enter_context(mock.patch.object(sources, "outweighs", lambda *_: False))
        yield


class Reversed(torch.autograd.Function):
    forward = staticmethod(lambda ctx, z: z.view_as(z))
    backward = staticmethod(lambda ctx, g: -g)


def edited_through_a_view(z):
    flat, doubled = z.view(-1, CLASS_COUNT), z * 2
    flat[:, :5] = 1.0
    z /= 3
    return flat + doubled.flatten(0, 1)


TARGET = batch(3)["labels"].flatten()
USES = dict(
    logsumexp=lambda z: z.logsumexp(-1),
    slice=lambda z: z[:, :-1, 7:].contiguous(),
    cat=lambda z: torch.cat([z, z.float() / 2]),
    right_operand=lambda z: torch.ones(CLASS_COUNT) - z,
    function=Reversed.apply,
    in_place=edited_through_a_view,
    cross_entropy=lambda z: F.cross_entropy(z.flatten(0, 1), TARGET),
    dloss=lambda z: L.cross_entropy(z.flatten(0, 1), TARGET),
)


@pytest.mark.parametrize("family", ["phi", "gemma2"])
@pytest.mark.parametrize("use", USES)
def test_gradients_through_the_logits(family, use):
    assert_same_step(*twins(family), lambda out: out.loss + USES[use](out.logits).square().mean())


READS = dict(
    argmax=lambda z: z.argmax(-1),
    numpy=lambda z: z.numpy(),
    asarray=lambda z: z.float().__array__(),
    dlpack=np.from_dlpack,
    tolist=lambda z: z.tolist(),
    data=lambda z: z.data,
    cpu=lambda z: z.to("cpu").cpu(),
    set_=lambda z: torch.empty(0).set_(z),
    shared=lambda z: z.share_memory_(),
    apply=lambda z: z.apply_(abs),
    repr=repr,
    pickle=lambda z: pickle.loads(pickle.dumps(z)),
    deepcopy=copy.deepcopy,
    reshape=lambda z: z.reshape(-1).to(torch.float64).view(CLASS_COUNT, -1),
)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("read", READS)
def test_reading_gives_the_same_bits(mode, read):
    models, read = twins("gemma2", final_logit_softcapping=2.0), READS[read]
    with mode():
        got, expected = (model(**batch()) for model in models)
        inside = read(models[0](**batch()).logits)
    assert_close([got.loss], [expected.loss])
    assert np.array_equal(read(got.logits), read(expected.logits))
    assert np.array_equal(inside, read(expected.logits))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_few_rows_differ_only_by_their_own_matmul(mode):
    with mode():
        got, expected = (model(**batch()).logits for model in twins("gemma2"))
    assert got[1, 2, 3].item() == pytest.approx(expected[1, 2, 3].item(), abs=1e-5)
    torch.testing.assert_close(torch.stack(list(got)), expected)


def test_reading_in_another_mode_keeps_the_gradient():
    def objective(outputs):
        with torch.inference_mode(), torch.autocast("cpu"):
            outputs.logits.flatten(0, 1).argmax(-1)
        return outputs.logits.square().mean()

    assert_same_step(*twins(), objective)


@pytest.mark.parametrize("fused", [False, True])
def test_logits_are_never_those_of_newer_weights(fused):
    patched, stock = twins()
    optimizer = torch.optim.AdamW(patched.parameters(), fused=fused)
    early, late = patched(**batch()), patched(**batch())
    late.loss.backward()
    kept = early.logits.detach()
    optimizer.step()
    expected = stock(**batch()).logits
    assert torch.equal(late.logits.argmax(-1), expected.argmax(-1))
    assert all(torch.equal(z, expected) for z in (kept, early.logits, late.logits))


CHANGES = dict(
    negated=lambda w: w.neg_(),
    two_signs=lambda w: w[3, :2].neg_(),
    reordered=lambda w: w.copy_(w.flip(1)),
    complemented=lambda w: w.view(torch.int32).bitwise_not_(),
    one_bit=lambda w: w[5, 1].copy_(w[5, 1].nextafter(w.new_ones(()))),
)


@pytest.mark.parametrize("change", CHANGES)
def test_no_change_of_the_head_reaches_them(change):
    patched, stock = twins()
    outputs = patched(**batch())
    CHANGES[change](patched.get_output_embeddings().weight.data)
    assert torch.equal(outputs.logits, stock(**batch()).logits)


@pytest.mark.parametrize(
    "watch",
    [
        lambda out: (out.logits.retain_grad(), out.loss.backward()),
        lambda out: (out.logits.register_hook(print), out.loss.backward()),
        lambda out: torch.autograd.grad(out.loss + out.logits.sum(), out.logits),
        pytest.param(
            lambda out: out.loss.backward(inputs=[out.logits]),
            marks=pytest.mark.skipif(torch.__version__ < "2.13", reason="it may not ask dloss"),
        ),
        lambda out: (out.loss + out.logits.sum()).backward(inputs=[out.logits]) or out.logits.grad,
    ],
)
def test_the_gradient_of_the_logits_is_refused(watch):
    with pytest.raises(RuntimeError, match="no gradient with respect to its logits"):
        watch(patch(tiny())(**batch()))


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda z: z[0].unsqueeze_(0), "clone them first"),
        (lambda z: setattr(z, "data", torch.ones(z.shape)), "clone them first"),
        (lambda z: setattr(torch.ones(3), "data", z), "clone them first"),
        (lambda z: setattr(torch.nn.Linear(1, 1).bias, "data", z / 2), "clone them first"),
        pytest.param(
            torch.utils.dlpack.to_dlpack,
            "data pointer",
            marks=pytest.mark.skipif(torch.__version__ < "2.9", reason="it gives the real logits"),
        ),
    ],
)
def test_what_needs_memory_of_its_own_is_refused(use, message):
    with pytest.raises(RuntimeError, match=message):
        use(patch(tiny())(**batch()).logits)


def test_other_subclasses_may_still_be_a_tensors_data():
    tensor = TwoTensor(torch.ones(2), torch.ones(2))
    tensor.data = TwoTensor(torch.ones(3), torch.ones(3))
    assert tensor.shape == (3,)
    with pytest.raises(RuntimeError, match="incompatible tensor type"):
        tensor.data = torch.ones(3).to_sparse()
