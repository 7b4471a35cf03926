"""optax's losses beside optax, the linear head beside its logits, and bad calls."""

import functools
import inspect

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import dloss
import dloss.jax as J
from examples import jax_digits
from tests import contract, table
from tests.jax.front import pulled_back

R = np.random.default_rng(0)
X, T = table.logits(R, 3, 4, 5).astype("float32"), R.random((3, 4, 5), "float32")
LABELS, MASK = R.integers(4, size=(3, 4)), (R.random((3, 4, 5)) < 0.7)
np.put_along_axis(MASK, LABELS[..., None], True, -1)
BCE, SOFT, INTEGER, KL = NAMES = (
    "sigmoid_binary_cross_entropy", "softmax_cross_entropy",
    "softmax_cross_entropy_with_integer_labels", "kl_divergence",
)  # fmt: skip


def assert_agrees(ours, theirs, count, *arrays, share=1e-5):
    g = contract.upstream(jax.eval_shape(theirs, *arrays).shape, "float32")
    results = (jax.tree.leaves(jax.jit(pulled_back(f, count))(g, *arrays)) for f in (ours, theirs))
    for got, wanted in zip(*results, strict=True):
        np.testing.assert_allclose(got, wanted, 0, share * np.abs(wanted).max(), strict=True)


def defaults(function):
    return [(p.name, p.default) for p in inspect.signature(function).parameters.values()]


def test_signatures():
    for name in (*NAMES, "sigmoid_focal_loss"):
        assert defaults(getattr(J, name)) == defaults(getattr(optax.losses, name))
    for name in set(J.__all__) & set(dloss.__all__) - set(dir(optax.losses)):
        wanted = [("key" if n == "seed" else n, d) for n, d in defaults(getattr(dloss, name))]
        assert [p for p in defaults(getattr(J, name)) if p[0] != "dtype"] == wanted


@pytest.mark.parametrize(
    ("name", "second", "options"),
    [
        (BCE, T[0, :, :1], {}),
        (BCE, MASK, {}),
        (SOFT, T[0], dict(axis=1)),
        (SOFT, T, dict(axis=(2, 0))),
        (SOFT, T, dict(axis=None)),
        (SOFT, T, dict(where=MASK)),
        (INTEGER, LABELS, dict(where=MASK)),
        (INTEGER, LABELS, dict(where=LABELS > 0)),
        (INTEGER, np.array([14, 0, 7, 3]), dict(axis=(2, 0))),
        (INTEGER, np.tile(LABELS[0, :1], (4, 5)) % 3, dict(axis=0)),
        (KL, T, dict(axis=(0, 2), where=MASK)),
        (KL, T[0], dict(axis=None)),
    ],
)
def test_agrees_with_optax(name, second, options):
    ours, theirs = (functools.partial(getattr(m, name), **options) for m in (J, optax.losses))
    # optax's gradient of a label that `where` leaves out is NaN.
    both = second.dtype == "float32" and not (name == SOFT and "where" in options)
    with dloss.backend("cpu"):
        assert_agrees(ours, theirs, 1 + both, X, second)


def test_where_hides_anything():
    x, kept = jnp.array([[jnp.nan, jnp.inf], [0, 0]]), jnp.array([False, True])
    for loss, labels in (
        (getattr(J, INTEGER), jnp.array([-1, 0])),
        (getattr(J, SOFT), jnp.eye(2)[::-1]),
    ):
        value, (dx,) = pulled_back(functools.partial(loss, where=kept), 1)(
            jnp.full(2, 4.0), x, labels
        )
        np.testing.assert_allclose(value, [0, np.log(2)], 1e-6)
        np.testing.assert_allclose(dx, [[0, 0], [-2, 2]], 1e-6)


def test_half_precision_is_rounded_once():
    x = jnp.full((1, 4096), -6, "bfloat16")
    assert J.sigmoid_binary_cross_entropy(x, 0)[0, 0] == jnp.bfloat16(2.4756851e-3)
    divergence = J.kl_divergence(x, jnp.full_like(x, 2**-12))
    assert divergence.dtype == x.dtype and divergence == jnp.bfloat16(6 - 12 * np.log(2))


HEAD, BIAS, WEIGHTS = (R.random(shape, "float32") for shape in ((7, 5), 7, 7))
IGNORING = np.where(LABELS == 2, -100, LABELS)


@pytest.mark.parametrize(
    ("target", "options"),
    [
        (IGNORING, {}),
        (IGNORING, dict(reduction="none", label_smoothing=0.1, softcap=3.0, logit_scale=0.5)),
        (R.random((3, 4, 7), "float32"), dict(reduction="sum")),
    ],
)
def test_linear_cross_entropy(target, options):
    def ours(x, head, bias, weight, target):
        return J.linear_cross_entropy(
            x, head, target, linear_bias=bias, weight=weight, chunk_size=11, **options
        )

    def unfused(x, head, bias, weight, target, logit_scale=1, softcap=None, **options):
        y = logit_scale * (x @ head.T + bias)
        y, t = (a.swapaxes(1, 2) if a.ndim == 3 else a for a in (y, target))
        return J.cross_entropy(
            softcap * jnp.tanh(y / softcap) if softcap else y, t, weight, **options
        )

    count, theirs = 4 + (target.ndim == 3), functools.partial(unfused, **options)
    with dloss.backend("cpu"):
        # Under a mean, a class weight's gradient is a small difference of large losses.
        assert_agrees(ours, theirs, count, X, HEAD, BIAS, WEIGHTS, target, share=3e-5)


def test_linear_cross_entropy_with_padding_and_z_loss_has_a_hessian():
    def ours(x):
        return J.linear_cross_entropy(x, HEAD, LABELS[:, 0], z_loss=0.1, chunk_size=2)

    def unfused(x):
        losses = optax.softmax_cross_entropy_with_integer_labels(x @ HEAD.T, LABELS[:, 0])
        return jnp.mean(losses + 0.1 * jax.nn.logsumexp(x @ HEAD.T, -1) ** 2)

    assert_agrees(jax.hessian(ours), jax.hessian(unfused), 0, X[:, 0])


def test_a_saturated_softcap_keeps_its_slope():
    def loss(x):
        return J.linear_cross_entropy(x, jnp.eye(2, 1), jnp.ones(3, int), softcap=2.0)

    u = np.array([[0.5], [7], [-20]])
    true = 1 / (1 + np.exp(-2 * np.tanh(u))) / np.cosh(u) ** 2 / 3
    np.testing.assert_allclose(jax.jit(jax.grad(loss))(jnp.asarray(2 * u)), true, 1e-5)


def test_linear_cross_entropy_never_holds_the_logits():
    tokens, classes = 8192, 32768
    x, head = (jax.ShapeDtypeStruct((n, 16), "bfloat16") for n in (tokens, classes))
    step = jax.jit(jax.value_and_grad(J.linear_cross_entropy, (0, 1)))
    program = step.lower(x, head, jnp.zeros(tokens, int)).compile()
    assert program.memory_analysis().temp_size_in_bytes < tokens * classes
    assert {a.dtype.name for a in jax.tree.leaves(program.out_info)} == {"bfloat16"}


KEYS = jax.random.split(jax.random.key(0))


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: J.dropout(X), TypeError, "needs a key"),
        (lambda: J.dropout(X, key=KEYS), ValueError, "one key"),
        (lambda: J.dropout(X, inplace=True, key=KEYS[0]), ValueError, "inplace"),
        (lambda: J.hsigmoid_loss(X[0], LABELS[0], HEAD, sparse=True), ValueError, "sparse"),
        (lambda: getattr(J, INTEGER)(X, LABELS - 100), IndexError, "out of bounds"),
        (lambda: getattr(J, INTEGER)(X, LABELS + 2**32, where=MASK), IndexError, "out of bounds"),
        (lambda: getattr(J, INTEGER)(X, LABELS.T), ValueError, "labels has shape"),
        (lambda: getattr(J, INTEGER)(X, T), TypeError, "labels has dtype"),
        (lambda: getattr(J, SOFT)(X, T, axis=3), ValueError, "axis"),
        (lambda: getattr(J, BCE)(LABELS, LABELS), TypeError, "logits has dtype"),
        (lambda: J.linear_cross_entropy(X, HEAD, LABELS + 7), IndexError, "out of bounds"),
        (lambda: J.linear_cross_entropy(X, HEAD.T, LABELS), ValueError, "linear_weight"),
        (lambda: J.linear_cross_entropy(X, HEAD, LABELS, chunk_size=0), ValueError, "chunk_size"),
        (lambda: dloss.backend("triton")(J.kl_div)(X, T), RuntimeError, "triton"),
    ],
)
def test_bad_calls_raise(call, error, words):
    with pytest.raises(error, match=words):
        call()


def test_the_example_learns_digits():
    assert jax_digits.train(epochs=8) > 0.9


@pytest.mark.parametrize("numbers", [{}, {"alpha": 0.3, "gamma": 0.5}])
def test_focal_loss_is_that_of_optax(numbers):
    x, y = jnp.linspace(-3, 3, 6).reshape(2, 3), jnp.array([0, 0.25, 1])
    ours, theirs = (
        jax.vjp(lambda x, module=module: module.sigmoid_focal_loss(x, y, **numbers), x)
        for module in (J, optax)
    )
    np.testing.assert_allclose(ours[0], theirs[0], rtol=1e-5)
    np.testing.assert_allclose(ours[1](x + 5), theirs[1](x + 5), rtol=1e-4)
