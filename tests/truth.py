"""Each operator's true value and gradients, in mpmath. It shares no arithmetic with dloss.

An operator here takes its public arguments, with arrays of `mpf`. It returns its value and a
function from the upstream gradient to the gradients by name, before they are unbroadcast.
"""

import itertools
import math
from dataclasses import astuple, dataclass

import mpmath
import numpy as np

mp = mpmath.mp.clone()
mp.dps = 50
ZERO, ONE = mp.mpf(0), mp.mpf(1)


def _each(function, arguments=1):
    each = np.errstate(all="ignore")(np.frompyfunc(function, arguments, 1).__call__)
    return lambda *arrays: np.asarray(each(*arrays), object)


exact = _each(lambda x: mp.mpf(float(x)))
exp, expm1, log1p, tanh = map(_each, (mp.exp, mp.expm1, mp.log1p, mp.tanh))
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


def _logsumexp(x, log_p):
    return x.max(-1, keepdims=True) - log_p.max(-1, keepdims=True)


def _through_log_softmax(q, log_p):
    """The gradient of −Σ q·log p by the logits, with no cancelling where p is near 1."""
    return terms((q.sum(-1, keepdims=True) - q) * exp(log_p), q * expm1(log_p))


def _classified(
    input, target, weight, ignore_index, reduction, smoothing, softmax, axis=None, stays=True,
    z_loss=0,
):  # fmt: skip
    """Only the classes that `stay` are in the softmax."""
    axis = min(1, input.ndim - 1) if axis is None else axis
    x, soft = np.moveaxis(input, axis, -1), target.ndim == input.ndim
    classes, smoothing = x.shape[-1], mp.mpf(smoothing)
    w = exact(np.ones(classes)) if weight is None else weight
    if soft:
        t, kept, count = np.moveaxis(target, axis, -1), True, math.prod(x.shape[:-1])
    else:
        kept = (target.astype(np.int64) != ignore_index)[..., None]
        t = exact((target[..., None] == np.arange(classes)) & kept)
        count = np.sum(t * w, initial=ZERO)
    x, stays = np.where(stays, np.where(kept, x, ZERO), -mp.inf), np.broadcast_to(stays, x.shape)
    log_p = _log_softmax(x) if softmax else x
    u = (1 - smoothing) * t + smoothing * stays / stays.sum(-1, keepdims=True)
    q, own = u * w, ONE if soft else (t * w).sum(-1, keepdims=True)
    z = _logsumexp(x, log_p) if z_loss else ZERO
    loss = terms(times(q, -log_p)).sum(-1, keepdims=True) + terms(z_loss * own * z**2)
    value, share = _reduced(loss.where(kept).sum(-1), reduction, count)

    def gradients(g):
        g = np.asarray(g * share, object)[..., None]
        dx, dw = terms(-q), terms(times(u, -log_p))
        if softmax and (soft or smoothing):
            dx = terms(q.sum(-1, keepdims=True) * exp(log_p), -q)
        elif softmax:
            dx = _through_log_softmax(q, log_p)
        if z_loss:
            dx += terms(2 * z_loss * own * z * exp(log_p))
            dw += terms(ZERO if soft else z_loss * t * z**2)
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


def _head(x, weight, bias, scale=1, softcap=None, kept=True):
    """The logits, and a function from their gradient to those of the first four arguments."""
    x, scale = (np.where(kept, a, ZERO) for a in (x, np.asarray(scale, object)[..., None]))
    z = x @ weight.T + (ZERO if bias is None else bias)
    bounded = None if softcap is None else tanh(z * scale / softcap)

    def gradients(dy):
        dy = dy if softcap is None else dy.by(1 - bounded**2)
        dz, rows = dy.by(scale), x.reshape(-1, x.shape[-1])
        by_class = dz.map(lambda a: a.reshape(-1, len(weight)).T)
        dweight = Truth(ZERO + by_class.value @ rows, ZERO + by_class.scale @ abs(rows))
        return Truth(dz.value @ weight, dz.scale @ abs(weight)), dweight, dz, dy.by(z).sum(-1)

    return z * scale if softcap is None else softcap * bounded, gradients


def _named(names, gradients):
    return dict(zip(names.split(), gradients, strict=False))


def _listed(ids, classes):
    return (ids[..., None] == np.arange(classes)).any(-2)


def _stays(exclude, own, classes):
    return True if exclude is None else ~_listed(exclude, classes) | _listed(own, classes)


_HEAD = "input linear_weight linear_bias logit_scale"


def linear_cross_entropy(
    input, linear_weight, target, linear_bias=None, weight=None, reduction="mean",
    ignore_index=-100, label_smoothing=0.0, logit_scale=1, softcap=None, z_loss=0, exclude=None,
    chunk_size=None,
):  # fmt: skip
    kept = target.ndim == input.ndim or (target != ignore_index)[..., None]
    y, to_head = _head(input, linear_weight, linear_bias, logit_scale, softcap, kept)
    stays = _stays(exclude, target[..., None], len(linear_weight))
    value, pullback = _classified(
        y, target, weight, ignore_index, reduction, label_smoothing, True, -1, stays, z_loss
    )

    def gradients(g):
        found = pullback(g)
        return found | _named(_HEAD, to_head(found["input"]))

    return value, gradients


def linear_log_probs(
    input, linear_weight, target, linear_bias=None, logit_scale=1, softcap=None, exclude=None,
    chunk_size=None,
):  # fmt: skip
    """Its results lie side by side, as `tests.contract.side_by_side` puts them."""
    ids, classes = target.reshape(*input.shape[:-1], -1), len(linear_weight)
    kept, hot = (ids != -100).any(-1, keepdims=True), ids[..., None] == np.arange(classes)
    y, to_head = _head(input, linear_weight, linear_bias, logit_scale, softcap, kept)
    y = np.where(_stays(exclude, ids, classes), y, -mp.inf)
    log_p = _log_softmax(y)
    p, picked = exp(log_p), times(exact(hot), log_p[..., None, :]).sum(-1)
    entropy, top = -times(p, log_p).sum(-1, keepdims=True), y.max(-1, keepdims=True)
    argmax = Truth(exact(np.where(kept, y.argmax(-1, keepdims=True), -1)), exact(0 * kept))
    parts = [a.where(kept) for a in (terms(picked), terms(entropy))]
    parts += terms(top, _logsumexp(y, log_p) - top).where(kept), argmax
    value = Truth(*(np.concatenate(a, -1) for a in zip(*map(astuple, parts), strict=True)))

    def gradients(g):
        dy = terms(times(p, -log_p), -p * entropy).by(g[..., -3:-2]) + terms(p * g[..., -2:-1])
        for k in range(ids.shape[-1]):
            dy += _through_log_softmax(exact(hot[..., k, :]), log_p).by(-g[..., k, None])
        return _named(_HEAD, to_head(dy.where(kept)))

    return value, gradients


def linear_binary_cross_entropy(
    input, linear_weight, positives, linear_bias=None, pos_weight=ONE, reduction="mean",
    chunk_size=None,
):  # fmt: skip
    z, to_head = _head(input, linear_weight, linear_bias)
    target, each = _listed(positives, len(linear_weight)), reduction == "none"
    value, pullback = binary_cross_entropy_with_logits(z, target, ONE, reduction, pos_weight)

    def gradients(g):
        found = pullback(g[..., None] if each else g)
        return found | _named(_HEAD, to_head(found["input"]))

    return value.sum(-1) if each else value, gradients


def linear_distillation_loss(mask=None, chunk_size=None, **arguments):
    kept, logits, to_heads = mask is None or (mask != 0)[..., None], {}, {}
    defaults = dict(input=None, weight=None, bias=None, logit_scale=1, softcap=None)
    for side in "student", "teacher":
        head = [arguments.pop(f"{side}_{name}", default) for name, default in defaults.items()]
        logits[f"{side}_logits"], to_heads[side] = _head(*head, kept)
    value, pullback = distillation_loss(**logits, mask=mask, **arguments)

    def gradients(g):
        found = pullback(g)
        return {
            f"{side}_{name}": gradient
            for side, to_head in to_heads.items()
            for name, gradient in zip(defaults, to_head(found[f"{side}_logits"]), strict=False)
        }

    return value, gradients


def _ctc_paths(frames, target, blank):
    """Each is the indices of the scores that it adds."""
    for path in itertools.product({blank, *target}, repeat=frames):
        if [c for c, _ in itertools.groupby(path) if c != blank] == target:
            yield list(enumerate(path))


def _transducer_paths(frames, target, blank):
    steps = frames + len(target)
    for emitting in itertools.combinations(range(steps - 1), len(target)) if frames else ():
        t, u, path = 0, 0, []
        for step in range(steps):
            path.append((t, u, target[u] if step in emitting else blank))
            t, u = (t, u + 1) if step in emitting else (t + 1, u)
        yield path


def _aligned(paths_of, scores, targets, frames, lengths, blank, no_path=mp.inf):
    """Each sample's loss and each score's posterior, by writing out every alignment."""
    loss, posteriors = terms(np.full(len(scores), ONE * no_path)), np.full(scores.shape, ZERO)
    if targets.ndim == 1:
        targets = np.split(targets, np.cumsum(lengths)[:-1])
    for n, own in enumerate(scores):
        paths = list(paths_of(frames[n], targets[n][: lengths[n]].tolist(), blank))
        logs = np.array([mp.fsum(own[i] for i in path) for path in paths], object)
        if paths and logs.max() != -mp.inf:
            shares = _log_softmax(logs)
            loss.value[n], loss.scale[n] = -_logsumexp(logs, shares)[0], ZERO
            for path, share in zip(paths, exp(shares), strict=True):
                loss.scale[n] += times(share, mp.fsum(abs(own[i]) for i in path))[()]
                for i in path:
                    posteriors[n][i] += share
    return loss, posteriors


def _by_sample(g, gradient):
    return gradient.by(np.reshape(g, (-1, *[1] * (gradient.value.ndim - 1))))


def ctc_loss(
    log_probs, targets, input_lengths, target_lengths, blank=0, reduction="mean",
    zero_infinity=False,
):  # fmt: skip
    loss, posteriors = _aligned(
        _ctc_paths, log_probs.swapaxes(0, 1), targets, input_lengths, target_lengths, blank,
        ZERO if zero_infinity else mp.inf,
    )  # fmt: skip
    weight = ONE / exact(np.maximum(target_lengths, 1)) if reduction == "mean" else ONE
    value, share = _reduced(loss.by(weight), reduction, len(posteriors))

    def gradients(g):
        found = _by_sample(g * share * weight, terms(-posteriors))
        return {"log_probs": found.map(lambda a: a.swapaxes(0, 1))}

    return value, gradients


def _within(lengths, size):
    return np.arange(size) < lengths[:, None]


def rnnt_loss(
    logits, targets, logit_lengths, target_lengths, blank=-1, clamp=-1, reduction="mean",
    fused_log_softmax=True,
):  # fmt: skip
    _, frames, positions, _ = logits.shape
    kept = (
        _within(logit_lengths, frames)[:, :, None] & _within(target_lengths + 1, positions)[:, None]
    )
    x = np.where(kept[..., None], logits, ZERO)
    x = _log_softmax(x) if fused_log_softmax else x
    loss, q = _aligned(_transducer_paths, x, targets, logit_lengths, target_lengths, blank)
    value, share = _reduced(loss, reduction, len(x))
    dx = _through_log_softmax(q, x) if fused_log_softmax else terms(-q)
    if clamp > 0:
        dx.value = np.clip(dx.value, -clamp * ONE, clamp * ONE)
    return value, lambda g: {"logits": _by_sample(g * share, dx)}


def linear_rnnt_loss(
    encoder, predictor, weight, targets, logit_lengths, target_lengths, bias=None,
    activation="tanh", **options,
):  # fmt: skip
    e, p = (
        np.where(_within(lengths, a.shape[1])[..., None], a, ZERO)
        for a, lengths in ((encoder, logit_lengths), (predictor, target_lengths + 1))
    )
    sums = e[:, :, None] + p[:, None]
    hidden = tanh(sums) if activation == "tanh" else np.maximum(sums, ZERO)
    derivative = 1 - hidden**2 if activation == "tanh" else exact(sums > 0)
    z, to_head = _head(hidden, weight, bias)
    value, pullback = rnnt_loss(z, targets, logit_lengths, target_lengths, **options)

    def gradients(g):
        dhidden, *others = to_head(pullback(g)["logits"])
        dsums = Truth(dhidden.value * derivative, dhidden.scale)  # 1 − tanh² subtracts.
        return _named("encoder predictor weight bias", (dsums.sum(2), dsums.sum(1), *others))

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
