"""The contract of a base method: what it declares, and what a run offers it.

A base method is the part of a method's name before any "+". To add one, write a file in `methods/` with a subclass of
`BaseMethod` and a tuple `METHODS` of its instances, and list that file in `registry.py`.
"""

from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Literal, NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor

from surefoot.core.images import Batch
from surefoot.core.metric import Evaluation
from surefoot.core.model import Model
from surefoot.core.options import Options
from surefoot.core.storage import Entry
from surefoot.core.task import Task
from surefoot.data.loader import Loader
from surefoot.predictors.head import Head, HeadSite
from surefoot.predictors.network import DerivedPredictor, Network, NetworkPredictor, Placement
from surefoot.predictors.training import Callback, State, TrainingOptions

# What a method may ask for. The engine supplies it, or tells the user why the method cannot be used.
# - "model": a model to run, where saved outputs would not do.
# - "layers": a PyTorch module that can be looked into and changed, where an ONNX file would not do.
# - "class scores": a task that gives a distribution over classes, for an image or for each pixel.
# - "last layer": a last layer beside which a head can stand, in `Resources.head_site`.
# - "several networks": the members of an ensemble.
# - "held-out images": it looks at `Resources.held_out`, so its predictors are cross-fitted.
# Training images are asked for by a method's `Training`.
Need = Literal["model", "layers", "class scores", "last layer", "several networks", "held-out images"]

# For each piece of work, the fewest and the most seconds. Work that methods share has one key, and counts once.
Costs = dict[Hashable, tuple[float, float]]

Table = TypeVar("Table", bound=Options)
Value = TypeVar("Value")


class TrainingPlan(NamedTuple):
    """One network to train."""

    title: str  # for the progress display
    start: Network
    options: TrainingOptions
    seed: int
    callback: Callback | None = None


class Trained(NamedTuple):
    """The result of a `TrainingPlan`."""

    network: Network  # with the weights of its best epoch
    loss: float  # of that epoch, on the validation images
    collected: State  # by the plan's callback
    key: str  # changes whenever any of these could


class Resources(Protocol):
    """What a run offers its methods. Each piece of work is done once, however many methods ask for it."""

    task: Task
    model: Model
    seed: int
    device: torch.device
    from_scratch: bool  # the run is a study that trains its own networks, and not an audit of given weights
    members: int  # of an ensemble
    methods_are_named: bool  # the user named the methods to compare, or the guard's
    may_cut_short: bool  # it is a default audit, which skips work that could hardly change its verdict
    held_out: Loader
    training_images: Loader | None

    @property
    def example(self) -> Tensor:
        """A batch of one image."""

    @property
    def head_site(self) -> HeadSite:
        """The last layer, for a method that needs "last layer"."""

    def options(self, kind: type[Table]) -> Table:
        """What the user wrote in the table of this kind, with its defaults."""

    def start(self, number: int = 0) -> Network:
        """A member of the ensemble, before any training in this run."""

    def network(self, training: "Training", number: int = 0) -> Network:
        """A member of the ensemble after this training. In an audit that may be the user's own, untouched."""

    def trained(self, training: "Training", number: int = 0) -> Trained:
        """All that came of a training which takes place in this run."""

    def train(self, plans: Sequence[TrainingPlan]) -> list[Trained]:
        """Train these networks, side by side if there is a cluster. Training is cached and can be resumed."""

    def training_batches(self, title: str, options: TrainingOptions, most: int) -> Iterator[Batch]:
        """About `most` training images, augmented and batched as training with these options would."""

    def batches(self, title: str, loader: Loader) -> Iterator[tuple[int, Batch]]:
        """Each batch of a set, after the fold that it lies in. The progress display shows the title."""

    def predictor(self, network: Network, passes: int = 1) -> NetworkPredictor:
        """The predictor that runs a network. Equal ones are one object, so that it is set up only once."""

    def seconds_per_image(self, passes: int = 1, dropout: Placement | None = None) -> float:
        """How long the model takes for so many passes, with this dropout inserted."""

    def once(self, key: Hashable, make: Callable[[], Value]) -> Value:
        """The result of `make`, which is called only the first time in the run that this key is given."""

    def cached(self, key: object, make: Callable[[], Entry]) -> Entry:
        """The result of `make`, kept in the run's folder under a hash of the key, the task and the version."""


@dataclass(frozen=True)
class Training:
    """How a method's weights are trained. Methods with equal trainings share their networks.

    This class is the usual training, which an audit leaves out. Subclasses change the network, the options or the
    callback.

    Attributes:
        name: For the progress display.
        continues: It finetunes the network that the usual training gave, in a study too.
        in_audits: An audit finetunes the user's weights in this way, and so needs training images.
    """

    name: str = "plain"
    continues: bool = False
    in_audits: bool = False
    tuned_on_plain: ClassVar[bool] = False  # `network` looks at the usual network, which must be trained first

    def finetunes(self, run: Resources) -> bool:
        """Whether it starts from trained weights in this run."""
        return self.continues or (self.in_audits and not run.from_scratch)

    def takes_place(self, run: Resources) -> bool:
        """Whether this run trains anything for it."""
        return run.from_scratch or self.finetunes(run)

    def network(self, run: Resources, start: Network) -> Network:
        """The network to train: `start`, with any dropout or head added."""
        return start

    def options(self, run: Resources) -> TrainingOptions:
        """The options of the training loop."""
        options = run.options(TrainingOptions)
        return options.for_finetuning() if self.finetunes(run) else options

    def callback(self, run: Resources) -> Callback | None:
        """What is to be collected while the network trains."""
        return None


PLAIN = Training()


@dataclass(frozen=True, kw_only=True)
class HeadTraining(Training):
    """Trains a head together with the network, by the head's own loss."""

    head: type[Head]
    in_audits: bool = True

    def network(self, run: Resources, start: Network) -> Network:
        return replace(start, head=self.head(run.options(self.head.Settings), *run.head_site).eval())


class BaseMethod:
    """A way to get predictors from a model. Unless a subclass says otherwise, each network is run once.

    Attributes:
        name: As the user writes it.
        description: For the report's table of methods.
        tables: The method's options, by the name of their table in a study file. A subclass of another method's table
            adds keys to that table.
        training: How its weights are trained.
        needs: What the engine must supply.
        sampled: Dropout stays on at test time.
        ensemble: Its answer is the mean of several passes without dropout, by several networks or on several views.
        stored: Its own kinds of head and predictor, which a guard rebuilds by their names.
    """

    name: ClassVar[str]
    description: ClassVar[str]
    tables: ClassVar[Mapping[str, type[Options]]] = {}
    training: ClassVar[Training] = PLAIN
    needs: ClassVar[tuple[Need, ...]] = ("model",)
    sampled: ClassVar[bool] = False
    ensemble: ClassVar[bool] = False
    stored: ClassVar[tuple[type[Head] | type[DerivedPredictor], ...]] = ()

    def why_unavailable(self, run: Resources) -> str:
        """Why it cannot be used although its `needs` are met, as the end of a sentence. Empty if it can."""
        return ""

    def why_futile(self, run: Resources) -> str:
        """Why its own trial on held-out images shows that it is not worth evaluating. Empty unless that is so."""
        return ""

    def members(self, run: Resources) -> int:
        """How many networks its training is applied to."""
        return run.members if "several networks" in self.needs else 1

    def predictors(self, run: Resources, seen: Collection[int]) -> Sequence[NetworkPredictor]:
        """The predictors whose passes are merged into its answer.

        Args:
            run: The networks and images.
            seen: The folds of the held-out images that it may look at.
        """
        return [run.predictor(run.network(self.training, number)) for number in range(self.members(run))]

    def summary(self, predictors: Sequence[Any]) -> str:
        """What was chosen or fitted for the predictors that are deployed, in a few words."""
        return str(predictors[0].network.dropout or "")

    def costs(self, run: Resources, images: int) -> Costs:
        """The time that it takes to fit and to answer for so many images. The engine adds the training."""
        seconds = images * run.seconds_per_image()
        return {(self.training, number): (seconds, seconds) for number in range(self.members(run))}

    def warnings(self, name: str, clean: Evaluation) -> Sequence[str]:
        """What the verdict must say about the way that it ranks the clean test images. `name` has any suffixes."""
        return ()
