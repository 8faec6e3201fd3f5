"""Choosing the rate and place of dropout for a trained network, by held-out NLL."""

from collections.abc import Sequence

import torch
from torch import Tensor

from surefoot.core.digest import digest
from surefoot.core.pipeline import Pipeline
from surefoot.core.storage import Entry
from surefoot.core.tally import sums_by_cell
from surefoot.data.splits import FOLDS
from surefoot.data.stream import Feed
from surefoot.engine.settings import DropoutOptions
from surefoot.engine.workbench import Workbench
from surefoot.methods.network import Network, NetworkPredictor, Placement

RATES = (0.02, 0.1, 0.3)
PLACES = (("late-blocks",), ("blocks",))  # the cheaper to sample comes first
SEARCH_PASSES = 8


def candidates(options: DropoutOptions) -> list[Placement]:
    places = [options.where] if options.where else PLACES
    return [Placement(where, p) for where in places for p in ([options.p] if options.p else RATES)]


def search(bench: Workbench, network: Network, feed: Feed) -> list[Placement]:
    """A choice for each fold, made without that fold's images; and last, the choice made on all."""
    placements = candidates(bench.settings.dropout)
    if len(placements) == 1:
        return placements * (FOLDS + 1)
    with bench.progress.step("Choosing the dropout", len(feed) * len(placements)) as advance:
        losses = []
        for placement in placements:
            predictor = NetworkPredictor(Network(network.model, network.module, placement), SEARCH_PASSES)
            losses.append(_losses(bench, predictor, feed))
            advance(len(feed))
    return [_choose(placements, torch.stack(losses)[:, feed.folds != fold]) for fold in range(FOLDS + 1)]


def _losses(bench: Workbench, predictor: NetworkPredictor, feed: Feed) -> Tensor:
    """The mean loss on each image."""
    key = digest("search", bench.key, predictor.key, feed.key)
    if (entry := bench.cache.get(key)) is None:
        totals: Tensor | int = 0
        pipeline = Pipeline((predictor,), bench.task.merge)
        for _, batch in feed.batches():
            for outcomes in bench.task.outcomes(bench.checked(pipeline(batch), batch, feed), batch):
                columns = outcomes.losses[bench.task.profile.ranked_by], None
                totals += torch.stack([sums_by_cell(outcomes.positions, len(feed), each).double() for each in columns])
        sums, counts = torch.as_tensor(totals).cpu()
        bench.cache.put(key, entry := Entry({"losses": sums / counts.clamp(min=1)}))
    return entry.tensors["losses"]


def _choose(placements: Sequence[Placement], losses: Tensor) -> Placement:
    """The best in the cheapest place, unless another beats it by two standard errors."""
    totals = losses.sum(1)
    cheap = torch.tensor([placement.where == placements[0].where for placement in placements])
    best, best_cheap = int(totals.argmin()), int(totals.masked_fill(~cheap, torch.inf).argmin())
    gains = losses[best_cheap] - losses[best]
    clear = len(gains) > 1 and gains.mean() > 2 * gains.std() / len(gains) ** 0.5
    return placements[best if clear else best_cheap]
