"""A source together with the user's weights: the networks to evaluate, or to start training from, for any task."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from torch import nn

from surefoot.core.copying import copy_module
from surefoot.core.digest import digest
from surefoot.core.errors import InputError
from surefoot.core.foreign_errors import as_input_error
from surefoot.data.classes import numbered
from surefoot.models.options import ModelOptions
from surefoot.models.sources.catalogue import open_source
from surefoot.models.sources.source import Card, Source
from surefoot.models.structure import structure_digest
from surefoot.models.surgery import suit_small_images
from surefoot.models.weights import load_members


@dataclass(frozen=True)
class Networks:
    name: str
    card: Card
    members: tuple[nn.Module, ...]  # at least one, in eval mode
    learned: bool  # they hold learned weights, which expect a particular normalisation
    ready: bool  # their heads are learned too, so they can be evaluated as they are
    start: Callable[[], nn.Module]  # a new network from which training starts; picklable
    opaque: str
    digest: str  # of their code and settings, and of the weights that training starts from


def open_networks(
    options: ModelOptions, module: nn.Module | None, *, to_train: bool, opener: Callable[..., Source] = open_source
) -> Networks:
    name = options.name or ("" if module is None else type(module).__name__)
    source = opener(name, options, module)
    if source.opaque and (to_train or options.weights or options.small_images):
        raise InputError(f"{name}: {source.opaque}. Give the PyTorch model instead.")
    with as_input_error(f"Cannot adapt {name} to small images"):
        base = suit_small_images(source.module) if options.small_images else source.module
    members = tuple(member.eval() for member in load_members(base, options.weights, source.old_keys) or [base])

    learned = bool(options.weights) or (source.trained and not (to_train and source.builds_anew))
    ready = bool(options.weights) or (learned and not source.untrained_head)
    if not ready and not to_train:
        lacking = "a trained head" if learned else "trained weights"
        raise InputError(f"{name} comes without {lacking}. Give yours with --weights FILE, or train it in a study.")
    start: Callable[[], nn.Module] = partial(copy_module, members[0])
    if not learned and source.build:
        start = partial(_build, source.build, options.small_images)
    # A head that the source drew at random differs at every opening, and is replaced before training.
    begins_with = members[0].state_dict() if to_train and ready else None
    key = digest(
        source.digest, structure_digest(members[0]), learned, begins_with, name if learned and not ready else ""
    )
    return Networks(name, source.card, members, learned, ready, start, source.opaque, key)


def class_names(name: str, options: ModelOptions, card: Card, count: int) -> tuple[str, ...]:
    if (names := options.class_names()) is None:
        return card.classes if len(card.classes) == count else numbered(count)
    source = options.classes if isinstance(options.classes, str) else "the list of classes"
    if len(names) != count:
        raise InputError(f"{name} has {count} classes, but {source} names {len(names)}. List each once, in order.")
    return names


def _build(build: Callable[[], nn.Module], small_images: bool) -> nn.Module:
    return suit_small_images(build()) if small_images else build()
