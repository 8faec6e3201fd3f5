"""The second opinion on masks and boxes: how unlike the held-out images each patch looks to a general encoder.

A patch's distance is the logarithm of its mean cosine distance to its nearest neighbours among held-out patches, as in
AnomalyDINO (Damm et al. 2025). A pixel takes the distance of the patches around it, a box that of the patches under
it, and a whole image that of its most distant tenth, so that one strange object is enough.
"""

import math
from dataclasses import replace
from typing import Self

import torch
from torch import Tensor
from torch.nn import functional

from surefoot.core.estimator import Inapplicable
from surefoot.core.odds import log_odds_of_pair, top_log_odds
from surefoot.core.predictions import LabelledPredictions, PerImage, Predictions
from surefoot.ood.features import unit
from surefoot.ood.gate import right_and_familiar
from surefoot.ood.score import Score

_BANK, _NEIGHBOURS, _FEWEST_PATCHES = 2048, 5, 32
_STRANGEST_SHARE = 0.1
# The log-odds of being unfamiliar are even at so many standard deviations above the usual distance, and rise by so much
# with each further one. They only weigh novelty against confidence in the score: a guard's limits are quantiles.
_EVEN_AT, _STEEPNESS = 2.0, 3.0


class PatchNovelty(Score):
    """Sets the novelty of each pixel or box, and of each whole image. It keeps some patches, without their places."""

    name = "patch-novelty"
    needs = frozenset({"embedding"})
    is_log_odds = is_slow = True

    def fitted_to(self, held_out: LabelledPredictions) -> Self:
        if held_out.patch_rows is None:
            raise Inapplicable("it needs an encoder that gives a feature map or patch tokens, and not only one vector")
        rows = held_out.patch_rows.sample(_BANK)
        assert rows.embedding is not None
        if len(rows) - (int(rows.blocks.bincount().max()) if len(rows) else 0) < _FEWEST_PATCHES:
            raise Inapplicable("it needs more held-out images, with patches that hold no void pixels")
        bank = unit(rows.embedding)
        usual = _distance((bank @ bank.T).masked_fill_(rows.blocks[:, None] == rows.blocks, -1))
        spread = usual.std().clamp(min=0.01)
        tensors = {"bank": bank.half(), "even": usual.mean() + _EVEN_AT * spread, "slope": _STEEPNESS / spread}
        return self.with_state(tensors, f"confidence, and each patch against {len(bank):,} held-out ones")

    def apply(self, output: Predictions) -> Predictions:
        if (patches := output.per_image.patches) is None:
            raise Inapplicable("it needs the images")
        directions = functional.normalize(patches.movedim(1, 3), dim=3)
        distances = _distance(directions @ self.tensors["bank"].float().T)  # (images, rows, columns)
        grid = (distances - self.tensors["even"]) * self.tensors["slope"]
        if output.regions is None:
            novelty = functional.interpolate(grid[:, None], output.logits.shape[2:], mode="bilinear")[:, 0]
        else:
            novelty = _mean_within(grid, output.regions)
        # This is the plain distance, which has one scale for every fold's fit.
        whole = distances.flatten(1).topk(math.ceil(_STRANGEST_SHARE * grid.shape[1] * grid.shape[2])).values.mean(1)
        right = top_log_odds(output.logits) if output.top_label is None else log_odds_of_pair(output.logits)
        score = right_and_familiar(right, novelty)
        return replace(output, score=score, novelty=novelty, per_image=PerImage(novelty=whole))


def _distance(cosines: Tensor) -> Tensor:
    return (1 - cosines.topk(_NEIGHBOURS).values.mean(-1)).clamp(min=1e-3).log()


def _mean_within(grid: Tensor, regions: Tensor) -> Tensor:
    """Average (images, rows, columns) maps over each of the regions, weighing each cell by the area that they share."""
    images, left, top, right, bottom = regions.unbind(1)
    down, across = _shares_of_cells(top, bottom, grid.shape[1]), _shares_of_cells(left, right, grid.shape[2])
    return (grid[images.long()] * down[:, :, None] * across[:, None, :]).sum((1, 2))


def _shares_of_cells(starts: Tensor, ends: Tensor, cells: int) -> Tensor:
    """Return (intervals, cells): the share of each interval within [0, 1] that lies in each of so many equal cells."""
    edges = torch.arange(cells + 1, device=starts.device) / cells
    starts = starts.clamp(0.0, 1 - 1e-4)
    ends = torch.maximum(ends, starts + 1e-4)  # a box may have no area
    lengths = (torch.minimum(ends[:, None], edges[1:]) - torch.maximum(starts[:, None], edges[:-1])).clamp(min=0)
    return lengths / lengths.sum(1, keepdim=True)
