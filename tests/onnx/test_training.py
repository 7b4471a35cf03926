"""The bodies of ONNX Runtime's training operators, against the truth in mpmath."""

import itertools
import warnings

import numpy as np
import onnx
import pytest
from numpy import array, inf, nan
from onnx import helper
from onnx.backend.test.loader import load_model_tests

from dloss.onnx import expand
from tests import contract, table, truth
from tests.onnx.front import NEWEST, info, infos, model_of, on_reference, on_runtime
from tests.truth import mp

FLOATS = ("float16", "float32", "float64")
GRAD, INTERNAL = "SoftmaxCrossEntropyLossGrad", "SoftmaxCrossEntropyLossInternal"
NLL = "NegativeLogLikelihoodLossInternal"
on_both = pytest.mark.parametrize("runtime", [on_runtime, on_reference])


def run(operator, inputs, outputs, runtime=on_runtime, opset=17, **attributes):
    """Expand and run one node. An input may be None, and an output is a dtype and a rank."""
    names = ["" if a is None else f"in{i}" for i, a in enumerate(inputs)]
    feeds = {name: np.asarray(a) for name, a in zip(names, inputs, strict=True) if name}
    results = [info(f"out{i}", *kind) for i, kind in enumerate(outputs)]
    node = helper.make_node(
        operator, names, [r.name for r in results], domain="com.microsoft", **attributes
    )
    return runtime(expand(model_of([node], infos(feeds), results, opset)), feeds)


def true_gradient(g, log_p, labels, weight, ignore_index, reduction, bias=None):
    """dY·a·(exp(log_prob) − onehot) + bias"""
    kept = labels != ignore_index
    a = truth.exact(np.where(kept, 1 if weight is None else weight[labels * kept], 0))
    a = a / a.sum() if reduction == "mean" and a.sum() else a
    hot = np.moveaxis(labels[..., None] == np.arange(log_p.shape[1]), -1, 1)
    log_p = truth.exact(np.where(kept[:, None], log_p, 0))
    derivative = np.where(hot, truth.expm1(log_p), truth.exp(log_p))
    extra = [] if bias is None else [truth.exact(bias)]
    return truth.terms(derivative * (truth.exact(g) * a)[:, None], *extra)


def _combinations():
    """Each dtype with each reduction, weighting and rank, while the other choices go round."""
    opsets, label_types = itertools.cycle(range(13, NEWEST + 1)), itertools.cycle("iiqiq")
    for dtype, reduction, weighted, trailing in itertools.product(
        FLOATS, ("none", "sum", "mean"), (False, True), ((), (3,), (2, 1, 2))
    ):
        yield dtype, reduction, weighted, trailing, next(opsets), np.dtype(next(label_types)).name


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("dtype", "reduction", "weighted", "trailing", "opset", "label_type"),
    [*_combinations()],
    ids=str,
)
def test_losses_and_gradients(dtype, reduction, weighted, trailing, opset, label_type):
    r, ignored = np.random.default_rng(opset), 2 if opset % 2 else -100
    x = table.logits(r, 4, 5, *trailing).astype(dtype)
    labels = table.labels(r, 5, 4, *trailing, ignored=ignored).astype(label_type)
    labels[1], labels[2] = ignored, 4
    w = table.weights(r, 5).astype(dtype) if weighted else None
    arguments = dict(input=x, target=labels, weight=w, ignore_index=ignored, reduction=reduction)
    g, loss, gradients = contract.expected("cross_entropy", arguments, dtype)
    like_x, like_loss, index = (dtype, x.ndim), (dtype, g.ndim), np.int64(ignored)
    for runtime in on_runtime, on_reference:
        how = dict(runtime=runtime, opset=opset, reduction=reduction)
        value, log_p = run(INTERNAL, [x, labels, w, index], [like_loss, like_x], **how)
        contract.assert_true(value, loss, dtype, "loss")

        (nll,) = run(NLL + "2" * weighted, [x, labels, w, index], [like_loss], **how)
        contract.assert_true(nll, contract.expected("nll_loss", arguments, dtype)[1], dtype, "nll")

        given = g, log_p, labels, w
        (dx,) = run(GRAD, given, [like_x], ignore_index=ignored, **how)
        contract.assert_true(dx, true_gradient(*given, ignored, reduction), dtype, "dx")
        if dtype != "float16":  # There, log_prob has been rounded.
            contract.assert_true(dx, gradients["input"], dtype, "dx from the logits")

        bias = table.logits(r, *x.shape).astype(dtype)
        (dx,) = run(INTERNAL + "Grad", [*given, index, bias], [like_x], **how)
        contract.assert_true(dx, true_gradient(*given, ignored, reduction, bias), dtype, "biased")


@on_both
@pytest.mark.parametrize(("dtype", "result"), [*itertools.permutations(FLOATS, 2)])
def test_output_type_computes_in_the_wider_type(runtime, dtype, result):
    r, element = np.random.default_rng(0), helper.np_dtype_to_tensor_dtype(np.dtype(result))
    x, labels, g = table.logits(r, 3, 5).astype(dtype), array([0, 4, 1]), array(-7.5, dtype)
    how = dict(runtime=runtime, output_type=element)
    loss, log_p = run(INTERNAL, [x, labels], [(result, 0), (result, 2)], **how)
    true = contract.expected("cross_entropy", dict(input=x, target=labels), result)[1]
    contract.assert_true(loss, true, result, "loss")
    log_p, bias = log_p.astype(dtype), table.logits(r, 3, 5).astype(result)
    (dx,) = run(INTERNAL + "Grad", [g, log_p, labels, None, None, bias], [(result, 2)], **how)
    contract.assert_true(dx, true_gradient(g, log_p, labels, None, -1, "mean", bias), result, "dx")


@on_both
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("operator", [GRAD, INTERNAL + "Grad"])
@pytest.mark.parametrize("labels", [[-1, 1, -1, -1], [-1] * 4], ids=["some", "all"])
def test_label_minus_1_is_ignored_whatever_its_row_holds(runtime, dtype, operator, labels):
    log_p = array([[nan, 0, 1], [-inf, -1e-3, -7], [inf, inf, -inf], [6e4, 0, 0]], dtype)
    given = array(-3, dtype), log_p, array(labels), array([1, 2, 3], dtype)
    (dx,) = run(operator, given, [(dtype, 2)], runtime)
    contract.assert_true(dx, true_gradient(*given, -1, "mean"), dtype, "dx")


@on_both
@pytest.mark.parametrize("padding", [0, nan])
def test_loss_scaling_lifts_a_probability_that_underflows(runtime, padding):
    given = np.float32(2**30), array([[0, -100, -107], [padding] * 3], "f"), array([0, -1]), None
    (dx,) = run(GRAD, given, [("f", 2)], runtime)
    contract.assert_true(dx, true_gradient(*given, -1, "mean"), "float32", "dx")


@on_both
@pytest.mark.parametrize("label", [3, -2, 2**40])
def test_label_out_of_range_gives_nan_in_its_row(runtime, label):
    x, labels, g = np.full((2, 3), -1.0), array([label, 0]), array([2.0, 3])
    how = dict(runtime=runtime, reduction="none")
    for operator in INTERNAL, NLL:
        assert np.isnan(run(operator, [x, labels], [("d", 1)], **how)[0]).tolist() == [True, False]
    (dx,) = run(GRAD, [g, x, labels], [("d", 2)], **how)
    assert np.isnan(dx).tolist() == [[True] * 3, [False] * 3]


@pytest.mark.parametrize(
    ("shapes", "complaint"),
    [
        ((1, 1, 3), "target must have one label for each row"),
        ((1, 2, 3), "dY must have the shape of the labels"),
        ((2, 2, 4), "weight must have one value for each class"),
    ],
)
def test_wrong_shape_fails_instead_of_broadcasting(shapes, complaint):
    g, labels, w = np.ones(shapes[0]), np.zeros(shapes[1], np.int64), np.ones(shapes[2])
    with pytest.raises(Exception, match=complaint):
        run(GRAD, [g, np.zeros((2, 3)), labels, w], [("d", 2)], reduction="none")


@on_both
def test_empty_batch(runtime):
    x, labels = np.zeros((0, 3), "f"), np.zeros(0, np.int64)
    loss, log_p = run(INTERNAL, [x, labels], [("f", 0), ("f", 2)], runtime)
    assert np.isnan(loss)
    assert run(GRAD, [np.float32(1), log_p, labels], [("f", 2)], runtime)[0].shape == (0, 3)


@on_both
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(
    ("ratio", "training", "factor"),
    [
        (np.float32(0.25), True, 4 / mp.mpf(3)),
        (array([0.75], np.float16), [True], 4),
        (np.float64(0), True, 1),
        (None, True, 2),
        (np.float32(0.25), False, None),  # 1.19.2 scales here, though the forward does not.
        (np.float32(0.25), None, None),
        (None, None, None),
    ],
)
def test_dropout_grad(runtime, dtype, ratio, training, factor):
    dy, mask = array([[1.7, inf], [-3, 0.1]], dtype), array([[True, False], [True, True]])
    (dx,) = run("DropoutGrad", [dy, mask, ratio, training], [(dtype, 2)], runtime, 13, seed=3)
    true = truth.terms(truth.exact(dy))
    contract.assert_true(dx, true.by(factor).where(mask) if factor else true, dtype, "dx")


def _gelu_derivative(x):
    if mp.isinf(x):
        return [mp.mpf(x > 0)] * 2
    return mp.ncdf(x) + x * mp.npdf(x), mp.ncdf(x) + abs(x) * mp.npdf(x)


_X = [-inf, -50, -12, -8.9, -8.8, -3, -0.75, -1e-3, 0, 1e-9, 0.3, 1, 2.5, 9, 6e4, inf]
ACTIVATIONS = {
    "ReluGrad": (_X, lambda x: [mp.mpf(x > 0)] * 2),
    "SigmoidGrad": ([0, 1e-4, 0.3, 0.999, 1], lambda y: [y * (1 - y)] * 2),
    "TanhGrad": ([-1, -0.9999, -0.3, 0, 0.6, 1], lambda y: [1 - y * y] * 2),
    "GeluGrad": (_X, _gelu_derivative),
}


@on_both
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("operator", ACTIVATIONS)
def test_activation(runtime, dtype, operator):
    x, derivative = array(ACTIVATIONS[operator][0], dtype), ACTIVATIONS[operator][1]
    g = contract.upstream(x.shape, dtype)
    value, scale = array([*map(derivative, truth.exact(x))]).T
    if operator == "GeluGrad" and dtype != "float64":  # 1 + Erf subtracts.
        scale = scale + 0.02
    (dx,) = run(operator, [g, x], [(dtype, 1)], runtime, 13)
    contract.assert_true(dx, truth.Truth(value, scale).by(truth.exact(g)), dtype, "dx")


@on_both
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("scale", [np.int64(100_000), array([0.3], "f"), np.int32(-3)], ids=str)
@pytest.mark.parametrize("down", [0, 1])
def test_scale(runtime, dtype, scale, down):
    x, factor = array(0.37, dtype), mp.mpf(scale.item())
    (y,) = run("Scale", [x, scale], [(dtype, 0)], runtime, scale_down=down)
    true = truth.terms(truth.exact(x)).by(1 / factor if down else factor)
    contract.assert_true(y, true, dtype, "output")


@pytest.fixture(scope="module")
def onnx_cases():
    with warnings.catch_warnings(action="ignore"):
        cases = load_model_tests(kind="node")
    ours = [case for case in cases if case.name.startswith(("test_sce", "test_nllloss"))]
    return [case for case in ours if "_expanded" not in case.name]


@pytest.mark.exhaustive
@on_both
@pytest.mark.parametrize("as_internal", [False, True])
def test_onnx_node_cases(onnx_cases, runtime, as_internal):
    assert len(onnx_cases) >= 52
    for case in onnx_cases:
        model = onnx.ModelProto()
        model.CopyFrom(case.model)
        if as_internal:
            model.graph.node[0].op_type += "Internal"
            model.graph.node[0].domain = "com.microsoft"
            model.opset_import.add(domain="com.microsoft", version=1)
        model = expand(model)
        assert [node.domain for node in model.graph.node] == ["dloss"]
        ((inputs, outputs),) = case.data_sets
        feeds = {v.name: np.asarray(a) for v, a in zip(model.graph.input, inputs, strict=True)}
        for got, true in zip(runtime(model, feeds), outputs, strict=True):
            np.testing.assert_allclose(
                got, true, case.rtol, case.atol, err_msg=case.name, strict=True
            )
