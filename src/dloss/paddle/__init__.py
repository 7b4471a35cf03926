"""The operators for Paddle's dynamic mode, with the signatures of `paddle.nn.functional`."""

from dloss.extras import require

require("paddle", "paddle", note="Paddle has no wheel for Python 3.14, or for Linux on Arm")

from dloss.paddle.functional import (
    binary_cross_entropy_with_logits,
    dropout,
    hsigmoid_loss,
    kl_div,
    sigmoid_cross_entropy_with_logits,
    sigmoid_focal_loss,
)
from dloss.paddle.layers import HSigmoidLoss
from dloss.paddle.softmax import cross_entropy
from dloss.paddle.speech import CTCLoss, ctc_loss

__all__ = [
    "CTCLoss",
    "HSigmoidLoss",
    "binary_cross_entropy_with_logits",
    "cross_entropy",
    "ctc_loss",
    "dropout",
    "hsigmoid_loss",
    "kl_div",
    "sigmoid_cross_entropy_with_logits",
    "sigmoid_focal_loss",
]
