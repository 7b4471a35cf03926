"""What each linear loss does with a chunk of logits."""

import abc
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from dloss.core import labels
from dloss.core.operator import Call
from dloss.ops import distillation
from dloss.ops.softmax import Transform
from dloss.torch import engines
from dloss.torch import namespace as xp
from dloss.torch.linear.softmax import Rows, Softmax, Upstream, kernels, product

Tokens = slice | Tensor  # which of the flattened tokens a chunk holds
Logits = Sequence[Tensor]  # a chunk's, for each head


class Objective(abc.ABC):
    """One call's loss, as a function of its heads' logits."""

    kept: Tensor  # whether each token counts
    shares: Tensor  # each token's part of a mean's divisor
    reach: Tensor | float  # about the largest slope by a logit, for an upstream gradient of 1
    columns: tuple[int, ...] = ()  # the shape of a token's value

    @abc.abstractmethod
    def measure(self, logits: Logits, tokens: Tokens) -> Any:
        """What the other two methods need to know of the logits."""

    @abc.abstractmethod
    def value(self, known: Any, tokens: Tokens) -> Tensor: ...

    @abc.abstractmethod
    def slopes(
        self, logits: Logits, tokens: Tokens, known: Any, g: Tensor, out: Sequence[Any]
    ) -> None:
        """Write the gradients of the logits to those of `out` that are not None."""


class _Labelled(Objective):
    def __init__(self, softmax: Softmax, target: Tensor, options: Any) -> None:
        if softmax.engine == "cpu":
            labels.check_range(xp, target, softmax.classes, options.ignore_index)
        self.labels, self.kept, bad = labels.classify(
            xp, target.reshape(-1), softmax.classes, options.ignore_index
        )
        self.valid = torch.where(bad, math.nan, self.kept.double())
        self.softmax, self.options = softmax, options


def _unless_masked(g: Tensor, factor: Tensor) -> Tensor:
    """g·factor. A bad label's factor is NaN, which an upstream gradient of 0 masks."""
    return torch.where(g == 0, 0.0, g * factor)


def softmax_of(call: Call, engine: str, weights: Tensor | None = None) -> Softmax:
    head, options = call.arrays[1], call.options
    transform = Transform(options.logit_scale, options.softcap)
    return Softmax(engine, transform, len(head), len(head), weights)


class CrossEntropy(_Labelled):
    """a·(z_loss·logsumexp² − (1−ε)·log p[label]) + ε/C·surprise, with a the label's weight."""

    def __init__(self, softmax: Softmax, target: Tensor, options: Any) -> None:
        super().__init__(softmax, target, options)
        w, self.shares = softmax.weights, self.valid
        # A log-sum-exp stays below about 64 wherever z_loss is in use.
        self.reach = options.logit_scale * (1 + 128 * options.z_loss)
        if w is not None:
            self.shares = torch.where(self.kept, self.valid * w[self.labels], 0.0)
            self.reach = self.reach * w.abs().max().double()
        self.keep = 1 - options.label_smoothing
        self.floor = options.label_smoothing / softmax.classes

    @classmethod
    def of(cls, call: Call, engine: str) -> "CrossEntropy":
        return cls(softmax_of(call, engine, call.arrays[4]), call.arrays[3], call.options)

    def measure(self, logits: Logits, tokens: Tokens) -> Rows:
        return self.softmax.measure(logits[0], self.labels[tokens], spread=bool(self.floor))

    def value(self, known: Rows, tokens: Tokens) -> Tensor:
        a = self.shares[tokens]
        loss = product(a * self.keep, -known.log_prob())
        if self.floor:
            loss += self.floor * known.surprise(self.softmax.mass)
        if self.options.z_loss:
            loss += product(a, self.options.z_loss * known.log_sum_exp() ** 2)
        return torch.where(self.kept[tokens], loss, 0.0)

    def slopes(
        self, logits: Logits, tokens: Tokens, known: Rows, g: Tensor, out: Sequence[Any]
    ) -> None:
        ga, z_loss = _unless_masked(g, self.shares[tokens]), self.options.z_loss
        upstream = Upstream(
            log_prob=-self.keep * ga,
            log_sum_exp=product(ga, 2 * z_loss * known.log_sum_exp()) if z_loss else None,
            surprise=self.floor * g if self.floor else None,
        )
        self.softmax.slopes(
            logits[0], self.labels[tokens], self.kept[tokens], known, upstream, out[0]
        )


class LogProbs(_Labelled):
    columns = (4,)

    def __init__(self, call: Call, engine: str) -> None:
        super().__init__(softmax_of(call, engine), call.arrays[3], call.options)
        self.reach = 16 * call.options.logit_scale  # An entropy's slope is below log(classes).

    def measure(self, logits: Logits, tokens: Tokens) -> Rows:
        return self.softmax.measure(logits[0], self.labels[tokens], every=True)

    def value(self, known: Rows, tokens: Tokens) -> Tensor:
        log_prob = known.log_prob() * self.valid[tokens]
        columns = log_prob, known.entropy(), known.log_sum_exp(), (known.argmax + 1).double()
        return torch.where(self.kept[tokens][:, None], torch.stack(columns, 1), 0.0)

    def slopes(
        self, logits: Logits, tokens: Tokens, known: Rows, g: Tensor, out: Sequence[Any]
    ) -> None:
        upstream = Upstream(
            _unless_masked(g[:, 0], self.valid[tokens]), log_sum_exp=g[:, 2], entropy=g[:, 1]
        )
        self.softmax.slopes(
            logits[0], self.labels[tokens], self.kept[tokens], known, upstream, out[0]
        )


class Distillation(Objective):
    def __init__(self, call: Call, engine: str) -> None:
        (x, *_, mask), options = call.arrays, call.options
        self.engine = engine
        tokens = math.prod(x.shape[:-1])
        self.kept = x.new_ones(tokens, dtype=torch.bool) if mask is None else mask.reshape(-1) != 0
        self.shares = self.kept
        self.reach = 64 / options.temperature  # A KL's slope grows with the log-ratios.
        work = "float64" if "float64" in (options.matmul, options.teacher_matmul) else "float32"
        self.options = distillation.Options(work, "none", options.divergence, options.temperature)

    def measure(self, logits: Logits, tokens: Tokens) -> list[Tensor]:
        call = Call(distillation.OP, (*logits, self.kept[tokens]), self.options)
        return engines.forward(call, self.engine, tensors=True)

    def value(self, known: list[Tensor], tokens: Tokens) -> Tensor:
        return known[0]

    def slopes(
        self, logits: Logits, tokens: Tokens, known: Any, g: Tensor, out: Sequence[Any]
    ) -> None:
        run = kernels(distillation.OP.package, self.engine, "backward")
        arrays = (*logits, self.kept[tokens])
        run(g.to(known[0].dtype), arrays, known[1:], (*out, None), self.options)
