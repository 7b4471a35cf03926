"""Losses for segmentation and classification, on any framework's arrays."""

from dloss.losses.asymmetric import asymmetric_loss
from dloss.losses.dice import dice_loss
from dloss.losses.margin import margin_cross_entropy
from dloss.losses.softmax_focal import softmax_focal_loss

__all__ = ["asymmetric_loss", "dice_loss", "margin_cross_entropy", "softmax_focal_loss"]
