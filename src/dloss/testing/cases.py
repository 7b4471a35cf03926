"""The inputs on which each operator is hard. Every list begins with an easy one.

Sizes such as 37 and 1031 leave a ragged last block at any block size, and no two axes are equal,
so that a function which takes another form of input fails loudly.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.random import Generator

from dloss.core.primitives import log_softmax
from dloss.ops.hsigmoid.tree import Tree

TAILS = np.array([0.5, 3, 6, 9, 12, 17, 20, 30, 39, 45, 60, 85, 100])
TAILS = np.concatenate([TAILS, -TAILS])
RATE = 0.3  # dropout's p, in the cases that are not about p


class Case(NamedTuple):
    name: str
    arguments: dict[str, Any]  # by dloss's names
    form: str = ""  # a kind of input that a function need not take
    limit: bool = False  # The true result is a limit, such as that of 0 × inf.


def _case(
    name: str, base: dict[str, Any], form: str = "", limit: bool = False, **more: Any
) -> Case:
    return Case(name, {"reduction": "none"} | base | more, form, limit)


def _logits(r: Generator, *shape: int) -> np.ndarray:
    return 2 * r.standard_normal(shape)


def _weights(r: Generator, *shape: int) -> np.ndarray:
    return r.uniform(0.2, 3, shape)


def _probabilities(r: Generator, *shape: int) -> np.ndarray:
    t = r.uniform(0.2, 1, shape) ** 3
    return t / t.sum(-1, keepdims=True)


def _put(x: np.ndarray, value: float, every: int = 3) -> np.ndarray:
    return np.where(np.arange(x.size).reshape(x.shape) % every == 1, value, x)


def _sharpened(x: np.ndarray) -> np.ndarray:
    """The first row stays as it is, to show how large a result outside the tails would be."""
    return np.concatenate([x[:1], 12 * x[1:]])


def _both_sides(logits: np.ndarray) -> dict[str, Any]:
    """A row of the logits against targets of 0, and one against targets of 1."""
    sides = np.array([[0.0], [1.0]]) * np.ones(len(logits))
    return {"input": np.stack([logits] * 2), "target": sides}


def _reductions(base: dict[str, Any], what: str = "", **more: Any) -> Iterator[Case]:
    for reduction in "none", "mean", "sum":
        yield _case(f"{what}reduction={reduction!r}", base, reduction=reduction, **more)


def bce(r: Generator) -> Iterator[Case]:
    def plain(*shape: int) -> dict[str, Any]:
        return {"input": _logits(r, *shape), "target": 1.0 * r.integers(2, size=shape)}

    base, soft = plain(5, 7), plain(5, 7) | {"target": r.uniform(0.05, 0.95, (5, 7))}
    yield from _reductions(base)
    yield _case("soft targets", soft)
    yield _case("logits of exactly 0", soft, input=_put(soft["input"], 0))
    yield _case("tails", _both_sides(TAILS))
    yield _case("huge logits", _both_sides(TAILS * 50))
    for shape in (1, 1), (3, 1031), (133, 3):
        yield _case("ragged sizes", plain(*shape), reduction="mean")
    yield from _reductions(soft, "weight, ", weight=_weights(r, 5, 7))
    yield _case("pos_weight", soft, pos_weight=_weights(r, 7))
    both = {"weight": _weights(r, 5, 7), "pos_weight": _weights(r, 7)}
    yield _case("both weights", soft | both, input=_put(soft["input"], 0), reduction="mean")
    ignored = {"target": _put(base["target"], -7), "ignore_index": -7}
    yield from _reductions(base | ignored, "ignored elements, ")
    yield _case("normalize", base | ignored, normalize=True)
    infinite = {"input": np.array([[-np.inf, np.inf, 1]]), "target": np.array([[0.0, 1, 1]])}
    yield _case("infinite logits", infinite, limit=True)


def focal(r: Generator) -> Iterator[Case]:
    """Each names its `alpha`, whose default differs between frameworks."""
    base: dict[str, Any] = {"input": _logits(r, 5, 7), "alpha": 0.25}
    base["target"] = 1.0 * r.integers(2, size=(5, 7))
    yield from _reductions(base)
    yield _case("soft targets", base, target=r.uniform(0.05, 0.95, (5, 7)))
    yield _case("logits of exactly 0", base, input=_put(base["input"], 0))
    tails = base | _both_sides(TAILS)
    yield _case("tails", tails)
    yield _case("tails with a gamma below 1", tails, gamma=0.5)
    yield _case("another alpha and gamma", base, alpha=0.7, gamma=1.5)


def _labelled(r: Generator, rows: int, classes: int) -> dict[str, Any]:
    target = r.integers(classes, size=rows)
    target[0], target[-1] = 0, classes - 1
    return {"input": _logits(r, rows, classes), "target": target}


def _by_label(r: Generator, base: dict[str, Any], classes: int) -> Iterator[Case]:
    """What all losses with class indices share."""
    target, weight = base["target"], _weights(r, classes)
    yield from _reductions(base)
    yield from _reductions(base, "class weights, ", weight=weight)
    padded = base | {"target": _put(target, -100).astype(int), "ignore_index": -100}
    yield from _reductions(padded, "ignored rows, ", form="ignored rows")
    yield _case("an ignored class", base, ignore_index=int(target[-1]), reduction="mean")
    yield _case("ignored rows and weights", padded, "ignored rows", weight=weight, reduction="mean")
    nothing = padded | {"target": np.full_like(target, -100)}
    yield _case("every row ignored", nothing, "ignored rows", True, reduction="sum")
    yield _case("label smoothing", base, label_smoothing=0.1)
    smooth = padded | {"label_smoothing": 0.25, "reduction": "mean"}
    yield _case("label smoothing and ignored rows", smooth, "ignored rows")
    yield _case("label smoothing and weights", smooth, "ignored rows", weight=weight)


def nll(r: Generator) -> Iterator[Case]:
    base = _labelled(r, 6, 11)
    yield from _by_label(r, base, 11)
    for rows, classes in (1, 2), (3, 1031), (133, 3), (2, 33001):
        yield _case("ragged sizes", _labelled(r, rows, classes), reduction="mean")
    others = np.arange(11) != base["target"][:, None]
    masked = np.where(others, _put(base["input"], -np.inf), base["input"])
    yield _case("masked classes", base, input=masked)
    grid = {"input": _logits(r, 2, 5, 3, 4), "target": r.integers(5, size=(2, 3, 4))}
    yield _case("trailing axes", grid, "trailing axes")


def cross_entropy(r: Generator) -> Iterator[Case]:
    yield from nll(r)
    base = _labelled(r, 6, 11)
    yield _case("equal logits", base, input=np.zeros((6, 11)))
    tails = np.tile(np.c_[TAILS, np.zeros((len(TAILS), 2))], (2, 1))
    yield _case("tails", {"input": tails, "target": np.repeat([0, 2], len(TAILS))})
    for offset in 200, -200:
        yield _case(f"logits near {offset}", base, input=base["input"] + offset)
    late = np.c_[np.full((3, 1100), -np.inf), _logits(r, 3, 5)]
    yield _case("whole blocks masked", {"input": late, "target": np.array([1100, 1104, 1102])})
    soft, form = base | {"target": _probabilities(r, 6, 11)}, "probabilities as targets"
    yield from _reductions(soft, "soft targets, ", form=form)
    sparse = _put(soft["target"], 0)
    sparse /= sparse.sum(-1, keepdims=True)
    yield _case("zero targets", soft, form, target=sparse)
    yield _case("soft targets and weights", soft, form, weight=_weights(r, 11), reduction="mean")
    yield _case("soft targets and smoothing", soft, form, label_smoothing=0.1)
    masked = _put(soft["input"], -np.inf)
    yield _case("masked classes of probability 0", soft, form, True, input=masked, target=sparse)


def kl_div(r: Generator) -> Iterator[Case]:
    def plain(*shape: int) -> dict[str, Any]:
        return {"input": np.log(_probabilities(r, *shape)), "target": _probabilities(r, *shape)}

    base = plain(5, 7)
    x, t = base["input"], base["target"]
    yield from _reductions(base)
    yield _case("reduction='batchmean'", base, reduction="batchmean")
    yield _case("zero targets", base, target=_put(t, 0))
    yield _case("one-hot targets", base, target=np.eye(5, 7))
    yield _case("tails", base, input=_put(x, -60, 4), target=_put(t, 1e-20))
    for shape in (1, 2), (3, 1031), (133, 3):
        yield _case("ragged sizes", plain(*shape), reduction="sum")
    yield from _reductions(base, "log_target, ", target=np.log(t), log_target=True)
    yield _case("log_target in a tail", base, target=_put(np.log(t), -70), log_target=True)
    masked = {"input": _put(x, -np.inf), "target": _put(t, 0)}
    yield _case("masked classes of probability 0", masked, limit=True)


def hsigmoid(r: Generator) -> Iterator[Case]:
    def plain(rows: int, width: int, classes: int) -> dict[str, Any]:
        labelled = _labelled(r, rows, classes)
        weight, bias = _logits(r, classes - 1, width) / width, _logits(r, classes - 1)
        return labelled | {"input": _logits(r, rows, width), "weight": weight, "bias": bias}

    base = plain(5, 3, 8)
    yield from _reductions(base)
    yield _case("no bias", {k: a for k, a in base.items() if k != "bias"})
    tails = {"input": np.tile(TAILS, 2)[:, None], "target": np.repeat([0, 1], len(TAILS))}
    tails |= {"weight": np.ones((1, 1)), "bias": np.zeros(1)}
    yield _case("tails", tails)
    yield _case("logits of exactly 0", base, input=np.zeros((5, 3)), bias=np.zeros(7))
    yield _case("paths of unequal length", plain(13, 3, 11))
    yield _case("ragged sizes", plain(133, 37, 4), reduction="mean")
    padded = base | {"target": _put(base["target"], -100).astype(int), "ignore_index": -100}
    yield from _reductions(padded, "ignored rows, ")
    yield _case("clip", tails, clip=10.0)
    yield _case("sparse", plain(3, 5, 64), sparse=True)
    tree = Tree.huffman(2.0 ** np.arange(8))
    yield _case("a Huffman tree", base, tree=tree)
    table, code = (paths[base["target"]] for paths in tree.paths())
    yield _case("a path table", base, path_table=table, path_code=code)


def dropout(r: Generator) -> Iterator[Case]:
    def plain(*shape: int) -> dict[str, Any]:
        x = _weights(r, *shape) * r.choice([-1, 1], shape)
        return {"input": x, "training": True, "p": RATE}

    base = plain(67, 131)
    yield Case("training", base)
    for shape in (1031,), (3, 5, 7):
        yield Case("ragged sizes", plain(*shape))
    for p in 0.0, 0.05, 0.9, 1.0:
        yield Case(f"p={p}", base | {"p": p}, limit=p == 1)
    yield Case("evaluation", base | {"training": False})
    for training in True, False:
        mode = {"mode": "downscale_in_infer", "training": training}
        yield Case(f"downscale_in_infer, {training=}", base | mode)
    for axis in 0, 1:
        yield Case(f"{axis=}", base | {"axis": axis})


def distillation(r: Generator) -> Iterator[Case]:
    def pair(student: np.ndarray, teacher: np.ndarray) -> dict[str, Any]:
        return {"student_logits": student, "teacher_logits": teacher}

    s, t = _logits(r, 5, 7), _logits(r, 5, 7)
    base, others = pair(s, t), np.arange(5)[:, None] > 0
    yield from _reductions(base)
    yield from _reductions(base, "a token mask, ", mask=np.arange(5) % 3 != 1)
    for shape in (1, 2), (3, 1031), (133, 3):
        yield _case("ragged sizes", pair(_logits(r, *shape), _logits(r, *shape)), reduction="mean")
    yield _case("leading axes", pair(_logits(r, 2, 3, 5), _logits(r, 2, 3, 5)), "leading axes")
    for divergence in {}, {"divergence": "reverse_kl"}, {"divergence": "jensen_shannon"}:
        what = "".join(f"{name}, " for name in divergence.values())
        yield _case(f"{what}a temperature", base | divergence, temperature=2.5)
        yield _case(f"{what}tails", pair(_sharpened(s), _sharpened(t)) | divergence)
        near = np.where(others, s + 1e-3 * t, t)
        yield _case(f"{what}nearly equal logits", pair(s, near) | divergence)
        masked = pair(_put(s, -np.inf), _put(t, -np.inf))
        yield _case(f"{what}masked classes", masked | divergence, limit=True)


def _head(r: Generator, rows: int, width: int, classes: int) -> dict[str, Any]:
    head = {"input": _logits(r, rows, width), "linear_weight": _logits(r, classes, width) / width}
    return _labelled(r, rows, classes) | head


def _of_head(r: Generator, base: dict[str, Any]) -> Iterator[Case]:
    yield _case("a bias", base, linear_bias=_logits(r, 11))
    for sizes in (1, 16, 2), (3, 37, 1031), (133, 16, 3):
        yield _case("ragged sizes", _head(r, *sizes))
    yield _case("tails", base, input=_sharpened(base["input"]))
    yield _case("logit_scale", base, logit_scale=0.5)
    yield _case("softcap", base, softcap=1.5)


def linear_cross_entropy(r: Generator) -> Iterator[Case]:
    base = _head(r, 6, 16, 11)
    yield from _by_label(r, base, 11)
    yield from _of_head(r, base)
    yield _case("z_loss", base, z_loss=0.1, reduction="mean")


def linear_log_probs(r: Generator) -> Iterator[Case]:
    base = _head(r, 6, 16, 11)
    yield _case("ordinary inputs", base)
    yield from _of_head(r, base)
    padded = _put(base["target"], -100).astype(int)
    yield _case("ignored rows", base, "ignored rows", target=padded, ignore_index=-100)


def linear_distillation(r: Generator) -> Iterator[Case]:
    def heads(rows: int, classes: int) -> dict[str, Any]:
        made = {}
        for who in "student", "teacher":
            made[f"{who}_input"] = _logits(r, rows, 16)
            made[f"{who}_weight"] = _logits(r, classes, 16) / 16
        return made

    base = heads(6, 11)
    yield from _reductions(base)
    yield from _reductions(base, "a token mask, ", mask=np.arange(6) % 3 != 1)
    yield _case("biases", base, student_bias=_logits(r, 11), teacher_bias=_logits(r, 11))
    for sizes in (1, 2), (3, 1031), (133, 3):
        yield _case("ragged sizes", heads(*sizes))
    yield _case("tails", base | {k: _sharpened(a) for k, a in base.items() if "input" in k})
    yield _case("a temperature", base, temperature=2.5)
    for divergence in "reverse_kl", "jensen_shannon":
        yield _case(divergence, base, divergence=divergence)


def _batch(r: Generator, frames: list[int], lengths: list[int], classes: int) -> dict[str, Any]:
    """No label is the first class or the last, so that either can be the blank."""
    return {
        "log_probs": log_softmax(np, _logits(r, max(frames), len(frames), classes)),
        "targets": r.integers(1, classes - 1, (len(frames), max(lengths))),
        "input_lengths": np.array(frames),
        "target_lengths": np.array(lengths),
    }


def ctc(r: Generator) -> Iterator[Case]:
    """The scores are normalised, but where a case says otherwise."""
    full, base = _batch(r, [9] * 3, [4] * 3, 7), _batch(r, [9, 7, 5], [4, 2, 3], 7)
    x, targets = base["log_probs"], base["targets"]
    yield from _reductions(full)
    yield from _reductions(base, "unequal lengths, ")
    yield _case("repeated labels", base, targets=np.tile([2, 2, 2, 5], (3, 1)))
    yield _case("the last class as the blank", base, blank=6)
    yield _case("scores that are not normalised", base, log_probs=_logits(r, *x.shape))
    yield _case("tails", base, log_probs=log_softmax(np, np.where([[1], [0], [0]], x, 6 * x)))
    yield _case("ragged sizes", _batch(r, [133, 90], [37, 11], 5))
    yield _case("an empty target", base, "empty targets", target_lengths=np.array([4, 0, 3]))
    joined = targets[np.arange(4) < base["target_lengths"][:, None]]
    yield _case("labels end to end", base, "labels end to end", targets=joined)
    masked = np.where(np.arange(7) == 6, -np.inf, x)
    masked[0, :, 0] = -np.inf  # The paths that begin with a label are left.
    yield _case("masked classes", base, limit=True, log_probs=log_softmax(np, masked))
    short = {"input_lengths": np.array([9, 7, 2]), "zero_infinity": True}
    yield _case("a sample with no path", base | short, limit=True)
