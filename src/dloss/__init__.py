"""Loss operators with fast, correct backward passes. These names take NumPy arrays."""

from dloss import losses as losses  # First, since the rest imports from it too.
from dloss.core.backends import backend
from dloss.core.operator import SparseRows
from dloss.core.usage import report
from dloss.custom import pointwise, rowwise
from dloss.numpy.bridge import value_and_grad, vjp
from dloss.numpy.functional import (
    binary_cross_entropy_with_logits,
    cross_entropy,
    distillation_loss,
    dropout,
    hsigmoid_loss,
    kl_div,
    nll_loss,
    sigmoid_focal_loss,
)
from dloss.numpy.linear import (
    linear_binary_cross_entropy,
    linear_cross_entropy,
    linear_distillation_loss,
    linear_log_probs,
)
from dloss.numpy.speech import ctc_loss, linear_rnnt_loss, rnnt_loss
from dloss.ops.hsigmoid.tree import Tree

__all__ = [
    "SparseRows",
    "Tree",
    "backend",
    "binary_cross_entropy_with_logits",
    "cross_entropy",
    "ctc_loss",
    "distillation_loss",
    "dropout",
    "hsigmoid_loss",
    "kl_div",
    "linear_binary_cross_entropy",
    "linear_cross_entropy",
    "linear_distillation_loss",
    "linear_log_probs",
    "linear_rnnt_loss",
    "nll_loss",
    "pointwise",
    "report",
    "rnnt_loss",
    "rowwise",
    "sigmoid_focal_loss",
    "value_and_grad",
    "vjp",
]
