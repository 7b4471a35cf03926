"""`torch.nn.functional` with dloss's operators in place of its own, and their modules."""

import typing as _typing

from dloss.extras import require

require("torch", "torch")

if _typing.TYPE_CHECKING:  # Of two imports of one name, mypy believes the first.
    from dloss.torch.functional import (
        binary_cross_entropy_with_logits,
        cross_entropy,
        dropout,
        kl_div,
        nll_loss,
    )
    from dloss.torch.linear.functional import linear_cross_entropy
    from dloss.torch.regression import huber_loss, l1_loss, mse_loss, smooth_l1_loss
    from dloss.torch.speech import ctc_loss

from torch.nn import functional as _stock
from torch.nn.functional import *  # type: ignore[assignment]  # noqa: F403

from dloss.torch.deferred.modules import defer, undefer
from dloss.torch.deferred.product import deferred_linear
from dloss.torch.deferred.sources import NotFusedWarning
from dloss.torch.functional import (
    binary_cross_entropy_with_logits,
    cross_entropy,
    distillation_loss,
    dropout,
    hsigmoid_loss,
    kl_div,
    nll_loss,
    sigmoid_focal_loss,
)
from dloss.torch.hsigmoid import HSigmoid
from dloss.torch.linear import custom as _custom  # noqa: F401  Stored programs call its operator.
from dloss.torch.linear.functional import (
    LogProbs,
    linear_binary_cross_entropy,
    linear_cross_entropy,
    linear_distillation_loss,
    linear_log_probs,
)
from dloss.torch.linear.mapping import linear_map
from dloss.torch.linear.module import LinearCrossEntropyLoss
from dloss.torch.modules import BCEWithLogitsLoss, CrossEntropyLoss, Dropout, KLDivLoss, NLLLoss
from dloss.torch.regression import (
    HuberLoss,
    L1Loss,
    MSELoss,
    SmoothL1Loss,
    huber_loss,
    l1_loss,
    mse_loss,
    smooth_l1_loss,
)
from dloss.torch.speech import CTCLoss, RNNTLoss, ctc_loss, linear_rnnt_loss, rnnt_loss
from dloss.torch.switch import disable, enable

# isort: split
# Importing the subpackage took this name. It stays in `sys.modules`, where pickle looks for it.
from torch.nn.functional import linear as linear

if not _typing.TYPE_CHECKING:  # A checker would stop reporting misspelt names.

    def __getattr__(name: str) -> _typing.Any:
        """The private names, which libraries use too."""
        if name.startswith("__") or not hasattr(_stock, name):
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(_stock, name)


__all__ = [
    "BCEWithLogitsLoss",
    "CTCLoss",
    "CrossEntropyLoss",
    "Dropout",
    "HSigmoid",
    "HuberLoss",
    "KLDivLoss",
    "L1Loss",
    "LinearCrossEntropyLoss",
    "LogProbs",
    "MSELoss",
    "NLLLoss",
    "NotFusedWarning",
    "RNNTLoss",
    "SmoothL1Loss",
    "binary_cross_entropy_with_logits",
    "cross_entropy",
    "ctc_loss",
    "defer",
    "deferred_linear",
    "disable",
    "distillation_loss",
    "dropout",
    "enable",
    "hsigmoid_loss",
    "huber_loss",
    "kl_div",
    "l1_loss",
    "linear_binary_cross_entropy",
    "linear_cross_entropy",
    "linear_distillation_loss",
    "linear_log_probs",
    "linear_map",
    "linear_rnnt_loss",
    "mse_loss",
    "nll_loss",
    "rnnt_loss",
    "sigmoid_focal_loss",
    "smooth_l1_loss",
    "undefer",
]
