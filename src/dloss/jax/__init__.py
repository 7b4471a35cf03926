"""The operators for JAX, under the NumPy front end's names and under optax's.

Where optax is installed, every other name of `optax.losses` is here too, and is optax's own.
"""

import importlib as _importlib
import typing as _typing

from dloss.extras import require

require("jax", "jax")

from dloss.jax.functional import (
    binary_cross_entropy_with_logits,
    cross_entropy,
    distillation_loss,
    dropout,
    hsigmoid_loss,
    kl_div,
    nll_loss,
)
from dloss.jax.linear.functional import (
    LogProbs,
    linear_binary_cross_entropy,
    linear_cross_entropy,
    linear_distillation_loss,
    linear_log_probs,
)
from dloss.jax.linear.mapping import linear_map
from dloss.jax.optax_losses import (
    kl_divergence,
    sigmoid_binary_cross_entropy,
    sigmoid_focal_loss,
    softmax_cross_entropy,
    softmax_cross_entropy_with_integer_labels,
)
from dloss.jax.speech import ctc_loss


def _optax_names() -> dict[str, _typing.Any]:
    try:
        losses = _importlib.import_module("optax.losses")
    except ModuleNotFoundError:
        return {}
    return {name: value for name, value in vars(losses).items() if not name.startswith("_")}


def __getattr__(name: str) -> _typing.Any:
    """optax is imported only once one of its names is needed."""
    names = {} if name.startswith("_") else _optax_names()
    if name in names:
        return names[name]
    hint = (
        "" if names or name.startswith("_") else ". The rest of optax.losses needs optax installed"
    )
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}{hint}")


def __dir__() -> list[str]:
    return sorted({*globals(), *_optax_names()})


__all__ = [
    "LogProbs",
    "binary_cross_entropy_with_logits",
    "cross_entropy",
    "ctc_loss",
    "distillation_loss",
    "dropout",
    "hsigmoid_loss",
    "kl_div",
    "kl_divergence",
    "linear_binary_cross_entropy",
    "linear_cross_entropy",
    "linear_distillation_loss",
    "linear_log_probs",
    "linear_map",
    "nll_loss",
    "sigmoid_binary_cross_entropy",
    "sigmoid_focal_loss",
    "softmax_cross_entropy",
    "softmax_cross_entropy_with_integer_labels",
]
