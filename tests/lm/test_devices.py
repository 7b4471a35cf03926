"""The linear losses on devices that are not here: without kernels, and on CUDA."""

import collections
import contextlib
import math
import weakref

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import dloss
import dloss.torch as L
from dloss.heads import chunks
from dloss.torch import routes
from dloss.torch.linear import matmul
from tests.lm import calls
from tests.lm.calls import CALLS, each_function

BF16, F16, F32, F64 = torch.bfloat16, torch.float16, torch.float32, torch.float64
TOKENS, WIDTH, CLASSES = 16384, 64, 65536


class Watch(TorchDispatchMode):
    """Notes the operations that do work and the peak of their results' memory."""

    def __init__(self, refuses=lambda func, args, results: False):
        super().__init__()
        self.refuses, self.launched = refuses, collections.Counter()
        self.live, self.peak = weakref.WeakKeyDictionary(), 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        found = func(*args, **kwargs or {})
        results = [a for a in tree_leaves(found) if isinstance(a, torch.Tensor)]
        assert func.namespace != "dloss" and not self.refuses(func, args, results), func
        if not (func.is_view or "empty" in func.__name__):
            self.launched[func.overloadpacket.__name__] += 1
        self.live.update({a.untyped_storage(): a.untyped_storage().nbytes() for a in results})
        self.peak = max(self.peak, sum(self.live.values()))
        return found


@pytest.fixture(autouse=True)
def _no_opaque_operator(monkeypatch):
    """A mode would otherwise see one operator in place of the sweep."""
    monkeypatch.setattr(routes, "recording", lambda: False)


def makes_float64(func, args, results):
    return any(a.dtype == F64 for a in results)


@pytest.mark.parametrize("name", [*CALLS, *calls.MORE])
@pytest.mark.parametrize("dtype", [F32, F16], ids=str)
def test_no_float64_and_no_value_is_read(name, dtype):
    call, make = (CALLS | calls.MORE)[name]
    leaves = [a.to("meta").requires_grad_() for a in make(dtype)]
    with Watch(makes_float64) as watch:
        value = call(L, *leaves)
        gradients = torch.autograd.grad(value, leaves, torch.empty_like(value))
    assert [(a.shape, a.dtype) for a in gradients] == [(a.shape, dtype) for a in leaves]
    assert watch.launched["mm"] >= 3  # A chunk has 8 of the 21 tokens.


@pytest.mark.parametrize("name", ["everything", "each_token", "log_probs", "forward_kl"])
@pytest.mark.parametrize("dtype", [F32, BF16, F16], ids=str)
def test_blocks_of_a_chunk(monkeypatch, name, dtype):
    monkeypatch.setattr(chunks, "_BLOCK", 3 * calls.CLASSES)
    with dloss.backend("formula"):
        calls.check(name, dtype)


def large(function, x, w, size=None):
    target, options = x.new_zeros(len(x), dtype=torch.int64), size and calls.chunks(size)
    if function == "cross entropy":
        return L.linear_cross_entropy(x, w, target, options=options)
    if function == "everything":
        return L.linear_cross_entropy(
            x, w, target, linear_bias=w[:, 0], weight=w[:, 1].detach(), label_smoothing=0.1,
            softcap=30.0, z_loss=1e-4, options=options,
        )  # fmt: skip
    if function == "probabilities":
        t = x.new_empty(2, len(x) // 2 + 1, len(w))[:, 1:]  # Shifted, it cannot be flattened.
        return L.linear_cross_entropy(
            x.view(2, -1, WIDTH),
            w,
            t,
            weight=w[:, 1].detach(),
            label_smoothing=0.1,
            options=options,
        )
    if function == "binary":
        return L.linear_binary_cross_entropy(x, w, target[:, None], options=options)
    if function == "lists":
        ids = target[:, None].expand(-1, 8)
        found = L.linear_log_probs(x, w, ids, exclude=ids, logit_scale=x[:, 0], options=options)
        return found.log_prob.sum()
    if function == "log-probabilities":
        return L.linear_log_probs(x, w, target, options=options).entropy.sum()
    return L.linear_distillation_loss(
        x, w, x.detach(), w.detach(), mask=target == 0, options=options
    )


def meta_head(dtype, tokens=TOKENS):
    return [
        torch.empty(n, WIDTH, dtype=dtype, device="meta", requires_grad=True)
        for n in (tokens, CLASSES)
    ]


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("function", "dtype"),
    [
        *[("cross entropy", BF16), ("cross entropy", F64), ("log-probabilities", F32)],
        *[("binary", F32), ("lists", F32)],
    ],
    ids=str,
)
def test_the_logits_never_exist(function, dtype):
    tokens = 2 * chunks.GPU_BUDGET // (CLASSES * dtype.itemsize)
    with Watch() as watch:
        large(function, *meta_head(dtype, tokens)).backward()
    assert chunks.GPU_BUDGET / 4 < watch.peak < 1.5 * chunks.GPU_BUDGET


def test_probabilities_are_never_copied():
    tokens = 2048
    with Watch() as watch:
        large("probabilities", *meta_head(F16, tokens), size=tokens // 4).backward()
    target = 2 * tokens * CLASSES
    assert target < watch.peak < 2 * target


@pytest.mark.parametrize("dtype", [BF16, F16], ids=str)
def test_few_tokens_never_hold_a_float32_gradient(dtype):
    x = torch.empty(4, 4096, dtype=dtype, device="meta")
    w = torch.empty(CLASSES, 4096, dtype=dtype, device="meta", requires_grad=True)
    with Watch() as watch:
        large("cross entropy", x, w).backward()
    assert 2 * w.nbytes <= watch.peak < 2.25 * w.nbytes  # with the weight itself


@calls.each_with_few_tokens
def test_few_tokens_in_float16(function):
    with dloss.backend("formula"):
        calls.check_few_tokens(function, F16)


def test_nor_for_a_second_derivative():
    def peak(tokens):
        leaves = meta_head(F32, tokens)
        with Watch(makes_float64) as watch:
            first = torch.autograd.grad(large("cross entropy", *leaves), leaves, create_graph=True)
            torch.autograd.grad(sum(a.square().sum() for a in first), leaves)
        return watch.peak

    assert peak(2048) < 2 * 2048 * CLASSES * 4  # PyTorch's loss holds several times the logits.


@pytest.mark.exhaustive
@each_function
def test_a_third_derivative_through_the_chunks(name):
    call, make = CALLS[name]

    def third(module):
        leaves = [a.requires_grad_() for a in make(F64)]
        value = call(module, *leaves)
        found = torch.autograd.grad(value, leaves, calls.upstream(value), create_graph=True)
        for _ in range(2):
            size = sum((a * calls.upstream(a)).sum() for a in found)
            found = torch.autograd.grad(size, leaves, create_graph=True)
        return [a.detach() for a in found]

    for got, true in zip(third(L), third(calls.REFERENCE), strict=True):
        assert calls.error(got, true) < 1e-11


def test_a_compiled_graph_sweeps_too():
    call, make = CALLS["everything"]
    graphs = []
    torch.compiler.reset()
    compiled = torch.compile(
        lambda *a: call(L, *a), fullgraph=True, backend=lambda g, _: graphs.append(g) or g
    )
    with dloss.backend("formula"):
        calls.check("everything", F32, wrap=lambda _: lambda _, *arrays: compiled(*arrays))
    assert "dloss.linear_cross_entropy" in graphs[0].code


def as_on_cuda(monkeypatch, widens=True):
    monkeypatch.setattr(matmul, "_writes_float32", lambda *_: widens)
    best = matmul.best
    monkeypatch.setattr(matmul, "best", lambda dtype, _, *n: best(dtype, torch.device("cuda"), *n))


@pytest.mark.parametrize(
    "function", ["cross entropy", "everything", "log-probabilities", "distillation"]
)
@pytest.mark.parametrize("dtype", [BF16, F16], ids=str)
@pytest.mark.skipif(torch.__version__ < "2.9", reason="meta tensors lack mm's out_dtype")
def test_a_chunk_launches_few_small_kernels_on_cuda(monkeypatch, function, dtype):
    pytest.importorskip("triton")
    from dloss.gpu import recording

    as_on_cuda(monkeypatch)
    monkeypatch.setattr(recording, "on_device", contextlib.nullcontext)
    monkeypatch.setattr(recording.Queue, "launch", lambda *_, **__: None)

    def launches(count):
        with dloss.backend("triton"), Watch() as watch:
            large(function, *meta_head(dtype), TOKENS // count).backward()
        return watch.launched

    each = launches(4) - launches(2)
    assert each.pop("mm", 0) + each.pop("addmm", 0) >= 2 * 3
    assert each.total() / 2 < 10, each


@pytest.mark.parametrize(("tokens", "most"), [(2048, 14), (16, 19)])
@pytest.mark.skipif(torch.__version__ < "2.9", reason="meta tensors lack mm's out_dtype")
def test_a_whole_step_launches_few_of_pytorchs_kernels(monkeypatch, tokens, most):
    pytest.importorskip("triton")
    from dloss.gpu import recording

    as_on_cuda(monkeypatch)
    monkeypatch.setattr(recording, "on_device", contextlib.nullcontext)
    monkeypatch.setattr(recording.Queue, "launch", lambda *_, **__: None)
    x, w = (
        torch.empty(n, 64, dtype=BF16, device="meta", requires_grad=True) for n in (tokens, 999)
    )
    labels, g = torch.empty(tokens, dtype=int, device="meta"), x.new_empty(())
    with dloss.backend("triton"), Watch() as watch:
        torch.autograd.grad(L.linear_cross_entropy(x, w, labels), (x, w), g)
    assert watch.launched["mm"] == 3
    assert watch.launched.total() <= most, watch.launched


def test_widening_is_tried_and_not_assumed(monkeypatch):
    """The CPU's `mm` refuses `out_dtype`, as some of ROCm's do."""
    cpu = torch.device("cpu")
    assert matmul._on_cuda("bfloat16", cpu) == matmul.Torch("float32")
    monkeypatch.setattr(matmul.Widening, "multiply", lambda *_: None)
    assert matmul._writes_float32.__wrapped__("bfloat16", cpu)


@pytest.mark.parametrize("dtype", [BF16, F16], ids=str)
@pytest.mark.parametrize("name", ["everything", "log_probs"])
@pytest.mark.skipif(torch.__version__ < "2.9", reason="meta tensors lack mm's out_dtype")
def test_where_a_matmul_cannot_widen(monkeypatch, name, dtype):
    def widens(func, args, results):
        return "mm" in func.__name__ and results[0].dtype != args[1].dtype

    def on_meta():
        call, make = CALLS[name]
        with Watch(widens):
            call(L, *(a.to("meta").requires_grad_() for a in make(dtype))).sum().backward()

    with monkeypatch.context() as usual, pytest.raises(AssertionError, match="dtype_out"):
        as_on_cuda(usual)
        on_meta()
    as_on_cuda(monkeypatch, widens=False)
    on_meta()
    calls.check(name, dtype)


@pytest.mark.parametrize("backend", ["cpu", "formula"])
def test_certain_probabilities_keep_a_confident_tokens_gradient(backend):
    x, w = torch.tensor([[20.0], [60.0]], requires_grad=True), torch.eye(3, 1)
    with dloss.backend(backend):
        loss = L.linear_cross_entropy(x, w, torch.eye(3)[[0, 0]], reduction="none")
    true = torch.tensor([2 * math.exp(-20), 2 * math.exp(-60)])
    (dx,) = torch.autograd.grad(loss, x, torch.tensor([0.3, -7.0]))
    found = loss, dx[:, 0]
    torch.testing.assert_close(found, (true, true * torch.tensor([-0.3, 7])), rtol=1e-5, atol=0)
