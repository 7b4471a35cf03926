"""Odd inputs for every function that borrows a signature.

A plain case must do what its original does: give the same value, dtype, layout and gradient, or
raise too. A case that `differs` names its row in the docs' table, and what dloss `gives`.
"""

from math import inf, log, nan
from typing import Any, NamedTuple

import numpy as np
from ml_dtypes import bfloat16

from tests.originals.libraries import Learnt


class Case(NamedTuple):
    library: str
    function: str
    args: tuple
    kwargs: dict
    differs: str | None
    gives: Any  # a value or an exception's class
    gradient: Any  # for an upstream gradient of 1, if that is what differs


CASES: list[Case] = []


def adder(library, function):
    def add(*args, differs=None, gives=None, gradient=None, **kwargs):
        CASES.append(Case(library, function, args, kwargs, differs, gives, gradient))

    return add


def f(values, dtype="float32"):
    return np.array(values, dtype)


def i(values, dtype="int64"):
    return np.array(values, dtype)


def channels_last(a):
    return np.moveaxis(np.moveaxis(a, 1, -1).copy(), -1, 1)


r = np.random.default_rng(0)
X, T, Y, W = f(r.normal(size=(2, 3))), f(r.dirichlet([2] * 3, 2)), i([0, 2]), f([0.5, 1, 2])
MAPS, MASKS = f(r.normal(size=(2, 3, 4, 5))), f(r.random((2, 3, 4, 5)))
HEAD, FRAMES, WORDS = f(r.normal(size=(4, 3))), f(r.normal(size=(4, 2, 3))), i([[1, 2], [2, 2]])
ZEROS, BITS, LOG2, LOG3 = f([[0, 0]]), f([[0, 1]]), log(2), log(3)
FOCAL = LOG2 / 4 * f([[0.75, 0.25]])  # of ZEROS and BITS
REDUCTIONS = "none", "sum", "mean", "batchmean"


def pairs(add):
    """For an elementwise loss: shapes that may broadcast, no elements, no axes and a NaN."""
    for x, y in (X, T), (X, T[0]), (X[0], T), (X[:, None], T), (X[:0], T[:0]), (f(0.5), f(0.25)):
        add(x, y)
    add(i(X), T)
    add(f([[1, 2]]), f([[nan, 1]]))


def layouts(add, **options):
    last, masks = channels_last(MAPS), channels_last(MASKS)
    for x, y in (last, MASKS), (MAPS, masks), (last, masks), (MAPS.T, MASKS.T.copy()):
        add(x, y, **options)
    for x, y in (last, MASKS[:1]), (last, MASKS[:, :1]), (last, W[:, None, None]):
        add(x, y, **options)
    add(MAPS[0, 0, 0], masks, **options)


def reductions(add, *args, names=REDUCTIONS):
    for name in names:
        add(*args, reduction=name)


def labelled(add):
    reductions(add, X, Y)
    for y in i([0, -100]), i([-100, -100]), i([0, 3]), i([0, -1]), Y[:, None], Y[:1], f(Y), Y > 0:
        add(X, y)
    for options in dict(weight=W), dict(weight=W[:2]), dict(ignore_index=2):
        add(X, i([2, 2]), **options)
    add(X[:0], Y[:0])
    add(i(X), Y)


def dropout(add):
    for p in 0, 1, -0.1, 1.1, None:
        add(X, p=p)
    add(X, p=0.25, training=False)
    add(X[:0])
    add(i(X), p=0.5)


# PyTorch. The NumPy front end has its conventions.

for library in "torch", "numpy":
    add = adder(library, "binary_cross_entropy_with_logits")
    pairs(add)
    reductions(add, X, T)
    add(f([-2, 2]), f([1, -100]))
    for weight in W, -W, W[:2], np.stack([T, T]):
        add(X, T, weight=weight)
        add(X, T, pos_weight=weight)
    add = adder(library, "kl_div")
    pairs(add)
    reductions(add, X, T)
    add(X, -T)
    add(X, -T, log_target=True)
    labelled(adder(library, "nll_loss"))
    labelled(add := adder(library, "cross_entropy"))
    for target in T, 3 * T, T[0], T[:1], i(T > 0.3):
        add(X, target, weight=W, label_smoothing=0.1)
    add(X, T, ignore_index=1)
    add(X, Y, label_smoothing=1.5)
    add(f([[-inf, 0]]), i([0]))

DTYPES = "integer or boolean targets, int32 labels, weights or a head of another dtype"
NO_WEIGHT = "a mean over weights that sum to 0"

add = adder("torch", "binary_cross_entropy_with_logits")
layouts(add, reduction="none")
add(channels_last(MAPS), MASKS, reduce=False)
add(MAPS, MASKS, channels_last(MASKS), reduction="none")
add(X, T, size_average=False)
add(X, T, reduction="elementwise_mean")
add(X, f(T, "float64"))
add(X, 1.0)
add(f([20]), f([1]), differs="BCE gradient at x = 20, y = 1", gradient=[-2.0611537e-9])
add(f([-6], bfloat16), f([0], bfloat16), differs="BCE at x = −6, y = 0 in bfloat16", gives=2.47e-3)
add(f([-inf]), f([0]), differs="BCE or focal loss at an infinite logit", gives=0)
add(f(ZEROS, "float64"), BITS, differs="BCE with an input wider than its target", gives=LOG2)
add(ZEROS, BITS > 0, differs=DTYPES, gives=LOG2)
add(ZEROS, i(BITS), differs=DTYPES, gives=LOG2)

for name in "mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss":
    pairs(add := adder("torch", name))
    reductions(add, X, T)

add = adder("torch", "kl_div")
layouts(add, reduction="none")
layouts(add, reduction="none", log_target=True)
add(f([-inf]), f([0]), differs="KL at t = 0", gives=0)
add(ZEROS - 1, i(BITS), differs=DTYPES, gives=0.5)
row = 'KL `"batchmean"` when the input broadcasts'
add(f([-1, -1, -1]), np.eye(2, 3, dtype="float32"), reduction="batchmean", differs=row, gives=1)

for name, value in ("nll_loss", 0), ("cross_entropy", LOG2):
    add = adder("torch", name)
    add(X, i(Y, "uint8"))
    add(ZEROS, i([1], "int32"), differs=DTYPES, gives=value)
    add(ZEROS, i([1]), i([1, 2]), differs=DTYPES, gives=value)
    add(X, Y, f([1, 1, -1]), differs=NO_WEIGHT, gives=nan, gradient=0 * X)
    row = "one row `[C]` with a label `[1]`"
    add(ZEROS[0], i([1]), reduction="none", differs=row, gives=value)
layouts(add, reduction="none")
add(channels_last(MAPS), i(3 * MASKS[:, 0]), reduction="none")
row = "`nll_loss` of a channels_last input"
adder("torch", "nll_loss")(channels_last(0 * MAPS - 1), i(MASKS[:, 0]), differs=row, gives=1)
row = "cross entropy of [20, 0, 0] at label 0, and that logit's gradient"
add(f([[20, 0, 0]]), i([0]), differs=row, gives=4.1223e-9)
add(f([[-inf, 0]]), BITS, differs="cross entropy with probability 0 on a logit of −inf", gives=0)
add(f([[inf, 0]]), i([0]), differs="cross entropy with one logit of +inf", gives=0)
row = "an ignored row that holds NaN or inf"
add(f([[nan, 0]]), i([-100]), reduction="sum", differs=row, gradient=ZEROS)
row = "a class of weight 0 at a logit of −inf"
add(f([[-inf, 0]]), i([0]), f([0, 1]), reduction="sum", differs=row, gives=0)
add(X[:, :0], T[:, :0], differs="a mean cross entropy of probabilities over no class", gives=0)
add(X, Y, label_smoothing=-0.1, differs="negative `label_smoothing`", gives=ValueError)

dropout(add := adder("torch", "dropout"))
add(channels_last(MAPS), p=1.0)
add(i(X), training=False)
add(f([inf]), p=1.0, differs="a dropped inf or NaN", gives=0)

add = adder("torch", "linear_cross_entropy")
reductions(add, X, HEAD, Y, names=(*REDUCTIONS, "elementwise_mean"))
for target in i([0, -100]), i([-100, -100]), i([0, 4]), Y[:, None], MASKS[:, 0, :, 0]:
    add(X, HEAD, target)
for options in dict(linear_bias=HEAD[:, 0]), dict(linear_bias=W[:1]), dict(weight=W):
    add(X, HEAD, Y, **options)
add(X[0], HEAD, i(1))
add(X[:0], HEAD, Y[:0])
add(X, HEAD.T, Y)
add(X, FRAMES, WORDS, reduction="none")
add(X, HEAD, MASKS[:, 0, :, 0], ignore_index=-100)
add(X, f(0 * HEAD, "float64"), Y, differs=DTYPES, gives=log(4))
row = "`linear_cross_entropy` of features with more than two axes"
add(X[None], 0 * HEAD, Y[None], differs=row, gives=log(4))

add = adder("torch after log_softmax", "ctc_loss")
reductions(add, FRAMES, WORDS, [4, 4], [2, 2], names=(*REDUCTIONS, "elementwise_mean"))
for frames, lengths in (
    ([4, 2], [2, 2]), ([4, 0], [2, 0]), ([4, 0], [2, 1]), ([4, 4], [0, 0]), ([4, 5], [2, 2]),
    ([4, 4], [2, 3]), ([4, -1], [2, 2]), ([4], [2]), (f([4, 4]), f([2, 2])),
):  # fmt: skip
    add(FRAMES, WORDS, frames, lengths, zero_infinity=True)
for words in WORDS.ravel(), WORDS[0], f(WORDS), WORDS > 0, i(WORDS, "int32"):
    add(FRAMES, words, [4, 4], [2, 2])
add(FRAMES, i([[1, -1], [2, 9]]), [4, 4], [1, 1])
add(FRAMES[:, 0], WORDS[0], i(4), i(2), reduction="none")
add(FRAMES, WORDS, [4, 4], [2, 2], blank=-1)
ONE = 0 * FRAMES[:1, :1]  # a frame of three equal classes
BLANK = "a blank among CTC's labels"
add(FRAMES, WORDS - 1, [4, 4], [2, 2], differs=BLANK, gives=IndexError)
row = "CTC's gradient with no path, or at a score of −inf"
add(ONE, WORDS[:1], [1], [2], differs=row, gives=inf, gradient=ONE)
add(f([[[0, 0, -inf]]]), WORDS[:1], [1], [1], differs=row, gradient=[[[0.5, -0.5, 0]]])
row = "CTC of no sample or no frame, in half precision, or of one sample with padding or plain ints"
add(FRAMES[:0], WORDS, [0, 0], [0, 0], differs=row, gives=0)
add(f(ONE, "float16"), WORDS[:1], [1], [1], differs=row, gives=LOG3)
add(ONE[:, 0], WORDS[0], 1, 1, differs=row, gives=LOG3)
row = "`ctc_loss` of scores that are no `log_softmax`"
adder("torch", "ctc_loss")(ONE, WORDS[:1], [1], [1], differs=row, gradient=[[[0, -1, 0]]])

RANGE = "focal loss with γ < 0 or α > 1"
for library in "numpy for torchvision", "torchvision":
    pairs(add := adder(library, "sigmoid_focal_loss"))
    add(MAPS[:, :1], MASKS[:, 0])
    add(X, 1.0)
    reductions(add, X, T)
    for numbers in dict(alpha=-1), dict(alpha=1), dict(alpha=1.5), dict(gamma=0), dict(gamma=0.5):
        add(X, T, **numbers)
layouts(add)
add(f([-2, 2]), f([1, -100]))
add(f([inf]), f([1]), differs="BCE or focal loss at an infinite logit", gives=0)
add(ZEROS, BITS > 0, differs=DTYPES, gives=FOCAL)
add(ZEROS, BITS, alpha=f([0.25, 0.25]), differs="focal loss with an α for each class", gives=FOCAL)
add(X, T, gamma=-1, differs="focal loss with γ < 0", gives=ValueError)
add(ZEROS, BITS, alpha=-0.5, differs="focal loss with a negative α other than −1", gives=LOG2 / 4)

# optax

INFINITE = "an infinite logit; in KL, a log-prediction of −inf whose target is 0"
for name in "sigmoid_binary_cross_entropy", "sigmoid_focal_loss", "softmax_cross_entropy":
    pairs(add := adder("optax", name))
    add(X, T > 0.3)
    add(f(X, "float16"), T)
    add(f([[-inf, inf]]), BITS, differs=INFINITE, gives=0)
pairs(add := adder("optax", "kl_divergence"))
add(X, i(T))
add(f([[-inf, 0]]), BITS, differs=INFINITE, gives=0)

add = adder("optax", "sigmoid_focal_loss")
add(X, T, alpha=W / 2, gamma=W)
add(f(X, "float16"), T, alpha=W / 2)
add(X, T, gamma=-1, differs=RANGE, gives=ValueError)
add(X, T, alpha=1.5, differs=RANGE, gives=ValueError)
add(ZEROS, BITS, alpha=-1, differs="focal loss with α < 0", gives=LOG2 / 4)
add(f([0]), f([2]), differs="focal loss of a label outside [0, 1]", gives=LOG2 / 4)

INTEGER = "softmax_cross_entropy_with_integer_labels"
LOOSE = "a `where` of numbers, axes as a list, one label for all rows, CTC of no frame"
for name, target in ("kl_divergence", T), ("softmax_cross_entropy", T), (INTEGER, Y):
    add = adder("optax", name)
    for axis in 0, None, 2:
        add(X, target, axis=axis)
    for where in [True, False], [[True, False, True]]:
        add(X, target, where=i(where, bool))
adder("optax", "softmax_cross_entropy")(X, T, where=i(True, bool))
for y in Y[:1], Y[:, None], i(Y, "uint8"), f(Y), Y > 0:
    add(X, y)
add(X[:1], Y)
add(X[:0], Y[:0])
add(f([[20, 0, 0]]), i([0]), differs="logits `[20, 0, 0]`, label 0", gives=4.1223e-9)
add(X, i([-100, -100]), differs="the label −100", gives=0)
add(X, i([0, -1]), differs="any other label out of range", gives=IndexError)
add(X, i([0, 3]), differs="any other label out of range", gives=IndexError)
row = "a label whose class `where` leaves out, in a row that it keeps"
add(ZEROS, i([0]), where=BITS > 0, differs=row, gives=inf)
add(0 * X, Y, where=f([[1, 0, 1]]), differs=LOOSE, gives=LOG2)
add(0 * X, Y, axis=[1], differs=LOOSE, gives=LOG3)
add(0 * X, i(1), differs=LOOSE, gives=LOG3)

# Most have the same shapes and dtypes, since a new program takes seconds to compile.
add = adder("optax", "ctc_loss")
LOGITS, ALL, BOTH = FRAMES.swapaxes(0, 1), np.zeros((2, 4), "float32"), f([[0, 0], [0, 0]])
FLOATS, FIRST = f(WORDS), f([[0, 1], [0, 1]])
for dtype in "float32", "float16", bfloat16:
    add(f(LOGITS, dtype), ALL, FLOATS, BOTH)
    row = "a CTC sample with no path"
    add(f(LOGITS, dtype), f([[0, 1, 1, 1]] * 2), FLOATS, BOTH, differs=row, gives=1e5, gradient=0)
add(LOGITS, i([[0, 1, 0, 0], [1, 0, 0, 0]], bool), WORDS - 1, BOTH > 0, blank_id=2)
add(LOGITS, ALL + 1, FLOATS, BOTH + 1)
add(LOGITS, ALL, f([[1, -1], [2, 9]]), FIRST)
add(LOGITS, ALL[:1], FLOATS, BOTH)
add(LOGITS[:, :0], ALL[:, :0], FLOATS, BOTH + 1, differs=LOOSE, gives=0)
row = "a CTC label that is the blank, out of range or a fraction"
for shift in -1, 1, -0.5:
    add(LOGITS, ALL, FLOATS + shift, BOTH, differs=row, gives=IndexError)
add(LOGITS, ALL + 0.5, FLOATS, BOTH + 1, differs="a padding between 0 and 1", gives=0)
row = "a CTC loss near `-log_epsilon` or above"
add(0 * LOGITS + f([0, -2e5, -2e5]), ALL, FLOATS, FIRST, differs=row, gives=2e5)
add(0 * LOGITS + f([0, 0, -inf]), ALL, BOTH + 1, BOTH, differs=INFINITE, gives=log(16 / 5))

# Paddle. Its CTC and its hierarchical sigmoid write out of bounds on bad lengths, so none is here.

DTYPES = "integer or boolean targets, other integer dtypes, and floats of two dtypes"
EXTREME = "confident logits, infinite logits, float16 and bfloat16 on the CPU"

pairs(add := adder("paddle", "binary_cross_entropy_with_logits"))
reductions(add, X, T)
add(f([[nan, 2]]), f([[-100, 1]]))
for weight in W, W[:2], np.stack([T, T]):
    add(X, T, weight)
add(X, T, pos_weight=W)
add(f([0]), f([0]), differs="BCE's gradient at x = 0", gradient=[0.5])
add(f([inf]), f([1]), differs=EXTREME, gives=0)
add(ZEROS, i(BITS), differs=DTYPES, gives=LOG2)
add(ZEROS, BITS, f([1], "float64"), differs=DTYPES, gives=LOG2)

pairs(add := adder("paddle", "sigmoid_focal_loss"))
add(MAPS[:, :1], MASKS[:, 0])
reductions(add, f([[-2, 2]]), f([[1, -100]]))
add(f([[-2, 2]]), f([[1, -100]]), f([3]), 0.5, 3.0, "mean")
for normalizer in f(2), W, W[:2], W[None], 2.0:
    add(X, T, normalizer)
add(X, T, gamma=-1, differs=RANGE, gives=ValueError)
add(X, T, alpha=1.5, differs=RANGE, gives=ValueError)
add(ZEROS, BITS, alpha=-1, differs="focal loss with α < 0", gives=LOG2 / 2)
add(f([0, 0]), f([0, 1]), differs="focal loss of one axis", gives=FOCAL.sum())

pairs(add := adder("paddle", "kl_div"))
reductions(add, X, T)
add(f([[-inf, 0]]), BITS)
add(X, -T, log_target=True)
add(X, f(T, "float64"))
add(X, -T, differs="KL with a negative label", gives=nan)
add(X, T, "average", differs="KL with an unknown `reduction`", gives=ValueError)

labelled(add := adder("paddle", "cross_entropy"))
for target in T, T[0], i(T > 0.3):
    add(X, target, W, soft_label=True, label_smoothing=0.1)
for axis in 0, 2:
    add(X, i([0, 1, 1]), axis=axis)
add(X, T)
add(T, Y, use_softmax=False)
add(ZEROS, i([1], "uint8"), differs=DTYPES, gives=LOG2)
row = "cross entropy's gradient for soft labels that do not sum to 1"
add(ZEROS, 2 * BITS, soft_label=True, differs=row, gradient=[[1, -1]])
row = "cross entropy, a label's logit more than 64 below the largest"
add(f([[-100, 0]]), i([0]), differs=row, gives=100)
row = "a label's probability of 0, with `use_softmax=False`"
add(BITS, i([0]), use_softmax=False, differs=row, gives=inf)
add(X, Y, f([1, 1, -1]), differs="a mean over nonzero weights that sum to 0", gives=0)
row = "`label_smoothing` with `ignore_index`, or along an axis that is not the last"
add(0 * X, i([0, -100]), reduction="sum", label_smoothing=0.1, differs=row, gives=LOG3)
UNCHECKED = "negative `label_smoothing`; a `p` of NaN; a bad `axis` or `mode` where `p` is 0 or 1"
add(X, Y, label_smoothing=-0.1, differs=UNCHECKED, gives=ValueError)

dropout(add := adder("paddle", "dropout"))
add(X, p=0.25, training=False, mode="downscale_in_infer")
add(X, mode="downscale")
for options in dict(p=nan), dict(p=1.0, axis=2), dict(p=0, mode="downscale"):
    add(X, **options, differs=UNCHECKED, gives=ValueError)
add(X, p=1e-9, axis=-1, differs="dropout with a negative or an empty `axis`", gives=X)

add = adder("paddle", "hsigmoid_loss")
NODES = HEAD.view(Learnt)
add(X, Y, 4, NODES)
add(X, Y[:, None], 4, NODES[:3], NODES[:3, :1])
add(X, Y, 3, NODES, None, i([[0, 1], [0, 2]]), i([[0, 2], [1, 1]]))
row = "hsigmoid, a path shorter than the longest"
add(X, Y, 3, 0 * NODES, differs=row, gives=[[LOG2], [2 * LOG2]])
row = "hsigmoid, a logit beyond ±40"
add(f([[100]]), i([0]), 2, f([[1]]).view(Learnt), differs=row, gives=100)
add(X, Y, 4, 0 * HEAD, differs="hsigmoid, an input that needs no gradient", gives=2 * LOG2)

add, LABELS, TWO = adder("paddle", "ctc_loss"), i(WORDS, "int32"), i([2, 2])
for frames in [4, 4], [4, 2], [4, 1]:  # The second transcript needs three frames.
    reductions(add, FRAMES, LABELS, i(frames), TWO)
add(FRAMES, LABELS, i([4, 2]), TWO, norm_by_times=True)
add(FRAMES, LABELS, i([4, 2]), TWO, zero_infinity=True)
add(FRAMES, i([[1, -1], [2, 9]], "int32"), i([4, 4]), i([1, 1]))
add(FRAMES, f(WORDS), i([4, 4]), TWO)
add(ONE, WORDS[:1], i([1]), i([1]), differs=DTYPES, gives=LOG3)
add(FRAMES, LABELS - 1, i([4, 4]), TWO, differs=BLANK, gives=IndexError)
row = "CTC's mean or `norm_by_times` with a length of 0"
add(0 * FRAMES[:1], LABELS, i([1, 1]), i([1, 0]), differs=row, gives=LOG3)
row = "CTC, a label's logit more than 87 below the largest"
add(f([[[0, -200, 0]]]), LABELS[:1], i([1]), i([1]), differs=row, gives=200 + LOG2)
add(f([[[0, -inf, 0]]]), LABELS[:1], i([1]), i([1]), differs=row, gives=0)
