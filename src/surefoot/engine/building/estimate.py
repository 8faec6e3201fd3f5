"""How long a run will take, from timings of its first network."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache

from surefoot.engine.building.dropout_search import SEARCH_PASSES, DropoutSearch
from surefoot.engine.building.supply import NetworkSupply
from surefoot.engine.building.timing import seconds_per_image
from surefoot.engine.held_out import images_to_shift
from surefoot.methods import MethodSpec
from surefoot.predictors.network import Placement
from surefoot.shifts.catalogue import FAMILIES

_TRAINING_COST = 4  # of an image in training, in forward passes of the folded network; bfloat16 on a GPU makes it 1


def estimate_seconds(
    supply: NetworkSupply, search: DropoutSearch, specs: Sequence[MethodSpec], images: int
) -> tuple[float, float]:
    """With the cheapest dropout that the search may choose, and with the dearest."""
    network, passes = supply.start(0), supply.settings.dropout.passes

    @cache  # each new predictor hashes the weights
    def seconds(passes: int = 1, dropout: Placement | None = None) -> float:
        predictor = supply.predictor(replace(network, dropout=dropout), passes)
        return seconds_per_image(supply.context, predictor, supply.held_out)

    total, extra = 0.0, 0.0
    runs = {(spec.lineage, number, spec.sampled) for spec in specs for number in range(supply.size(spec))}
    for lineage, number, sampled in runs:
        if sampled:
            has_own_dropout = lineage == "dropout" and not supply.from_scratch
            total += images * seconds(passes, None if has_own_dropout else search.placements[0])
        elif (lineage, number, True) not in runs:  # or else it comes with the sampled passes
            total += images * seconds()
    if ("plain", 0, True) in runs and len(search.placements) > 1:
        searching, extra = _search_seconds(search, seconds, passes, images)
        total += searching
    total += _plain_passes_to_prepare(supply, specs) * seconds()
    return total, total + extra


def _search_seconds(
    search: DropoutSearch, seconds: Callable[..., float], passes: int, images: int
) -> tuple[float, float]:
    """As a rule, when it tries about half the candidates; and what trying all, and choosing the dearest, would add."""
    cheapest, dearest = search.placements[0], search.placements[-1]
    plain, sampled = seconds(), seconds(passes, cheapest)
    cheap_try = len(search.loader) * (plain + max(0, sampled - plain) * SEARCH_PASSES / passes)
    if dearest.where == cheapest.where:
        return 2 * cheap_try, 0
    dear_try = len(search.loader) * SEARCH_PASSES * plain  # it repeats the whole network in each pass
    return 2 * cheap_try + dear_try, 2 * dear_try + images * max(0, passes * plain - sampled)


def _plain_passes_to_prepare(supply: NetworkSupply, specs: Sequence[MethodSpec]) -> int:
    """What training, and fitting on shifted images, are worth."""
    device, held_out = supply.context.device, supply.held_out
    trainings = {training for spec in specs for training in supply.trainings(spec)}
    trained_on = sum(supply.options(lineage).epochs for lineage, _ in trainings) * len(supply.splits.train or ())
    in_bfloat16 = device.type == "cuda" and supply.settings.training.mixes_precision(device)
    on_copies = sum(supply.size(spec) for spec in specs if "shifted copies" in spec.needs)
    shifted = min(len(held_out), images_to_shift(held_out.shape)) * len(FAMILIES)
    return trained_on * (1 if in_bfloat16 else _TRAINING_COST) + on_copies * shifted
