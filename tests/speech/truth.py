"""Each sample's loss and gradient: by writing out every alignment, or for long ones in float64."""

import itertools

import numpy as np

NEVER = -np.inf


def log_softmax(x):
    z = x - x.max(-1, keepdims=True)
    terms = np.sort(np.exp(z), -1)[..., :-1]
    return z - np.log1p(terms.sum(-1, keepdims=True))


def _over(paths, scores):
    """Each path is the indices of the scores that it adds."""
    logs = np.array([sum((scores[i] for i in path), scores.dtype.type(0)) for path in paths])
    gradient = np.zeros_like(scores)
    if not len(logs) or logs.max() == NEVER:
        return np.inf, gradient
    shares = log_softmax(logs)
    for path, share in zip(paths, np.exp(shares), strict=True):
        for i in path:
            gradient[i] -= share
    return shares.max() - logs.max(), gradient


def ctc_by_paths(scores, target, blank):
    def spelt(path):
        return [c for c, _ in itertools.groupby(path) if c != blank]

    every = itertools.product({blank, *target}, repeat=len(scores))
    return _over([list(enumerate(p)) for p in every if spelt(p) == list(target)], scores)


def rnnt_by_paths(scores, target, blank):
    frames, paths = len(scores), []
    steps = frames + len(target)
    for emitting in itertools.combinations(range(steps - 1), len(target)) if frames else ():
        t, u, path = 0, 0, []
        for step in range(steps):
            path.append((t, u, target[u] if step in emitting else blank))
            t, u = (t, u + 1) if step in emitting else (t + 1, u)
        paths.append(path)
    return _over(paths, scores)


def ctc_by_table(scores, target, blank):
    def arrivals(scores, states):
        skips = np.r_[False, False, states[2:] != states[:-2]][: len(states)]
        rows = [np.where(np.arange(len(states)) < 2, 0.0, NEVER)]
        for frame in scores[:-1]:
            a = np.r_[NEVER, NEVER, rows[-1] + frame[states]]
            rows.append(np.logaddexp(np.logaddexp(a[2:], a[1:-1]), np.where(skips, a[:-2], NEVER)))
        return np.array(rows)

    states = np.full(2 * len(target) + 1, blank)
    states[1::2] = target
    before, after = arrivals(scores, states), arrivals(scores[::-1], states[::-1])[::-1, ::-1]
    through = before + scores[:, states] + after
    total, gradient = np.logaddexp.reduce(through[0]), np.zeros_like(scores)
    np.subtract.at(gradient.T, states, np.exp(through - total).T)
    return -total, gradient


def rnnt_by_table(scores, target, blank):
    def arrivals(blanks, labels):
        """Along a frame, a running sum takes the labels' scores out and puts them back."""
        rows = [np.r_[0.0, np.cumsum(labels[0])]]
        for down, along in zip(blanks, labels[1:], strict=True):
            run = np.r_[0.0, np.cumsum(along)]
            rows.append(run + np.logaddexp.accumulate(rows[-1] + down - run))
        return np.array(rows)

    u = np.arange(len(target))
    blanks, labels = scores[..., blank], scores[:, u, target]
    before = arrivals(blanks[:-1], labels)
    after = arrivals(blanks[-2::-1, ::-1], labels[::-1, ::-1])[::-1, ::-1] + blanks[-1, -1]
    total, gradient = after[0, 0], np.zeros_like(scores)
    gradient[:-1, :, blank] = -np.exp(before[:-1] + blanks[:-1] + after[1:] - total)
    gradient[-1, -1, blank] = -1
    gradient[:, u, target] = -np.exp(before[:, :-1] + labels + after[:, 1:] - total)
    return -total, gradient


def of_batch(solve, x, targets, frames, lengths, blank, normalize=False):
    """For x [N, T, C] or [N, T, U + 1, C]: the losses, and the gradient of their sum."""
    losses, gradient = [], np.zeros(x.shape)
    wide = np.longdouble if solve in (ctc_by_paths, rnnt_by_paths) else np.float64
    for n, (count, length) in enumerate(zip(frames, lengths, strict=True)):
        own = (n, slice(count), slice(length + 1))[: x.ndim - 1]
        scores = log_softmax(x[own].astype(wide)) if normalize else x[own].astype(wide)
        loss, slopes = solve(scores, list(targets[n][:length]), blank)
        if normalize:
            slopes = slopes - np.exp(scores) * slopes.sum(-1, keepdims=True)
        losses.append(float(loss))
        gradient[own] = slopes
    return np.array(losses), gradient
