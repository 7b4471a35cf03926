"""The speech losses, as functions and modules."""

# TorchScript skips a branch only if `is_scripting()` is its whole condition.
# ruff: noqa: SIM102

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dloss.core.backends import choice
from dloss.core.docstrings import described
from dloss.core.operator import Call
from dloss.heads import joiner
from dloss.ops import lattice
from dloss.torch import bridge, fallback, host, routes
from dloss.torch.linear import calls, matmul
from dloss.torch.overrides import as_leaf, dispatch, is_leaf, overridden

Lengths = Tensor | Sequence[int] | int

_JOINER = joiner.operator(matmul.choose)
bridge.register(lattice.CTC, lattice.RNNT, _JOINER)


def _tensor(value: Any) -> Any:
    """Lengths may be numbers, also symbolic ones, or tensors without axes."""
    if isinstance(value, Tensor) or value is None:
        return value
    if isinstance(value, (tuple, list)) and len(value) and isinstance(value[0], Tensor):
        return torch.stack([torch.as_tensor(each) for each in value])
    made = torch.tensor(value, device="cpu")
    return made if made.numel() else made.long()


def _beside(scores: Any, targets: Any, frames: Any, lengths: Any) -> tuple[Any, Any, Any]:
    """Labels and lengths may lie on any device."""

    def moved(a: Any) -> Any:
        are_tensors = isinstance(scores, Tensor) and isinstance(a, Tensor)
        return host.sent(a, scores.device) if are_tensors else a

    return moved(targets), moved(_tensor(frames)), moved(_tensor(lengths))


def _run(call: Call) -> Tensor:
    """A device without kernels borrows the CPU's: the formula has dozens of launches a frame."""
    x = call.arrays[0]
    if isinstance(x, Tensor) and choice.name == "auto" and not (x.is_cpu or x.is_meta):
        if routes.engine_for("auto", call) == "formula":
            there = tuple([None if a is None else a.cpu() for a in call.arrays])
            return bridge.run_loss(Call(call.op, there, bridge._as_loss(call).options)).to(x.device)
    return bridge.run_loss(call)


@fallback.scripted_as(F.ctc_loss)
@described()
def ctc_loss(
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: Lengths,
    target_lengths: Lengths,
    blank: int = 0,
    reduction: str = "mean",
    zero_infinity: bool = False,
) -> Tensor:
    """Connectionist temporal classification.

    The gradient is right for any scores, and not only behind a `log_softmax`.

    Examples:
        >>> import dloss.torch as L
        >>> scores = torch.zeros(1, 2, requires_grad=True)  # one frame: the blank, and a letter
        >>> L.ctc_loss(scores, torch.tensor([1]), [1], [1]).backward()
        >>> scores.grad[0, 1]  # PyTorch gives 0.
        tensor(-1.)
    """
    if overridden(log_probs, targets, input_lengths, target_lengths):
        return dispatch(ctc_loss, locals())
    if isinstance(targets, Tensor) and (targets.is_floating_point() or targets.dtype == torch.bool):
        targets = targets.long()  # PyTorch takes those too.
    lengths, longest = _tensor(target_lengths), None
    if isinstance(lengths, Tensor) and not routes.watched() and routes.plain([lengths]):
        longest = lattice.longest_of(targets, lengths)
    given = _beside(log_probs, targets, input_lengths, lengths)
    reduction = "mean" if reduction == "elementwise_mean" else reduction
    return _run(lattice.bind_ctc(log_probs, *given, blank, reduction, zero_infinity, longest))


@described()
def rnnt_loss(
    logits: Tensor,
    targets: Tensor,
    logit_lengths: Lengths,
    target_lengths: Lengths,
    blank: int = -1,
    clamp: float = -1,
    reduction: str = "mean",
    fused_log_softmax: bool = True,
) -> Tensor:
    """The transducer's loss, with torchaudio's signature.

    Examples:
        >>> import dloss.torch as L
        >>> L.rnnt_loss(torch.zeros(1, 2, 2, 2), torch.tensor([[0]]), [2], [1])
        tensor(1.3863)
    """
    if overridden(logits, targets, logit_lengths, target_lengths):
        return dispatch(rnnt_loss, locals())
    given = _beside(logits, targets, logit_lengths, target_lengths)
    call = lattice.bind_rnnt(logits, *given, blank, clamp, reduction, fused_log_softmax)
    if call.options.clamp is not None and torch.is_grad_enabled():
        if routes.choose(call.arrays, routes.engine_for(choice.name, call)) == routes.AUTODIFF:
            raise RuntimeError(
                "clamp changes only the hand-written backward pass, which cannot run under "
                "torch.func or forward mode, or on tensor subclasses; leave it at -1"
            )
    return _run(call)


@described()
def linear_rnnt_loss(
    encoder: Tensor,
    predictor: Tensor,
    weight: Tensor,
    targets: Tensor,
    logit_lengths: Lengths,
    target_lengths: Lengths,
    *,
    bias: Tensor | None = None,
    activation: str = "tanh",
    blank: int = -1,
    reduction: str = "mean",
) -> Tensor:
    """The transducer's joiner and loss, without the joint tensor.

    Examples:
        >>> import dloss.torch as L
        >>> encoder, predictor, head = torch.ones(1, 2, 8), torch.ones(1, 2, 8), torch.zeros(2, 8)
        >>> L.linear_rnnt_loss(encoder, predictor, head, torch.tensor([[0]]), [2], [1])
        tensor(1.3863)
    """
    if overridden(encoder, predictor, weight, bias, targets):
        return dispatch(linear_rnnt_loss, locals())
    given = _beside(encoder, targets, logit_lengths, target_lengths)
    call = joiner.bind(
        _JOINER, encoder, predictor, weight, *given, bias, activation, blank, reduction
    )
    call = calls.prepare(_JOINER, call, None, None)
    # A meta tensor has no lengths to read.
    return host.evaluate(call) if encoder.is_meta else calls.run(call)


@described("ctc_loss", "blank reduction zero_infinity")
class CTCLoss(nn.CTCLoss):
    """`ctc_loss` as a subclass of PyTorch's module.

    Examples:
        >>> import dloss.torch as L
        >>> L.CTCLoss()(torch.full((2, 2), 0.5).log(), torch.tensor([1]), [2], [1])
        tensor(0.2877)
    """

    def forward(
        self, log_probs: Tensor, targets: Tensor, input_lengths: Tensor, target_lengths: Tensor
    ) -> Tensor:
        if not torch.jit.is_scripting():
            if is_leaf(self, log_probs):
                return as_leaf(self, log_probs, targets, input_lengths, target_lengths)
        return ctc_loss(
            log_probs, targets, input_lengths, target_lengths, self.blank, self.reduction,
            self.zero_infinity,
        )  # fmt: skip


@described("rnnt_loss", "blank clamp reduction fused_log_softmax")
class RNNTLoss(nn.Module):
    """`rnnt_loss` as a module.

    Examples:
        >>> import dloss.torch as L
        >>> L.RNNTLoss()(torch.zeros(1, 2, 2, 2), torch.tensor([[0]]), [2], [1])
        tensor(1.3863)
    """

    def __init__(
        self,
        blank: int = -1,
        clamp: float = -1.0,
        reduction: str = "mean",
        fused_log_softmax: bool = True,
    ) -> None:
        super().__init__()
        self.blank, self.clamp = blank, clamp
        self.reduction, self.fused_log_softmax = reduction, fused_log_softmax

    def forward(
        self, logits: Tensor, targets: Tensor, logit_lengths: Lengths, target_lengths: Lengths
    ) -> Tensor:
        return rnnt_loss(
            logits, targets, logit_lengths, target_lengths, self.blank, self.clamp, self.reduction,
            self.fused_log_softmax,
        )  # fmt: skip
