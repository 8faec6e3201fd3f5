"""Outcomes for the tasks whose answer is only a class and a score: files of top-1 predictions, and boxes."""

import torch
from torch import Tensor

from surefoot.core.metric import Outcomes
from surefoot.core.odds import log_odds_of_pair
from surefoot.core.predictions import Predictions


def top_label_outcomes(output: Predictions, correct: Tensor, positions: Tensor, blocks: Tensor) -> Outcomes:
    """Return one outcome for each row. `hit_nll`, the NLL of being right or wrong, replaces the NLL over classes."""
    assert output.top_label is not None
    rank = log_odds_of_pair(output.logits)
    losses = {"hit_nll": torch.nn.functional.softplus(torch.where(correct, -rank, rank))}
    return Outcomes(
        rank.sigmoid(), rank, correct, output.top_label, positions, blocks, losses=losses, score=output.score
    )
