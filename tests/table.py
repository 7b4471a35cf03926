"""The table of cases that every back end and front end runs, through `tests.contract.check`."""

import numpy as np
import pytest
from numpy import array, inf, log, nan

from dloss import Tree
from tests.contract import DTYPES, Case
from tests.speech import batches

CASES: list[Case] = []
HEADS = (
    "linear_cross_entropy", "linear_log_probs", "linear_binary_cross_entropy",
    "linear_distillation_loss",
)  # fmt: skip
SPEECH = "ctc_loss", "rnnt_loss", "linear_rnnt_loss"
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

# A head rounds its logits to half precision, so that is held to the unfused loss, in tests/lm/.
TOKENS, CLASSES, SINGLE = (2, 5), 37, ("float32",)


def head(r, side="", width=4, tokens=TOKENS, **options):
    """The last of its chunks is ragged."""
    names = (f"{side}_input", f"{side}_weight", f"{side}_bias") if side else _HEAD
    shapes = (*tokens, width), (CLASSES, width), CLASSES
    arrays = {name: r.standard_normal(shape) for name, shape in zip(names, shapes, strict=True)}
    return arrays | dict(chunk_size=4) | options


def targets():
    """With both ends of the range."""
    return array([[0, -100, 7, 20, 7], [-100, 31, 2, 16, CLASSES - 1]])


def lists(r, count):
    """Ids with padding, a repeat, each token's target, and a token with padding alone."""
    ids = r.integers(CLASSES, size=(*TOKENS, count))
    ids[:, ::2, 0], ids[:, ::3, 1], ids[..., -1] = -100, ids[:, ::3, 2], targets()
    ids[0, 1] = -100
    return ids


def dirty(arguments, *names):
    """With NaN for the ignored tokens, and a bias of −inf for some classes that are no target."""
    for name in names:
        if name.endswith("bias"):
            arguments[name][8:16] = -inf
        else:
            arguments[name][targets() < 0] = nan
    return arguments


_HEAD = "input", "linear_weight", "linear_bias"
CONFIDENT = dict(
    input=array([[20.0], [60.0]]), linear_weight=np.eye(CLASSES, 1), target=array([0, 0])
)

add = _adder("linear_cross_entropy")
add("labels", lambda r: head(r, target=targets(), linear_bias=None))
add(
    "every option",
    lambda r: head(
        r, target=targets(), weight=weights(r, CLASSES), label_smoothing=0.1, logit_scale=0.7,
        softcap=3.0, z_loss=0.01,
    ),
)  # fmt: skip
add(
    "excluded classes and a scale for each token",
    lambda r: head(
        r, target=targets(), exclude=lists(r, 4), logit_scale=weights(r, *TOKENS) / 2,
        label_smoothing=0.2, softcap=6.0, z_loss=0.01, reduction="none",
    ),
)  # fmt: skip
add(
    "probabilities",
    lambda r: head(
        r, tokens=(9,), target=probabilities(r, 9, CLASSES), weight=weights(r, CLASSES),
        label_smoothing=0.1,
    ),
)  # fmt: skip
add(
    "NaN in ignored tokens and a bias of -inf",
    lambda r: dirty(
        head(r, target=targets(), weight=weights(r, CLASSES), logit_scale=1.5, reduction="sum"),
        "input", "linear_bias",
    ),
    dtypes=SINGLE,
    frozen=("weight",),
)  # fmt: skip
add("confident", lambda r: CONFIDENT | dict(reduction="none"), dtypes=SINGLE)
add("all ignored", lambda r: head(r, target=np.full(TOKENS, -100)), dtypes=SINGLE)

add = _adder("linear_log_probs")
add("capped", lambda r: head(r, target=targets(), logit_scale=0.7, softcap=3.0))
add(
    "several ids with excluded classes and a learned scale",
    lambda r: head(r, target=lists(r, 4), exclude=lists(r, 5), logit_scale=array(1.3)),
)
add(
    "NaN in ignored tokens and a bias of -inf",
    lambda r: dirty(head(r, target=targets()), "input", "linear_bias"),
    dtypes=SINGLE,
)

add = _adder("linear_binary_cross_entropy")
add("weighted", lambda r: head(r, positives=lists(r, 4), pos_weight=weights(r, CLASSES)))
add(
    "one bias",
    lambda r: head(r, positives=lists(r, 4), linear_bias=array(-3.0), reduction="none"),
)


def two_heads(r, **options):
    return head(r, "student") | head(r, "teacher", 3) | dict(mask=targets() >= 0) | options


add = _adder("linear_distillation_loss")
add(
    "forward_kl with NaN in masked tokens and biases of -inf",
    lambda r: dirty(
        two_heads(r, temperature=2.0), "student_input", "teacher_input", "student_bias",
        "teacher_bias",
    ),
)  # fmt: skip
add("reverse_kl", lambda r: two_heads(r, divergence="reverse_kl", reduction="sum"))
add(
    "jensen_shannon with scales and caps",
    lambda r: two_heads(
        r, divergence="jensen_shannon", beta=0.2, temperature=0.8, reduction="none",
        student_logit_scale=weights(r, *TOKENS) / 2, student_softcap=4.0, teacher_logit_scale=0.6,
        teacher_softcap=3.0,
    ),
)  # fmt: skip


def spoken(transducer, samples=8, frames=6, spread=None, **options):
    """`batches.small`, or its first samples and frames. With a `spread`, classes are masked too."""
    x, targets, counts, lengths, blank = batches.small(transducer, np.float64)
    if spread:
        x[:3] *= spread
        x[0, 1:3, ..., blank] = x[1, ..., 0] = x[2, ..., 3] = -inf
    x, counts = x[:samples, :frames], np.minimum(counts[:samples], frames)
    own = dict(logits=x, logit_lengths=counts)
    if not transducer:
        own = dict(log_probs=x.swapaxes(0, 1), input_lengths=counts)
    given = dict(targets=targets[:samples], target_lengths=lengths[:samples], blank=blank)
    return own | given | dict(reduction="none") | options


def end_to_end(arguments):
    return arguments | dict(targets=arguments["targets"][arguments["targets"] >= 0])


for operator, transducer in ("ctc_loss", False), ("rnnt_loss", True):
    add = _adder(operator)
    add("every kind of sample", lambda r, t=transducer: spoken(t))
    add("mean", lambda r, t=transducer: spoken(t, 4, reduction="mean"), dtypes=SINGLE)
    add("no frames", lambda r, t=transducer: spoken(t, frames=0), dtypes=SINGLE)
    add("empty", lambda r, t=transducer: spoken(t, 0, reduction="mean"), dtypes=SINGLE)

add = _adder("ctc_loss")
add("far tails and -inf", lambda r: spoken(False, 4, spread=6), dtypes=SINGLE)
add(
    "labels end to end and zero_infinity",
    lambda r: end_to_end(spoken(False, reduction="sum", zero_infinity=True)),
    dtypes=SINGLE,
)

add = _adder("rnnt_loss")
add("tails and -inf", lambda r: spoken(True, 4, spread=2), dtypes=SINGLE)
add(
    "far tails and -inf without a softmax",
    lambda r: spoken(True, 4, spread=6, fused_log_softmax=False),
    dtypes=SINGLE,
)
add("clamp", lambda r: spoken(True, 4, clamp=0.2, reduction="sum"), dtypes=SINGLE)
ONE_LABEL = dict(targets=array([[1]]), target_lengths=array([1]), reduction="none")
add(
    "confident",
    lambda r: ONE_LABEL | dict(
        logits=array([[[[-40, 20, 0], [20, 0, 0]], [[0, 0, 0], [20.0, 0, 0]]]]),
        logit_lengths=array([2]), blank=0,
    ),
    dtypes=SINGLE,
)  # fmt: skip


def joiner(r, frames=(4, 3, 1, 0), lengths=(2, 0, 2, 1), **options):
    """Its padding is NaN."""
    frames, lengths, batch = array(frames, int), array(lengths, int), len(frames)
    shapes = dict(encoder=(batch, 4, 3), predictor=(batch, 3, 3), weight=(CLASSES, 3), bias=CLASSES)
    arrays = {name: r.standard_normal(shape) for name, shape in shapes.items()}
    arrays["encoder"][np.arange(4) >= frames[:, None]] = nan
    arrays["predictor"][np.arange(3) > lengths[:, None]] = nan
    ids = np.where(np.arange(2) < lengths[:, None], r.integers(CLASSES - 1, size=(batch, 2)), -100)
    return arrays | dict(targets=ids, logit_lengths=frames, target_lengths=lengths) | options


add = _adder("linear_rnnt_loss")
add("tanh", lambda r: joiner(r, reduction="none"))
add("relu", lambda r: joiner(r, (4, 3), (1, 2), activation="relu", bias=None), dtypes=SINGLE)
add(
    "confident",  # Position 0 says label 1, and position 1 the blank.
    lambda r: ONE_LABEL | dict(
        encoder=np.zeros((1, 1, 2)), predictor=np.eye(2)[None], weight=20 * np.eye(CLASSES, 2, -1),
        logit_lengths=array([1]), blank=2, activation="relu",
    ),
    dtypes=SINGLE,
)  # fmt: skip
add("empty", lambda r: joiner(r, (), ()), dtypes=SINGLE)
