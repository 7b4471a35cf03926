"""The operators for PyTorch, with the signatures of `torch.nn.functional` and `torch.nn`."""

from dloss.extras import require

require("torch", "torch")

from dloss.torch.functional import (
    binary_cross_entropy_with_logits,
    cross_entropy,
    distillation_loss,
    dropout,
    hsigmoid_loss,
    kl_div,
    nll_loss,
)
from dloss.torch.hsigmoid import HSigmoid
from dloss.torch.linear.functional import (
    LogProbs,
    linear_cross_entropy,
    linear_distillation_loss,
    linear_log_probs,
)
from dloss.torch.modules import BCEWithLogitsLoss, CrossEntropyLoss, Dropout, KLDivLoss, NLLLoss

__all__ = [
    "BCEWithLogitsLoss",
    "CrossEntropyLoss",
    "Dropout",
    "HSigmoid",
    "KLDivLoss",
    "LogProbs",
    "NLLLoss",
    "binary_cross_entropy_with_logits",
    "cross_entropy",
    "distillation_loss",
    "dropout",
    "hsigmoid_loss",
    "kl_div",
    "linear_cross_entropy",
    "linear_distillation_loss",
    "linear_log_probs",
    "nll_loss",
]
