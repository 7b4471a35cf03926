"""The table of cases that every back end and front end runs, through `tests.contract.check`."""

import numpy as np
import pytest
from numpy import array, inf, log, nan

from dloss import Tree
from tests.contract import DTYPES, Case

CASES: list[Case] = []
TAILS = [0.0, 1e-8, -1e-8, 0.5, -3, 6, -6, 17, -20, 20, 40, -60, 85, -85, 104, -300, 700, -700, 3e4]


def _adder(operator):
    def add(name, make, **options):
        CASES.append(Case(operator, name, make, **options))

    return add


def every(*operators, dtypes=DTYPES):
    """Parametrize a test by `case` and `dtype`."""
    chosen = [case for case in CASES if not operators or case.operator in operators]
    pairs = [(case, dtype) for case in chosen for dtype in case.dtypes if dtype in dtypes]
    return pytest.mark.parametrize(("case", "dtype"), pairs, ids=str)


def logits(r, *shape):
    return np.asarray(3 * r.standard_normal(shape))


def bits(r, *shape):
    return np.asarray(r.integers(2, size=shape), float)


def weights(r, *shape):
    return np.asarray(r.uniform(0.2, 3, shape))


def labels(r, classes, *shape, ignored=-100):
    return np.where(r.random(shape) < 0.2, ignored, r.integers(classes, size=shape))


def probabilities(r, *shape):
    t = r.random(shape) ** 4
    return t / t.sum(min(1, len(shape) - 1), keepdims=True)


# Sizes such as 37, 133 and 1031 leave a ragged last vector or tile at any width.
add = _adder("binary_cross_entropy_with_logits")
add(
    "plain",
    lambda r: dict(input=logits(r, 9, 133), target=bits(r, 9, 133)),
    dtypes=DTYPES,
    frozen=("target",),
)
add(
    "soft with both weights",
    lambda r: dict(
        input=logits(r, 5, 37), target=r.random((5, 37)), weight=weights(r, 5, 1),
        pos_weight=weights(r, 37), reduction="none",
    ),
    dtypes=DTYPES,
)  # fmt: skip
add(
    "full and scalar weights",
    lambda r: dict(
        input=logits(r, 3, 4, 5), target=r.random((3, 4, 5)), weight=weights(r, 3, 4, 5),
        pos_weight=weights(r), reduction="sum",
    ),
)  # fmt: skip
add(
    "tails",
    lambda r: dict(
        input=array([TAILS] * 2), target=array([[0.0], [1.0]]) * np.ones(19), reduction="none"
    ),
    dtypes=DTYPES,
)
add(
    "infinite",
    lambda r: dict(
        input=array([-inf, inf, -inf, inf, inf, 0]), target=array([0.0, 1, 1, 0, 0, 1]),
        weight=array([2.0, 2, 2, 2, 0, 2]), reduction="none",
    ),
)  # fmt: skip
add(
    "NaN propagates",
    lambda r: dict(input=array([nan, 1, 2]), target=array([0, nan, 1]), reduction="none"),
    frozen=("target",),
)
for name, options in {
    "mean": {},
    "normalized sum": dict(reduction="sum", normalize=True),
    "normalized": dict(reduction="none", normalize=True),
}.items():
    add(
        f"ignored {name}",
        lambda r, options=options: dict(
            input=array([1, nan, -2, inf, 0.5] * 9), target=array([1, -100, 0.25, -100, 0] * 9),
            weight=array([1, nan, 2, inf, 3] * 9), ignore_index=-100, **options,
        ),
    )  # fmt: skip
    add(
        f"all ignored {name}",
        lambda r, options=options: dict(
            input=logits(r, 45), target=np.full(45, 7.0), weight=weights(r, 45), ignore_index=7,
            **options,
        ),
    )  # fmt: skip
add("integer targets", lambda r: dict(input=logits(r, 7, 3), target=r.integers(2, size=(7, 3))))
add("scalar", lambda r: dict(input=array(0.0), target=array(0.3)))
add("empty", lambda r: dict(input=logits(r, 0, 3), target=bits(r, 0, 3)))

add = _adder("sigmoid_focal_loss")
add(
    "plain",
    lambda r: dict(inputs=logits(r, 9, 133), targets=bits(r, 9, 133), reduction="mean"),
    dtypes=DTYPES,
    frozen=("targets",),
)
for gamma, alpha in (2, 0.9999), (0, 0.25), (0.1, -1), (1, 0.0), (3.5, 0.25):
    add(
        f"soft at gamma {gamma}",
        lambda r, gamma=gamma, alpha=alpha: dict(
            inputs=logits(r, 5, 37), targets=r.random((5, 37)), gamma=gamma, alpha=alpha
        ),
    )
    add(
        f"tails at gamma {gamma}",
        lambda r, gamma=gamma, alpha=alpha: dict(
            inputs=array([TAILS] * 2), targets=array([[0.0], [1.0]]) * np.ones(19), gamma=gamma,
            alpha=alpha,
        ),
        gain=0.5,  # A subnormal slope counts as 0, even if g would lift it.
    )  # fmt: skip
    add(
        f"infinite and NaN at gamma {gamma}",
        lambda r, gamma=gamma: dict(
            inputs=array([-inf, inf, -inf, inf, nan, 1]), targets=array([0, 1, 1, 0, 1, 1]),
            gamma=gamma,
        ),
        dtypes=("float32",),
    )  # fmt: skip
add("empty", lambda r: dict(inputs=logits(r, 0, 3), targets=bits(r, 0, 3), reduction="mean"))

for operator in "cross_entropy", "nll_loss":
    add = _adder(operator)
    add(
        "wide rows",
        lambda r: dict(input=logits(r, 5, 1031), target=array([0, 1030, -100, 512, 7])),
        dtypes=DTYPES,
    )
    add(
        "narrow rows",
        lambda r: dict(input=logits(r, 133, 3), target=labels(r, 3, 133), reduction="none"),
        dtypes=DTYPES,
    )
    for reduction in "mean", "none":
        add(
            f"class weights {reduction}",
            lambda r, reduction=reduction: dict(
                input=logits(r, 11, 37), target=labels(r, 37, 11, ignored=2).astype(np.int32),
                weight=weights(r, 37), ignore_index=2, reduction=reduction,
            ),
        )  # fmt: skip
    add(
        "frozen class weights",
        lambda r: dict(input=logits(r, 37, 10), target=labels(r, 10, 37), weight=weights(r, 10)),
        frozen=("weight",),
    )
    add(
        "trailing dimensions",
        lambda r: dict(
            input=logits(r, 2, 21, 3, 7), target=labels(r, 21, 2, 3, 7), weight=weights(r, 21),
            reduction="sum",
        ),
    )  # fmt: skip
    add("one row", lambda r: dict(input=logits(r, 37), target=array(5), reduction="none"))
    add("one class", lambda r: dict(input=logits(r, 4, 1), target=array([0, 0, -100, 0])))
    add(
        "ignored rows hold anything",
        lambda r: dict(
            input=array([[nan, inf, 1], [1, 2, 3], [-inf, -inf, -inf]]),
            target=array([-100, 1, -100]), weight=weights(r, 3),
        ),
    )  # fmt: skip
    add(
        "all ignored",
        lambda r: dict(input=logits(r, 4, 3), target=np.full(4, -100), weight=weights(r, 3)),
    )
    add("empty", lambda r: dict(input=logits(r, 0, 3), target=np.zeros(0, int)))

add = _adder("cross_entropy")
for classes in 3, 37:  # Rows lie across the lanes, then along them.
    add(
        f"tails of {classes}",
        lambda r, classes=classes: dict(
            input=np.c_[TAILS * 2, np.zeros((38, classes - 1))], target=np.repeat([0, 2], 19),
            reduction="none",
        ),
        dtypes=DTYPES,
    )  # fmt: skip
    add(
        f"smoothing of {classes}",
        lambda r, classes=classes: dict(
            input=logits(r, 19, classes), target=labels(r, classes, 19),
            weight=weights(r, classes), label_smoothing=0.1,
        ),
    )  # fmt: skip
    add(
        f"probabilities of {classes}",
        lambda r, classes=classes: dict(
            input=logits(r, 19, classes), target=probabilities(r, 19, classes), reduction="none"
        ),
        dtypes=DTYPES if classes == 37 else ("float32",),
    )
add(
    "large logits",
    lambda r: dict(input=logits(r, 6, 37) + 1e4, target=labels(r, 37, 6), reduction="none"),
)
add(
    "masked classes",  # All but the last few, so that whole tiles are masked.
    lambda r: dict(
        input=np.c_[np.full((3, 1100), -inf), logits(r, 3, 5)], target=array([1100, 1104, 3]),
        reduction="none",
    ),
)  # fmt: skip
add(
    "masked classes of probability 0",
    lambda r: dict(
        input=array([[0, 0, -inf], [-inf, 2, 1]]), target=array([[0.5, 0.5, 0], [0, 0.25, 0.75]])
    ),
)
add(
    "NaN propagates",
    lambda r: dict(input=array([[0, nan, 1], [1, 2, 3]]), target=array([0, 1]), reduction="none"),
)
add(
    "unnormalised probabilities with everything",
    lambda r: dict(
        input=logits(r, 3, 5, 9), target=r.random((3, 5, 9)), weight=weights(r, 5),
        label_smoothing=0.2,
    ),
)  # fmt: skip

add = _adder("kl_div")
for reduction in "batchmean", "mean":
    add(
        reduction,
        lambda r, reduction=reduction: dict(
            input=log(probabilities(r, 9, 133)), target=probabilities(r, 9, 133),
            reduction=reduction,
        ),
        dtypes=DTYPES,
    )  # fmt: skip
add(
    "frozen target",
    lambda r: dict(input=logits(r, 5, 37), target=probabilities(r, 5, 37), reduction="sum"),
    frozen=("target",),
)
add(
    "log target",
    lambda r: dict(
        input=logits(r, 5, 37), target=logits(r, 5, 37), log_target=True, reduction="none"
    ),
)
add(
    "zero and tiny targets",
    lambda r: dict(
        input=array([-1, -inf, 0, -inf, -2, -70, nan]),
        target=array([0, 0, 1, 0.5, 1e-30, 1e-30, 0.5]), reduction="none",
    ),
)  # fmt: skip
add(
    "zero and tiny log targets",
    lambda r: dict(
        input=array([-1, -inf, 0, -2, -1]), target=array([-inf, -inf, 0, -70, -300]),
        log_target=True, reduction="none",
    ),
)  # fmt: skip
add(
    "both broadcast",
    lambda r: dict(input=logits(r, 1, 37), target=r.random((4, 3, 1)), reduction="batchmean"),
)
add("scalar", lambda r: dict(input=array(-1.0), target=array(0.25), reduction="batchmean"))
add("empty", lambda r: dict(input=logits(r, 0, 3), target=bits(r, 0, 3), reduction="sum"))


def two_models(r, *shape, **options):
    return dict(student_logits=logits(r, *shape), teacher_logits=logits(r, *shape)) | options


add = _adder("distillation_loss")
for divergence in "forward_kl", "reverse_kl", "jensen_shannon":
    half = DTYPES if divergence == "forward_kl" else ("float32", "float64")
    add(
        f"{divergence} of wide rows",
        lambda r, d=divergence: two_models(
            r, 3, 133, divergence=d, temperature=1.7, mask=array([True, False, True])
        ),
        dtypes=half,
    )
    add(
        f"{divergence} of narrow rows",
        lambda r, d=divergence: two_models(r, 2, 19, 3, divergence=d, reduction="none"),
        dtypes=("float32",),
    )
    add(
        f"{divergence} of tails and masked classes",
        lambda r, d=divergence: dict(
            student_logits=np.c_[TAILS, np.zeros(19), np.full(19, -inf)][None],
            teacher_logits=np.c_[np.ones(19), np.roll(TAILS, 1), np.full(19, -inf)][None],
            divergence=d, reduction="none",
        ),
        dtypes=("float32",),
    )  # fmt: skip
for divergence, name in ("forward_kl", "teacher_logits"), ("jensen_shannon", "student_logits"):
    add(
        f"{divergence} with classes masked on one side",
        lambda r, d=divergence, name=name: (
            two_models(r, 3, 133, divergence=d, temperature=0.5)
            | {name: np.c_[np.full((3, 100), -inf), logits(r, 3, 33)], "mask": np.full(3, True)}
        ),
    )
for beta in 0.02, 0.9:
    add(
        f"jensen_shannon with a share of {beta}",
        lambda r, beta=beta: dict(
            student_logits=np.c_[TAILS, np.zeros(19), np.full(19, -inf)] * 0.75,
            teacher_logits=np.c_[np.ones(19), np.roll(TAILS, 1), TAILS] * 0.75,
            divergence="jensen_shannon", beta=beta, reduction="none",
        ),
        dtypes=("float32",) if beta > 0.5 else ("float64", "float32"),
    )  # fmt: skip
add(
    "frozen teacher of large logits",
    lambda r: two_models(r, 2, 1031, teacher_logits=logits(r, 2, 1031) + 1e4, reduction="sum"),
    frozen=("teacher_logits",),
    dtypes=("float32",),
)
add(
    "masked tokens hold anything",
    lambda r: dict(
        student_logits=array([[nan, inf, 1], [1, 2, 3], [-inf, -inf, -inf]]),
        teacher_logits=logits(r, 3, 3), mask=array([0, 1, 0]),
    ),
    dtypes=("float32",),
)  # fmt: skip
add("all masked", lambda r: two_models(r, 3, 3, mask=np.zeros(3, int)), dtypes=("float32",))
add(
    "NaN propagates",
    lambda r: two_models(r, 2, 3, student_logits=array([[0, nan, 1], [1, 2, 3]]), reduction="none"),
    dtypes=("float32",),
)
add("one row", lambda r: two_models(r, 37), dtypes=("float32",))
add("empty", lambda r: two_models(r, 0, 3, reduction="sum"), dtypes=("float32",))


def layer(r, samples, width, nodes, **options):
    weight = r.standard_normal((nodes, width)) / width**0.5
    return dict(input=logits(r, samples, width), weight=weight, bias=logits(r, nodes)) | options


add = _adder("hsigmoid_loss")
add("default tree", lambda r: layer(r, 13, 37, 10, target=labels(r, 11, 13)), dtypes=DTYPES)
add(
    "no bias",
    lambda r: layer(r, 4, 133, 7, target=array([0, 7, 3, 3]), bias=None, reduction="none"),
)
add(
    "a crowded root",
    lambda r: layer(r, 150, 2, 2, target=labels(r, 3, 150).astype(np.int32), reduction="sum"),
)
add(
    "deep Huffman tree",  # deeper than a vector is long
    lambda r: layer(
        r, 5, 3, 39, target=array([0, 1, 39, 20, -100]), tree=Tree.huffman(2.0 ** np.arange(40)),
        reduction="none",
    ),
)  # fmt: skip
add(
    "custom tree with unused rows",
    lambda r: layer(
        r, 4, 5, 6, target=array([2, 0, 1, 2]),
        tree=Tree.from_paths([[4, -1], [4, 1], [4, 1]], [[1, 0], [0, 0], [0, 1]]),
    ),
)  # fmt: skip
for name, target in ("path table", None), ("path table with labels", array([5, -100, 9, 0])):
    add(
        name,
        lambda r, target=target: layer(
            r, 4, 5, 4, target=target,
            path_table=array([[0, 1, 3], [0, 2, -1], [3, -1, 99], [-1, -1, -1]]),
            path_code=array([[1, 0, 2], [0, 1, 0], [-1, 1, 1], [0, 0, 0]]),
        ),
    )  # fmt: skip
add("clip", lambda r: layer(r, 13, 5, 10, target=labels(r, 11, 13), clip=2.5, reduction="none"))
add("sparse", lambda r: layer(r, 6, 5, 99, target=labels(r, 100, 6), sparse=True))
add("frozen layer", lambda r: layer(r, 6, 5, 4, target=labels(r, 5, 6)), frozen=("weight", "bias"))
add("frozen input", lambda r: layer(r, 6, 5, 4, target=labels(r, 5, 6)), frozen=("input", "weight"))
add(
    "tails",
    lambda r: dict(
        input=array(TAILS * 2)[:, None], weight=array([[1.0]]), target=np.repeat([0, 1], 19),
        reduction="none",
    ),
    gain=0.5,  # A slope below the smallest normal number is flushed before it is scaled.
)  # fmt: skip
add(
    "ignored rows hold anything",
    lambda r: layer(r, 2, 2, 4, input=array([[nan, inf], [1, 2]]), target=array([-100, 3])),
)
add("all ignored", lambda r: layer(r, 3, 2, 4, target=np.full(3, -100)))
add("empty", lambda r: layer(r, 0, 2, 4, target=np.zeros(0, int), reduction="sum"))

add = _adder("dropout")
add("plain", lambda r: dict(input=logits(r, 9, 133), p=0.3, seed=7), dtypes=DTYPES)
add(
    "downscale with a 64-bit seed",
    lambda r: dict(input=logits(r, 37), p=0.5, mode="downscale_in_infer", seed=2**63 + 12345),
)
for mode in "upscale_in_train", "downscale_in_infer":
    add(
        f"evaluation {mode}",
        lambda r, mode=mode: dict(input=logits(r, 37), p=0.25, training=False, mode=mode),
    )
for name, axis in {"first axis": 0, "last axis": -1, "two axes": (0, 2)}.items():
    add(name, lambda r, axis=axis: dict(input=logits(r, 9, 3, 37), p=0.4, axis=axis, seed=3))
add("infinite", lambda r: dict(input=np.full(37, inf), p=0.5, seed=1))
add("p of 0", lambda r: dict(input=logits(r, 37), p=0.0, seed=1))
add("p of 1", lambda r: dict(input=np.r_[logits(r, 36), inf], p=1.0, seed=1))
add("scalar", lambda r: dict(input=array(3.0), p=0.1, seed=1))
add("empty", lambda r: dict(input=logits(r, 0, 3), seed=1))
