"""IoU and Dice from counts of pixels.

The arguments have the classes on their last axis. `hits` counts the pixels that are of a class in both the truth and
the prediction, and `true` and `predicted` count those in each.
"""

import torch
from torch import Tensor


def iou_by_class(hits: Tensor, true: Tensor, predicted: Tensor) -> Tensor:
    """Compute each class's intersection over union. It is NaN for a class that is in neither mask."""
    return hits / (true + predicted - hits)


def dice_by_class(hits: Tensor, true: Tensor, predicted: Tensor, foreground: Tensor) -> Tensor:
    """Compute each class's Dice. It is NaN for a class that is in neither mask, or that `foreground` does not mark."""
    return (2 * hits / (true + predicted)).masked_fill(~foreground, torch.nan)
