"""What each process of a gloo group runs: sharded losses against the one-process result."""

import collections
import datetime
import itertools
import json
import math
import sys
import traceback
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.utils._python_dispatch import TorchDispatchMode

import dloss
import dloss.torch as L
from dloss.torch.sharded import dtensors
from tests.compiler import test_linear as on_heads
from tests.lm import calls
from tests.losses import robust
from tests.processes import ROOT
from tests.torch.test_operands import LOSSES

F32 = torch.float32


def spread(mesh, a, *placements):
    placements = [*[Replicate()] * (mesh.ndim - len(placements)), *placements]
    return distribute_tensor(a, mesh, placements, src_data_rank=None)


def whole(a):
    return a.full_tensor() if isinstance(a, DTensor) else a


def compare(call, arrays, sharded, dtype=F32, wanted=None):
    """`call` of the `sharded` arrays, and a second backward, give what one process does."""
    wanted = range(len(arrays)) if wanted is None else wanted
    true = calls.results(lambda _, *a: call(*a), L, arrays, wanted)
    leaves = [sharded[i].requires_grad_() for i in wanted]
    loss = call(*sharded)
    assert isinstance(loss, DTensor) and loss.dtype == true[0].dtype
    for _ in range(2):
        value = whole(loss)
        gradients = torch.autograd.grad(value, leaves, calls.upstream(value), retain_graph=True)
        for gradient, leaf in zip(gradients, leaves, strict=True):
            assert getattr(gradient, "placements", None) == getattr(leaf, "placements", None)
        got = [value.detach(), *map(whole, gradients)]
        calls.assert_close(got, [a.double() for a in true], dtype)


def of_logits(mesh, classes=133, extra=(), dtype=F32, shift=0.0, **options):
    x, target = (
        (3 * calls.randn(0, 9, classes, *extra) + shift).to(dtype),
        calls.labels(classes, (9, *extra)),
    )
    call = partial(L.cross_entropy, target=target, **options)
    compare(call, [x], [spread(mesh, x, Shard(1))], dtype)


def of_head(mesh, classes=133, dtype=F32, features=None, wanted=None, **options):
    arrays, target = calls.head(dtype, classes=classes), calls.labels(classes)

    def call(x, w, b):
        return L.linear_cross_entropy(x, w, target, linear_bias=b, options=calls.CHUNKS, **options)

    x = arrays[0].clone() if features is None else spread(mesh, arrays[0], features)
    compare(call, arrays, [x, *(spread(mesh, a, Shard(0)) for a in arrays[1:])], dtype, wanted)


def by_class(mesh, arrays, classes=calls.CLASSES):
    """Those that have one row or number for each class are sharded."""
    return [spread(mesh, a, Shard(0)) if a.shape[:1] == (classes,) else a.clone() for a in arrays]


def on_shards(call):
    """`call`, which must not gather a head."""

    def checked(*arrays):
        with pytest.MonkeyPatch.context() as patch:
            ran, of_head = [], dtensors._of_head
            patch.setattr(dtensors, "_of_head", lambda *a: ran.append(a) or of_head(*a))
            value = call(L, *arrays)
        assert ran or not any(isinstance(a, DTensor) for a in arrays)
        return value

    return checked


def of_call(mesh, name, dtype=F32, wanted=None):
    call, make = (calls.CALLS | calls.MORE)[name]
    arrays = make(dtype)
    if name == "everything_excluded":  # Class weights with a gradient would gather the head.
        wanted = [0, 1, 2, 4]
    compare(on_shards(call), arrays, by_class(mesh, arrays), dtype, wanted)


def probabilities(mesh):
    def call(m, x, w, b, t):
        return m.linear_cross_entropy(
            x, w, t, linear_bias=b, options=calls.CHUNKS, **calls.EVERYTHING
        )

    for dtype in F32, torch.float16:
        arrays = [*calls.head(dtype), calls.randn(3, *calls.TOKENS, 133).softmax(-1).to(dtype)]
        for t in arrays[3].clone(), spread(mesh, arrays[3], Shard(2)):
            compare(on_shards(call), arrays, [*by_class(mesh, arrays[:3]), t], dtype)


def every_loss(m, x, w, b, classes=calls.CLASSES):
    ids, teacher = calls.ids(3, classes=classes), (x.sin(), w)
    losses = [
        m.linear_binary_cross_entropy(x, w, ids, linear_bias=-1.0, pos_weight=2.0),
        m.linear_cross_entropy(x, w, calls.labels(classes), linear_bias=b, exclude=ids, z_loss=0.1),
        calls.joined(m.linear_log_probs(x, w, ids, linear_bias=b)).mean(),
    ]
    for divergence in "reverse_kl", "jensen_shannon":
        options = dict(student_bias=b, teacher_bias=b, divergence=divergence, beta=0.7)
        losses.append(m.linear_distillation_loss(x, w, *teacher, **options))
    return torch.stack(losses)


def every_loss_with_an_empty_shard(mesh):
    arrays = calls.head(F32, classes=1)
    compare(on_shards(partial(every_loss, classes=1)), arrays, by_class(mesh, arrays, 1))


def a_masked_shard(mesh):
    x, w, b = calls.head(F32)
    b[:67] = -math.inf

    def call(m, x, w, b):
        found = m.linear_log_probs(x, w, calls.IDS.abs() % 60 + 70, linear_bias=b)
        assert torch.equal(
            whole(found.argmax), calls.REFERENCE.logits(*map(whole, (x, w, b))).argmax(-1)
        )
        options = dict(student_bias=b, teacher_bias=b, reduction="none")
        return (
            calls.joined(found) + m.linear_distillation_loss(x, w, x.sin(), w, **options)[..., None]
        )

    compare(on_shards(call), [x, w, b], by_class(mesh, [x, w, b]))


def a_close_student(mesh):
    """Each shard's rounding must not swamp a divergence of 1e-9."""
    x, w = torch.ones(1, 1), 3 * calls.randn(0, 133, 1).float()
    student = w + 2.0**-14 * calls.randn(1, 133, 1).float()
    for divergence in "forward_kl", "jensen_shannon":
        call = partial(
            L.linear_distillation_loss, x, teacher_input=x, teacher_weight=w, divergence=divergence
        )
        compare(call, [student], by_class(mesh, [student]))


def every_loss_of_sharded_tokens(mesh):
    grid = init_device_mesh("cpu", (2, mesh.size() // 2))
    for call, make in (
        (every_loss, calls.head),
        *map(calls.MORE.get, ["two_transforms", "several_excluded"]),
    ):
        x, *others = arrays = make(F32)
        x = spread(grid, x, Shard(0), Replicate())
        compare(on_shards(call), arrays, [x, *by_class(grid, others)])


def empty_shard(mesh):
    x, w, b = calls.head(F32, classes=1)
    w, target = spread(mesh, w, Shard(0)).requires_grad_(), calls.labels(1)
    loss = L.linear_cross_entropy(x, w, target, z_loss=1.0, reduction="sum")
    true = calls.results(
        lambda m, w: m.linear_cross_entropy(x, w, target, z_loss=1.0, reduction="sum"),
        L,
        [whole(w)],
    )
    loss.full_tensor().backward(calls.upstream(true[0]))
    calls.assert_close([whole(loss).detach(), whole(w.grad)], true, F32)
    assert whole(L.cross_entropy(spread(mesh, x[0, :, :1], Shard(1)), target[0])) == 0


def hard_rows(mesh):
    """Confident, tied between shards, with a whole shard masked, and NaN in one shard."""
    x = torch.zeros(5, 70)
    x[0, 69], x[1, :35], x[3, :35], x[4] = 40, -math.inf, math.nan, math.nan
    target = torch.tensor([69, 40, 3, 69, -100])
    found = []
    for leaf in x.clone().requires_grad_(), spread(mesh, x, Shard(1)).requires_grad_():
        loss = whole(L.cross_entropy(leaf, target, reduction="none"))
        found.append((loss, whole(*torch.autograd.grad(loss, leaf, calls.upstream(loss)))))
    torch.testing.assert_close(*found, rtol=1e-5, atol=0, equal_nan=True)


def no_logits_travel(mesh):
    sizes = []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if DTensor in types:
                return NotImplemented
            if "c10d" in func.namespace:
                sizes.extend(a.numel() for a in args if isinstance(a, torch.Tensor))
            return func(*args, **kwargs or {})

    def gather(tensors, own, group):
        sizes.append(own.numel())
        real(tensors, own, group)

    x, w, _ = calls.head(F32, classes=1001, tokens=(9,))
    target, real = calls.labels(1001, (9,)), dist.all_gather
    z, w = (
        spread(mesh, x @ w.T, Shard(1)).requires_grad_(),
        spread(mesh, w, Shard(0)).requires_grad_(),
    )
    with pytest.MonkeyPatch.context() as patch, Watch():
        patch.setattr(dist, "all_gather", gather)
        loss = L.cross_entropy(z, target, label_smoothing=0.1)
        if torch.__version__ < "2.12":  # It gathers uneven columns to accumulate into `.grad`.
            (z.grad,) = torch.autograd.grad(loss, z)
        else:
            loss.backward()
        L.linear_cross_entropy(x.requires_grad_(), w, target).backward()
    assert max(sizes) == x.numel(), sizes  # the features' gradient
    assert (z.grad.placements, w.grad.placements) == (z.placements, w.placements)


def sharded_tokens(mesh):
    """With two processes, one axis of the mesh has length 1."""
    arrays, target = calls.head(F32), calls.labels()
    z = calls.REFERENCE.logits(*arrays).mT.contiguous()
    for shape in (2, 1), (1, 2):
        grid = init_device_mesh("cpu", shape)
        for reduction in "mean", "none":
            options = dict(target=target, weight=calls.CLASS_WEIGHTS, reduction=reduction)
            heads = (spread(grid, a, Shard(0)) for a in arrays[1:])
            compare(
                lambda x, w, b, o=options: L.linear_cross_entropy(x, w, linear_bias=b, **o),
                arrays, [spread(grid, arrays[0], Shard(0), Replicate()), *heads],
            )  # fmt: skip
            compare(partial(L.cross_entropy, **options), [z], [spread(grid, z, Shard(0), Shard(1))])


def gathered_forms(mesh):
    x, t, w = calls.randn(0, 3, 9, 37).float()
    compare(
        L.cross_entropy, [x, t.softmax(1)], [spread(mesh, a, Shard(1)) for a in (x, t.softmax(1))]
    )
    target, w = calls.labels(37, (9,)), w[0].abs()
    compare(
        lambda x, w: L.cross_entropy(x, target, w), [x, w], [spread(mesh, x, Shard(1)), w.clone()]
    )
    with dloss.backend("formula"):
        of_head(mesh, **calls.EVERYTHING)


def placed(mesh, a, placement):
    """Partial sums are unequal, so that no part can pass for the whole."""
    if placement == Partial():
        return DTensor.from_local(a * (0.25, 0.75)[dist.get_rank()], mesh, [placement])
    return spread(mesh, a, Shard(-1) if placement == Shard(1) and a.ndim < 2 else placement)


PLACEMENTS = Shard(0), Shard(1), Replicate(), Partial()
MARKS, MASK = torch.arange(25).view(5, 5) % 3 - 1, torch.tensor([1, 0, 1, 1, 0])
OF_ONE_ARRAY = {
    "ignored": partial(L.binary_cross_entropy_with_logits, target=MARKS, ignore_index=-1),
    "normalized": partial(
        L.binary_cross_entropy_with_logits, target=MARKS, reduction="sum", ignore_index=-1,
        normalize=True,
    ),
    "masked": lambda x: L.distillation_loss(x, MARKS.double(), mask=MASK),
    "broadcast": lambda x: L.kl_div(x, MARKS.abs().expand(2, 5, 5), reduction="batchmean"),
    "focal": lambda x: L.sigmoid_focal_loss(x, (MARKS > 0).double(), reduction="mean"),
    "pointwise": lambda x: robust(x, MARKS.double(), delta=2.0),
    "seeded": partial(L.dropout, seed=1),
}  # fmt: skip


SPEECH = {
    L.ctc_loss: [(5, 2, 4)],
    L.rnnt_loss: [(2, 5, 3, 4)],
    L.linear_rnnt_loss: [(2, 5, 6), (2, 3, 6), (4, 6)],
}


def spoken(loss, reduction, *arrays):
    return loss(*arrays, torch.tensor([[1, 2], [2, 0]]), [5, 4], [2, 1], reduction=reduction)


def any_placement(mesh):
    losses = [(c.function, c.inputs(5)) for c in LOSSES.values()]
    losses += [(function, [calls.randn(0, 5, 5)]) for function in OF_ONE_ARRAY.values()]
    losses += [
        (partial(spoken, loss, reduction), [calls.randn(i, *s) for i, s in enumerate(shapes)])
        for loss, shapes in SPEECH.items()
        for reduction in ("mean", "none")
    ]
    for function, inputs in losses:
        true = calls.results(lambda _, *a, f=function: f(*a), L, inputs)
        for turn in range(4):
            places = (PLACEMENTS[(turn + i * (turn % 2)) % 4] for i in range(len(inputs)))
            leaves = [
                placed(mesh, a.detach(), place).requires_grad_()
                for a, place in zip(inputs, places, strict=True)
            ]
            value = function(*leaves).full_tensor()
            gradients = torch.autograd.grad(value, leaves, calls.upstream(value))
            calls.assert_close([value.detach(), *map(whole, gradients)], true, torch.float64)


@dloss.rowwise(per_class=["w"])
def overlap(xp, z, t, r, w, label, *, part=None):
    """Results for the row and for each class, under a condition that shards meet unequally."""
    p = xp.softmax(z + t)
    both = {"row": r * xp.pick(w * p, label), "each": r * w * p * t}
    return (both if part is None else both[part]), label != 3


@dloss.rowwise(per_class=["w"])
def some_classes(xp, z, t, r, w, label):
    return r * w * xp.log_softmax(z + t) * (1 + xp.one_hot(label)), z > 0


def of_rows(mesh, loss, placements, wanted, shape=(3, 5, 4), dtype=torch.float64, **options):
    """The classes are on axis 1. The results must have the placements that are `wanted`."""
    shapes = shape, (1, *shape[1:]), (shape[0], 1), shape[1:2]
    arrays = [calls.randn(i, *each).to(dtype) for i, each in enumerate(shapes)]
    label = torch.arange(shape[0] * shape[2]).view(shape[0], -1) % shape[1]
    label[0, 1] = -100

    def call(*arrays):
        found = loss(*arrays, label, axis=1, **options)
        found = list(found.values()) if isinstance(found, dict) else [found]
        if not isinstance(arrays[0], DTensor):
            return torch.cat([a.flatten() for a in found])
        assert [a.placements for a in found] == wanted, options
        return DTensor.from_local(torch.cat([whole(a).flatten() for a in found]), mesh)

    others = [
        spread(mesh, arrays[1], Shard(2)),
        arrays[2].clone(),
        spread(mesh, arrays[3], Shard(0)),
    ]
    with dloss.backend("formula"):  # It compiles nothing.
        compare(call, arrays, [spread(mesh, arrays[0], *placements), *others], dtype)


def row_losses(mesh):
    alike, first, second, third = [(p,) for p in (Replicate(), *map(Shard, range(3)))]
    row, each = partial(overlap, part="row"), partial(overlap, part="each")
    of_rows(mesh, row, first, [alike])
    of_rows(mesh, row, third, [second], reduction="none")
    of_rows(mesh, each, second, [alike], reduction="none")
    of_rows(mesh, overlap, third, [second, third], reduction="none")
    of_rows(mesh, overlap, first, [first, first], keep=(0, 1))
    of_rows(mesh, overlap, first, [alike, alike], keep=(1, 2))
    of_rows(mesh, some_classes, third, [alike])


def row_losses_on_a_head(mesh, cases=("metrics", "every kind of array"), features=None):
    for loss, options in map(on_heads.CASES.get, cases):
        arrays = list(map(torch.tensor, on_heads._arrays(loss, "f4")))
        floats = [i for i, a in enumerate(arrays) if a.is_floating_point()]

        def call(m, *arrays, loss=loss, options=options):
            return on_heads._flat(on_heads._on_head(loss))(*arrays, **options)

        x = arrays[0].clone() if features is None else spread(mesh, arrays[0], *features)
        sharded = [x, *by_class(mesh, arrays[1:], on_heads.C)]
        compare(on_shards(call), arrays, sharded, wanted=floats)


def more_row_losses_on_a_head(mesh):
    cases = [name for name in on_heads.CASES if name != "kept classes"]
    row_losses_on_a_head(mesh, cases)
    grid = init_device_mesh("cpu", (2, mesh.size() // 2))
    row_losses_on_a_head(grid, cases, (Shard(0), Replicate()))


def more_row_losses(mesh):
    alike, first, third = [(p,) for p in (Replicate(), Shard(0), Shard(2))]
    of_rows(mesh, overlap, third, [first, first], keep=2, reduction="sum")
    of_rows(mesh, overlap, first, [alike, alike], shape=(1, 5, 4))  # One shard is empty.
    of_rows(mesh, some_classes, first, [alike], dtype=torch.bfloat16)
    of_rows(mesh, some_classes, first, [alike], keep=1)
    x, label = calls.randn(0, 5, 7).float(), calls.labels(7, (5,))
    loss = dloss.rowwise(lambda xp, z, label: -xp.pick(xp.log_softmax(z), label))
    for placement in PLACEMENTS:  # on the kernels
        leaf = placed(mesh, x, placement).requires_grad_()
        value = loss(leaf, spread(mesh, label, Shard(0))).full_tensor()
        got = value.detach(), whole(*torch.autograd.grad(value, leaf, calls.upstream(value)))
        calls.assert_close(got, calls.results(lambda _, z: loss(z, label), L, [x.double()]), F32)


def rows_on_a_grid(_):
    grid = init_device_mesh("cpu", (2, 2))
    placements, kept = (Shard(0), Shard(2)), (Replicate(), Shard(0))
    of_rows(grid, overlap, placements, [kept, kept], keep=2)
    of_rows(grid, some_classes, placements, [(Replicate(), Replicate())])


def dropout_masks(mesh):
    compiled = torch.compile(L.dropout, backend="aot_eager", fullgraph=True)
    functions = L.dropout, compiled, lambda x: L.dropout(x.clone(), inplace=True)
    for seed, place, function in itertools.product((0, dist.get_rank()), PLACEMENTS, functions):
        torch.manual_seed(seed)
        x = placed(mesh, torch.ones(8, 64), place).requires_grad_()
        y = function(x)
        assert place == Partial() or y.placements == x.placements
        y = y.full_tensor()
        assert y.unique().tolist() == [0, 2]
        assert not torch.equal(*y.chunk(2, 0)) and not torch.equal(*y.chunk(2, 1))
        assert torch.equal(whole(*torch.autograd.grad(y.sum(), x)), y)
        assert torch.equal(*DTensor.from_local(y[None], mesh, [Shard(0)]).full_tensor())
    torch.manual_seed(dist.get_rank())
    rows = whole(L.dropout(spread(mesh, torch.ones(2, 64), Shard(0)), axis=1))
    assert torch.equal(*rows) and rows.any()


def one_graph_of_sharded_tokens(mesh):
    for name in "bce", "cross_entropy_smoothed":
        call, inputs = LOSSES[name].function, LOSSES[name].inputs(5)
        compiled = torch.compile(call, backend="aot_eager", fullgraph=True)
        true = calls.results(lambda _, *a, f=call: f(*a), L, inputs)
        leaves = [spread(mesh, a.detach(), Shard(0)).requires_grad_() for a in inputs]
        value = compiled(*leaves).full_tensor()
        gradients = torch.autograd.grad(value, leaves, calls.upstream(value))
        calls.assert_close([value.detach(), *map(whole, gradients)], true, torch.float64)


def second_derivatives(mesh):
    x, w, _ = calls.head(F32)
    found = []
    for head in w.clone(), spread(mesh, w, Shard(0)):
        leaves = x.requires_grad_(), head.requires_grad_()
        with dloss.backend("formula"):
            loss = whole(L.linear_cross_entropy(*leaves, calls.TARGET))
        if isinstance(head, DTensor) and torch.__version__ < "2.12":
            with pytest.raises(RuntimeError, match="2.12"):
                torch.autograd.grad(loss, leaves, create_graph=True)
            return
        first = torch.autograd.grad(loss, leaves, create_graph=True)
        size = sum(whole(gradient).square().sum() for gradient in first)
        found.append([whole(second).double() for second in torch.autograd.grad(size, leaves)])
    calls.assert_close(*found, F32)


def negatives_from_other_processes(mesh):
    """The recipe as its page has it, under DistributedDataParallel."""
    page, recipe = (ROOT / "docs" / "retrieval.md").read_text("utf-8"), {"torch": torch, "L": L}
    exec(next(code for code in page.split("```") if "def across_processes" in code)[6:], recipe)
    pairs, found = calls.randn(0, 2, 6, 5).float(), []
    for together in False, True:
        torch.manual_seed(0)
        encoder = torch.nn.Linear(5, 3)
        if together:
            queries, documents = encoder(pairs)
            loss = calls.REFERENCE.linear_cross_entropy(
                queries, documents, torch.arange(6), logit_scale=20.0
            )
        else:
            parallel = torch.nn.parallel.DistributedDataParallel(encoder)
            loss = recipe["across_processes"](*parallel(pairs.chunk(2, 1)[dist.get_rank()]), mesh)
        loss.backward(torch.tensor(-1.5))
        found.append([p.grad.double() for p in encoder.parameters()])
    calls.assert_close(*found, F32)


def on_triton(mesh):
    with dloss.backend("triton"):
        of_head(mesh, **calls.EVERYTHING)
        hard_rows(mesh)
        empty_shard(mesh)
        every_loss_with_an_empty_shard(mesh)
        a_masked_shard(mesh)
        of_call(mesh, "two_transforms")


def refusals(mesh):
    x, w, _ = calls.head(F32)
    w = spread(mesh, w, Shard(0)).requires_grad_()
    with pytest.raises(IndexError, match="allowed are 0 to 132"):
        L.linear_cross_entropy(x, w, calls.TARGET.abs() + 33)
    with pytest.raises(ValueError, match="target differs between the processes"):
        L.linear_cross_entropy(x, w, calls.TARGET.roll(dist.get_rank()))
    with pytest.raises(ValueError, match="input differs between the processes"):
        L.linear_distillation_loss(x.roll(dist.get_rank(), 0), w, x, w)
    with pytest.raises(IndexError, match="positives.* 0 to 132"):
        L.linear_binary_cross_entropy(x, w, calls.IDS + 1)
    with pytest.raises(NotImplementedError, match="higher derivatives"):
        torch.autograd.grad(L.linear_cross_entropy(x, w, calls.TARGET), w, create_graph=True)


def compiled(mesh):
    x, w, _ = calls.head(F32)
    call = torch.compile(
        lambda x, w: 2 * L.linear_cross_entropy(x, w, calls.TARGET), backend="aot_eager"
    )
    compare(call, [x, w], [x.clone(), spread(mesh, w, Shard(0))])


def under_autocast(mesh):
    with torch.autocast("cpu", torch.bfloat16):
        of_logits(mesh, dtype=torch.bfloat16)
        of_head(mesh, dtype=torch.bfloat16)


SMOOTHED = dict(weight=calls.CLASS_WEIGHTS, label_smoothing=0.1)
CHECKS = {
    "even logits": partial(of_logits, classes=64),
    "uneven logits": partial(of_logits, shift=1e4, reduction="sum"),
    "few classes": partial(of_logits, classes=3, dtype=torch.float64),
    "smoothed logits": partial(of_logits, extra=(2,), reduction="none", **SMOOTHED),
    "plain features": of_head,
    "replicated features": partial(of_head, features=Replicate(), **calls.EVERYTHING),
    "sequence-parallel features": partial(of_head, features=Shard(1), reduction="none"),
    "frozen head": partial(of_head, wanted=[0]),
    "frozen head's log-probabilities": partial(of_call, name="capped_log_probs", wanted=[0]),
    **{
        name: partial(of_call, name=name)
        for name in ("log_probs", "forward_kl", "reverse_kl", "jensen_shannon", *calls.MORE)
    },
} | {
    check.__name__.replace("_", " "): check
    for check in (
        empty_shard, hard_rows, no_logits_travel, sharded_tokens, gathered_forms, on_triton,
        refusals, second_derivatives, compiled, under_autocast, any_placement, dropout_masks,
        one_graph_of_sharded_tokens, probabilities, every_loss_with_an_empty_shard, a_masked_shard,
        a_close_student, negatives_from_other_processes, row_losses, more_row_losses,
        row_losses_on_a_head,
    )
}  # fmt: skip


def exchanged(step):
    """The bytes that this process gives to each kind of collective, as gloo reports them."""
    with torch.profiler.profile(record_shapes=True) as profile:
        step()
    sizes, found = {"float": 4, "double": 8}, collections.Counter()
    for event in profile.profiler.kineto_results.events():
        if event.name().startswith("gloo:"):
            found[event.name()[5:]] += math.prod(event.shapes()[0]) * sizes[event.dtypes()[0]]
    return found


def bytes_follow_the_formula(mesh):
    """That of docs/sharding.md, with its letters."""
    D, K = 6, 3
    for (B, S), N, C in ((1, 4), 10, 1000), ((2, 2), 7, 400):
        grid = init_device_mesh("cpu", (B, S))
        x, w, _ = calls.head(F32, 0, D, C, (B * N,))
        x = spread(grid, x, Shard(0), Replicate()).requires_grad_()
        w = spread(grid, w, Shard(0)).requires_grad_()
        ids = calls.ids(K, classes=C, tokens=(B * N,)).abs()
        target, teacher = ids[:, 0], (x.detach().sin(), w.detach())
        for k, loss, *arguments, options in [
            (3, L.linear_cross_entropy, target, {}),
            (4, L.linear_cross_entropy, target, dict(exclude=ids)),
            (4, L.linear_cross_entropy, target, dict(label_smoothing=0.1)),
            (1, L.linear_binary_cross_entropy, ids, {}),
            (8, L.linear_distillation_loss, *teacher, {}),
            (10, L.linear_distillation_loss, *teacher, dict(divergence="jensen_shannon")),
            (6, L.linear_log_probs, target, {}),
            (6 + K, L.linear_log_probs, ids, {}),
        ]:

            def step(loss=loss, arguments=arguments, options=options, x=x, w=w):
                value = loss(x, w, *arguments, options=calls.chunks(4), **options)
                value = value[0] if isinstance(value, tuple) else value
                found = torch.autograd.grad(value.to_local().sum(), (x, w))
                assert all(d.to_local().sum().isfinite() for d in found)  # It waits for them.

            found = exchanged(step)
            assert found.pop("all_gather") == 4 * k * N + 32, (k, found)
            scalars = found.pop("all_reduce") - 4 * (N * D + (B > 1) * C // S * D)
            assert scalars in ((0, 4, 8) if B > 1 else (0,)) and not found, (k, scalars, found)


OF_FOUR = {
    "bytes follow the formula": bytes_follow_the_formula,
    "tokens and classes both sharded": every_loss_of_sharded_tokens,
    "more row losses on a head": more_row_losses_on_a_head,
    "rows on a grid": rows_on_a_grid,
    "four shards of three classes": lambda mesh: compare(
        on_shards(partial(every_loss, classes=3)),
        arrays := calls.head(F32, classes=3),
        [arrays[0].clone(), *by_class(mesh, arrays[1:], 3)],
    ),
}
BY_SIZE = {2: CHECKS, 4: OF_FOUR}


def main(rank, directory, size, names):
    """Write the failure of each named check, or None."""
    torch.set_num_threads(1)
    dist.init_process_group(
        "gloo", Path(directory, "store").as_uri(), datetime.timedelta(seconds=240), size, rank
    )
    mesh, failures = init_device_mesh("cpu", (size,)), dict.fromkeys(names)
    for name in names:
        try:
            BY_SIZE[size][name](mesh)
        except (Exception, pytest.fail.Exception):
            failures[name] = traceback.format_exc()
    Path(directory, f"{rank}.json").write_text(json.dumps(failures))
    dist.destroy_process_group()


def failures(directory, size, names):
    """Run the checks in `size` processes on loopback. Return what each process wrote."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
        patch.setenv("TRITON_INTERPRET", "1")
        torch.multiprocessing.spawn(main, (directory, size, names), nprocs=size)
    return [json.loads((directory / f"{rank}.json").read_text()) for rank in range(size)]
