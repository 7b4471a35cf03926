"""NLL that touches only the labels' scores."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from dloss.core import labels
from dloss.core.blocks import Blocks
from dloss.core.framework import Framework
from dloss.core.lean import times
from dloss.core.operator import Arrays, Call
from dloss.core.primitives import Array


def classes_last(x: Tensor) -> Tensor:
    return x.movedim(labels.class_axis(x), -1)


def read_labels(target: Tensor, classes: int, options: Any) -> tuple[Tensor, Tensor, Tensor]:
    """`labels.classify`, with a last axis of length 1."""
    return labels.classify(torch, target[..., None].long(), classes, options.ignore_index)  # type: ignore[return-value]


def of_kept(values: Tensor, kept: Tensor, bad: Tensor) -> Tensor:
    return values.where(kept, 0.0).masked_fill_(bad, math.nan)


def upstream(g: Tensor, kept: Tensor, bad: Tensor) -> Tensor:
    """A mask on the losses hides a bad label."""
    g = g[..., None]
    return of_kept(g, kept, bad & (g != 0))


def weighted(values: Tensor, w: Array, label: Tensor, kept: Tensor) -> Tensor:
    return values if w is None else times(w[label].to(values.dtype), values).where(kept, 0.0)


def _losses(x: Tensor, target: Tensor, w: Array, options: Any) -> tuple[Tensor, None]:
    x = classes_last(x)
    label, kept, bad = read_labels(target, x.shape[-1], options)
    scores = of_kept(-x.gather(-1, label).to(getattr(torch, options.dtype)), kept, bad)
    return weighted(scores, w, label, kept)[..., 0], None


def _fill(
    g: Tensor, x: Tensor, target: Tensor, w: Array, notes: None, gradients: Arrays, options: Any
) -> None:
    dx = classes_last(gradients[0])
    label, kept, bad = read_labels(target, dx.shape[-1], options)
    slope = weighted(-upstream(g, kept, bad), w, label, kept)
    dx.copy_(torch.where(bad, slope, 0.0).to(dx.dtype)).scatter_(-1, label, slope.to(dx.dtype))


def forward(framework: Framework, call: Call, into: None) -> list[Tensor]:
    return Blocks(framework, call, reads_rows=False).forward(_losses)


def backward(
    framework: Framework, call: Call, saved: Arrays, g: Tensor, wanted: Sequence[bool]
) -> list[Any]:
    blocks = Blocks(framework, call, reads_rows=False)
    return blocks.backward(saved, g, wanted, _fill, filled=[0])
