"""Losses and gradients by α and β in float64, for lattices too long for `tests.truth`."""

import numpy as np

NEVER = -np.inf


def log_softmax(x):
    z = x - x.max(-1, keepdims=True)
    terms = np.sort(np.exp(z), -1)[..., :-1]
    return z - np.log1p(terms.sum(-1, keepdims=True))


def _ctc(scores, target, blank):
    def arrivals(scores, states):
        skips = np.r_[False, False, states[2:] != states[:-2]][: len(states)]
        rows = [np.where(np.arange(len(states)) < 2, 0.0, NEVER)]
        for frame in scores[:-1]:
            a = np.r_[NEVER, NEVER, rows[-1] + frame[states]]
            rows.append(np.logaddexp(np.logaddexp(a[2:], a[1:-1]), np.where(skips, a[:-2], NEVER)))
        return np.array(rows)

    if len(scores) < len(target) + np.sum(np.diff(target) == 0):
        return np.inf, np.zeros_like(scores)
    states = np.full(2 * len(target) + 1, blank)
    states[1::2] = target
    before, after = arrivals(scores, states), arrivals(scores[::-1], states[::-1])[::-1, ::-1]
    through = before + scores[:, states] + after
    total, gradient = np.logaddexp.reduce(through[0]), np.zeros_like(scores)
    np.subtract.at(gradient.T, states, np.exp(through - total).T)
    return -total, gradient


def _transducer(scores, target, blank):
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


def of_batch(x, targets, frames, lengths, blank, normalize=False):
    """For x [N, T, C] or [N, T, U + 1, C]: the losses, and the gradient of their sum."""
    solve, losses, gradient = _ctc if x.ndim == 3 else _transducer, [], np.zeros(x.shape)
    for n, (count, length) in enumerate(zip(frames, lengths, strict=True)):
        if not count:
            losses.append(np.inf if length or solve is _transducer else 0.0)
            continue
        own = (n, slice(count), slice(length + 1))[: x.ndim - 1]
        scores = log_softmax(x[own].astype(float)) if normalize else x[own].astype(float)
        loss, dx = solve(scores, list(targets[n][:length]), blank)
        losses.append(loss)
        gradient[own] = dx - np.exp(scores) * dx.sum(-1, keepdims=True) if normalize else dx
    return np.array(losses), gradient
