"""`dloss.rowwise` beside the same losses in plain PyTorch: arguments, results and transforms."""

import io
import pickle

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import dloss
from tests import contract
from tests.compiler.fronts import every_front
from tests.marks import quick_only

FRONTS = "numpy", "torch", "jax", "paddle", "torch formula", "numpy formula", "torch.func"


@dloss.rowwise
def poly1(xp, z, label, *, epsilon=1.0):
    log_p = xp.pick(xp.log_softmax(z), label)
    return -log_p - epsilon * xp.expm1(log_p)


def plain_poly1(z, label, epsilon=1.0, reduction="mean"):
    loss = F.cross_entropy(z, label, reduction="none")
    loss = loss + epsilon * (1 - torch.exp(-loss))
    return {"none": loss, "sum": loss.sum(), "mean": loss.sum() / (label >= 0).sum()}[reduction]


@dloss.rowwise(per_class=["weight"])
def mixed(xp, z, t, scale, weight):
    """It has an array of every kind, and both kinds of result."""
    p = xp.softmax(scale * z)
    return {"overlap": weight * p * t, "spread": xp.sum(p * p) + xp.pick(t, xp.argmax(z))}


def plain_mixed(z, t, scale, weight):
    p = (scale[:, None] * z).softmax(1)
    likeliest = t.expand_as(z).gather(1, z.argmax(1, keepdim=True))[:, 0]
    return {"overlap": weight[:, None] * p * t, "spread": (p * p).sum(1) + likeliest}


def scores(*shape, dtype=torch.float64):
    generator = torch.Generator().manual_seed(len(shape))
    z = 2 * torch.randn(shape, generator=generator, dtype=dtype)
    label = torch.randint(shape[1], (shape[0], *shape[2:]), generator=generator)
    label.view(-1)[1] = -100
    return z.requires_grad_(), label


def upstream(value):
    return torch.tensor(contract.upstream(value.shape, "float64")).to(value.dtype)


def with_gradients(value, *leaves):
    values = list(value.values()) if isinstance(value, dict) else [value]
    return [*values, *torch.autograd.grad(values, leaves, [upstream(a) for a in values])]


def test_the_known_cases():
    loss, dz = dloss.value_and_grad(poly1)(np.array([20, 0], "f"), 0)
    np.testing.assert_allclose([loss, *dz], [4.12231e-9, -4.12231e-9, 4.12231e-9], rtol=1e-5)


@every_front(*FRONTS)
@pytest.mark.parametrize("reduction", ["none", "mean"])
def test_classes_on_any_axis_and_ignored_rows(reduction, front):
    z, label = scores(2, 5, 3, 7)
    true = with_gradients(plain_poly1(z, label, 0.5, reduction), z)
    spoiled = z.detach().clone()
    spoiled[0, :, 0, 1] = torch.nan
    arrays, g = [spoiled.numpy(), label.numpy()], upstream(true[0]).numpy()
    got = front(poly1, arrays, g, axis=1, epsilon=0.5, reduction=reduction)
    assert_close([torch.tensor(a) for a in got], true)


@pytest.mark.parametrize("shape", [(70, 3), (40, 21), (3, 1000), (2, 5, 600)])
@pytest.mark.parametrize("order", ["C", "F", "steps"])
def test_any_strides(shape, order):
    z, label = scores(*shape, dtype=torch.float32)
    true = with_gradients(plain_poly1(z.double(), label, reduction="none"), z)
    given = np.asarray(z.detach().numpy(), order=order.replace("steps", "C"))
    given = np.repeat(given, 2, 1)[:, ::-2][:, ::-1] if order == "steps" else given
    value, pullback = dloss.vjp(poly1, given, label.numpy().astype("i2"), axis=1, reduction="none")
    np.testing.assert_allclose(value, true[0].detach(), rtol=1e-5)
    np.testing.assert_allclose(pullback(upstream(true[0]).numpy()), true[1], rtol=1e-5, atol=1e-9)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_is_rounded_once(dtype):
    z, label = scores(6, 40, dtype=dtype)
    value, gradient = with_gradients(poly1(z, label, reduction="none"), z)
    wide = z.detach().double().requires_grad_()
    true = plain_poly1(wide, label, reduction="none")
    assert_close(value, true.to(dtype))
    assert_close(gradient, torch.autograd.grad(true, wide, upstream(value).double())[0].to(dtype))
    with torch.autocast("cpu"):
        assert poly1(z, label).dtype == poly1(z, label, keep=0).dtype == torch.float32


def of_every_kind(length=70):
    generator = torch.Generator().manual_seed(0)
    shapes = (2, 5, length), (1, 5, length), (2, 1), (5,)
    return [torch.randn(s, generator=generator).double().requires_grad_() for s in shapes]


def reduced(results, reduction, keep):
    if reduction == "none":
        return results
    full = {"overlap": results["overlap"], "spread": results["spread"][:, None]}
    found = {}
    for name, a in full.items():
        axes = [i for i in range(3) if i not in keep or (i == 1 and name == "spread")]
        found[name] = getattr(a, reduction)(axes) if axes else a
    return found


KEEPS = [("none", ()), ("sum", (0, 1)), ("mean", (1,)), ("mean", ()), ("sum", (0, 2))]


@pytest.mark.parametrize("backend", ["cpu", "formula"])
@pytest.mark.parametrize(("reduction", "keep"), KEEPS)
def test_a_dict_of_results_and_the_axes_that_a_sum_keeps(reduction, keep, backend):
    arrays = of_every_kind(length=1100 if keep == (1,) else 70)  # past one batch of tiles
    with dloss.backend(backend):
        got = mixed(*arrays, axis=1, reduction=reduction, keep=keep)
    assert list(got) == ["overlap", "spread"]
    true = reduced(plain_mixed(*arrays), reduction, keep)
    assert_close(with_gradients(got, *arrays), with_gradients(true, *arrays))


def test_a_dict_in_the_other_frameworks():
    jax, paddle = pytest.importorskip("jax"), pytest.importorskip("paddle")
    leaves = of_every_kind()
    true = reduced(plain_mixed(*leaves), "mean", (1,))
    g = {name: upstream(a).numpy() for name, a in true.items()}
    wanted = [a.detach().numpy() for a in with_gradients(true, *leaves)]
    arrays, how = [a.detach().numpy() for a in leaves], dict(axis=1, keep=1)

    found = {"numpy": dloss.vjp(mixed, *arrays, argnums=range(4), **how)}
    with jax.enable_x64():
        found["jax"] = jax.vjp(jax.jit(lambda *a: mixed(*a, **how)), *arrays)
        got = [[*values.values(), *pullback(g)] for values, pullback in found.values()]
    tensors = [paddle.to_tensor(a, stop_gradient=False) for a in arrays]
    values = list(mixed(*tensors, **how).values())
    gradients = paddle.grad(values, tensors, [paddle.to_tensor(a) for a in g.values()])
    for each in *got, [a.numpy() for a in (*values, *gradients)]:
        for a, b in zip(each, wanted, strict=True):
            np.testing.assert_allclose(a, b, rtol=1e-9, atol=1e-12, strict=True)


@every_front("numpy", "torch formula", "torch.func")
def test_a_condition_leaves_out_rows_or_classes(front):
    z = np.array([[1.0, np.nan, 3], [-np.inf, -np.inf, -np.inf], [0, 2, 4]])
    classes = dloss.rowwise(lambda xp, z: (z * z, xp.isfinite(z)))
    value, dz = front(classes, [z], np.array(5.0))
    assert value == 6 and dz.tolist() == [[2, 0, 6], [0, 0, 0], [0, 4, 8]]
    rows = dloss.rowwise(lambda xp, z: (xp.logsumexp(z), xp.isfinite(xp.sum(z))))
    value, dz = front(rows, [z], np.array(5.0))
    p = np.exp(z[2]) / np.exp(z[2]).sum()
    np.testing.assert_allclose([value, *dz.flat], [4 - np.log(p[2]), *[0] * 6, *5 * p])


@every_front("numpy", "torch formula")
def test_a_branch_not_taken_adds_nothing_through_a_reduction(front):
    loss = dloss.rowwise(lambda xp, z, a: xp.where(a > 0, xp.logsumexp(xp.log(z)), xp.sum(z)))
    _, dz, _ = front(loss, [np.array([[1.0, 3], [-1, 2]]), np.array([1.0, -1])], np.array(8.0))
    np.testing.assert_allclose(dz, [[1, 1], [4, 4]])


@every_front("numpy", "torch formula", "torch.func")
def test_ties_share_a_maximum_and_a_constant_has_no_gradient(front):
    loss = dloss.rowwise(lambda xp, z: xp.max(z) * xp.stop_gradient(xp.min(z)) + xp.argmax(z))
    value, dz = front(loss, [np.array([[2.0, 5, 5, 3]])], np.array(3.0))
    assert value == 11 and dz.tolist() == [[0, 3, 3, 0]]
    pointwise = dloss.pointwise(lambda xp, x: x * xp.stop_gradient(x))
    assert front(pointwise, [np.array([4.0])], np.array(3.0))[1] == 12


def _rank_and_hinge(xp, z, t, label):
    v = xp.log_softmax(0.3 * z) * 1.7
    own = xp.pick(v, label)
    return xp.sum(v > own) + xp.sum(xp.maximum(v - own, 0)) + xp.max(z * t + 0.1 * z)


@every_front("numpy", "torch formula", "triton")
def test_an_element_equals_itself_in_a_rank_a_hinge_and_a_maximum(front):
    z, label = scores(64, 40, dtype=torch.float32)
    t, label = z.detach().flip(0).requires_grad_(), label.abs() % 40
    v = (0.3 * z.double()).log_softmax(1) * 1.7
    own = v.gather(1, label[:, None])
    true = (v > own).sum(1) + (v - own).relu().sum(1) + (z * t + 0.1 * z).amax(1)
    true = with_gradients(true, z, t)
    arrays, g = [a.detach().numpy() for a in (z, t, label)], upstream(true[0]).float().numpy()
    got = front(dloss.rowwise(_rank_and_hinge), arrays, g, reduction="none")
    assert_close([torch.tensor(a) for a in got], true, rtol=1e-5, atol=1e-4, check_dtype=False)


@every_front("numpy", "torch formula", "numpy formula", "torch.func")
def test_a_row_that_is_all_masked_has_no_gradient(front):
    loss = dloss.rowwise(lambda xp, z, on: xp.softplus(xp.logsumexp(xp.where(on, z, -xp.inf))))
    arrays = [np.zeros((2, 2)), np.array([[False, False], [True, False]])]
    assert front(loss, arrays, np.array(8.0))[1].tolist() == [[0, 0], [2, 0]]


@every_front("numpy", "torch formula", "torch.func", "jax")
def test_a_condition_may_leave_out_a_label_out_of_range(front):
    loss = dloss.rowwise(lambda xp, z, label: (xp.pick(z, label), label >= 0))
    value, dz = front(loss, [np.array([[1.0, 2], [3, 4]]), np.array([-1, 1])], np.array(5.0))
    assert value == 4 and dz.tolist() == [[0, 0], [0, 5]]
    for backend in "cpu", "formula":
        with dloss.backend(backend), pytest.raises(IndexError, match=r"\[1\] is 2"):
            loss(np.zeros((2, 2)), [-1, 2])


@every_front("numpy", "torch formula", "numpy formula", "triton")
def test_a_picked_id_is_exact_and_a_label_may_be_an_int(front):
    @dloss.rowwise
    def loss(xp, z, ids, label):
        return xp.sum(xp.where(ids == xp.pick(ids, label), z, 0)) + 10 * xp.pick(z, 2)

    arrays = [np.float32([[1, 2, 3]]), np.array([[2**40, 2**40 + 1, 2**40]]), np.array([1])]
    value, dz = front(loss, arrays, np.array(2, "f"))
    assert value == 32 and dz.tolist() == [[0, 2, 20]]


def test_argmax_is_not_rounded_to_half_precision():
    z = torch.zeros(1, 1000, dtype=torch.bfloat16).index_fill(1, torch.tensor(999), 1)
    assert dloss.rowwise(lambda xp, z: xp.argmax(z))(z, reduction="none").item() == 999


def test_a_learnt_number():
    z, label = scores(40, 9)
    epsilon = torch.tensor(0.7, dtype=torch.float64, requires_grad=True)
    got, true = poly1(z, label, epsilon=epsilon), plain_poly1(z, label, epsilon)
    assert_close(with_gradients(got, z, epsilon), with_gradients(true, z, epsilon))


def test_higher_derivatives_and_forward_mode():
    arrays = of_every_kind(length=2)

    def loss(*arrays):
        return tuple(mixed(*arrays, axis=1, keep=1).values())

    assert torch.autograd.gradcheck(loss, arrays, check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(loss, arrays, check_fwd_over_rev=True, fast_mode=True)
    divergence = dloss.rowwise(lambda xp, p, q: xp.kl_div(p, q) * xp.logsumexp(q) + xp.max(p))
    assert torch.autograd.gradgradcheck(divergence, arrays[:2], fast_mode=True)


def test_vmap_and_the_hessian():
    jax = pytest.importorskip("jax")
    z, label = scores(3, 4, 6)
    z = z.detach().transpose(1, 2)
    true = torch.func.vmap(torch.func.hessian(plain_poly1))(z, label)
    assert_close(torch.func.vmap(torch.func.hessian(poly1))(z, label), true)
    with jax.enable_x64():
        got = jax.jit(jax.vmap(jax.hessian(poly1)))(z.numpy(), label.numpy())
    np.testing.assert_allclose(got, true, atol=1e-12)


@pytest.mark.parametrize("backend", quick_only(["auto", "formula"], ["auto"]))
def test_one_compiled_graph_serves_every_size_and_number(backend):
    torch.compiler.reset()

    def step(z, label, epsilon, *arrays):
        sums = mixed(*arrays, axis=1, keep=(0, 1))
        return poly1(z, label, epsilon=epsilon) + sums["overlap"].square().sum() + sums["spread"][1]

    compiled = torch.compile(step, backend="aot_eager", fullgraph=True, dynamic=True)
    for i, (rows, classes, epsilon) in enumerate([(6, 7, 0.5), (9, 11, 0.25)]):
        (z, label), arrays = scores(rows, classes), of_every_kind(length=classes + 5)
        stance = "fail_on_recompile" if i else "default"
        with dloss.backend(backend), torch.compiler.set_stance(stance):
            got = compiled(z, label, epsilon, *arrays)
        true = step(z, label, epsilon, *arrays)
        assert_close(with_gradients(got, z, *arrays), with_gradients(true, z, *arrays))


class Model(torch.nn.Module):
    def forward(self, z, label):
        sums = mixed(z[..., None], z[:1, :, None], z[:, :1], weight=z[0], axis=1, keep=1)
        return poly1(z, label, epsilon=0.5) + sums["overlap"].square().sum() + sums["spread"]


def test_export_onnx_and_pickle():
    runtime = pytest.importorskip("onnxruntime")
    sizes = {"z": {0: torch.export.Dim("rows")}}
    sizes["label"] = sizes["z"]
    (z, label), example = scores(9, 5, dtype=torch.float32), scores(4, 5, dtype=torch.float32)
    program = torch.export.export(Model(), (example[0].detach(), example[1]), dynamic_shapes=sizes)
    torch.export.save(program, file := io.BytesIO())
    true = with_gradients(Model()(z, label), z)
    assert_close(with_gradients(torch.export.load(file).module()(z, label), z), true)
    model = torch.onnx.export(program, verbose=False).model_proto.SerializeToString()
    given = {"z": z.detach().numpy(), "label": label.numpy()}
    np.testing.assert_allclose(
        runtime.InferenceSession(model).run(None, given)[0], true[0].item(), rtol=1e-5
    )
    assert pickle.loads(pickle.dumps(poly1)) is poly1


def test_a_bad_label_raises_or_spoils_its_row():
    jax = pytest.importorskip("jax")
    z, label = np.zeros((2, 3), "f"), np.array([0, 3])
    with pytest.raises(IndexError, match=r"\[1\] is 3"):
        poly1(z, label)
    assert poly1(z, label, ignore_index=3) == pytest.approx(np.log(3) + 2 / 3)
    value, dz = jax.jit(jax.value_and_grad(lambda *a: poly1(*a, reduction="sum")))(z, label)
    assert np.isnan(value) and np.isnan(dz[1]).all() and np.isfinite(dz[0]).all()


Z, LABEL = np.zeros((3, 4)), np.zeros(3, int)
REFUSED = [
    (lambda: poly1(Z, LABEL.astype(float)), "array of integers"),
    (lambda: poly1(Z, LABEL[:, None]), "one axis fewer"),
    (lambda: poly1(Z, np.zeros(4, int)), r"label has shape \(4,\).*per_class"),
    (lambda: dloss.rowwise(lambda xp, z, w: w * xp.sum(z))(Z, Z[:, :1]), "squeeze that axis"),
    (
        lambda: dloss.rowwise(lambda xp, z, w, y: xp.pick(w, y))(Z, Z[:, 0], LABEL),
        "nothing to pick",
    ),
    (lambda: dloss.rowwise(lambda xp, z: xp.pick(z, 4))(Z), "4 is out of bounds for 4 classes"),
    (lambda: poly1(Z, LABEL - 100, ignore_index=None), "is -100, out of bounds"),
    (lambda: poly1(Z, LABEL, axis=2), "axis must be between -2 and 1"),
    (lambda: poly1(Z, LABEL, keep=(0, -2)), "twice"),
    (lambda: poly1(Z, LABEL, keep=0, reduction="none"), "reduction is 'none'"),
    (lambda: poly1(np.float32(1), LABEL), "an axis of classes"),
    (lambda: mixed(Z, Z, Z[:, 0], Z[:, 0]), "one for each class"),
    (lambda: dloss.rowwise(lambda xp, z, a: xp.pick(z, a + 1))(Z, LABEL), "before the call"),
    (lambda: dloss.rowwise(lambda xp, z: xp.sum(z, axis=-1))(Z), "no axis"),
    (lambda: dloss.rowwise(lambda xp, z: z.sum())(Z), "xp has .*logsumexp"),
    (lambda: dloss.rowwise(lambda xp, z: [z, z])(Z), "a value or a dict"),
    (lambda: dloss.rowwise(lambda xp, z: (xp.sum(z), z > 0))(Z), "condition for each class"),
    (lambda: dloss.rowwise(lambda xp, z: xp.with_slope(xp.sum(z), z, 2))(Z), "no reduction"),
    (lambda: dloss.rowwise(lambda xp, z, axis: z), "leaves `axis` to dloss"),
    (lambda: dloss.rowwise(per_class=["w"])(lambda xp, z: z), r"per_class names \['w'\]"),
    (lambda: dloss.pointwise(lambda xp, z: xp.sum(z))(Z), "dloss.rowwise"),
    (lambda: dloss.value_and_grad(mixed)(Z, Z, Z[:, 0], Z[0]), "use vjp"),
]


@pytest.mark.parametrize(("call", "message"), REFUSED, ids=[m for _, m in REFUSED])
def test_a_mistake_is_named(call, message):
    with pytest.raises((TypeError, ValueError, IndexError), match=message):
        call()
