"""NLL that touches only the labels' scores."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from dloss.core.blocks import Blocks
from dloss.core.framework import Framework
from dloss.core.labels import class_axis
from dloss.core.lean import nan_of, times
from dloss.core.operator import Arrays, Call
from dloss.core.primitives import Array


def classes_last(x: Tensor) -> Tensor:
    return x.movedim(class_axis(x), -1)


def _for_indexing(x: Tensor) -> Tensor:
    """PyTorch gathers and scatters faster along the classes' own axis. In half precision it would
    first copy the whole array to float32."""
    x = x.movedim(-1, class_axis(x))
    return x.view(torch.int16) if x.itemsize == 2 else x


class Labels:
    """A block's, with a last axis of length 1."""

    def __init__(self, target: Tensor, classes: int, options: Any) -> None:
        given = target.unsqueeze(-1).long()
        self.index = given.clamp(0, classes - 1)
        self.ignored, self.outside = given == options.ignore_index, given != self.index

    def get(self, x: Tensor) -> Tensor:
        found = _for_indexing(x).gather(class_axis(x), _for_indexing(self.index))
        return classes_last(found.view(x.dtype))

    def put(self, x: Tensor, values: Tensor) -> Tensor:
        index, values = _for_indexing(self.index), _for_indexing(values.to(x.dtype))
        _for_indexing(x).scatter_(class_axis(x), index, values)
        return x

    def weighted(self, values: Tensor, w: Array) -> Tensor:
        return values if w is None else times(w[self.index].to(values.dtype), values)

    def finished(self, losses: Tensor) -> Tensor:
        return losses.masked_fill_(self.outside, math.nan).masked_fill_(self.ignored, 0.0)[..., 0]

    def upstream(self, g: Tensor, w: Array) -> tuple[Tensor, Tensor]:
        """Each row's, and that times its label's weight. They are 0 where a label is ignored, and
        NaN where it is bad, unless a mask on the losses hides it."""
        g = g.unsqueeze(-1).expand_as(self.index)
        g = g.masked_fill(self.outside & g.bool(), math.nan).masked_fill_(self.ignored, 0.0)
        return g, g if w is None else self.weighted(g, w).masked_fill_(self.ignored, 0.0)


def _losses(x: Tensor, target: Tensor, w: Array, options: Any) -> tuple[Tensor, None]:
    x = classes_last(x)
    labels = Labels(target, x.shape[-1], options)
    scores = labels.get(x).to(getattr(torch, options.dtype))
    return labels.finished(labels.weighted(-scores, w)), None


def _fill(
    g: Tensor, x: Tensor, target: Tensor, w: Array, notes: None, gradients: Arrays, options: Any
) -> None:
    dx = classes_last(gradients[0])
    labels = Labels(target, dx.shape[-1], options)
    g, at_label = labels.upstream(g, w)
    dx.copy_(nan_of(g).where(labels.outside, 0.0).to(dx.dtype))
    labels.put(dx, -at_label)


def forward(framework: Framework, call: Call, into: None) -> list[Tensor]:
    return Blocks(framework, call, load=0).forward(_losses)


def backward(
    framework: Framework, call: Call, saved: Arrays, g: Tensor, wanted: Sequence[bool]
) -> list[Any]:
    blocks = Blocks(framework, call, load=0)
    return blocks.backward(saved, g, wanted, _fill, covered=[0])
