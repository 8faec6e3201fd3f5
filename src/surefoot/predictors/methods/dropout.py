"""The methods that train with dropout or sample it (Gal and Ghahramani 2016), and the search for its rate and place."""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby
from types import MappingProxyType
from typing import Any, ClassVar

import torch
from torch import Tensor

from surefoot.core.errors import InputError
from surefoot.core.pipeline import Pipeline
from surefoot.core.predictions import FOLDS
from surefoot.core.storage import Entry
from surefoot.data.loader import Loader
from surefoot.predictors.dropout import dropout_sites
from surefoot.predictors.method import PLAIN, BaseMethod, Costs, Need, Resources, Training, TrainingPlan
from surefoot.predictors.network import Network, NetworkPredictor, Placement
from surefoot.predictors.options import DropoutOptions
from surefoot.predictors.sampling.sampler import count_dropouts
from surefoot.predictors.training import TrainingOptions

_RATES = (0.02, 0.1, 0.3)
_PLACES = (("late-blocks",), ("blocks",))  # the cheaper to sample comes first
_SEARCH_PASSES = 8
_SEARCH_VALUES, _FEWEST_SEARCH_IMAGES = 1 << 24, 20  # the search looks at images with about so many values in all
_FEWEST_IN_FIRST_PART = 24  # a candidate is first tried on a quarter of those images, if that is so many
_LEAST_GAIN = 0.01  # a share of the loss. Dropout that surely gains less is not worth its passes.
_AMPLE_DROPOUTS = 10  # in one pass: a classifier's head has one or two, and a transformer a few in each layer


@dataclass(frozen=True)
class _TrainingWithDropout(Training):
    tuned_on_plain = True

    def network(self, run: Resources, start: Network) -> Network:
        return replace(start, dropout=run.once(_best_for_training, partial(_best_for_training, run)))


_WITH_DROPOUT, _FINETUNED = _TrainingWithDropout("dropout"), _TrainingWithDropout("finetuned", continues=True)


class _DropoutMethod(BaseMethod):
    tables = MappingProxyType({"dropout": DropoutOptions})
    needs: ClassVar[tuple[Need, ...]] = ("model", "layers")

    def why_unavailable(self, run: Resources) -> str:
        if not self._uses_own_dropout(run):
            return run.once(_why_no_place, partial(_why_no_place, run))
        if not self.sampled:
            return "it needs networks trained from the start: run a study"
        return "" if _own_dropouts(run) else "the model has no dropout of its own"

    def predictors(self, run: Resources, seen: Collection[int]) -> Sequence[NetworkPredictor]:
        passes = run.options(DropoutOptions).passes if self.sampled else 1
        return [run.predictor(run.network(self.training, number), passes) for number in range(self.members(run))]

    def costs(self, run: Resources, images: int) -> Costs:
        if not self.sampled:
            return super().costs(run, images)
        inserted = None if self._uses_own_dropout(run) else _affordable(run)[0]
        seconds = images * run.seconds_per_image(run.options(DropoutOptions).passes, inserted)
        return {(self.training, 0): (seconds, seconds)}  # the pass with dropout off comes with the sampled ones

    def _uses_own_dropout(self, run: Resources) -> bool:
        """An audit cannot train from the start, so it takes the user's model as one that was trained with dropout."""
        return self.training == _WITH_DROPOUT and not run.from_scratch


class DropoutInference(_DropoutMethod):
    name = "dropout-inference"
    description = "dropout inserted after training, and left on"
    needs = ("model", "layers", "held-out images")
    sampled = True

    def why_unavailable(self, run: Resources) -> str:
        options = run.options(DropoutOptions)
        is_default_audit = not (run.from_scratch or run.methods_are_named or options.p or options.where)
        if is_default_audit and _own_dropouts(run) >= _AMPLE_DROPOUTS:
            return "the model has dropout throughout, which mc-dropout samples. To add more, name it in --methods"
        return super().why_unavailable(run)

    def why_futile(self, run: Resources) -> str:
        if len(parts := _search_parts(run)) == 1:  # too few images to rule a gain out
            return ""
        placement = _chosen(run, range(FOLDS))
        by_group = [_sums_by_group(_held_out_losses(run, placement, part), part) for part in parts]
        plain, sampled = torch.cat(by_group, 1)
        if not _clearly_lower((1 - _LEAST_GAIN) * plain, sampled):
            return ""
        return (
            f"on {sum(map(len, parts)):,} held-out images, even the best dropout that was tried ({placement}) could "
            f"not lower the log loss by {_LEAST_GAIN:.0%}"
        )

    def predictors(self, run: Resources, seen: Collection[int]) -> Sequence[NetworkPredictor]:
        return [run.predictor(_inserted(run, _chosen(run, seen)), run.options(DropoutOptions).passes)]

    def costs(self, run: Resources, images: int) -> Costs:
        """At least, the search tries about half the candidates. At most, it tries all and chooses the dearest."""
        costs, placements, passes = super().costs(run, images), _affordable(run), run.options(DropoutOptions).passes
        if len(placements) == 1:
            return costs
        searched = sum(map(len, _search_parts(run)))
        plain, sampled = run.seconds_per_image(), run.seconds_per_image(passes, placements[0])
        least = most = 2 * searched * (plain + max(0, sampled - plain) * _SEARCH_PASSES / passes)
        if placements[-1].where != placements[0].where:
            dear_try = searched * _SEARCH_PASSES * plain  # each of its passes repeats the whole network
            first_try = 0 if run.may_cut_short else dear_try * len(_search_parts(run)[0]) / searched
            least, most = least + first_try, most + 3 * dear_try + images * max(0, passes * plain - sampled)
        return costs | {"dropout search": (least, most)}


class DropoutTraining(_DropoutMethod):
    name = "dropout-training"
    description = "trained with dropout, which is then off"
    training = _WITH_DROPOUT


class MonteCarloDropout(_DropoutMethod):
    name = "mc-dropout"
    description = "trained with dropout, which is left on"
    training = _WITH_DROPOUT
    sampled = True


class Finetuned(_DropoutMethod):
    name = "finetuned"
    description = "trained further with dropout, which is then off"
    training = _FINETUNED


class FinetunedMonteCarlo(_DropoutMethod):
    name = "finetuned-mcd"
    description = "trained further with dropout, which is left on"
    training = _FINETUNED
    sampled = True


class DropoutEnsemble(_DropoutMethod):
    name = "dropout-ensemble"
    description = "the mean of several networks trained with dropout"
    training = _WITH_DROPOUT
    needs = ("model", "layers", "several networks")
    ensemble = True


METHODS = (
    DropoutInference(),
    DropoutTraining(),
    MonteCarloDropout(),
    Finetuned(),
    FinetunedMonteCarlo(),
    DropoutEnsemble(),
)


def candidates(options: DropoutOptions) -> list[Placement]:
    """The placements that the options leave open: the cheapest place first, and within a place by rising rate."""
    places = [options.where] if options.where else _PLACES
    return [Placement(where, p) for where in places for p in ([options.p] if options.p else _RATES)]


def choose(
    placements: Sequence[Placement],
    losses: Callable[[Placement, int], Tensor],
    seen: Sequence[Tensor],
    needs_gain: bool = False,
) -> Placement:
    """Choose the best rate in the cheapest place, unless a placement elsewhere clearly beats it.

    In each place the rate rises only until it does clear harm, since yet more dropout would not mend that. A candidate
    is given up after the first part of the images if it is already far behind both no dropout and the best so far.

    Args:
        placements: In the order of `candidates`.
        losses: Gives a placement's (2, images) losses on the part with this number: with its dropout off, and on.
        seen: For each part, (images,) booleans that mark those on which the choice may rest.
        needs_gain: Try no other place if no rate in the cheapest clearly lowers the loss.
    """
    tried: dict[Placement, Tensor] = {}

    def is_hopeless(placement: Placement) -> bool:
        plain, sampled = losses(placement, 0)[:, seen[0]]
        leader = min(tried.values(), key=lambda each: float(each.sum()))
        return all(_clearly_lower(each, sampled, errors=3) for each in (plain, leader[: len(sampled)]))

    for _, rising in groupby(placements, key=lambda placement: placement.where):
        best = None
        for placement in rising:
            if tried and len(seen) > 1 and is_hopeless(placement):
                break
            plain, tried[placement] = torch.cat([losses(placement, at)[:, mask] for at, mask in enumerate(seen)], 1)
            best = min(plain if best is None else best, tried[placement], key=lambda each: float(each.sum()))
            if _clearly_lower(best, tried[placement]):
                break
        if needs_gain and not any(_clearly_lower(each, plain) for each in tried.values()):
            break
    ranked = sorted(tried, key=lambda placement: float(tried[placement].sum()))
    cheap = next(placement for placement in ranked if placement.where == placements[0].where)
    return ranked[0] if _clearly_lower(tried[ranked[0]], tried[cheap]) else cheap


def mean_losses(sums: Tensor, counts: Tensor) -> Tensor:
    """Each image's mean loss, from (2, images) sums and counts of answers with dropout off and on.

    An answer that is lost under dropout, such as a box, costs as much as a coin toss. Otherwise a network that gave no
    answers would score best.
    """
    lost = (counts[0] - counts).clamp(min=0)
    return (sums + lost * math.log(2)) / (counts + lost).clamp(min=1)


def _clearly_lower(losses: Tensor, others: Tensor, errors: int = 2) -> bool:
    """Whether the mean of the paired differences exceeds so many standard errors."""
    gains = others - losses
    return len(gains) > 1 and bool(gains.mean() > errors * gains.std() / len(gains) ** 0.5)


def _affordable(run: Resources) -> list[Placement]:
    """The candidates to sample. Dropout in a costly network's early blocks would repeat all of it in every pass."""
    every = candidates(run.options(DropoutOptions))
    return [each for each in every if each.where == every[0].where or not run.model.is_costly(run.held_out.shape)]


def _chosen(run: Resources, seen: Collection[int]) -> Placement:
    """The placement that the search chooses on these folds of the held-out images."""
    if len(placements := _affordable(run)) == 1:
        return placements[0]
    parts = _search_parts(run)
    may_see = [torch.isin(part.folds, torch.tensor(list(seen))) for part in parts]
    return choose(
        placements, lambda each, number: _held_out_losses(run, each, parts[number]), may_see, run.may_cut_short
    )


def _sums_by_group(losses: Tensor, loader: Loader) -> Tensor:
    return losses.new_zeros(len(losses), loader.groups).index_add_(1, loader.group_numbers, losses)


def _inserted(run: Resources, placement: Placement) -> Network:
    """The usual network with this dropout. Each fold gets the same object, whose weights are then hashed once."""
    return run.once((_inserted, placement), lambda: replace(run.network(PLAIN), dropout=placement))


def _search_parts(run: Resources) -> Sequence[Loader]:
    """The images that the search looks at: a random quarter and then the rest, or all at once if they are few."""

    def parts() -> Sequence[Loader]:
        loader = run.held_out.random_part(max(_FEWEST_SEARCH_IMAGES, _SEARCH_VALUES // math.prod(run.held_out.shape)))
        first = loader.group_numbers < loader.groups // 4
        return [loader.part(first), loader.part(~first)] if loader.groups // 4 >= _FEWEST_IN_FIRST_PART else [loader]

    return run.once(_search_parts, parts)


def _held_out_losses(run: Resources, placement: Placement, loader: Loader) -> Tensor:
    """The (2, images) mean losses of the usual network, with this dropout off and on."""
    task, network = run.task, _inserted(run, placement)
    off, on = (Pipeline((NetworkPredictor(network, passes),), task.merge) for passes in (1, _SEARCH_PASSES))

    def measure() -> Entry:
        totals: list[Any] = [0, 0]
        for _, batch in run.batches(f"Trying dropout of {placement} on {len(loader):,} images", loader):
            shared: dict[Any, Any] = {}
            for row, pipeline in ((1, on), (0, off)):  # sampling leaves the plain pass in `shared`
                output = loader.nan_check.checked(pipeline.uncalibrated(batch, shared), batch)
                totals[row] += task.losses_by_image(output, batch, len(loader))
        return Entry({"losses": mean_losses(*torch.stack(totals, 1).cpu())})

    key = "dropout search", on.sampling, loader.key
    return run.once(key, lambda: run.cached(key, measure)).tensors["losses"]


def _best_for_training(run: Resources) -> Placement:
    """The candidate with the lowest validation loss after one epoch of finetuning the usual network."""
    placements = candidates(run.options(DropoutOptions))
    if len(placements) == 1:
        return placements[0]
    options = run.options(TrainingOptions).for_finetuning().model_copy(update={"epochs": 1})
    plans = [TrainingPlan(f"Trying dropout of {each}", _inserted(run, each), options, run.seed) for each in placements]
    losses = [trained.loss for trained in run.train(plans)]
    return placements[losses.index(min(losses))]


def _own_dropouts(run: Resources) -> int:
    """How often the user's model applies dropout in one pass. The count may stop once that is ample."""
    network = run.model.trained[0]
    return run.once(_own_dropouts, lambda: count_dropouts(run.model.wrap(network), run.example, _AMPLE_DROPOUTS))


def _why_no_place(run: Resources) -> str:
    """Why dropout cannot be inserted. A place that the user named and the model lacks is an error instead."""
    options = run.options(DropoutOptions)
    try:
        dropout_sites(run.start().module, candidates(options)[0].where)
    except InputError as error:
        if options.where:
            raise
        return str(error)
    return ""
