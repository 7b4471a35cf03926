"""Values that some framework gets wrong, written out. Each stands for a whole kind of fault."""

import numpy as np
import pytest
from numpy import array, inf, log

from tests.contract import is_float

_BCE = "binary_cross_entropy_with_logits"
_LAYER = dict(weight=array([[0.1, 0.2], [-0.3, 0.4]]), bias=array([0.5, -0.25]))
_FAR = dict(input=array([[100.0]]), target=array([0]), weight=array([[1.0]]), bias=array([0.0]))

# name: operator, arguments, and the value or the gradients by name. The reduction is a sum.
KNOWN = {
    "BCE at 0": (
        _BCE, dict(input=np.zeros(3), target=array([0, 1, 0.3])), dict(input=[0.5, -0.5, 0.2])
    ),
    "BCE confident": (
        _BCE, dict(input=array([20.0]), target=array([1.0])),
        dict(value=2.0611536e-9, input=[-2.0611536e-9]),
    ),
    "BCE bfloat16": (
        _BCE, dict(input=array([-6.0]), target=array([0.0]), dtype="bfloat16"),
        dict(value=2.4756851e-3),
    ),
    **{
        f"BCE ignores {index} in {dtype}": (
            _BCE,
            dict(input=np.zeros(2), target=array([1.0, index]), ignore_index=index, dtype=dtype),
            dict(value=log(2), input=[-0.5, 0]),
        )
        for dtype, index in (("bfloat16", -999), ("float16", 2051))
    },
    "BCE masked": (_BCE, dict(input=array([-inf]), target=array([0.0])), dict(value=0, input=[0])),
    "BCE pos_weight": (
        _BCE, dict(input=array([-2, 0.5, 3]), target=array([1, 0.3, 0]), pos_weight=array([3.0])),
        dict(input=[-2.6423912, 0.0959349, 0.9525741], target=[6.2538560, 0.4481540, -2.9028253]),
    ),
    "focal at 0": (
        "sigmoid_focal_loss", dict(inputs=array([0.0]), targets=array([1.0])),
        dict(value=0.04332170, inputs=[-0.07457170]),
    ),
    "focal confident": (
        "sigmoid_focal_loss", dict(inputs=array([20.0]), targets=array([1.0]), alpha=-1, gamma=0.5),
        dict(value=9.357623e-14, inputs=[-1.4036434e-13]),
    ),
    "CE confident": (
        "cross_entropy", dict(input=array([[20.0, 0, 0]]), target=array([0])),
        dict(value=4.1223072e-9, input=[[-4.1223072e-9, 2.0611536e-9, 2.0611536e-9]]),
    ),
    "CE masked": (
        "cross_entropy", dict(input=array([[0, 0, -inf]]), target=array([[0.5, 0.5, 0]])),
        dict(value=log(2), input=[[0, 0, 0]]),
    ),
    "CE float16": (
        "cross_entropy", dict(input=np.zeros((1, 70000)), target=array([0]), dtype="float16"),
        dict(value=11.156251),
    ),
    "CE weighted mean": (
        "cross_entropy",
        dict(
            input=log([[0.2, 0.3, 0.5], [0.1, 0.6, 0.3], [0.25, 0.25, 0.5]]),
            target=array([2, 0, -100]), weight=array([1.0, 2, 3]), reduction="mean",
        ),
        dict(value=1.0955067, input=[[0.15, 0.225, -0.375], [-0.225, 0.15, 0.075], [0, 0, 0]]),
    ),
    "KL zero target": (
        "kl_div", dict(input=log([0.2, 0.3]), target=array([0, 0.4])), dict(target=[0, 1.2876821])
    ),
    "KL masked": ("kl_div", dict(input=array([0, -inf]), target=array([1.0, 0])), dict(value=0)),
    "KL broadcast batch": (
        "kl_div",
        dict(input=log([[0.5, 0.5]]), target=array([[0.25, 0.75]] * 3), reduction="batchmean"),
        dict(value=0.13081204),
    ),
    "hsigmoid padding": (
        "hsigmoid_loss",
        dict(input=array([[1.0, 2]] * 3), target=array([0, 1, 2]), reduction="none", **_LAYER),
        dict(value=[0.3132617, 2.1392011, 1.8892011]),
    ),
    "hsigmoid far": ("hsigmoid_loss", _FAR, dict(value=100, bias=[1])),
    "hsigmoid clipped": ("hsigmoid_loss", dict(clip=40.0, **_FAR), dict(value=40, bias=[0])),
    "dropout evaluation": (
        "dropout", dict(input=np.ones(2), p=0.25, mode="downscale_in_infer", training=False),
        dict(value=[0.75, 0.75], input=[0.75, 0.75]),
    ),
}  # fmt: skip

# Each raises an IndexError, or gives NaN where nothing can be raised.
OUT_OF_RANGE = {
    "CE label -1": ("cross_entropy", dict(input=array([[0.0, 1, 2]]), target=array([-1]))),
    "CE label C": ("cross_entropy", dict(input=np.zeros((2, 37)), target=array([0, 37]))),
    "CE smoothed": (
        "cross_entropy", dict(input=np.zeros((2, 3)), target=array([0, 2**40]), label_smoothing=0.1)
    ),
    "NLL": ("nll_loss", dict(input=np.zeros((2, 3)), target=array([3, 0]), weight=np.ones(3))),
    "hsigmoid label": (
        "hsigmoid_loss", dict(input=np.ones((2, 2)), target=array([7, 0]), weight=np.ones((3, 2)))
    ),
    "hsigmoid node": (
        "hsigmoid_loss",
        dict(
            input=np.ones((1, 2)), target=None, weight=np.ones((3, 2)),
            path_table=array([[0, 3]]), path_code=array([[0, 1]]),
        ),
    ),
}  # fmt: skip

every_known = pytest.mark.parametrize("name", KNOWN)
every_out_of_range = pytest.mark.parametrize("name", OUT_OF_RANGE)
every_masked = pytest.mark.parametrize(
    ("operator", "options"),
    [("cross_entropy", {}), ("cross_entropy", dict(label_smoothing=0.5)), ("nll_loss", {})],
)


def _prepared(operator, arguments):
    arguments = arguments if operator == "dropout" else dict(reduction="sum") | arguments
    dtype = arguments.get("dtype", "float32")
    cast = {k: a.astype(dtype) if is_float(a) else a for k, a in arguments.items() if k != "dtype"}
    return cast, dtype


def check_known(front, name):
    operator, arguments, wanted = KNOWN[name]
    arguments, dtype = _prepared(operator, arguments)
    wrt = [key for key in wanted if key != "value"] or ["input"]
    g = np.full(np.shape(wanted.get("value", 0)), -2).astype(dtype)
    value, gradients = front(operator, arguments, g, wrt)
    got = {key: np.asarray(d, float) / -2 for key, d in zip(wrt, gradients, strict=True)}
    for key, true in wanted.items():
        rounded = np.asarray(true, float).astype(dtype).astype(float)
        np.testing.assert_allclose(got.get(key, np.asarray(value, float)), rounded, 1e-5, 0)


def check_masked(front, operator, options):
    """A label out of range whose upstream gradient is 0 adds to no gradient."""
    x, weight = np.float32([[0, 1], [2, -1]]), np.float32([2, 3])

    def gradients(label, reduction, g):
        arguments = dict(input=x, target=array([1, label]), weight=weight, reduction=reduction)
        found = front(operator, arguments | options, array(g, np.float32), ["input", "weight"])[1]
        return np.concatenate(found, None)

    wanted = gradients(-100, "none", [-2, 0])
    assert wanted.any() and gradients(-1, "none", [-2, 0]).tolist() == wanted.tolist()
    assert not gradients(-1, "mean", 0).any()


def run_out_of_range(front, name):
    """The value and the input's gradient, if the front end returns."""
    operator, arguments = OUT_OF_RANGE[name]
    value, (dx,) = front(operator, _prepared(operator, arguments)[0], np.ones((), "f"), ["input"])
    return value, dx
