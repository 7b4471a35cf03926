"""Originals that cannot be called as they are."""

import torch.nn.functional as F

try:
    from torchvision.ops import sigmoid_focal_loss
except (ImportError, RuntimeError):  # PyPI's torchvision does not load beside a CPU build of torch.

    def sigmoid_focal_loss(inputs, targets, alpha=0.25, gamma=2, reduction="none"):
        """Like torchvision's, it takes its conventions from PyTorch's BCE."""
        if alpha != -1 and not 0 <= alpha <= 1:
            raise ValueError("alpha")
        entropy = F.binary_cross_entropy_with_logits(inputs, targets, reduction="none")
        miss = targets + inputs.sigmoid() * (1 - 2 * targets)
        each = entropy * miss**gamma * (1 if alpha < 0 else 1 - alpha + targets * (2 * alpha - 1))
        return each if reduction == "none" else {"sum": each.sum, "mean": each.mean}[reduction]()
