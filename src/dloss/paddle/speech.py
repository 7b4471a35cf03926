"""CTC with Paddle's signature. docs/speech.md defines it."""

from paddle import Tensor, nn

from dloss.core import checks
from dloss.core.primitives import cast, reduce
from dloss.ops import lattice
from dloss.paddle import namespace as xp
from dloss.paddle.array import Array, as_array
from dloss.paddle.bridge import run, untraced


def _per(loss: Array, counts: Array) -> Array:
    counts = counts.reshape(loss.shape)
    return loss / xp.astype(xp.where(counts > 1, counts, 1), loss.dtype)


@untraced
def ctc_loss(
    log_probs: Tensor,
    labels: Tensor,
    input_lengths: Tensor,
    label_lengths: Tensor,
    blank: int = 0,
    reduction: str = "mean",
    norm_by_times: bool = False,
    zero_infinity: bool = False,
) -> Tensor:
    """−log P(labels), for `labels` [N, S]. As in Paddle, `log_probs` [T, N, C] are logits.

    "mean" divides each loss by its labels' number first. `norm_by_times` divides each sample's
    gradient by its frames, and leaves the loss alone. A sample with no path has an infinite loss,
    or 0 with `zero_infinity`, and no gradient.
    """
    x, y = as_array("log_probs", log_probs), as_array("labels", labels)
    frames = as_array("input_lengths", input_lengths)
    lengths = as_array("label_lengths", label_lengths)
    call = lattice.bind_ctc(x, y, frames, lengths, blank, reduction, zero_infinity, normalize=True)
    if not norm_by_times:
        return run(call).tensor
    each = call._replace(options=call.options._replace(reduction="none"))
    loss = run(each, checks.work_dtype(x))
    finite = xp.where(xp.isinf(loss), 0.0, loss)
    loss = loss.detach() + _per(finite - finite.detach(), frames)
    loss = _per(loss, lengths) if reduction == "mean" else loss
    return cast(xp, reduce(xp, loss, reduction, call.arrays[2].shape[0]), x.dtype).tensor


class CTCLoss(nn.CTCLoss):
    """See `ctc_loss`."""

    def forward(
        self,
        log_probs: Tensor,
        labels: Tensor,
        input_lengths: Tensor,
        label_lengths: Tensor,
        norm_by_times: bool = False,
    ) -> Tensor:
        return ctc_loss(
            log_probs, labels, input_lengths, label_lengths, self.blank, self.reduction,
            norm_by_times, self.zero_infinity,
        )  # fmt: skip
