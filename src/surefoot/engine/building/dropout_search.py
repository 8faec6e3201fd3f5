"""Choosing the rate and place of dropout for a trained network, by held-out NLL."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from itertools import groupby
from typing import Any, NamedTuple

import torch
from torch import Tensor

from surefoot.core.digest import digest
from surefoot.core.metric import Outcomes, sums_by_cell
from surefoot.core.model import Model
from surefoot.core.pipeline import Pipeline
from surefoot.core.storage import Entry
from surefoot.data.loader import Loader
from surefoot.engine.context import RunContext
from surefoot.engine.cross_fit import CrossFitted, cross_fit
from surefoot.engine.settings import DropoutOptions
from surefoot.predictors.network import Network, NetworkPredictor, Placement

RATES = (0.02, 0.1, 0.3)
PLACES = (("late-blocks",), ("blocks",))  # the cheaper to sample comes first
SEARCH_PASSES = 8
_PIXEL_VALUES, _FEWEST_IMAGES = 1 << 24, 20  # that the search looks at


def candidates(options: DropoutOptions) -> list[Placement]:
    places = [options.where] if options.where else PLACES
    return [Placement(where, p) for where in places for p in ([options.p] if options.p else RATES)]


@dataclass(frozen=True)
class DropoutSearch:
    context: RunContext
    model: Model
    held_out: Loader

    @cached_property
    def placements(self) -> list[Placement]:
        """Dropout in a costly network's early blocks would repeat all of it in every pass."""
        every = candidates(self.context.settings.dropout)
        return [each for each in every if each.where == every[0].where or not self.model.is_costly(self.held_out.shape)]

    @cached_property
    def loader(self) -> Loader:
        return self.held_out.random_part(max(_FEWEST_IMAGES, _PIXEL_VALUES // math.prod(self.held_out.shape)))

    def choices(self, network: Network) -> CrossFitted[Placement]:
        """The dropout to insert into this network, chosen without each fold's images and on them all."""
        if len(self.placements) == 1:
            return CrossFitted.same(self.placements[0])
        losses = cache(lambda placement: _losses(self.context, replace(network, dropout=placement), self.loader))
        images = _Seen(self.loader.folds, torch.ones(len(self.loader), dtype=torch.bool))
        return cross_fit(lambda seen, _: choose(self.placements, losses, seen.mask), images)


class _Seen(NamedTuple):
    """The images that a choice may look at."""

    folds: Tensor
    mask: Tensor

    def without(self, fold: int) -> "_Seen":
        return _Seen(self.folds, self.folds != fold)


def choose(placements: Sequence[Placement], losses: Callable[[Placement], Tensor], seen: Tensor) -> Placement:
    """The best in the cheapest place, unless another clearly beats it. `losses` gives rows without and with dropout.

    In each place the rate rises only until it does clear harm, since yet more dropout would not mend that.
    """
    tried = {}
    for _, rising in groupby(placements, key=lambda placement: placement.where):
        best = None
        for placement in rising:
            plain, tried[placement] = losses(placement)[:, seen]
            best = min(plain if best is None else best, tried[placement], key=lambda each: float(each.sum()))
            if _clearly_lower(best, tried[placement]):
                break
    ranked = sorted(tried, key=lambda placement: float(tried[placement].sum()))
    cheap = next(placement for placement in ranked if placement.where == placements[0].where)
    return ranked[0] if _clearly_lower(tried[ranked[0]], tried[cheap]) else cheap


def _clearly_lower(losses: Tensor, others: Tensor) -> bool:
    """By two standard errors."""
    gains = others - losses
    return len(gains) > 1 and bool(gains.mean() > 2 * gains.std() / len(gains) ** 0.5)


def _losses(context: RunContext, network: Network, loader: Loader) -> Tensor:
    """The mean loss on each image: a row with the dropout off, and one with it on."""
    off, on = (Pipeline((NetworkPredictor(network, passes),), context.task.merge) for passes in (1, SEARCH_PASSES))
    key = digest("dropout search", context.key, on.sampling, loader.key)
    if (entry := context.cache.get(key)) is None:
        totals: list[Any] = [0, 0]
        with context.progress.step(f"Trying dropout of {network.dropout}", len(loader)) as advance:
            for found in context.store.predict(loader, advance):
                for row, pipeline in ((1, on), (0, off)):
                    for outcomes in context.task.outcomes(found.checked(found.uncalibrated(pipeline)), found.batch):
                        totals[row] += _by_image(outcomes, context.task.profile.ranked_by, len(loader))
        context.cache.put(key, entry := Entry({"losses": mean_losses(*torch.stack(totals, 1).cpu())}))
    return entry.tensors["losses"]


def mean_losses(sums: Tensor, counts: Tensor) -> Tensor:
    """Each answer that the plain network gives and dropout loses costs a coin toss, or silence would score best."""
    lost = (counts[0] - counts).clamp(min=0)
    return (sums + lost * math.log(2)) / (counts + lost).clamp(min=1)


def _by_image(outcomes: Outcomes, loss: str, images: int) -> Tensor:
    """A row of sums, and one of counts."""
    columns = map(outcomes.weighed, (outcomes.losses[loss], None))
    return torch.stack([sums_by_cell(outcomes.positions, images, each).double() for each in columns])
