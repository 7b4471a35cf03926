"""Train Hugging Face language models without holding their logits."""

from dloss.extras import require

require("transformers", "torch", "transformers")

from dloss.transformers.hooks import NotFusedWarning, patch, unpatch

__all__ = ["NotFusedWarning", "patch", "unpatch"]
