"""The predictors of a model: its own weights, or networks that are trained here, each once for all methods."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property

import torch

from surefoot.core.errors import InputError
from surefoot.core.model import Model
from surefoot.core.pipeline import Inapplicable
from surefoot.core.seeds import derive
from surefoot.data.splits import hold_out
from surefoot.data.stream import Feed
from surefoot.engine.rosters import dropout_search
from surefoot.engine.rosters.roster import WHOLE, Entrant, Roster
from surefoot.engine.rosters.timing import seconds_per_image
from surefoot.engine.rosters.training import Training, train
from surefoot.engine.sets import Sets
from surefoot.engine.shifted_rows import FAMILIES, part_to_shift
from surefoot.engine.workbench import Workbench
from surefoot.methods.dropout import dropout_sites
from surefoot.methods.heads.catalogue import HEADS
from surefoot.methods.heads.head import Head, head_site
from surefoot.methods.network import Network, NetworkPredictor, Placement
from surefoot.methods.recipes import Lineage, Recipe
from surefoot.methods.sampling.sampler import count_dropouts
from surefoot.methods.training import TrainingOptions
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
_AMPLE_DROPOUTS = 10  # in one pass: a head has one or two, and a transformer a few in each layer
_TRAINING_COST = 4  # of an image in training, in forward passes of the folded network
_SEARCH_VALUES = 1 << 24  # the dropout search sees about this many pixel values, and at least 20 images


class NetworkRoster(Roster):
    def __init__(self, bench: Workbench, model: Model, sets: Sets, held_out: Feed, from_scratch: bool) -> None:
        self.bench, self.model, self.sets, self.held_out, self.from_scratch = bench, model, sets, held_out, from_scratch
        self.settings = bench.settings
        self._networks: dict[tuple[Lineage, int], Network] = {}
        self._predictors: dict[str, NetworkPredictor] = {}

    @property
    def usual_methods(self) -> tuple[str, ...]:
        several = ("ensemble+temperature",) if self._members > 1 else ()
        finetuned = ("finetuned", "finetuned-mcd") if self.sets.train is not None else ()
        usual = (name for name in _USUAL if self.bench.task.makes_thumbnails or ShiftAware.name not in name)
        return (*usual, *several, *finetuned)

    def obstacle(self, recipe: Recipe) -> str:
        if recipe.lineage in HEADS and not self.bench.task.takes_heads:
            return f"it is for classifiers and segmenters, not for {self.bench.task.profile.task}"
        if self.model.opaque and (recipe.sampled or recipe.lineage != "plain"):
            return self.model.opaque
        if recipe.ensemble and self._members == 1:
            return "it needs several sets of weights: give --weights more than once"
        if self._finetunes(recipe.lineage) and self.sets.train is None:
            return "it needs training images: give --train"
        if recipe.lineage in HEADS:
            return self._head_site if isinstance(self._head_site, str) else ""
        if recipe.sampled and recipe.lineage == "plain" and self._unasked and self._own_dropouts >= _AMPLE_DROPOUTS:
            return "the model has dropout throughout, which mc-dropout samples. To add more, name it in --methods"
        if recipe.lineage != "dropout" or self.from_scratch:
            return self._dropout_obstacle if recipe.sampled or recipe.lineage != "plain" else ""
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
    def _dropout_obstacle(self) -> str:
        try:
            dropout_sites(self._start(0).module, dropout_search.candidates(self.settings.dropout)[0].where)
        except InputError as error:
            if self.settings.dropout.where:
                raise
            return str(error)
        return ""

    @cached_property
    def _head_site(self) -> tuple[str, int] | str:
        """Or else why there is none."""
        example = self.held_out.first().images
        assert example is not None
        try:
            return head_site(self.model, self._start(0).module, example[:1].cpu())
        except Inapplicable as reason:
            return str(reason)

    def _head(self, name: str) -> Head:
        assert not isinstance(self._head_site, str)
        return HEADS[name](getattr(self.settings, name.replace("-", "_")), *self._head_site).eval()

    def prepare(self, recipes: Sequence[Recipe]) -> None:
        wanted = dict.fromkeys(each for recipe in recipes for each in sorted(self._trainings(recipe)))
        # The others start from the plain networks, or have their dropout chosen on one.
        self._train(each for each in wanted if each[0] == "plain" or each[0] in HEADS)
        self._train(wanted)

    def enter(self, recipe: Recipe) -> Entrant:
        passes = self._passes(recipe)
        versions: tuple[tuple[NetworkPredictor, ...], ...]
        if recipe.sampled and recipe.lineage == "plain":
            base = self._network("plain", 0)
            versions = tuple((self._predictor(replace(base, dropout=choice), passes),) for choice in self._searched)
        else:
            networks = [self._network(recipe.lineage, number) for number in range(self._size(recipe))]
            versions = (tuple(self._predictor(network, passes) for network in networks),) * (WHOLE + 1)
        first = versions[WHOLE][0]
        seconds = seconds_per_image(self.bench, first, self.held_out) * self._size(recipe)
        trainings = len(self._trainings(recipe) - {("plain", 0)})
        return Entrant(recipe, versions, trainings, str(first.network.dropout or ""), seconds)

    def estimate_seconds(self, recipes: Sequence[Recipe], images: int) -> float:
        placements = dropout_search.candidates(self.settings.dropout)

        def rate(passes: int = 1, dropout: Placement | None = None) -> float:
            return seconds_per_image(
                self.bench, self._predictor(replace(start, dropout=dropout), passes), self.held_out
            )

        start, total = self._start(0), 0.0
        runs = {(recipe.lineage, number, recipe.sampled) for recipe in recipes for number in range(self._size(recipe))}
        for lineage, number, sampled in runs:
            if not sampled and (lineage, number, True) in runs:
                continue  # it comes with the sampled passes
            inserted = placements[0] if sampled and (lineage != "dropout" or self.from_scratch) else None
            total += images * rate(self.settings.dropout.passes if sampled else 1, inserted)
        if ("plain", 0, True) in runs and len(placements) > 1:
            # About half the candidates are tried, of which one repeats the whole network in each pass.
            passes = self.settings.dropout.passes
            cheap = rate() + max(0, rate(passes, placements[0]) - rate()) * dropout_search.SEARCH_PASSES / passes
            total += len(self._search_feed) * (2 * cheap + dropout_search.SEARCH_PASSES * rate())
        for recipe in (recipe for recipe in recipes if recipe.calibrator == ShiftAware.name):
            total += len(part_to_shift(self.held_out)) * len(FAMILIES) * self._size(recipe) * rate()
        trainings = {training for recipe in recipes for training in self._trainings(recipe)}
        epochs = sum(self._options(lineage).epochs for lineage, _ in trainings)
        return total + epochs * len(self.sets.train or ()) * rate() * _TRAINING_COST

    @property
    def _members(self) -> int:
        return self.settings.members if self.from_scratch else len(self.model.trained)

    def _size(self, recipe: Recipe) -> int:
        return self._members if recipe.ensemble else 1

    def _passes(self, recipe: Recipe) -> int:
        return self.settings.dropout.passes if recipe.sampled else 1

    def _finetunes(self, lineage: Lineage) -> bool:
        """Whether it starts from the plain network's weights."""
        return lineage == "finetuned" or (lineage in HEADS and not self.from_scratch)

    def _options(self, lineage: Lineage) -> TrainingOptions:
        return self.settings.training.for_finetuning() if self._finetunes(lineage) else self.settings.training

    def _trainings(self, recipe: Recipe) -> set[tuple[Lineage, int]]:
        lineages: set[Lineage] = {recipe.lineage, "plain"} if recipe.lineage == "finetuned" else {recipe.lineage}
        needed = lineages if self.from_scratch else filter(self._finetunes, lineages)
        return {(lineage, number) for lineage in needed for number in range(self._size(recipe))}

    def _predictor(self, network: Network, passes: int) -> NetworkPredictor:
        predictor = NetworkPredictor(network, passes)
        return self._predictors.setdefault(predictor.key, predictor)

    def _start(self, number: int) -> Network:
        """A member before any training here."""
        if not self.from_scratch:
            return Network(self.model, self.model.trained[number])
        assert self.model.fresh is not None
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(derive(self.settings.seed, "weights", number))
            return Network(self.model, self.model.fresh().eval())

    def _network(self, lineage: Lineage, number: int) -> Network:
        self._train([(lineage, number)])
        if (lineage, number) not in self._networks:
            self._networks[lineage, number] = self._start(number)
        return self._networks[lineage, number]

    def _train(self, wanted: Iterable[tuple[Lineage, int]]) -> None:
        """Side by side, where there is a cluster: those that need training and have not had it."""
        missing = [
            (lineage, number)
            for lineage, number in wanted
            if (lineage, number) not in self._networks and (self.from_scratch or self._finetunes(lineage))
        ]
        trainings = [
            Training(
                f"Training network {number + 1} ({lineage})",
                self._equipped(
                    self._network("plain", number) if lineage == "finetuned" else self._start(number), lineage
                ),
                self._options(lineage),
                *self._training_feeds,
                derive(self.settings.seed, number),
            )
            for lineage, number in missing
        ]
        self._networks |= zip(missing, (network for network, _ in train(self.bench, trainings)), strict=True)

    def _equipped(self, network: Network, lineage: Lineage) -> Network:
        if lineage in HEADS:
            return replace(network, head=self._head(lineage))
        return network if lineage == "plain" else replace(network, dropout=self._training_dropout)

    @cached_property
    def _training_dropout(self) -> Placement:
        """Where it is not given, the one with the lowest validation loss after one epoch of finetuning."""
        placements = dropout_search.candidates(self.settings.dropout)
        if len(placements) == 1:
            return placements[0]
        plain = self._network("plain", 0)
        options = self._options("finetuned").model_copy(update={"epochs": 1})
        shared = options, *self._training_feeds, self.settings.seed
        tries = [Training(f"Trying dropout of {each}", replace(plain, dropout=each), *shared) for each in placements]
        losses = [loss for _, loss in train(self.bench, tries)]
        return placements[losses.index(min(losses))]

    @cached_property
    def _searched(self) -> list[Placement]:
        return dropout_search.search(self.bench, self._network("plain", 0), self._search_feed)

    @cached_property
    def _search_feed(self) -> Feed:
        feed = self.held_out
        return feed.random_part(max(20, _SEARCH_VALUES // torch.Size(feed.shape).numel()))

    @cached_property
    def _training_feeds(self) -> tuple[Feed, Feed]:
        """Checkpoints are chosen on validation images or, failing those, on a tenth of the training images."""
        assert self.sets.train is not None
        images, checks = self.sets.train, self.sets.validation
        if checks is None:
            images, checks = hold_out(images, 0.1, self.settings.seed)
        if not len(checks):
            raise InputError(f"{images.name} is too small to set images aside for checkpoints. Give --validation.")
        return self.bench.feed(images, self.model.preprocess), self.bench.feed(checks, self.model.preprocess)
