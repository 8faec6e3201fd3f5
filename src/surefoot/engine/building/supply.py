"""The networks behind a run's methods: the model's own, or ones that are trained here, each once for all methods."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from surefoot.core.errors import InputError
from surefoot.core.estimator import Inapplicable
from surefoot.core.model import Model
from surefoot.core.seeds import derive
from surefoot.data.loader import Loader
from surefoot.data.splits import hold_out
from surefoot.engine.building import dropout_search
from surefoot.engine.building.training import Training, train
from surefoot.engine.context import RunContext
from surefoot.engine.splits import Splits
from surefoot.methods import Lineage, MethodSpec
from surefoot.predictors.heads.catalogue import HEADS
from surefoot.predictors.heads.head import Head, head_site
from surefoot.predictors.network import Network, NetworkPredictor, Placement
from surefoot.predictors.training_options import TrainingOptions


@dataclass
class NetworkSupply:
    context: RunContext
    model: Model
    splits: Splits
    held_out: Loader
    from_scratch: bool

    def __post_init__(self) -> None:
        self.settings = self.context.settings
        self._networks: dict[tuple[Lineage, int], Network] = {}
        self._predictors: dict[str, NetworkPredictor] = {}

    @property
    def members(self) -> int:
        return self.settings.members if self.from_scratch else len(self.model.trained)

    def size(self, spec: MethodSpec) -> int:
        return self.members if spec.ensemble else 1

    def finetunes(self, lineage: Lineage) -> bool:
        """Whether it starts from the plain network's weights."""
        return lineage == "finetuned" or (lineage in HEADS and not self.from_scratch)

    def options(self, lineage: Lineage) -> TrainingOptions:
        return self.settings.training.for_finetuning() if self.finetunes(lineage) else self.settings.training

    def trainings(self, spec: MethodSpec) -> set[tuple[Lineage, int]]:
        lineages: set[Lineage] = {spec.lineage, "plain"} if spec.lineage == "finetuned" else {spec.lineage}
        needed = lineages if self.from_scratch else filter(self.finetunes, lineages)
        return {(lineage, number) for lineage in needed for number in range(self.size(spec))}

    def prepare(self, specs: Sequence[MethodSpec]) -> None:
        wanted = dict.fromkeys(each for spec in specs for each in sorted(self.trainings(spec)))
        # The others start from the plain networks, or have their dropout chosen on one.
        self._train(each for each in wanted if each[0] == "plain" or each[0] in HEADS)
        self._train(wanted)

    def start(self, number: int) -> Network:
        """A member before any training here."""
        if not self.from_scratch:
            return Network(self.model, self.model.trained[number])
        assert self.model.fresh is not None
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(derive(self.settings.seed, "weights", number))
            return Network(self.model, self.model.fresh().eval())

    def network(self, lineage: Lineage, number: int) -> Network:
        self._train([(lineage, number)])
        if (lineage, number) not in self._networks:
            self._networks[lineage, number] = self.start(number)
        return self._networks[lineage, number]

    def predictor(self, network: Network, passes: int) -> NetworkPredictor:
        """Equal ones are one object, which is then set up only once."""
        predictor = NetworkPredictor(network, passes)
        return self._predictors.setdefault(predictor.key, predictor)

    @property
    def example(self) -> Tensor:
        """A batch of one image."""
        images = self.held_out.first().images
        assert images is not None
        return images

    @cached_property
    def site_for_head(self) -> tuple[str, int] | str:
        """The layer and its width, or else why there is none."""
        try:
            return head_site(self.model, self.start(0).module, self.example.cpu())
        except Inapplicable as reason:
            return str(reason)

    def _head(self, name: str) -> Head:
        assert not isinstance(self.site_for_head, str)
        return HEADS[name](getattr(self.settings, name.replace("-", "_")), *self.site_for_head).eval()

    def _train(self, wanted: Iterable[tuple[Lineage, int]]) -> None:
        """Side by side, where there is a cluster: those that need training and have not had it."""
        missing = [
            (lineage, number)
            for lineage, number in wanted
            if (lineage, number) not in self._networks and (self.from_scratch or self.finetunes(lineage))
        ]
        trained = train(self.context, [self._training(*each) for each in missing])
        self._networks |= zip(missing, (network for network, _ in trained), strict=True)

    def _training(self, lineage: Lineage, number: int) -> Training:
        network = self.network("plain", number) if lineage == "finetuned" else self.start(number)
        if lineage in HEADS:
            network = replace(network, head=self._head(lineage))
        elif lineage != "plain":
            network = replace(network, dropout=self._training_dropout)
        title, seed = f"Training network {number + 1} ({lineage})", derive(self.settings.seed, number)
        return Training(title, network, self.options(lineage), *self._training_loaders, seed)

    @cached_property
    def _training_dropout(self) -> Placement:
        """Where it is not given, the one with the lowest validation loss after one epoch of finetuning."""
        placements = dropout_search.candidates(self.settings.dropout)
        if len(placements) == 1:
            return placements[0]
        plain = self.network("plain", 0)
        options = self.options("finetuned").model_copy(update={"epochs": 1})
        shared = options, *self._training_loaders, self.settings.seed
        tries = [Training(f"Trying dropout of {each}", replace(plain, dropout=each), *shared) for each in placements]
        losses = [loss for _, loss in train(self.context, tries)]
        return placements[losses.index(min(losses))]

    @cached_property
    def _training_loaders(self) -> tuple[Loader, Loader]:
        """Checkpoints are chosen on validation images or, failing those, on a tenth of the training images."""
        assert self.splits.train is not None
        images, checks = self.splits.train, self.splits.validation
        if checks is None:
            images, checks = hold_out(images, 0.1, self.settings.seed)
        if not len(checks):
            raise InputError(f"{images.name} is too small to set images aside for checkpoints. Give --validation.")
        return self.context.loader(images, self.model.preprocess), self.context.loader(checks, self.model.preprocess)
