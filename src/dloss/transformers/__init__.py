"""Train Hugging Face language models without holding their logits."""

from dloss.extras import require

require("transformers", "torch", "transformers")

from dloss.torch import NotFusedWarning
from dloss.transformers.hooks import patch, unpatch

__all__ = ["NotFusedWarning", "patch", "unpatch"]
