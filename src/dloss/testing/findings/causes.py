"""Name the likely cause of a wrong gradient from samples of it."""

import numpy as np


def _border(name: str, good: np.ndarray, bad: np.ndarray) -> str:
    """A sentence on the threshold that parts the right samples from the wrong ones, if one does."""
    if min(good.size, bad.size) < 2:
        return ""
    if bad.min() > good.max():
        right, wrong = f"<= {good.max():.4g}", f">= {bad.min():.4g}"
    elif bad.max() < good.min():
        right, wrong = f">= {good.min():.4g}", f"<= {bad.max():.4g}"
    else:
        return ""
    return f"It was right where {name} {right}, and wrong where {name} {wrong}."


def classify(
    name: str, x: np.ndarray, expected: np.ndarray, got: np.ndarray, allowed: np.ndarray
) -> tuple[str, str]:
    """A cause and a sentence. `x` is the input at each sample, or NaN if it has no one value."""
    wrong = ~(np.abs(got - expected) <= allowed)
    telling = wrong | (np.abs(expected) > 4 * allowed)
    if not np.isfinite(got[wrong]).all():
        return "NaN" if np.isnan(got[wrong]).any() else "infinite", "The true result is finite."
    if not got.any():
        return "missing gradient", "It is None or zero, although the value depends on this input."
    sharp = np.argmax(np.abs(expected) / allowed * wrong)
    factor = got[sharp] / expected[sharp]
    margin = allowed * max(1, abs(factor)) + np.abs(got) * allowed[sharp] / abs(expected[sharp])
    explained = (np.abs(got - factor * expected) <= margin).all()
    if explained and 0 < abs(factor) < np.inf and telling.sum() >= min(2, x.size):
        if abs(factor + 1) < 0.02:
            return "sign", "It has the right size and the wrong sign."
        return "constant factor", f"It is {factor:.6g} times what it should be."
    bad, good = x[wrong & ~np.isnan(x)], x[telling & ~wrong & ~np.isnan(x)]
    zero = " It is 0 there." if not got[wrong].any() else ""
    zero = " It should be 0 there." if (np.abs(expected) <= allowed)[wrong].all() else zero
    if bad.size > 1 and good.size and bad.min() == bad.max() and bad[0] not in good:
        return "wrong at a point", f"It is wrong only where {name} = {bad[0]:.8g}.{zero}"
    if border := _border(name, good, bad) or _border(f"|{name}|", np.abs(good), np.abs(bad)):
        return "wrong in a region", border + zero
    if (telling & ~wrong).sum() > telling.sum() / 4:
        share = f"{wrong.sum()} of the {telling.sum()} entries that were compared"
        return "wrong in a region", f"It is wrong in {share}.{zero}"
    return "wrong formula", f"It is wrong in most entries, and by no one factor.{zero}"
