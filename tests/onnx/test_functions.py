"""What `functions` does beyond the shared table: sizes, seeds, long sums and bad arguments."""

import numpy as np
import pytest
from onnx import TensorProto, helper

import dloss
from dloss.onnx import functions
from tests import contract, table
from tests.onnx.front import both_passes, front, info, session

BCE = "binary_cross_entropy_with_logits"
X, LABELS = np.zeros((4, 3), "f"), np.zeros(4, np.int64)


def runner(operator, arrays, upstream, wrt="input", threads=1, **options):
    """One session for both passes, built from examples and then run on any arrays."""
    made = functions(operator, **arrays, **options, opset=18, wrt=wrt)
    running = session(both_passes(made, arrays, upstream, 18), threads)
    return lambda g=upstream, **new: running.run(None, arrays | new | {"output_grad": g})


@pytest.mark.parametrize(
    ("operator", "options", "sizes"),
    [
        (BCE, {}, [dict(weight=(4, 3)), dict(weight=(1, 3)), dict(weight=(4, 1))]),
        (BCE, {}, [{}, dict(input=(1, 9), target=(1, 9))]),
        ("cross_entropy", dict(label_smoothing=0.1), [{}, dict(input=(1, 9), target=(1, 9))]),
        ("kl_div", dict(reduction="batchmean"), [{}, dict(input=(1, 3)), dict(target=(1, 1))]),
    ],
)
def test_one_body_serves_every_size(operator, options, sizes):
    r, g, run = np.random.default_rng(0), np.array(-3.0), None
    for shapes in sizes:
        arrays = {k: r.random(s) for k, s in (dict(input=(4, 3), target=(4, 3)) | shapes).items()}
        run = run or runner(operator, arrays, g, list(arrays), **options)
        g, value, gradients = contract.expected(operator, arrays | options, "float64")
        trues = [value, *map(gradients.get, arrays)]
        for got, true in zip(run(g, **arrays), trues, strict=True):
            contract.assert_true(got, true, "float64", str(shapes))


LAYER = dict(input=X, target=LABELS, weight=X, bias=X[:, 0])


@pytest.mark.parametrize(
    ("operator", "arrays", "name", "shape"),
    [
        (BCE, dict(input=X, target=X), "target", (1, 3)),
        (BCE, dict(input=X, target=X, pos_weight=X[0]), "pos_weight", (2,)),
        (BCE, dict(input=X, target=X), "g", (4, 1)),
        ("cross_entropy", dict(input=X, target=LABELS), "target", (1,)),
        ("cross_entropy", dict(input=X, target=X), "target", (4, 1)),
        ("nll_loss", dict(input=X, target=LABELS, weight=X[0]), "weight", (5,)),
        ("hsigmoid_loss", LAYER, "weight", (4, 1)),
        ("hsigmoid_loss", LAYER, "bias", (9,)),
        ("hsigmoid_loss", LAYER | dict(bias=None), "weight", (3, 3)),
        ("hsigmoid_loss", LAYER | dict(bias=None), "weight", (5, 3)),  # another default tree
    ],
)
def test_wrong_size_fails_when_the_model_runs(operator, arrays, name, shape):
    arrays = {key: a for key, a in arrays.items() if a is not None}
    g = X if operator == BCE else X[:, 0]
    run = runner(operator, arrays, g, reduction="none")
    with pytest.raises(Exception, match=f"{'output_grad' if name == 'g' else name} must have"):
        run(**{name: np.zeros(shape, arrays.get(name, g).dtype)})


def test_seed_is_an_input_unless_it_is_given():
    x, g = np.random.default_rng(0).standard_normal((2, 5, 37))
    made = functions(dloss.dropout, x, p=0.4, opset=18)
    assert made.backward.input == ["output_grad", "input", "seed"]
    running = session(both_passes(made, dict(input=x, seed=np.array(0)), g, 18))
    for seed in 0, 7, 2**40 + 3, -5, -(2**63):
        got = running.run(None, dict(input=x, seed=np.array(seed), output_grad=g))
        np.testing.assert_allclose(got, [dloss.dropout(a, 0.4, seed=seed) for a in (x, g)], 1e-15)


@pytest.mark.parametrize(("dtype", "bound"), [("float32", 2e-7), ("float64", 1e-15)])
def test_error_of_a_sum_does_not_grow(dtype, bound):
    n, one = 300_000, np.ones((), dtype)
    x, labels = np.full((n, 1), -0.1, dtype), np.zeros(n, np.int64)
    mean, _ = front("nll_loss", dict(input=x, target=labels), one, ["input"])
    np.testing.assert_allclose(mean, -x[0, 0], bound)
    layer = dict(input=x, target=labels, weight=np.zeros((1, 1), dtype))
    np.testing.assert_allclose(
        front("hsigmoid_loss", layer, one, ["weight"])[1][0], x[0, 0] / 2, bound
    )


def test_same_bits_at_any_thread_count():
    r, g = np.random.default_rng(0), np.array(-3, "f")
    layer = table.layer(r, 3000, 16, 7)
    layer = {k: a.astype("f") for k, a in layer.items()} | dict(target=table.labels(r, 8, 3000))
    scores = {key: layer[key] for key in ("input", "target")}
    for operator, arrays, wrt in (
        ("hsigmoid_loss", layer, "weight"),
        ("cross_entropy", scores, "input"),
    ):
        one, three = (runner(operator, arrays, g, wrt, threads)() for threads in (1, 3))
        assert [a.tobytes() for a in one] == [a.tobytes() for a in three]


def test_mixed_dtypes():
    r = np.random.default_rng(0)
    x, y, w = table.logits(r, 4, 3).astype("e"), r.random((4, 3)) < 0.5, r.random(3).astype("f")
    arguments = dict(input=x, target=y, weight=w)
    g, value, gradients = contract.expected(BCE, arguments, "float16")
    got, (dx, dw) = front(BCE, arguments, g, ["input", "weight"])
    contract.assert_true(got, value, "float16", "value")
    contract.assert_true(dx, gradients["input"], "float16", "dx")
    contract.assert_true(dw, gradients["weight"], "float32", "dw")


def test_name_follows_the_body():
    def names(x=X, opset=17, **options):
        made = functions("cross_entropy", x, LABELS[: len(x)], opset=opset, **options)
        assert {f.domain for f in made} == {"dloss"}
        return {f.name for f in made}

    assert names() == names(X[:2]) and len(names()) == 2
    for other in names(opset=18), names(X.astype("d")), names(ignore_index=0):
        assert other.isdisjoint(names())


RANKLESS = helper.make_tensor_value_info("x", TensorProto.FLOAT, None)


@pytest.mark.parametrize(
    ("arguments", "options", "error", "message"),
    [
        (("softmax", X), {}, ValueError, "operator must be one of"),
        (("kl_div", X, [1.0]), {}, TypeError, "target must be an onnx.ValueInfoProto"),
        (("kl_div", RANKLESS, X), {}, ValueError, "input needs an element type and a rank"),
        (("kl_div", X, X), dict(opset=12), ValueError, "opset must be between 13"),
        (("kl_div", X, X), dict(reduction="max"), ValueError, "reduction must be one of"),
        (("kl_div", X, X), dict(smooth=1), TypeError, "smooth"),
        (("nll_loss", X, LABELS[:3]), {}, ValueError, r"target has shape \(3,\)"),
        (("nll_loss", X, info("y", "q", 2)), {}, ValueError, r"target has shape \(\?, \?\)"),
        (("nll_loss", X, LABELS), dict(wrt="target"), ValueError, "wrt must name"),
        (("nll_loss", X, LABELS), dict(wrt=["input"] * 2), ValueError, "wrt must name"),
        (("dropout", X), dict(opset=17), ValueError, "needs opset 18"),
        (("dropout", X), dict(opset=13), ValueError, "needs opset 18"),
        (("dropout", X), dict(inplace=True), ValueError, "cannot change its input"),
        (("hsigmoid_loss", X, LABELS, X), dict(opset=13, wrt="weight"), ValueError, "opset 16"),
        (("hsigmoid_loss", X, LABELS, info("w", "f", 2)), {}, ValueError, "number of rows"),
    ],
)
def test_bad_arguments(arguments, options, error, message):
    with pytest.raises(error, match=message):
        functions(*arguments, **dict(opset=18) | options)
