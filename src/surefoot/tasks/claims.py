"""What tasks share whose answer is only a class and a score: top-1 files, and boxes."""

import torch
from torch import Tensor

from surefoot.core.odds import log_odds_of_pair
from surefoot.core.pipeline import Output
from surefoot.core.tally import Outcomes


def claim_outcomes(output: Output, correct: Tensor, positions: Tensor, blocks: Tensor) -> Outcomes:
    """One for each row. `hit_nll`, the NLL of being right or wrong, stands in for the NLL over classes."""
    assert output.claimed is not None
    rank = log_odds_of_pair(output.logits)
    losses = {"hit_nll": torch.nn.functional.softplus(torch.where(correct, -rank, rank))}
    return Outcomes(rank.sigmoid(), rank, correct, output.claimed, positions, blocks, losses=losses, score=output.score)
