"""CTC with Paddle's signature."""

from paddle import Tensor, nn

from dloss.core import checks
from dloss.core.docstrings import described
from dloss.core.primitives import cast, reduce
from dloss.ops import lattice
from dloss.paddle import namespace as xp
from dloss.paddle.bridge import run, untraced
from dloss.paddle.namespace import Array, as_array


def _per(loss: Array, counts: Array) -> Array:
    counts = counts.reshape(loss.shape)
    return loss / xp.astype(xp.where(counts > 1, counts, 1), loss.dtype)


@untraced
@described()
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
    """Connectionist temporal classification.

    Args:
        log_probs: As in Paddle, logits `[T, N, C]`. Their log-softmax gives the scores.
        labels: `[N, S]`.
        norm_by_times: Divide each sample's gradient by its frames, and leave the loss alone.
        zero_infinity: It changes nothing: as in Paddle, a sample with no path always gives 0.

    Examples:
        >>> import dloss.paddle as P
        >>> labels, lengths = paddle.to_tensor([[1]]), paddle.to_tensor([[2], [1]])
        >>> f"{P.ctc_loss(paddle.zeros([2, 1, 2]), labels, *lengths).item():.4f}"
        '0.2877'
    """
    x, y = as_array("log_probs", log_probs), as_array("labels", labels)
    frames = as_array("input_lengths", input_lengths)
    lengths = as_array("label_lengths", label_lengths)
    call = lattice.bind_ctc(x, y, frames, lengths, blank, reduction, True, normalize=True)
    if not norm_by_times:
        return run(call).tensor
    each = call._replace(options=call.options._replace(reduction="none"))
    loss = run(each, checks.work_dtype(x))
    loss = loss.detach() + _per(loss - loss.detach(), frames)
    loss = _per(loss, lengths) if reduction == "mean" else loss
    return cast(xp, reduce(xp, loss, reduction, call.arrays[2].shape[0]), x.dtype).tensor


@described("ctc_loss", "blank reduction zero_infinity")
class CTCLoss(nn.CTCLoss):
    """`ctc_loss` as a subclass of Paddle's layer.

    Args:
        zero_infinity: It changes nothing: as in Paddle, a sample with no path always gives 0.

    Examples:
        >>> import dloss.paddle as P
        >>> labels, lengths = paddle.to_tensor([[1]]), paddle.to_tensor([[2], [1]])
        >>> f"{P.CTCLoss()(paddle.zeros([2, 1, 2]), labels, *lengths).item():.4f}"
        '0.2877'
    """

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
