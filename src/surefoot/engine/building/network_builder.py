"""The methods of a model: which it allows, and the networks and dropout of each."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

from surefoot.core.errors import InputError
from surefoot.engine.building.builder import MethodBuilder
from surefoot.engine.building.dropout_search import DropoutSearch, candidates
from surefoot.engine.building.estimate import estimate_seconds
from surefoot.engine.building.supply import NetworkSupply
from surefoot.engine.building.timing import seconds_per_image
from surefoot.engine.cross_fit import CrossFitted
from surefoot.engine.method import Method
from surefoot.methods import MethodSpec
from surefoot.predictors.dropout import dropout_sites
from surefoot.predictors.heads.catalogue import HEADS
from surefoot.predictors.network import NetworkPredictor, Placement
from surefoot.predictors.sampling.sampler import count_dropouts

_INSERTED = "dropout-inference"  # the one method whose dropout is chosen after training
_AMPLE_DROPOUTS = 10  # in one pass: a head has one or two, and a transformer a few in each layer


class NetworkBuilder(MethodBuilder):
    def __init__(self, supply: NetworkSupply) -> None:
        self._supply, self._search = supply, DropoutSearch(supply.context, supply.model, supply.held_out)
        self.has_model, self.members, self.has_training = True, supply.members, supply.splits.train is not None

    def why_unavailable(self, spec: MethodSpec) -> str:
        supply, task = self._supply, self._supply.context.task
        changes_network = spec.sampled or spec.lineage != "plain"
        if spec.lineage in HEADS and not task.takes_heads:
            return f"it is for classifiers and segmenters, not for {task.profile.task}"
        if supply.model.opaque and changes_network:
            return supply.model.opaque
        if spec.ensemble and supply.members == 1:
            return "it needs several sets of weights: give --weights more than once"
        if supply.finetunes(spec.lineage) and supply.splits.train is None:
            return "it needs training images: give --train"
        if spec.lineage in HEADS:
            return supply.site_for_head if isinstance(supply.site_for_head, str) else ""
        if spec.base == _INSERTED and self._is_default_audit and self._own_dropouts >= _AMPLE_DROPOUTS:
            return "the model has dropout throughout, which mc-dropout samples. To add more, name it in --methods"
        if spec.lineage != "dropout" or supply.from_scratch:
            return self._why_no_dropout if changes_network else ""
        if not spec.sampled:
            return "it needs networks trained from the start: run a study"
        return "" if self._own_dropouts else "the model has no dropout of its own"

    def prepare(self, specs: Sequence[MethodSpec]) -> None:
        self._supply.prepare(specs)

    def build(self, spec: MethodSpec) -> Method:
        supply = self._supply
        passes = supply.settings.dropout.passes if spec.sampled else 1
        predictors: CrossFitted[list[NetworkPredictor]]
        if spec.base == _INSERTED:
            plain = supply.network("plain", 0)
            made = {each: supply.predictor(replace(plain, dropout=each), passes) for each in set(self._chosen_dropout)}
            predictors = self._chosen_dropout.map(lambda placement: [made[placement]])
        else:
            networks = [supply.network(spec.lineage, number) for number in range(supply.size(spec))]
            predictors = CrossFitted.same([supply.predictor(network, passes) for network in networks])
        first = predictors.full[0]
        return replace(
            Method.of(spec, supply.context.task, predictors),
            trainings=len(supply.trainings(spec) - {("plain", 0)}),
            chosen=str(first.network.dropout or ""),
            seconds=seconds_per_image(supply.context, first, supply.held_out) * supply.size(spec),
        )

    def estimate_seconds(self, specs: Sequence[MethodSpec], images: int) -> tuple[float, float]:
        return estimate_seconds(self._supply, self._search, specs, images)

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
    def _chosen_dropout(self) -> CrossFitted[Placement]:
        return self._search.choices(self._supply.network("plain", 0))
