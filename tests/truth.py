"""Each operator's true value and gradients, in mpmath. It shares no arithmetic with dloss.

An operator here takes its public arguments, with arrays of `mpf`. It returns its value and a
function from the upstream gradient to the gradients by name, before they are unbroadcast.
"""

import math
from dataclasses import dataclass

import mpmath
import numpy as np

mp = mpmath.mp.clone()
mp.dps = 50
ZERO, ONE = mp.mpf(0), mp.mpf(1)


def _each(function, arguments=1):
    each = np.errstate(all="ignore")(np.frompyfunc(function, arguments, 1).__call__)
    return lambda *arrays: np.asarray(each(*arrays), object)


exact = _each(lambda x: mp.mpf(float(x)))
exp, expm1, log1p = _each(mp.exp), _each(mp.expm1), _each(mp.log1p)
log = _each(lambda x: mp.nan if x < 0 else mp.log(x))
softplus = _each(lambda x: mp.log1p(mp.exp(x)))
sigmoid = _each(lambda x: 1 / (1 + mp.exp(-x)))
_product = _each(lambda a, b: ZERO if 0 in (a, b) and a == a and b == b else a * b, 2)


def times(first, *others):
    """A product in which 0 × inf is 0."""
    return _product(first, times(*others)) if others else first


@dataclass
class Truth:
    """A result, and the sum of its terms' magnitudes, to which its error is relative."""

    value: np.ndarray
    scale: np.ndarray

    def map(self, function):
        return Truth(*(np.asarray(function(a), object) for a in (self.value, self.scale)))

    def by(self, factor):
        return Truth(times(self.value, factor), times(self.scale, abs(factor)))

    def where(self, kept):
        return self.map(lambda a: np.where(kept, a, ZERO))

    def sum(self, axis=None, keepdims=False):
        return self.map(lambda a: np.sum(a, axis, keepdims=keepdims, initial=ZERO))

    def summed_to(self, shape):
        padded = (1,) * (np.ndim(self.value) - len(shape)) + shape
        ones = tuple(axis for axis, size in enumerate(padded) if size == 1)
        return self.sum(ones).map(lambda a: a.reshape(shape))

    def __add__(self, other):
        return Truth(self.value + other.value, self.scale + other.scale)


def terms(*parts):
    return Truth(np.asarray(sum(parts), object), np.asarray(sum(map(abs, parts)), object))


def _reduced(loss, reduction, count):
    """The value, and its derivative by each term."""
    if reduction == "none":
        return loss, ONE
    if reduction == "sum":
        return loss.sum(), ONE
    return (loss.sum().by(ONE / count), ONE / count) if count else (terms(mp.nan), ZERO)


def binary_cross_entropy_with_logits(
    input, target, weight=ONE, reduction="mean", pos_weight=ONE, ignore_index=None, normalize=False
):
    x, y, w, p = input, exact(target), weight, pos_weight
    kept = np.asarray(y != ignore_index, bool)
    count, up, down = int(kept.sum()), softplus(x), softplus(-x)
    bare = terms(times(p, y, down), times(1 - y, up))
    value, share = _reduced(bare.by(w).where(kept), reduction, count)
    if normalize:
        share = ONE / count if count else ZERO
        value = value.by(share)

    def gradients(g):
        gw = times(g * share, w)
        found = {
            "input": terms((1 - y) * sigmoid(x), -times(p, y, sigmoid(-x))).by(gw),
            "target": terms(times(p, down), -up).by(gw),
            "weight": bare.by(g * share),
            "pos_weight": terms(times(y, down)).by(gw),
        }
        return {name: d.where(kept) for name, d in found.items()}

    return value, gradients


def sigmoid_focal_loss(inputs, targets, alpha=0.25, gamma=2, reduction="none"):
    x, y, alpha, gamma = inputs, exact(targets), mp.mpf(alpha), mp.mpf(gamma)
    p, q, up, down = sigmoid(x), sigmoid(-x), softplus(x), softplus(-x)
    miss, entropy = y * q + (1 - y) * p, times(y, down) + times(1 - y, up)
    a, da = (ONE, ZERO) if alpha < 0 else (alpha * y + (1 - alpha) * (1 - y), 2 * alpha - 1)
    focus = miss**gamma
    # The slope by `miss`. Where that is 0, the entropy vanishes as it does.
    rate = times(gamma, focus, np.where(miss == 0, ONE, entropy / np.where(miss == 0, ONE, miss)))
    value, share = _reduced(terms(times(a, focus, entropy)), reduction, np.size(focus))

    def gradients(g):
        dx = terms(
            times(rate, p, q, 1 - y), -times(rate, p, q, y), focus * (1 - y) * p, -focus * y * q
        )
        dy = terms(times(rate, q), -times(rate, p), times(focus, down), -times(focus, up)).by(a)
        dy += terms(times(da, focus, entropy))
        return {"inputs": dx.by(a * g * share), "targets": dy.by(g * share)}

    return value, gradients


def _log_softmax(x):
    out = np.empty(x.shape, object)
    for row in np.ndindex(x.shape[:-1]):
        top = max(range(x.shape[-1]), key=x[row].__getitem__)
        gaps = x[row] - x[row][top]
        gaps[top] = ZERO
        out[row] = gaps - mp.log1p(mp.fsum(exp(np.delete(gaps, top))))
    return out


def _classified(input, target, weight, ignore_index, reduction, smoothing, softmax):
    axis = min(1, input.ndim - 1)
    x, soft = np.moveaxis(input, axis, -1), target.ndim == input.ndim
    classes, smoothing = x.shape[-1], mp.mpf(smoothing)
    w = exact(np.ones(classes)) if weight is None else weight
    if soft:
        t, kept, count = np.moveaxis(target, axis, -1), True, math.prod(x.shape[:-1])
    else:
        kept = (target.astype(np.int64) != ignore_index)[..., None]
        t = exact((target[..., None] == np.arange(classes)) & kept)
        count = np.sum(t * w, initial=ZERO)
    x = np.where(kept, x, ZERO)
    log_p, u = _log_softmax(x) if softmax else x, (1 - smoothing) * t + smoothing / classes
    q = u * w
    value, share = _reduced(terms(times(q, -log_p)).where(kept).sum(-1), reduction, count)

    def gradients(g):
        g = np.asarray(g * share, object)[..., None]
        dx, dw = terms(-q), terms(times(u, -log_p))
        if softmax:
            mass, p = q.sum(-1, keepdims=True), exp(log_p)
            subtracts = soft or smoothing
            dx = terms(mass * p, -q) if subtracts else terms((mass - q) * p, q * expm1(log_p))
        if reduction == "mean" and count and not soft:
            dw = dw + value.by(-t)
        dx, dt, dw = (d.by(g).where(kept) for d in (dx, terms(times(w, -log_p)), dw))
        return {
            "input": dx.map(lambda a: np.moveaxis(a, -1, axis)),
            "target": dt.by(1 - smoothing).map(lambda a: np.moveaxis(a, -1, axis)),
            "weight": dw,
        }

    return value, gradients


def cross_entropy(
    input, target, weight=None, ignore_index=-100, reduction="mean", label_smoothing=0.0
):
    return _classified(input, target, weight, ignore_index, reduction, label_smoothing, True)


def nll_loss(input, target, weight=None, ignore_index=-100, reduction="mean"):
    return _classified(input, target, weight, ignore_index, reduction, 0.0, False)


def kl_div(input, target, reduction="mean", log_target=False):
    x, target = np.broadcast_arrays(input, exact(target))
    t, log_t = (exp(target), target) if log_target else (target, log(target))
    count = math.prod(x.shape[:1] if reduction == "batchmean" else x.shape)
    value, share = _reduced(terms(times(t, log_t), times(t, -x)), reduction, count)

    def gradients(g):
        factor = t if log_target else exact(t != 0)
        slope = terms(times(factor, log_t), factor, times(factor, -x))
        return {"input": terms(-t).by(g * share), "target": slope.by(g * share)}

    return value, gradients


def distillation_loss(
    student_logits, teacher_logits, divergence="forward_kl", temperature=1.0, mask=None,
    reduction="mean", beta=0.5,
):  # fmt: skip
    kept = np.full(student_logits.shape[:-1], True) if mask is None else np.asarray(mask != 0, bool)
    rate, kept = 1 / mp.mpf(temperature), kept[..., None]
    names = ["teacher_logits", "student_logits"]
    logs = [_log_softmax(np.where(kept, x, ZERO) * rate) for x in (teacher_logits, student_logits)]
    if divergence == "reverse_kl":
        names, logs = names[::-1], logs[::-1]

    def kl(log_p, log_q):
        """KL(p‖q), and its gradient by p's logits."""
        p = exp(log_p)
        parts = terms(times(p, log_p), times(p, -log_q))
        whole = parts.sum(-1, keepdims=True)
        return whole, parts + whole.by(-p)

    if divergence == "jensen_shannon":
        high, low = np.maximum(*logs), np.minimum(*logs)
        apart = np.where(high == -mp.inf, ZERO, low - high)
        beta = ONE * mp.mpf(beta)
        log_m = high + log1p(expm1(apart) * np.where(logs[0] == high, 1 - beta, beta))
        (first, by_p), (second, by_q) = (kl(each, log_m) for each in logs)
        loss, by_p, by_q = first.by(beta) + second.by(1 - beta), by_p.by(beta), by_q.by(1 - beta)
    else:
        (loss, by_p), by_q = kl(*logs), terms(exp(logs[1]), -exp(logs[0]))
    value, share = _reduced(loss.where(kept).sum(-1), reduction, int(kept.sum()))

    def gradients(g):
        g = np.asarray(g * share * rate, object)[..., None]
        return {name: d.by(g).where(kept) for name, d in zip(names, (by_p, by_q), strict=True)}

    return value, gradients


def _default_path(label, classes):
    v = label + classes
    while v > 1:
        yield (v >> 1) - 1, v & 1
        v >>= 1


def _listed_path(table, code):
    for node, bit in zip(table, code, strict=True):
        if node < 0:
            return
        yield int(node), int(bit != 0)


def hsigmoid_loss(
    input, target, weight, bias=None, tree=None, path_table=None, path_code=None,
    ignore_index=-100, reduction="mean", clip=None, sparse=False,
):  # fmt: skip
    def zeros(*shape):
        return terms(exact(np.zeros(shape)))

    def add(total, index, term):
        total.value[index] += term.value[()]
        total.scale[index] += term.scale[()]

    kept = [i for i in range(len(input)) if target is None or int(target[i]) != ignore_index]
    table, code = tree.paths() if tree else (path_table, path_code)
    loss, steps = zeros(len(input)), []
    for i in kept:
        if table is None:
            path = _default_path(int(target[i]), len(weight) + 1)
        else:
            path = _listed_path(*(a[target[i] if tree else i] for a in (table, code)))
        for node, bit in path:
            z = terms(ZERO if bias is None else bias[node], *times(weight[node], input[i]))
            u, noise, moving = z.value[()] * (1 - 2 * bit), z.scale, ONE
            if clip is not None and abs(u) > clip:
                u, noise, moving = mp.sign(u) * clip, ZERO, ZERO
            # An error in z, relative to its terms, is passed on by the slope of what follows.
            s, sp = sigmoid(u), softplus(u)
            add(loss, i, Truth(sp, np.asarray(sp + times(s, noise))))
            slope = Truth(s, np.asarray(s + times(s, sigmoid(-u), noise)))
            steps.append((i, node, slope.by(moving * (1 - 2 * bit))))
    value, share = _reduced(loss, reduction, len(kept))

    def gradients(g):
        g = np.broadcast_to(g * share, len(input))
        dx, dw, db = zeros(*input.shape), zeros(*weight.shape), zeros(len(weight))
        for i, node, slope in steps:
            dz = slope.by(g[i])
            add(dx, i, dz.by(weight[node]))
            add(dw, node, dz.by(input[i]))
            add(db, node, dz)
        return {"input": dx, "weight": dw, "bias": db}

    return value, gradients


def philox(counter, key):
    """Philox4x32-10, from a 128-bit counter and a 64-bit key to four words."""
    c0, c1, c2, c3 = (counter >> shift & 0xFFFFFFFF for shift in (0, 32, 64, 96))
    k0, k1 = key & 0xFFFFFFFF, key >> 32 & 0xFFFFFFFF
    for _ in range(10):
        high0, low0 = divmod(c0 * 0xD2511F53, 2**32)
        high1, low1 = divmod(c2 * 0xCD9E8D57, 2**32)
        c0, c1, c2, c3 = high1 ^ c1 ^ k0, low1, high0 ^ c3 ^ k1, low0
        k0, k1 = (k0 + 0x9E3779B9) % 2**32, (k1 + 0xBB67AE85) % 2**32
    return c0, c1, c2, c3


def dropout(input, p=0.5, training=True, mode="upscale_in_train", axis=None, seed=None):
    upscale, p, kept = mode == "upscale_in_train", mp.mpf(p), True
    factor = ONE if upscale else 1 - p
    if training:
        varying = range(input.ndim) if axis is None else np.atleast_1d(axis) % input.ndim
        shape = [size if i in varying else 1 for i, size in enumerate(input.shape)]
        words = [philox(i // 4, seed)[i % 4] for i in range(math.prod(shape))]
        kept = np.array([word >= p * 2**32 for word in words], bool).reshape(shape)
        factor = 1 / (1 - p) if upscale and p < 1 else ONE
    return terms(input).by(factor).where(kept), lambda g: {"input": terms(g).by(factor).where(kept)}
