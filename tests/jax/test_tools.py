"""Every function under `jax.export` with symbolic sizes, and under the debugging flags."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import export
from jax.experimental import checkify

import dloss
import dloss.jax as J


@dloss.pointwise
def poisson(xp, x, y, *, scale=2.0):
    return scale * xp.exp(x) - x * y


def ctc(logits, labels):
    return J.ctc_loss(logits, jnp.zeros(logits.shape[:2]), labels, jnp.zeros(labels.shape, bool))


def paths(x, weight, table):
    return J.hsigmoid_loss(x, None, weight, path_table=table, path_code=table > 1)


def options(function, **given):
    return lambda *arrays: function(*arrays, **given)


# Each array's axes. Capitals are those of labels.
CALLS = {
    "binary_cross_entropy_with_logits": ("bc bc c", {}),
    "cross_entropy": ("bct BT c", dict(label_smoothing=0.1)),
    "ctc_loss": ("btc BS", ctc),
    "ctc_loss with no path": ("bsc BT", ctc),
    "distillation_loss": ("btc btc", dict(divergence="jensen_shannon", temperature=2.0)),
    "dropout": ("bc", dict(key=jax.random.key(0), axis=1)),
    "hsigmoid_loss": ("bd B cd", dict(clip=5.0)),
    "hsigmoid_loss of paths": ("bd cd BS", paths),
    "kl_div": ("bc bc", dict(reduction="batchmean")),
    "kl_divergence": ("bc bc", {}),
    "linear_binary_cross_entropy": ("bd cd BS", {}),
    "linear_cross_entropy": ("btd cd BT", dict(label_smoothing=0.1, softcap=3.0)),
    "linear_distillation_loss": ("bd cd bs cs", {}),
    "linear_log_probs": ("bd cd B", lambda *arrays: sum(J.linear_log_probs(*arrays)[:3])),
    "linear_map": ("btd cd", lambda x, w: J.linear_map(lambda z: z.max(1), x, w)),
    "nll_loss": ("bc B c", {}),
    "pointwise": ("bc bc", poisson),
    "sigmoid_binary_cross_entropy": ("bc BC", {}),
    "sigmoid_focal_loss": ("bc bc", dict(alpha=0.3, gamma=1.5)),
    "softmax_cross_entropy": ("btc btc", dict(axis=1)),
    "softmax_cross_entropy_with_integer_labels": ("btc BT", {}),
}
SIZES = {"v": 2, "b": 3, "t": 6, "c": 5, "s": 2, "d": 4}
QUICK = "ctc_loss", "hsigmoid_loss", "linear_cross_entropy", "sigmoid_focal_loss"
every_call = pytest.mark.parametrize(
    "name", [pytest.param(n, marks=() if n in QUICK else pytest.mark.exhaustive) for n in CALLS]
)


def step(name):
    """The value, and the first array's gradient."""
    how = CALLS[name][1]
    function = how if callable(how) else options(getattr(J, name), **how)

    def both(x, *rest):
        value, pullback = jax.vjp(lambda x: function(x, *rest), x)
        g = jnp.cos(2 + jnp.arange(value.size, dtype=float)).reshape(value.shape)
        return value, *pullback(g.astype(value.dtype))

    return both


def drawn(name, dtype="float32", first=""):
    r, arrays = np.random.default_rng(0), []
    for axes in CALLS[name][0].split():
        shape = [SIZES[k] for k in first + axes.lower()]
        labels = axes.isupper()
        arrays.append(jnp.asarray(r.integers(1, 4, shape) if labels else r.random(shape)))
        arrays[-1] = arrays[-1] if labels else arrays[-1].astype(dtype)
    return arrays


def assert_same(found, wanted, name, share):
    assert wanted[1].any() or "no path" in name
    for a, b in zip(found, wanted, strict=True):
        np.testing.assert_allclose(np.float32(a), np.float32(b), 0, share * float(abs(b).max()))


def test_no_function_is_left_out():
    assert set(J.__all__) - set(CALLS) == {"LogProbs"}


@every_call
def test_export_with_every_size_symbolic(name):
    """Under `vmap`, whose size is symbolic too."""
    function, arrays = jax.jit(jax.vmap(step(name))), drawn(name, first="v")
    scope = export.SymbolicScope()
    shapes = (
        export.symbolic_shape(",".join("v" + s.lower()), scope=scope)
        for s in CALLS[name][0].split()
    )
    types = [jax.ShapeDtypeStruct(s, a.dtype) for s, a in zip(shapes, arrays, strict=True)]
    exported = export.deserialize(export.export(function)(*types).serialize())
    assert_same(exported.call(*arrays), function(*arrays), name, 1e-5)


def test_an_exported_tree_of_any_size_gives_nan_for_a_bad_label():
    x, labels = jnp.ones((4, 2)), jnp.array([5, 6, -1, -100])
    weight = jax.ShapeDtypeStruct(export.symbolic_shape("n, 2"), "float32")
    function = jax.jit(options(J.hsigmoid_loss, reduction="none"))
    found = export.export(function)(x, labels, weight).call(x, labels, jnp.zeros((5, 2)))
    np.testing.assert_allclose(found, [3 * np.log(2), np.nan, np.nan, 0], 1e-6)


@pytest.mark.exhaustive
@every_call
def test_the_debugging_flags_change_nothing(name):
    function, arrays = step(name), drawn(name, "bfloat16")
    with contextlib.ExitStack() as flags:
        for flag in jax.debug_nans, jax.debug_infs, jax.disable_jit, jax.enable_checks:
            flags.enter_context(flag(True))
        flags.enter_context(jax.checking_leaks())
        flags.enter_context(jax.numpy_rank_promotion("raise"))
        flags.enter_context(jax.numpy_dtype_promotion("strict"))
        found = function(*arrays)
    error, wanted = jax.jit(checkify.checkify(function, checkify.all_checks))(*arrays)
    error.throw()
    assert_same(found, wanted, name, 1e-2)


@pytest.mark.parametrize("name", ["cross_entropy", "linear_cross_entropy", "linear_map"])
def test_debug_nans_finds_a_real_nan(name):
    x, *rest = drawn(name)
    x = x.at[0].set(jnp.nan)
    with jax.debug_nans(), pytest.raises(FloatingPointError):
        step(name)(x, *rest)
