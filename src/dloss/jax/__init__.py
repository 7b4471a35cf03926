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
from dloss.jax.linear import linear_cross_entropy
from dloss.jax.optax_losses import (
    kl_divergence,
    sigmoid_binary_cross_entropy,
    sigmoid_focal_loss,
    softmax_cross_entropy,
    softmax_cross_entropy_with_integer_labels,
)
from dloss.jax.speech import ctc_loss

__all__ = [
    "binary_cross_entropy_with_logits",
    "cross_entropy",
    "ctc_loss",
    "distillation_loss",
    "dropout",
    "hsigmoid_loss",
    "kl_div",
    "kl_divergence",
    "linear_cross_entropy",
    "nll_loss",
    "sigmoid_binary_cross_entropy",
    "sigmoid_focal_loss",
    "softmax_cross_entropy",
    "softmax_cross_entropy_with_integer_labels",
]
