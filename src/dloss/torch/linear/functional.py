"""The losses of a linear head. docs/language-models.md defines them."""

from typing import Any

import torch
from torch import Tensor

from dloss.ops import linear_cross_entropy as _cross_entropy
from dloss.ops.base import Call
from dloss.torch import engines


def linear_cross_entropy(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    weight: Tensor | None = None,
    reduction: str = "mean",
    ignore_index: int | None = None,
    label_smoothing: float = 0.0,
    options: Any = None,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    z_loss: float = 0.0,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """`cross_entropy` of y = softcap·tanh(logit_scale·(input·linear_weightᵀ + bias) / softcap).

    `input` is [..., D], `linear_weight` [C, D] and `target` [...]. `z_loss` adds that many times
    logsumexp(y)² to each token's loss. `dtype` is the loss's: torch.float32 keeps a bfloat16
    model's loss unrounded, as autocast does.
    """
    op, arrays, chosen = _cross_entropy.bind(
        input, linear_weight, target, linear_bias, weight, reduction, ignore_index,
        label_smoothing, logit_scale, softcap, z_loss,
    )  # fmt: skip
    if dtype is None and torch.is_autocast_enabled(input.device.type) and chosen.dtype != "float64":
        dtype = torch.float32
    if dtype is not None:
        chosen = chosen._replace(dtype=str(dtype).rpartition(".")[2])
    return engines.evaluate(Call(op, arrays, chosen))
