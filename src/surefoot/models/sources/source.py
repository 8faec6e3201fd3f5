"""What every source of models hands over, whatever the task."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from torch import nn

from surefoot.core.images import Preprocess

# Of several outputs, the first with one of these names holds the class scores.
SCORE_NAMES = ("logits", "logit", "out", "output", "scores", "probabilities", "probs")


@dataclass(frozen=True)
class Card:
    """What a model says about itself."""

    origin: str = ""  # completes "The preprocessing is ..."
    preprocess: Preprocess | None = None
    knows_normalisation: bool = False
    classes: tuple[str, ...] = ()
    outputs: int | None = None  # how many it had when this was written; a changed head makes the card doubtful
    reduces_labels: bool = False  # its processor reads 0 in a mask as void, and the classes from 1


@dataclass(frozen=True)
class Source:
    module: nn.Module  # a private copy
    card: Card
    trained: bool  # whether it holds learned weights, in its backbone at least
    build: Callable[[], nn.Module] | None = None  # a new one from torch's current seed; picklable; downloads nothing
    untrained_head: bool = False
    builds_anew: bool = False  # training starts from `build`, even where `module` may be trained
    old_keys: Mapping[str, str] | None = None  # a key in files of weights -> the module's, where they differ
    opaque: str = ""
    digest: str = ""  # of files that decide its outputs, other than its own code
