"""From the softmax kernels' sums to a row's quantities, and from their gradients back.

This is arithmetic on one number a token, in float64. A sharded vocabulary joins its sums here.
"""

import functools
import importlib
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dloss.ops.softmax import Slopes, Statistics, Transform
from dloss.ops.softmax.formula import join
from dloss.torch import namespace as xp
from dloss.torch.host import HOST


def kernels(package: str, engine: str, name: str) -> Callable[..., Any]:
    """A function of an operator's `cpu` or `gpu` module, with the same arguments on both."""
    if engine == "cpu":
        return functools.partial(getattr(importlib.import_module(f"{package}.cpu"), name), HOST)
    return getattr(importlib.import_module(f"{package}.gpu"), name)


def product(factor: Tensor, value: Tensor) -> Tensor:
    """With 0 × inf = 0."""
    return torch.where((factor == 0) & value.isinf(), 0.0, factor * value)


class Rows(NamedTuple):
    """With gap = top − y: what is known of each row's softmax."""

    top: Tensor
    rest: Tensor  # Σ exp(−gap), without one largest term
    picked: Tensor  # y at the label
    moment: Any = None  # Σ exp(−gap)·gap
    spread: Any = None  # Σ w·gap
    argmax: Any = None

    def gap(self) -> Tensor:
        return torch.where(self.picked == self.top, 0.0, self.top - self.picked)

    def log_prob(self) -> Tensor:
        return -self.gap() - self.rest.log1p()

    def log_sum_exp(self) -> Tensor:
        return self.top + self.rest.log1p()

    def entropy(self) -> Tensor:
        return self.rest.log1p() + self.moment / (1 + self.rest)

    def surprise(self, mass: Tensor | int) -> Tensor:
        """−Σ w·log p, where Σ w is `mass`."""
        return self.spread + mass * self.rest.log1p()


class Upstream(NamedTuple):
    """The gradients of `Rows`' quantities, or None for zeros."""

    log_prob: Tensor
    log_sum_exp: Tensor | None = None
    entropy: Tensor | None = None
    surprise: Tensor | None = None


@dataclass
class Softmax:
    """A softmax over `classes`, of which this process holds `width` from `first` on."""

    engine: str
    transform: Transform
    classes: int
    width: int
    weights: Tensor | None = None  # of every class
    first: int = 0
    gather: Callable[[Tensor], Tensor] | None = None  # stacks a tensor of every shard

    @functools.cached_property
    def mass(self) -> Tensor | int:
        return self.classes if self.weights is None else self.weights.sum(dtype=torch.float64)

    def _own_weights(self, wanted: bool, work: torch.dtype) -> Tensor | None:
        if self.weights is None or not wanted:
            return None
        return self.weights[self.first : self.first + self.width].to(work)

    def measure(self, z: Tensor, labels: Tensor, spread: bool = False, every: bool = False) -> Rows:
        """`every` asks for the entropy and the argmax."""
        work = torch.promote_types(z.dtype, torch.float32)
        sums = z.new_empty((5, len(z)), dtype=work)
        argmax = torch.empty_like(labels) if every else None
        optional = sums[3] if every else None, sums[4] if spread else None
        w, lowest = (
            self._own_weights(spread, work),
            torch.finfo(work).min if self.gather else -math.inf,
        )
        run = kernels("dloss.ops.softmax", self.engine, "statistics")
        statistics = Statistics(sums[0], sums[1], sums[2], *optional, argmax)
        run(z, labels - self.first, w, statistics, self.transform, lowest)
        top, root, picked, moment, total = sums.double()
        rows = Rows(
            top, root * root, picked, moment, total if spread else torch.zeros_like(top), argmax
        )
        return self._joined(rows, w) if self.gather else rows

    def _joined(self, own: Rows, w: Tensor | None) -> Rows:
        assert self.gather is not None
        mass = torch.zeros_like(own.top) + (self.width if w is None else w.double().sum())
        shards = self.gather(torch.stack([own.top, own.rest, own.picked, own.spread, mass]))
        tops, rests, picked, spreads, masses = shards.unbind(1)
        top, rest, gaps = join(xp, tops, rests, -math.inf)
        return Rows(top, rest, picked.sum(0), spread=(spreads + product(masses, gaps)).sum(0))

    def slopes(
        self, z: Tensor, labels: Tensor, kept: Tensor, rows: Rows, g: Upstream, dz: Tensor
    ) -> None:
        """Write the logits' gradient to `dz`. With p = softmax(y) and E the mean under p:

        d log p[label] = hot − p;  d logsumexp = p;  d entropy = p·(gap − E gap);
        d surprise = mass·p − w.
        """
        whole, log_p = 1 + rows.rest, rows.log_prob()
        p, own = log_p.exp(), -g.log_prob * log_p.expm1()
        by_p = torch.zeros_like(p) if g.log_sum_exp is None else g.log_sum_exp
        tilt = None
        if g.entropy is not None:
            by_p, tilt = by_p - g.entropy * rows.moment / whole, g.entropy / whole
            own = own + g.entropy * product(p, rows.gap())
        if g.surprise is not None:
            by_p = by_p + g.surprise * self.mass
            own = own - g.surprise * (1 if self.weights is None else self.weights[labels])
        work = torch.promote_types(z.dtype, torch.float32)
        parts = rows.top, own + by_p * p, (by_p - g.log_prob) / whole, tilt, g.surprise
        slopes = Slopes(kept, *(None if part is None else part.to(work) for part in parts))
        run = kernels("dloss.ops.softmax", self.engine, "slopes")
        w = self._own_weights(g.surprise is not None, work)
        run(z, labels - self.first, w, slopes, dz, self.transform)
