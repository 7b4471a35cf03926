import jax
import jax.numpy as jnp
import numpy as np
import pytest

import dloss
import dloss.jax as J
from dloss.jax import kernels
from tests import processes, table

R = np.random.default_rng(0)
X, V = (table.logits(R, 3, 4, 5).astype("float32") for _ in range(2))
X[0, 0, :2] = 0
T, LABELS = R.dirichlet(np.ones(5), (3, 4)).astype("float32"), R.integers(5, size=(3, 4))
WEIGHT = table.logits(R, 4, 5).astype("float32")


def plain_hsigmoid(x, labels):
    nodes, bits = map(jnp.asarray, dloss.Tree.complete(5).paths())
    z = jnp.einsum("nld,nd->nl", jnp.asarray(WEIGHT)[nodes[labels]], x)
    return jnp.sum(jax.nn.softplus(z) - bits[labels] * z, where=nodes[labels] >= 0) / len(x)


def plain_cross_entropy(x, labels):
    return -(jax.nn.log_softmax(x) * jax.nn.one_hot(labels, 5)).sum(-1)


# Ours, the same in JAX's own operations, and the second argument.
PAIRS = {
    "BCE": (
        J.binary_cross_entropy_with_logits, lambda x, t: (jax.nn.softplus(x) - t * x).mean(), T
    ),
    "by row": (J.softmax_cross_entropy_with_integer_labels, plain_cross_entropy, LABELS),
    "KL by row": (J.kl_divergence, lambda x, t: (t * (jnp.log(t) - x)).sum(-1), T),
    "hsigmoid": (lambda x, labels: J.hsigmoid_loss(x, labels, WEIGHT), plain_hsigmoid, LABELS),
    "dropout": (
        lambda x, _: J.dropout(x, key=jax.random.key(7)),
        lambda x, _: x * dloss.dropout(np.ones((4, 5), "float32"), seed=7),
        T,
    ),
}  # fmt: skip


def scanned(f, x, t):
    return jax.lax.scan(lambda total, xt: (total + f(*xt), None), 0.0, (x, t))[0]


def vmap_of_grad(f, x, t):
    return jax.vmap(jax.value_and_grad(f), (1, None))(x.swapaxes(0, 1), t[0])


def grad_of_vmap(f, x, t):
    return jax.grad(lambda x: jax.vmap(f, (None, 0))(x, t) @ V[:, 0, 0])(x[0])


TRANSFORMATIONS = {
    "vmap of grad": vmap_of_grad,
    "grad of vmap": grad_of_vmap,
    "jvp": lambda f, x, t: jax.jvp(lambda x: f(x, t[0]), [x[0]], [V[0]]),
    "hessian": lambda f, x, t: jax.hessian(f)(x[0], t[0]),
    "scan of checkpoint": lambda f, x, t: jax.grad(scanned, 1)(jax.checkpoint(f), x, t),
}  # fmt: skip


def assert_transforms(transformation, name):
    def result(loss):
        return jax.jit(transformation, static_argnums=0)(
            lambda *a: (loss(*a) ** 2).sum(), X, second
        )

    ours, theirs, second = PAIRS[name]
    for got, wanted in zip(*(jax.tree.leaves(result(f)) for f in (ours, theirs)), strict=True):
        np.testing.assert_allclose(got, wanted, 0, 2e-5 * np.abs(wanted).max(), strict=True)


@pytest.mark.parametrize("name", PAIRS)
@pytest.mark.parametrize("transformation", TRANSFORMATIONS)
def test_with_kernels(transformation, name):
    with dloss.backend("cpu"):
        assert_transforms(TRANSFORMATIONS[transformation], name)


@pytest.mark.parametrize("transformation", ["vmap of grad", "grad of vmap"])
def test_with_the_formula(transformation):
    with dloss.backend("formula"):
        assert_transforms(TRANSFORMATIONS[transformation], "BCE")


def test_mixed_second_derivative_in_reverse_mode():
    with dloss.backend("cpu"):
        slope = jax.grad(lambda x, t: J.kl_div(x, t, "sum"))
        mixed = jax.grad(lambda t: slope(jnp.zeros(2), t) @ jnp.array([2.0, -3]))(
            jnp.array([0, 0.5])
        )
    assert mixed.tolist() == [-2, 3]


def calls(function, *shape):
    text = jax.jit(function).lower(jnp.zeros(shape)).as_text()
    return {how for how in ("@dloss_", "callback") if how in text}


def test_only_large_arrays_call_into_python():
    by_row = jax.grad(lambda x: J.softmax_cross_entropy(x, x).sum())
    assert calls(by_row, 4, 10) == calls(jax.vmap(by_row), 10000, 10) == {"@dloss_"}
    assert calls(by_row, 1024, 1000) == {"callback"}


def test_a_small_pass_that_needs_python_takes_the_formula():
    def by_weight(x):
        return jax.grad(lambda w: J.cross_entropy(x, x, w))(x[0])

    assert "callback" not in calls(by_weight, 4, 5) and "callback" in calls(by_weight, 4000, 5)
    with dloss.backend("cpu"):
        wanted = by_weight(T[0])
    np.testing.assert_allclose(by_weight(T[0]), wanted, 1e-5)


def test_past_the_last_handler_kernels_are_called_from_python(monkeypatch):
    monkeypatch.setattr(kernels, "_MOST_HANDLERS", 0)
    gradient = jax.grad(lambda x: J.binary_cross_entropy_with_logits(x, x * 0, None, "sum"))
    with dloss.backend("cpu"):
        assert calls(gradient, 3, 2, 17) == {"callback"}
        assert (gradient(jnp.zeros((3, 2, 17))) == 0.5).all()


def test_a_refused_interface_version_is_said_once_and_changes_no_result(monkeypatch, caplog):
    def gradient(x):
        return jax.grad(J.cross_entropy)(x, jnp.arange(len(x)))

    monkeypatch.setattr(kernels, "_VERSION", (0, 0))  # older than any that XLA takes
    monkeypatch.setattr(kernels, "_refused", False)
    for backend, shape in ("auto", (2, 19)), ("auto", (3, 2003)), ("cpu", (2, 23)):
        wanted = (1 / shape[1] - np.eye(*shape)) / shape[0]
        with dloss.backend(backend):
            assert calls(gradient, *shape) == {"callback"}
            np.testing.assert_allclose(jax.jit(gradient)(jnp.zeros(shape)), wanted, 1e-5)
    assert caplog.text.count("more slowly with this jaxlib") == 1


def test_vmap_loops_over_kernels_only_for_large_slices():
    whole = jax.vmap(jax.grad(lambda x: J.cross_entropy(x, x)))
    assert calls(whole, 3, 2000) == {"@dloss_"} and not calls(whole, 2000, 3)
    x = table.logits(R, 3, 2000).astype("float32")
    for slices in x, x.T:
        with dloss.backend("formula"):
            wanted = jax.vmap(jax.grad(lambda x: J.cross_entropy(x, x)))(slices)
        np.testing.assert_allclose(whole(slices), wanted, 0, 2e-5 * abs(wanted).max())


def test_dropout_with_a_key_for_each_row_takes_kernels():
    rows = jax.vmap(lambda x, n: J.dropout(x, 0.25, key=jax.random.key(n)))
    assert calls(jax.grad(lambda x: rows(x, jnp.arange(3)).sum()), 3, 8) == {"@dloss_"}
    wanted = [dloss.dropout(x, 0.25, seed=n) for n, x in enumerate(X)]
    np.testing.assert_array_equal(rows(X, jnp.arange(3)), wanted)


@pytest.mark.exhaustive
def test_the_persistent_cache_keeps_a_program_with_native_kernels(tmp_path):
    program = """
        import jax, dloss.jax as J
        hits = []
        jax.monitoring.register_event_listener(lambda event, **_: hits.append("hits" in event))
        x, labels = jax.numpy.array([[20.0, 0, 0]]), jax.numpy.array([0])
        step = jax.jit(jax.grad(J.cross_entropy)).lower(x, labels)
        hits.clear()
        print(f"{step.compile()(x, labels).tolist()[0][0]:.3g}", any(hits))
    """
    settings = dict(
        JAX_COMPILATION_CACHE_DIR=tmp_path, JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS=0
    )
    printed = [processes.run(program, **settings) for _ in range(2)]
    assert printed == ["-4.12e-09 False\n", "-4.12e-09 True\n"]


def test_export_takes_the_formula():
    x = jnp.zeros((256, 1000))
    for shape in x.shape, jax.export.symbolic_shape("n, 1000"):
        function = jax.jit(
            jax.grad(lambda x: J.binary_cross_entropy_with_logits(x, x, None, "sum"))
        )
        exported = jax.export.export(function)(jax.ShapeDtypeStruct(shape, x.dtype))
        assert (exported.call(x) == 0.5).all()


def test_dropout_keeps_no_array_for_backward():
    _, pullback = jax.vjp(lambda x: J.dropout(x, key=jax.random.PRNGKey(1)), jnp.ones(1000))
    assert sum(a.nbytes for a in jax.tree.leaves(pullback)) < 100


def test_strict_settings():
    def loss(x):
        head = J.linear_cross_entropy(
            x, WEIGHT, LABELS[0] % 4, linear_bias=WEIGHT[:, 0], z_loss=0.1
        )
        return head + J.kl_divergence(x, T[0, 0], where=T[0, 1] > 0.1).sum()

    with jax.numpy_rank_promotion("raise"), jax.checking_leaks():
        assert jax.eval_shape(jax.grad(loss), X[0]).shape == X[0].shape


@pytest.mark.exhaustive
def test_sharded_arrays():
    printed = processes.run("from tests.jax import sharded; sharded.main()", JAX_NUM_CPU_DEVICES=4)
    assert printed.split() == ["Auto", "Explicit", "shard_map", "in_shardings", "refused"]
