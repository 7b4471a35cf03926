"""One application of a model's head, kept as its operands in place of its result."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F

from dloss.torch import linear_cross_entropy, private, routes
from dloss.transformers.digest import digest


@dataclass
class Outcome:
    """What has become of the logits in one call of a model."""

    running: bool = True
    fused: bool = False
    obstacle: str | None = None  # the first thing that forced the ordinary path

    def blame(self, obstacle: str) -> None:
        self.obstacle = self.obstacle or obstacle


class Head:
    def __init__(
        self,
        module: torch.nn.Module,
        hidden: torch.Tensor,
        weight: torch.Tensor,
        bias: torch.Tensor | None,
        outcome: Outcome,
    ) -> None:
        # An empty product has the dtype that autocast chooses, and PyTorch's own checks.
        self.dtype = F.linear(hidden, weight[:0], None if bias is None else bias[:0]).dtype
        self.sharded = private.is_managed_by_fsdp(module)
        # FSDP, or a hook that offloads, may free the parameters as soon as the head returns.
        if self.sharded or private.may_have_hooks_after(module):
            weight, bias = weight.clone(), None if bias is None else bias.clone()
        self.operands = hidden.clone(), weight, bias  # The model may go on to change `hidden`.
        self.shape = (*hidden.shape[:-1], len(weight))
        self.device = hidden.device
        self.outcome = outcome
        self.grad_mode = torch.is_grad_enabled()
        self.requires_grad = self.grad_mode and any(
            a is not None and a.requires_grad for a in self.operands
        )
        self._checksums = self._checksum()

    def _checksum(self) -> list[torch.Tensor]:
        """Version counters miss `.data` and fused optimizers."""
        parameters = [a for a in self.operands[1:] if a is not None]
        for a in parameters:
            routes.check_memory("a parameter of the head", a)
        return [digest(a) for a in parameters]

    def logits(self) -> torch.Tensor:
        """What the head would have returned, outside autograd."""
        for then, now in zip(self._checksums, self._checksum(), strict=True):
            if then.device != now.device or not torch.equal(then, now):
                raise RuntimeError(
                    "dloss computes these logits when they are first read, and the head's weights "
                    "have changed since the model was called; read them before "
                    "optimizer.step(), for example with outputs.logits.detach()"
                )
        with torch.no_grad(), torch.autocast(self.device.type, enabled=False):
            hidden, weight, bias = (a if a is None else a.to(self.dtype) for a in self.operands)
            return F.linear(hidden, weight, bias)  # type: ignore[arg-type]

    def cross_entropy(self, target: torch.Tensor, **options: Any) -> torch.Tensor:
        """The loss of the flattened logits, in float32 or wider."""
        hidden, weight, bias = self.operands
        half = self.dtype.itemsize == 2
        dtype = torch.promote_types(self.dtype, torch.float32)
        with torch.autocast(self.device.type, self.dtype if half else None, enabled=half):
            loss = linear_cross_entropy(
                hidden.flatten(0, -2), weight, target, linear_bias=bias, dtype=dtype, **options
            )
        self.outcome.fused = True
        return loss
