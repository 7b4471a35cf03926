"""What a linear loss spends: matmuls and memory."""

import math

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import dloss
import dloss.torch as L
from dloss.cpu import matmul as kernels
from dloss.heads import chunks
from dloss.heads import matmul as blocks
from dloss.heads.projection import Projection
from dloss.torch.linear import matmul
from tests.lm import calls
from tests.lm.calls import CLASSES, TARGET, WIDTH
from tests.lm.test_modes import compiling

BF16, F16, F32, F64 = torch.bfloat16, torch.float16, torch.float32, torch.float64
CPU = torch.device("cpu")


@pytest.fixture
def products(monkeypatch):
    """The sizes m, k and n of each matmul."""
    sizes, run = [], blocks.Matmul.__call__

    def counted(self, a, b, *rest):
        sizes.append((*a.shape, b.shape[1]))
        run(self, a, b, *rest)

    monkeypatch.setattr(blocks.Matmul, "__call__", counted)
    return sizes


@pytest.mark.parametrize(
    ("name", "wanted", "matmuls"),
    [
        ("plain", [0, 1], 3),
        ("everything", [0, 1], 3),
        ("everything", [0], 2),
        ("everything", [1], 2),
        ("each_token", [0, 1], 4),
        ("each_token", [0], 2),
        ("log_probs", [0, 1], 4),
        ("log_probs", [0], 4),  # with gradients for the entropy too
        ("excluded", [0, 1], 3),
        ("forward_kl", [0, 1], 3 + 5 / WIDTH),
    ],
)
def test_only_kept_tokens_and_wanted_gradients_cost_matmuls(products, name, wanted, matmuls):
    calls.check(name, F32, wanted)
    one = int((TARGET >= 0).sum()) * WIDTH * CLASSES
    assert sum(map(math.prod, products)) == round(matmuls * one)


@pytest.mark.parametrize("compiled", [False, True])
def test_a_frozen_heads_log_probabilities_take_two_matmuls(products, compiled):
    def call(m, x, w, b):
        found = m.linear_log_probs(x, w, TARGET, linear_bias=b, softcap=3.0, options=calls.CHUNKS)
        return found[0] * found[1].detach()

    ours = compiling(backend="aot_eager")(call) if compiled else call
    arrays, one = calls.head(F32), int((TARGET >= 0).sum()) * WIDTH * CLASSES
    calls.assert_close(calls.results(ours, L, arrays, [0]), calls.expected(call, arrays, [0]), F32)
    assert sum(map(math.prod, products)) == 2 * one
    with FlopCounterMode(display=False) as counter:
        calls.results(call, L, arrays, [0])
    assert counter.get_total_flops() == 2 * 2 * TARGET.numel() * WIDTH * CLASSES


def test_no_gradient_is_made_under_no_grad(products):
    x, w, _ = (a.requires_grad_() for a in calls.head(F32))
    with torch.no_grad():
        L.linear_cross_entropy(x, w, TARGET)
    assert len(products) == 1


@pytest.mark.parametrize("tokens", [1000, 4000])
def test_logits_stay_within_the_budget(products, monkeypatch, tokens):
    monkeypatch.setattr(chunks, "BUDGET", 2**20)
    x, w, _ = calls.head(F32, classes=2000, tokens=(tokens,))
    target = calls.labels(2000, (tokens,))

    def call(m, x, w):
        return m.linear_cross_entropy(x, w, target)

    calls.assert_close(calls.results(call, L, [x, w]), calls.expected(call, [x, w]), F32)
    assert 2**18 <= 4 * max(m * n for m, _, n in products) <= 2**20


def test_the_gradient_made_in_forward_is_handed_over(monkeypatch):
    made, empty = [], Projection.empty
    monkeypatch.setattr(Projection, "empty", lambda *a: made.append(t := empty(*a)) or t)
    x, w, _ = (a.requires_grad_() for a in calls.head(F32))
    loss = L.linear_cross_entropy(x, w, TARGET)
    addresses = [t.data_ptr() for t in made]
    made.clear()
    loss.backward()
    assert w.grad.data_ptr() in addresses


@pytest.mark.parametrize(
    ("library", "dtype"),
    [
        *[("torch", dtype) for dtype in (F64, F32, BF16, F16)],
        *[("dloss", dtype) for dtype in (F32, BF16)],
        pytest.param("dloss", F16, marks=pytest.mark.exhaustive),
    ],
    ids=str,
)
@pytest.mark.parametrize(
    ("tokens", "width", "classes"), [(40, 6, 700), (700, 6, 40), (40, 700, 30)]
)
def test_each_matmul_in_blocks(monkeypatch, library, dtype, tokens, width, classes):
    monkeypatch.setenv("DLOSS_MATMUL", library)
    monkeypatch.setattr(blocks, "_BLOCK", 1)
    arrays, target = (
        calls.head(dtype, 0, width, classes, (tokens,)),
        calls.labels(classes, (tokens,)),
    )

    def call(m, x, w, b):
        options = calls.chunks(tokens // 2)
        return m.linear_cross_entropy(x, w, target, linear_bias=b, options=options)

    calls.assert_close(calls.results(call, L, arrays), calls.expected(call, arrays), dtype)


@pytest.mark.parametrize(
    ("processor", "features", "dtype", "library", "own"),
    [
        ("znver4", "+fma,+avx512bf16", "float32", "float32", True),
        ("znver4", "+fma,+avx512bf16", "bfloat16", "bfloat16", True),
        ("znver4", "+fma,+avx512bf16", "float64", "float64", False),
        ("znver3", "+fma", "bfloat16", "float32", True),
        ("sapphirerapids", "+fma,+avx512bf16", "bfloat16", "bfloat16", False),
        ("sapphirerapids", "+fma,+avx512bf16", "float16", "float32", True),
        ("generic", "", "bfloat16", "float32", False),
    ],
)
def test_the_processor_chooses_the_matmul(monkeypatch, processor, features, dtype, library, own):
    monkeypatch.delenv("DLOSS_MATMUL", raising=False)
    monkeypatch.setattr(matmul.target, "processor", lambda: ("x86_64", processor, features))
    monkeypatch.setattr(blocks.sys, "platform", "linux")
    assert matmul.best(dtype, CPU, 2**40) == matmul.Torch(library, matmul.HOST if own else None)
    assert matmul.best(dtype, CPU, 1000).host is None


def test_a_matmul_can_be_pinned(monkeypatch):
    for name, size, host in (
        ("dloss", 1, matmul.HOST),
        ("torch", 2**40, None),
        ("numpy", 2**40, None),
    ):
        monkeypatch.setenv("DLOSS_MATMUL", name)
        assert matmul.best("float32", CPU, size).host is host
    monkeypatch.setenv("DLOSS_MATMUL", "mkl")
    with pytest.raises(ValueError, match="DLOSS_MATMUL must be one of"):
        matmul.best("float32", CPU, 1000)


@pytest.mark.parametrize("front", ["torch", "numpy"])
def test_both_passes_multiply_as_forwards_back_end_does(monkeypatch, front):
    """Backward compares the logits that it makes again with the maxima that forward saved."""
    monkeypatch.setenv("DLOSS_MATMUL", "dloss")
    runs, kernel = [], kernels.matmul
    monkeypatch.setattr(kernels, "matmul", lambda *args: runs.append(1) or kernel(*args))
    x, w, _ = calls.head(F32)

    def begin():
        if front == "numpy":
            arrays = x.numpy(), w.numpy(), TARGET.numpy()
            losses, pull = dloss.vjp(
                dloss.linear_cross_entropy, *arrays, argnums=1, reduction="none"
            )
            return lambda: torch.from_numpy(pull(losses * 0 + 1))
        loss = L.linear_cross_entropy(x, w.requires_grad_(), TARGET, reduction="none").sum()
        return lambda: torch.autograd.grad(loss, w)[0]

    with dloss.backend("formula"):
        by_formula = begin()
    wanted = by_formula()
    assert not runs
    by_kernels = begin()
    with dloss.backend("formula"):
        torch.testing.assert_close(by_kernels(), wanted)
    assert len(runs) == 3


@pytest.mark.skipif(not hasattr(torch.nn, "LinearCrossEntropyOptions"), reason="PyTorch 2.13's")
def test_pytorchs_options_set_the_chunk(products):
    x, w, _ = calls.head(F32)
    L.linear_cross_entropy(
        x, w, TARGET, options=torch.nn.LinearCrossEntropyOptions(batch_chunk_size=6)
    )
    assert [tokens for tokens, _, _ in products] == [6, 6, 4]
