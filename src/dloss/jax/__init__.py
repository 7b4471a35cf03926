"""The operators for JAX, under the NumPy front end's names and under optax's."""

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
