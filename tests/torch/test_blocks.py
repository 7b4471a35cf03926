"""A device without kernels: the formula in blocks is right, small, and waits for nothing."""

import math
import weakref
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import dloss
import dloss.torch as L
from dloss.core import engines, operator
from dloss.torch import routes
from tests import contract, known, table
from tests.compiler.test_accuracy import drawn
from tests.compiler.test_row_accuracy import TAILS
from tests.compiler.test_row_accuracy import drawn as drawn_for_rows
from tests.lm import close_logits
from tests.torch import calls
from tests.torch.front import front

HALF = torch.bfloat16
CALLS = calls.CALLS | {
    name: calls.Call(
        lambda s, t, name=name: L.distillation_loss(
            s, t, divergence=name, temperature=1.5, mask=calls.labels(s) >= 0
        ),
        lambda n: [(n, 5), (n, 5)],
    )
    for name in ("forward_kl", "reverse_kl", "jensen_shannon")
}


@dloss.rowwise(per_class=["w"])
def overlap(xp, z, t, w, label):
    p = xp.softmax(xp.where(xp.one_hot(label), z - 0.5, 3 * xp.tanh(z)))
    return {"each": w * p * t, "row": xp.pick(p, label) * xp.max(t), "best": xp.argmax(z)}


def joined(z, t, w, **options):
    return torch.cat([a.flatten() for a in overlap(z, t, w, calls.labels(z), **options).values()])


CALLS |= {
    f"rowwise {name}": calls.Call(
        partial(joined, **{name: value}), lambda n: [(n, 5), (n, 5), (5,)]
    )
    for name, value in [("reduction", "none"), ("keep", 1)]
}
every_call = pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)


@pytest.fixture(autouse=True)
def formula():
    with dloss.backend("formula"):
        yield


@pytest.fixture
def tiny_blocks(monkeypatch):
    monkeypatch.setattr(operator, "CPU_BLOCKS", (7, 7))


class Device(TorchDispatchMode):
    """It has no float64, and notes the most bytes that the tensors made under it ever hold."""

    def __init__(self):
        super().__init__()
        self.known, self.held, self.peak = weakref.WeakSet(), 0, 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        given = [a for a in tree_leaves((args, kwargs)) if isinstance(a, torch.Tensor)]
        self.known.update(a.untyped_storage() for a in given)
        result = op(*args, **kwargs or {})
        for a in tree_leaves(result):
            assert a.dtype != torch.float64, op
            if (storage := a.untyped_storage()) not in self.known:
                self.known.add(storage)
                self.add(storage.nbytes())
                weakref.finalize(storage, self.add, -storage.nbytes())
        return result

    def add(self, size):
        self.held += size
        self.peak = max(self.peak, self.held)


@every_call
@pytest.mark.parametrize(
    "dtype",
    [torch.float32, pytest.param(HALF, marks=pytest.mark.exhaustive), torch.float16],
    ids=str,
)
def test_no_float64_and_no_wait(call, dtype, monkeypatch):
    """A meta tensor raises if anything reads it, or depends on its values for a shape."""
    monkeypatch.setattr(operator, "DEVICE_BLOCKS", (16, 16))
    inputs = call.inputs(9, dtype, "meta")
    with dloss.backend("auto"), Device() as device:
        _, *gradients = calls.results(call.function, inputs)
    assert device.peak
    assert [(d.shape, d.dtype) for d in gradients] == [(a.shape, a.dtype) for a in inputs]


@pytest.mark.exhaustive
@every_call
def test_blocks_agree_with_the_kernels(call, tiny_blocks):
    inputs = call.inputs(9)
    with dloss.backend("cpu"):
        wanted = calls.results(call.function, inputs)
    calls.assert_same(calls.results(call.function, inputs), wanted)


def small_enough(case):
    size = max(getattr(a, "size", 0) for a in case.arguments("float32").values())
    return size <= 600 and case.operator not in table.SPEECH  # Those have no blocks.


@pytest.mark.parametrize("case", [case for case in table.CASES if small_enough(case)], ids=str)
def test_the_table_in_tiny_blocks(case, tiny_blocks):
    contract.check(front, case, case.dtypes[0])


@known.every_masked
def test_a_masked_bad_label_adds_nothing(operator, options, monkeypatch):
    monkeypatch.setattr(routes, "has_values", lambda a: False)
    known.check_masked(front, operator, options)


@known.every_out_of_range
def test_a_bad_label_that_cannot_be_read_gives_nan(name, monkeypatch):
    monkeypatch.setattr(routes, "has_values", lambda a: False)
    value, dx = map(torch.tensor, known.run_out_of_range(front, name))
    assert value.isnan() and dx.isnan().all(-1).any()


@close_logits.every_divergence
@pytest.mark.parametrize("classes", [45, 45_000])
def test_close_logits(divergence, classes):
    close_logits.check(divergence, classes)


@close_logits.every_divergence
@pytest.mark.parametrize("dtype", [HALF, torch.float16], ids=str)
def test_close_logits_in_half_precision(divergence, dtype):
    """Some of the student's logits are one step off, and only it learns."""
    teacher = torch.linspace(0, 400, 4000).cos().mul(6).view(4, -1).to(dtype)
    student = teacher.clone()
    student[:, ::50] = torch.nextafter(teacher, teacher + 1)[:, ::50]

    def results(student, teacher):
        loss = partial(L.distillation_loss, divergence=divergence, reduction="none")
        with torch.autocast("cpu", dtype):
            value = loss(student.requires_grad_(), teacher)
        return value.double(), torch.autograd.grad(value.sum() * -999, student)[0].double()

    (got, slopes), (true, wanted) = (
        results(student, teacher),
        results(student.detach().double(), teacher.double()),
    )
    torch.testing.assert_close(got, true, rtol=1e-5, atol=0)
    assert (slopes - wanted).norm() < torch.finfo(dtype).eps * wanted.norm()


def distillation_by_torch(student, teacher):
    return F.kl_div(student.log_softmax(1), teacher.log_softmax(1), None, None, "sum", True)


def hsigmoid_by_torch(x, labels, weight):
    nodes = labels[:, None].expand(-1, 17)
    return F.softplus(torch.bmm(F.embedding(nodes, weight), x[:, :, None])).sum()


def peak(function, *args):
    with Device() as device:
        value = function(*args)
        torch.autograd.grad(value, [a for a in args if a.requires_grad], value.detach())
    return device.peak


@pytest.mark.parametrize("dtype", [torch.float32, HALF], ids=str)
@pytest.mark.parametrize(
    "name",
    [
        *("cross_entropy", "probabilities", "nll_loss", "dropout", "distillation_loss"),
        *("hsigmoid_loss", "binary_cross_entropy_with_logits", "kl_div"),
    ],
)
def test_memory_at_a_language_models_size(name, dtype):
    x, other = torch.empty(2, 4096, 128_256, dtype=dtype, device="meta").unbind()
    x, labels = x.requires_grad_(), torch.empty(4096, dtype=torch.int64, device="meta")
    args = {"cross_entropy": (x, labels), "nll_loss": (x, labels), "dropout": (x,)}.get(name)
    name = name.replace("probabilities", "cross_entropy")
    theirs = getattr(F, name, distillation_by_torch)
    if name == "hsigmoid_loss":
        x, weight = (x.new_empty(n, 4096).requires_grad_() for n in (4096, 128_255))
        args, theirs = (x, labels, weight), hsigmoid_by_torch
    args = args or (x, other)
    assert x.nbytes <= peak(getattr(L, name), *args) <= 1.25 * peak(theirs, *args)


SPECIAL = torch.tensor([0, 1, -0.5, 3, math.inf, -math.inf, math.nan], dtype=torch.float64)


def assert_like_the_whole_formula(function, inputs, monkeypatch):
    """With its NaNs and infinities in the same places."""

    def results():
        leaves = [a.clone().requires_grad_() for a in inputs]
        value = function(*leaves)
        return value, *torch.autograd.grad(value, leaves, calls.upstream(value))

    got = results()
    monkeypatch.setattr(engines, "_pieces", lambda *_: None)
    assert all(a.isfinite().any() for a in got)
    torch.testing.assert_close(got, results(), rtol=1e-9, atol=1e-12, equal_nan=True)


@pytest.mark.parametrize("seed", range(20))
def test_random_expressions_at_special_values(seed, monkeypatch):
    loss, inputs = dloss.pointwise(drawn(seed)), torch.cartesian_prod(*[SPECIAL] * 3).unbind(1)
    assert_like_the_whole_formula(lambda *a: loss(*a, reduction="none"), inputs, monkeypatch)


@pytest.mark.parametrize("smoothing", [0, 0.25, 1])
@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("hard", [False, True])
def test_cross_entropy_at_special_values(smoothing, weighted, hard, monkeypatch):
    x = torch.cartesian_prod(*[SPECIAL] * 3).repeat(3, 1)
    labels = torch.tensor([0, 1, -100]).repeat_interleave(len(x) // 3)
    target = labels if hard else F.one_hot(labels % 3).double()
    weight = SPECIAL[[3, 0, 1]] if weighted else None
    loss = partial(L.cross_entropy, reduction="none", label_smoothing=smoothing)
    assert_like_the_whole_formula(lambda x: loss(x, target, weight), [x], monkeypatch)


@pytest.mark.parametrize("function", TAILS)
def test_row_losses_at_special_values(function, monkeypatch):
    z = torch.cartesian_prod(*[SPECIAL] * 3).repeat(2, 1)
    labels = torch.tensor([1, -100]).repeat_interleave(len(z) // 2)
    loss = partial(dloss.rowwise(function), reduction="none")
    assert_like_the_whole_formula(lambda z: loss(z, labels), [z], monkeypatch)


@pytest.mark.parametrize("seed", range(12))
def test_random_row_losses_in_tiny_blocks(seed, monkeypatch):
    """Rows of 40 classes are so long that the steps for the row leave the blocks."""
    monkeypatch.setattr(operator, "CPU_BLOCKS", (70, 70))
    generator, loss = torch.manual_seed(seed), dloss.rowwise(drawn_for_rows(seed))
    shapes = (2, 40, 3), (1, 40, 3), (2, 1)
    inputs = [torch.randn(shape, generator=generator, dtype=torch.float64) for shape in shapes]
    options = [{}, {"reduction": "none"}, {"keep": (1, 2)}][seed % 3]
    labels = torch.tensor([[0, -100, 39], [7, 7, 20]])
    assert_like_the_whole_formula(
        lambda *a: loss(*a, labels, axis=1, **options), inputs, monkeypatch
    )


def test_a_large_factor_lifts_a_tail_that_would_underflow():
    x, weight = torch.tensor([[0.0, -110, -120]], requires_grad=True), torch.full((3,), 1e30)
    loss = L.cross_entropy(x, torch.tensor([0]), weight, reduction="sum")
    tails = torch.tensor([1e30 * math.exp(-110), 1e30 * math.exp(-120)])
    wanted = tails.sum(), torch.cat([-tails.sum()[None], tails])[None]
    torch.testing.assert_close((loss, *torch.autograd.grad(loss, x)), wanted, rtol=1e-5, atol=0)


@close_logits.every_divergence
def test_distillation_at_special_values(divergence, monkeypatch):
    logits = torch.cartesian_prod(*[SPECIAL[1:]] * 4).split(2, 1)
    mask = torch.arange(len(logits[0])) % 7
    loss = partial(L.distillation_loss, divergence=divergence, mask=mask, reduction="none")
    assert_like_the_whole_formula(loss, logits, monkeypatch)


@pytest.mark.parametrize("special", SPECIAL[4:].tolist())
@pytest.mark.parametrize("where", range(3))
def test_hsigmoid_at_special_values(special, where, monkeypatch):
    inputs = [a.detach() for a in CALLS["hsigmoid"].inputs(9)]
    inputs[0][:2, 0] = inputs[1][2, 0] = 0
    inputs[where].view(len(inputs[where]), -1)[2:4, 0] = special
    loss = partial(L.hsigmoid_loss, reduction="none")
    labels = torch.tensor([0, 2, -100, 0, 1, 2, 3, 4, 0])
    assert_like_the_whole_formula(lambda x, w, b: loss(x, labels, w, b), inputs, monkeypatch)
