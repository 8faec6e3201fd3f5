"""The predictors of a model: which methods it allows, their networks and dropout, and how long they will take."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache, cached_property

import torch

from surefoot.core.errors import InputError
from surefoot.core.model import Model
from surefoot.data.stream import Feed
from surefoot.engine.building import dropout_search
from surefoot.engine.building.builder import WHOLE, BuiltMethod, MethodBuilder
from surefoot.engine.building.supply import NetworkSupply
from surefoot.engine.building.timing import seconds_per_image
from surefoot.engine.context import RunContext
from surefoot.engine.sets import Sets
from surefoot.methods.dropout import dropout_sites
from surefoot.methods.heads.catalogue import HEADS
from surefoot.methods.network import Network, NetworkPredictor, Placement
from surefoot.methods.recipes import Recipe
from surefoot.methods.sampling.sampler import count_dropouts
from surefoot.posthoc.calibrators.shift_aware import ShiftAware, images_to_shift
from surefoot.shifts.catalogue import FAMILIES

_USUAL = (
    "vanilla",
    "vanilla+temperature",
    "vanilla+auto",
    "vanilla+shift-aware",
    "dropout-inference",
    "mc-dropout",
    "ensemble",
)
_AMPLE_DROPOUTS = 10  # in one pass: a head has one or two, and a transformer a few in each layer
_TRAINING_COST = 4  # of an image in training, in forward passes of the folded network; bfloat16 on a GPU makes it 1
_SEARCH_VALUES = 1 << 24  # the dropout search sees about this many pixel values, and at least 20 images


class NetworkBuilder(MethodBuilder):
    def __init__(self, context: RunContext, model: Model, sets: Sets, held_out: Feed, from_scratch: bool) -> None:
        self.context, self.model, self.sets, self.held_out, self.from_scratch = (
            context,
            model,
            sets,
            held_out,
            from_scratch,
        )
        self.settings = context.settings
        self._supply = NetworkSupply(context, model, sets, held_out, from_scratch)
        self._predictors: dict[str, NetworkPredictor] = {}

    @property
    def usual_methods(self) -> tuple[str, ...]:
        several = ("ensemble+temperature",) if self._supply.members > 1 else ()
        finetuned = ("finetuned", "finetuned-mcd") if self.sets.train is not None else ()
        usual = (name for name in _USUAL if self.context.task.makes_thumbnails or ShiftAware.name not in name)
        return (*usual, *several, *finetuned)

    def why_unavailable(self, recipe: Recipe) -> str:
        if recipe.lineage in HEADS and not self.context.task.takes_heads:
            return f"it is for classifiers and segmenters, not for {self.context.task.profile.task}"
        if self.model.opaque and (recipe.sampled or recipe.lineage != "plain"):
            return self.model.opaque
        if recipe.ensemble and self._supply.members == 1:
            return "it needs several sets of weights: give --weights more than once"
        if self._supply.finetunes(recipe.lineage) and self.sets.train is None:
            return "it needs training images: give --train"
        if recipe.lineage in HEADS:
            return self._supply.site_for_head if isinstance(self._supply.site_for_head, str) else ""
        if recipe.sampled and recipe.lineage == "plain" and self._unasked and self._own_dropouts >= _AMPLE_DROPOUTS:
            return "the model has dropout throughout, which mc-dropout samples. To add more, name it in --methods"
        if recipe.lineage != "dropout" or self.from_scratch:
            return self._why_no_dropout if recipe.sampled or recipe.lineage != "plain" else ""
        if not recipe.sampled:
            return "it needs networks trained from the start: run a study"
        return "" if self._own_dropouts else "the model has no dropout of its own"

    @property
    def _unasked(self) -> bool:
        """Whether this is an audit whose settings say nothing of methods or of dropout to insert."""
        settings, dropout = self.settings, self.settings.dropout
        return not (self.from_scratch or settings.methods or settings.guard.method or dropout.p or dropout.where)

    @cached_property
    def _own_dropouts(self) -> int:
        example = self.held_out.first().images
        assert example is not None
        return count_dropouts(self.model.wrap(self.model.trained[0]), example)

    @cached_property
    def _why_no_dropout(self) -> str:
        try:
            dropout_sites(self._supply.start(0).module, dropout_search.candidates(self.settings.dropout)[0].where)
        except InputError as error:
            if self.settings.dropout.where:
                raise
            return str(error)
        return ""

    def prepare(self, recipes: Sequence[Recipe]) -> None:
        self._supply.prepare(recipes)

    def build(self, recipe: Recipe) -> BuiltMethod:
        passes = self._passes(recipe)
        versions: tuple[tuple[NetworkPredictor, ...], ...]
        if recipe.sampled and recipe.lineage == "plain":
            base = self._supply.network("plain", 0)
            made = {choice: self._predictor(replace(base, dropout=choice), passes) for choice in set(self._searched)}
            versions = tuple((made[choice],) for choice in self._searched)
        else:
            networks = [self._supply.network(recipe.lineage, number) for number in range(self._supply.size(recipe))]
            versions = (tuple(self._predictor(network, passes) for network in networks),) * (WHOLE + 1)
        first = versions[WHOLE][0]
        seconds = seconds_per_image(self.context, first, self.held_out) * self._supply.size(recipe)
        trainings = len(self._supply.trainings(recipe) - {("plain", 0)})
        return BuiltMethod(recipe, versions, trainings, str(first.network.dropout or ""), seconds)

    def estimate_seconds(self, recipes: Sequence[Recipe], images: int) -> tuple[float, float]:
        placements = self._placements

        @cache  # each new predictor hashes the weights
        def rate(passes: int = 1, dropout: Placement | None = None) -> float:
            return seconds_per_image(
                self.context, self._predictor(replace(start, dropout=dropout), passes), self.held_out
            )

        start, total, more = self._supply.start(0), 0.0, 0.0
        runs = {
            (recipe.lineage, number, recipe.sampled)
            for recipe in recipes
            for number in range(self._supply.size(recipe))
        }
        for lineage, number, sampled in runs:
            if not sampled and (lineage, number, True) in runs:
                continue  # it comes with the sampled passes
            inserted = placements[0] if sampled and (lineage != "dropout" or self.from_scratch) else None
            total += images * rate(self.settings.dropout.passes if sampled else 1, inserted)
        if ("plain", 0, True) in runs and len(placements) > 1:
            # About half the candidates are tried, of which one repeats the whole network in each pass.
            passes = self.settings.dropout.passes
            cheap = rate() + max(0, rate(passes, placements[0]) - rate()) * dropout_search.SEARCH_PASSES / passes
            whole = dropout_search.SEARCH_PASSES * rate() if placements[-1].where != placements[0].where else 0
            total += len(self._search_feed) * (2 * cheap + whole)
            if whole:  # the search may try them all, and choose one of those
                more = 2 * whole * len(self._search_feed) + images * max(
                    0, passes * rate() - rate(passes, placements[0])
                )
        for recipe in (recipe for recipe in recipes if recipe.calibrator == ShiftAware.name):
            shifted = min(len(self.held_out), images_to_shift(self.held_out.shape))
            total += shifted * len(FAMILIES) * self._supply.size(recipe) * rate()
        trainings = {training for recipe in recipes for training in self._supply.trainings(recipe)}
        epochs = sum(self._supply.options(lineage).epochs for lineage, _ in trainings)
        mixed = self.context.device.type == "cuda" and self.settings.training.mixes_precision(self.context.device)
        total += epochs * len(self.sets.train or ()) * rate() * (1 if mixed else _TRAINING_COST)
        return total, total + more

    def _passes(self, recipe: Recipe) -> int:
        return self.settings.dropout.passes if recipe.sampled else 1

    def _predictor(self, network: Network, passes: int) -> NetworkPredictor:
        predictor = NetworkPredictor(network, passes)
        return self._predictors.setdefault(predictor.key, predictor)

    @cached_property
    def _searched(self) -> list[Placement]:
        return dropout_search.search(
            self.context, self._supply.network("plain", 0), self._search_feed, self._placements
        )

    @cached_property
    def _placements(self) -> list[Placement]:
        """Dropout in a costly network's early blocks would repeat all of it in every pass."""
        every = dropout_search.candidates(self.settings.dropout)
        return [each for each in every if each.where == every[0].where or not self.model.is_costly(self.held_out.shape)]

    @cached_property
    def _search_feed(self) -> Feed:
        feed = self.held_out
        return feed.random_part(max(20, _SEARCH_VALUES // torch.Size(feed.shape).numel()))
