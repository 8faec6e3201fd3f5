"""The methods of a model: which it allows, and the networks and dropout of each."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

from surefoot.core.errors import InputError
from surefoot.engine.building.builder import WHOLE, BuiltMethod, MethodBuilder
from surefoot.engine.building.dropout_search import DropoutSearch, candidates
from surefoot.engine.building.estimate import estimate_seconds
from surefoot.engine.building.supply import NetworkSupply
from surefoot.engine.building.timing import seconds_per_image
from surefoot.methods.dropout import dropout_sites
from surefoot.methods.heads.catalogue import HEADS
from surefoot.methods.network import NetworkPredictor, Placement
from surefoot.methods.recipes import Recipe
from surefoot.methods.sampling.sampler import count_dropouts
from surefoot.posthoc.calibrators.shift_aware import ShiftAware

_USUAL = (
    "vanilla",
    "vanilla+temperature",
    "vanilla+auto",
    "vanilla+shift-aware",
    "dropout-inference",
    "mc-dropout",
    "ensemble",
)
_INSERTED = "dropout-inference"  # the one method whose dropout is chosen after training
_AMPLE_DROPOUTS = 10  # in one pass: a head has one or two, and a transformer a few in each layer


class NetworkBuilder(MethodBuilder):
    def __init__(self, supply: NetworkSupply) -> None:
        self._supply, self._search = supply, DropoutSearch(supply.context, supply.model, supply.held_out)

    @property
    def usual_methods(self) -> tuple[str, ...]:
        supply = self._supply
        several = ("ensemble+temperature",) if supply.members > 1 else ()
        finetuned = ("finetuned", "finetuned-mcd") if supply.sets.train is not None else ()
        usual = (name for name in _USUAL if supply.context.task.makes_thumbnails or ShiftAware.name not in name)
        return (*usual, *several, *finetuned)

    def why_unavailable(self, recipe: Recipe) -> str:
        supply, task = self._supply, self._supply.context.task
        changes_network = recipe.sampled or recipe.lineage != "plain"
        if recipe.lineage in HEADS and not task.takes_heads:
            return f"it is for classifiers and segmenters, not for {task.profile.task}"
        if supply.model.opaque and changes_network:
            return supply.model.opaque
        if recipe.ensemble and supply.members == 1:
            return "it needs several sets of weights: give --weights more than once"
        if supply.finetunes(recipe.lineage) and supply.sets.train is None:
            return "it needs training images: give --train"
        if recipe.lineage in HEADS:
            return supply.site_for_head if isinstance(supply.site_for_head, str) else ""
        if recipe.base == _INSERTED and self._is_default_audit and self._own_dropouts >= _AMPLE_DROPOUTS:
            return "the model has dropout throughout, which mc-dropout samples. To add more, name it in --methods"
        if recipe.lineage != "dropout" or supply.from_scratch:
            return self._why_no_dropout if changes_network else ""
        if not recipe.sampled:
            return "it needs networks trained from the start: run a study"
        return "" if self._own_dropouts else "the model has no dropout of its own"

    def prepare(self, recipes: Sequence[Recipe]) -> None:
        self._supply.prepare(recipes)

    def build(self, recipe: Recipe) -> BuiltMethod:
        supply = self._supply
        passes = supply.settings.dropout.passes if recipe.sampled else 1
        versions: tuple[tuple[NetworkPredictor, ...], ...]
        if recipe.base == _INSERTED:
            plain = supply.network("plain", 0)
            made = {each: supply.predictor(replace(plain, dropout=each), passes) for each in set(self._chosen_dropout)}
            versions = tuple((made[each],) for each in self._chosen_dropout)
        else:
            networks = [supply.network(recipe.lineage, number) for number in range(supply.size(recipe))]
            versions = (tuple(supply.predictor(network, passes) for network in networks),) * (WHOLE + 1)
        first = versions[WHOLE][0]
        seconds = seconds_per_image(supply.context, first, supply.held_out) * supply.size(recipe)
        trainings = len(supply.trainings(recipe) - {("plain", 0)})
        return BuiltMethod(recipe, versions, trainings, str(first.network.dropout or ""), seconds)

    def estimate_seconds(self, recipes: Sequence[Recipe], images: int) -> tuple[float, float]:
        return estimate_seconds(self._supply, self._search, recipes, images)

    @property
    def _is_default_audit(self) -> bool:
        """Its settings say nothing of methods or of dropout to insert."""
        settings, dropout = self._supply.settings, self._supply.settings.dropout
        asked = settings.methods or settings.guard.method or dropout.p or dropout.where
        return not (asked or self._supply.from_scratch)

    @cached_property
    def _own_dropouts(self) -> int:
        model = self._supply.model
        return count_dropouts(model.wrap(model.trained[0]), self._supply.example)

    @cached_property
    def _why_no_dropout(self) -> str:
        options = self._supply.settings.dropout
        try:
            dropout_sites(self._supply.start(0).module, candidates(options)[0].where)
        except InputError as error:
            if options.where:
                raise
            return str(error)
        return ""

    @cached_property
    def _chosen_dropout(self) -> list[Placement]:
        return self._search.choices(self._supply.network("plain", 0))
