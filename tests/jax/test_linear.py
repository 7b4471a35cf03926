"""The linear losses on one device, beside the same losses on all the logits."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import dloss
import dloss.jax as J
from tests import processes, table
from tests.jax import compiled, heads
from tests.jax.heads import ARRAYS, CALLS, GAINS, IDS, PLAIN, B, W, X, assert_close, step, truth
from tests.marks import quick_only

FUSED, LABELS = heads.fused(16), IDS[..., 0]


@pytest.mark.parametrize("name", quick_only(CALLS, ["Jensen-Shannon", "map"]))
def test_values_and_gradients(name):
    true = truth(step(CALLS[name], PLAIN), *ARRAYS)
    assert all(np.any(gradient) for gradient in true[0][:2])
    assert_close(jax.jit(step(CALLS[name], FUSED))(*ARRAYS), true)


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", CALLS)
def test_the_formula_in_float64_with_a_short_last_chunk(name):
    arrays = X[0, :7], W, B, GAINS[0, :7], IDS[0, :7]
    with dloss.backend("formula"):
        got = truth(step(CALLS[name], heads.fused(4)), *arrays)
    assert_close(got, truth(step(CALLS[name], PLAIN), *arrays), 1e-7)


def test_they_take_the_arguments_of_numpys():
    for name in table.HEADS:
        ours, theirs = (inspect.signature(getattr(m, name)).parameters for m in (J, dloss))
        defaults = {key: p.default for key, p in ours.items() if key != "dtype"}
        assert defaults == {key: p.default for key, p in theirs.items()}


def mean(m, x, w):
    return m.linear_cross_entropy(x, w, LABELS, z_loss=0.1)


def mapped(m, x, w):
    return jnp.vdot(m.linear_map(lambda z: jnp.tanh(z * w[0, 0]).sum(1), x, w), GAINS - 1)


def _curvature(f):
    return jax.grad(lambda x, w: sum((d * d).sum() for d in jax.grad(f, (0, 1))(x, w)), (0, 1))


def _stacked(a):
    return jnp.stack([a, -a / 2])


def _of_slices(f, axes):
    """Its gradients, and its values for two slices of the arguments that have these `axes`."""

    def values(x, w):
        arrays = (a if k is None else _stacked(a) for a, k in zip((x, w), axes, strict=True))
        return jax.vmap(f, axes)(*arrays)

    return lambda x, w: jax.vjp(values, x, w)[1](jnp.array([2, -3], x.dtype)) + (values(x, w),)


TRANSFORMS = {
    "jvp": lambda f: lambda x, w: jax.jvp(f, (x, w), (jnp.cos(x), jnp.cos(w))),
    "second": _curvature,
    "third": lambda f: _curvature(lambda x, w: (jax.grad(f)(x, w) * X).sum()),
    "forward over reverse": lambda f: lambda x, w: jax.jvp(jax.grad(f, 1), (x, w), (-x, w * w)),
    "vmap of features": lambda f: _of_slices(f, (0, None)),
    "vmap of heads": lambda f: _of_slices(f, (None, 0)),
    "vmap of gradients": lambda f: lambda x, w: jax.vmap(jax.grad(f, 1), (0, None))(_stacked(x), w),
    "checkpoint": lambda f: jax.value_and_grad(jax.checkpoint(f), (0, 1)),
}


@pytest.mark.parametrize("loss", [mean, mapped])
@pytest.mark.parametrize(
    "name",
    [
        n if n in ("jvp", "second") else pytest.param(n, marks=pytest.mark.exhaustive)
        for n in TRANSFORMS
    ],
)
def test_transformations(name, loss):
    ours, plain = (TRANSFORMS[name](lambda x, w, m=m: loss(m, x, w)) for m in (FUSED, PLAIN))
    assert_close(jax.jit(ours)(X, W), truth(plain, X, W), 1e-4)


def test_outside_jit_one_token_and_none():
    for call in CALLS["log-probabilities"], CALLS["map"]:
        one = X[0, 0], W, B, GAINS[0, 0], IDS[0, 0]
        assert_close(call(J, *one), truth(lambda *a, call=call: call(PLAIN, *a), *one))
    loss, dw = jax.value_and_grad(J.linear_cross_entropy, 1)(X[:0], W, LABELS[:0], reduction="sum")
    assert loss == 0 and dw.shape == W.shape and not dw.any()
    assert J.linear_map(lambda z: z[:, :2], X[:, :0], W).shape == (len(X), 0, 2)


def test_a_head_with_more_axes():
    w, labels = W.reshape(34, 4, -1), np.where(IDS[1] < 0, -100, IDS[1] % 34)

    def plain(x, w):
        return J.cross_entropy(jnp.einsum("nd,cpd->ncp", x, w), labels)

    got = jax.value_and_grad(FUSED.linear_cross_entropy, (0, 1))(X[0], w, labels)
    assert_close(got, jax.jit(jax.value_and_grad(plain, (0, 1)))(X[0], w))


@pytest.mark.parametrize(("dtype", "scale"), [("bfloat16", 3.0), ("float16", 2.0**10)])
def test_half_precision_is_summed_in_float32(dtype, scale):
    def loss(m, x, w, **options):
        return scale * m.linear_cross_entropy(x, w, LABELS, **options)

    x, w = X.astype(dtype), W.astype(dtype)
    value, gradients = jax.value_and_grad(loss, (1, 2))(heads.fused(1), x, w, dtype="float32")
    true = truth(jax.value_and_grad(lambda x, w: loss(PLAIN, x, w), (0, 1)), x, w)
    assert [a.dtype for a in (value, *gradients)] == ["float32", dtype, dtype]
    assert_close(value, true[0], 1e-6)
    assert_close(gradients, true[1], float(jnp.finfo(dtype).eps))


def test_an_ignored_token_may_hold_anything():
    def loss(x):
        return FUSED.linear_cross_entropy(x, W, LABELS)

    dirty = np.where(LABELS[..., None] < 0, np.nan, X)
    assert_close(*map(jax.jit(jax.value_and_grad(loss)), (dirty, X)), 0)


def test_an_unused_result_adds_nothing_to_the_gradient():
    def loss(x):
        return J.linear_map(lambda z: (z.sum(1), jnp.sqrt(0 * z[:, 0])), x, W)[0].sum()

    assert_close(jax.grad(loss)(X), np.broadcast_to(W.sum(0), X.shape))


def test_export_for_any_number_of_tokens():
    def loss(m, x):
        rows = m.linear_map(lambda z: jnp.tanh(z).sum(1), x, W)
        return (rows * rows).mean() + m.linear_cross_entropy(x, W, jnp.ones(x.shape[0], int))

    some = jax.ShapeDtypeStruct(jax.export.symbolic_shape(f"n, {heads.WIDTH}"), X.dtype)
    exported = jax.export.export(jax.jit(jax.grad(lambda x: loss(J, x))))(some)
    assert_close(exported.call(X[0, :5]), truth(jax.grad(lambda x: loss(PLAIN, x)), X[0, :5]))


def test_the_callers_precision_reaches_the_matmuls():
    def loss(x):
        with jax.default_matmul_precision("highest"):
            return J.linear_cross_entropy(x, W, LABELS)

    matmuls = [s for s in jax.jit(jax.grad(loss)).lower(X).as_text().split("\n") if "dot_gen" in s]
    assert matmuls and all("HIGHEST" in line for line in matmuls)


def _program(call, tokens, classes=2**15, width=16):
    shapes = (tokens, width), (classes, width), (classes,), (tokens,), (tokens, 4)
    dtypes = (a.dtype for a in map(jnp.asarray, ARRAYS))
    return jax.jit(step(call, J)).lower(*map(jax.ShapeDtypeStruct, shapes, dtypes)).compile()


@pytest.mark.parametrize(
    ("name", "matmuls"),
    [("cross entropy", 3), ("binary", 3), ("distillation", 6), ("K ids", 4), ("map", 4)],
)
def test_cost(name, matmuls, monkeypatch):
    monkeypatch.setenv("DLOSS_MATMUL", "torch")  # XLA's, as on any other device
    tokens, classes = 2**16, 2**15  # The logits would take 8 GiB.
    program = _program(CALLS[name], tokens, classes)
    assert compiled.working_memory(program) < 256 << 20
    assert compiled.matmul_flops(program) == matmuls * 2 * tokens * classes * 16


def _weights(z):
    return z.sum(1)


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: J.linear_map(X, X, W), TypeError, "fn must be a function"),
        (lambda: J.linear_map(jnp.sum, X, W), ValueError, r"fn's result has shape \(\)"),
        (lambda: J.linear_map(lambda z: {"a": z.T}, X, W), ValueError, r"result\['a'\]"),
        (lambda: J.linear_map(lambda z, t: t, X, W, LABELS.T), ValueError, r"per_token\[0\]"),
        (lambda: J.linear_map(_weights, X, W, bias=B[:3]), ValueError, "bias has shape"),
        (lambda: J.linear_cross_entropy(X, W, LABELS, dtype=int), ValueError, "dtype"),
        (lambda: J.linear_cross_entropy(X, W, LABELS, exclude=IDS + 1), IndexError, "exclude"),
        (lambda: J.linear_log_probs(X, W, LABELS, logit_scale=B), ValueError, "logit_scale"),
        (lambda: J.linear_binary_cross_entropy(X, W, IDS + 1), IndexError, "positives"),
        (lambda: J.linear_distillation_loss(X, W, X, W[1:]), ValueError, "teacher_weight"),
    ],
)
def test_bad_calls_raise(call, error, words):
    with pytest.raises(error, match=words):
        call()


def _on_four_devices(selection):
    program = "import sys, pytest; sys.exit(pytest.main(sys.argv[1:]))"
    arguments = "tests/jax/meshes.py", "-q", "-k", selection, "--capture=sys"
    process = processes.start(program, *arguments, JAX_NUM_CPU_DEVICES=4)
    printed = "".join(process.communicate(timeout=600))
    assert process.returncode == 0, printed


@pytest.mark.exhaustive
def test_four_devices():
    _on_four_devices("bytes and Auto")


@pytest.mark.exhaustive
def test_four_devices_in_every_other_way():
    _on_four_devices("not (bytes and Auto)")
