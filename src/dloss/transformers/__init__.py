"""Train Hugging Face language models without holding their logits."""

from dloss.extras import require

require("transformers", "torch", "transformers")

from dloss.torch import NotFusedWarning
from dloss.transformers.hooks import patch, unpatch
from dloss.transformers.trl import patch_trl, unpatch_trl

__all__ = ["NotFusedWarning", "patch", "patch_trl", "unpatch", "unpatch_trl"]
