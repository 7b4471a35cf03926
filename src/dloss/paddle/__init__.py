"""`paddle.nn.functional` with dloss's operators in place of its own, and their layers."""

import typing as _typing

from dloss.extras import require

require("paddle", "paddle", note="Paddle has no wheel for Python 3.14, or for Linux on Arm")

if _typing.TYPE_CHECKING:  # Of two imports of one name, mypy believes the first.
    from dloss.paddle.functional import (
        binary_cross_entropy_with_logits,
        dropout,
        hsigmoid_loss,
        kl_div,
        sigmoid_focal_loss,
    )
    from dloss.paddle.softmax import cross_entropy
    from dloss.paddle.speech import ctc_loss

from paddle.nn import functional as _functional
from paddle.nn.functional import *  # type: ignore[assignment]  # noqa: F403

from dloss.paddle.functional import (
    binary_cross_entropy_with_logits,
    dropout,
    hsigmoid_loss,
    kl_div,
    sigmoid_cross_entropy_with_logits,
    sigmoid_focal_loss,
)
from dloss.paddle.layers import (
    BCEWithLogitsLoss,
    CrossEntropyLoss,
    Dropout,
    HSigmoidLoss,
    KLDivLoss,
)
from dloss.paddle.softmax import cross_entropy
from dloss.paddle.speech import CTCLoss, ctc_loss

# isort: split
# Importing the submodule took this name. It stays in `sys.modules`, where pickle looks for it.
from paddle.nn.functional import softmax as softmax

if not _typing.TYPE_CHECKING:  # A checker would stop reporting misspelt names.

    def __getattr__(name: str) -> _typing.Any:
        """The names that Paddle leaves out of its `__all__`."""
        if name.startswith("__") or not hasattr(_functional, name):
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(_functional, name)


__all__ = [
    "BCEWithLogitsLoss",
    "CTCLoss",
    "CrossEntropyLoss",
    "Dropout",
    "HSigmoidLoss",
    "KLDivLoss",
    "binary_cross_entropy_with_logits",
    "cross_entropy",
    "ctc_loss",
    "dropout",
    "hsigmoid_loss",
    "kl_div",
    "sigmoid_cross_entropy_with_logits",
    "sigmoid_focal_loss",
]
