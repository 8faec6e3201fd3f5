"""The steps that the tasks share when they open a model.

Each task's own `opening` module calls `load_with_weights`, tries the network on a few images, and builds a `Model`.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from torch import nn

from surefoot.core.digest import digest
from surefoot.core.errors import InputError
from surefoot.core.foreign_errors import as_input_error
from surefoot.core.images import Preprocess
from surefoot.core.model import Model
from surefoot.data.classes import numbered
from surefoot.models.examples import Examples
from surefoot.models.loaded import LoadedModel
from surefoot.models.logits import ScoreFormat
from surefoot.models.options import ModelOptions
from surefoot.models.output_choice import OutputChoice, choose_output, output_name
from surefoot.models.preprocess import states_everything
from surefoot.models.preprocess_check import check_preprocessing
from surefoot.models.registry import load_model
from surefoot.models.structure import structure_digest
from surefoot.models.surgery import suit_small_images
from surefoot.models.weights import load_members


def load_with_weights(
    options: ModelOptions, given: Any, *, to_train: bool, load: Callable[[ModelOptions, Any], LoadedModel] = load_model
) -> LoadedModel:
    """Load a model, and put the user's weights into it.

    Args:
        options: The model's name, its files of weights, and the other settings.
        given: The user's module, or None to load the model by its name.
        to_train: Whether the run trains the model. If not, a model without trained weights is refused.
        load: `load_model` or `load_detector` of the registry.

    Returns:
        The model with one member for each file of weights, in evaluation mode. Its digest also covers its code and
        settings, and the weights that training would start from.
    """
    loaded = load(options, given)
    name = loaded.name
    if loaded.opaque and (to_train or options.weights or options.small_images):
        raise InputError(f"{name}: {loaded.opaque}. Give the PyTorch model instead.")
    with as_input_error(f"Cannot adapt {name} to small images"):
        base = suit_small_images(loaded.module) if options.small_images else loaded.module
    members = load_members(base, options.weights, loaded.old_keys, loaded.load_member)
    first, *others = (member.eval() for member in members or [base])

    trained = bool(options.weights) or (loaded.trained and not (to_train and loaded.always_builds))
    loaded = replace(
        loaded,
        module=first,
        other_members=tuple(others),
        trained=trained,
        untrained_head=loaded.untrained_head and not options.weights,
        build=partial(_build, loaded.build, options.small_images) if loaded.build and not trained else None,
    )
    if not loaded.fully_trained and not to_train:
        lacking = "a trained head" if trained else "trained weights"
        raise InputError(f"{name} comes without {lacking}. Give yours with --weights FILE, or train it in a study.")
    # A random head differs each time that the model is loaded, so there the name stands for the backbone's weights.
    initial_weights = first.state_dict() if to_train and loaded.fully_trained else None
    backbone = name if trained and loaded.untrained_head else ""
    return replace(loaded, digest=digest(loaded.digest, structure_digest(first), trained, initial_weights, backbone))


def _build(build: Callable[[], nn.Module], small_images: bool) -> nn.Module:
    return suit_small_images(build()) if small_images else build()


def choose_outputs(loaded: LoadedModel, options: ModelOptions, examples: Examples, to_train: bool) -> OutputChoice:
    """Decide how the model's output is read. An ensemble's other members must use the same output as the first."""
    trained = loaded.fully_trained and not to_train
    first = choose_output(loaded.name, loaded.module, examples, options, trained=trained)
    same_output = options.model_copy(update={"output": output_name(first.scores.output)})
    others = [choose_output(loaded.name, each, examples, same_output, trained=trained) for each in loaded.other_members]
    formats = [each.scores for each in (first, *others)]
    if any(each != first.scores for each in formats):
        raise members_differ_error(options, [each.width for each in formats])
    return first


def members_differ_error(options: ModelOptions, counts: Sequence[int | None]) -> InputError:
    """The error for an ensemble whose members have these different numbers of outputs."""
    listed = ", ".join(f"{file} {count}" for file, count in zip(options.weights, counts, strict=True))
    return InputError(f"An ensemble's members must share their classes, but their counts differ: {listed}.")


def class_names(loaded: LoadedModel, options: ModelOptions, count: int) -> tuple[str, ...]:
    """Name the `count` classes of a model: as the user stated, or else as its source does, or else by number."""
    if (names := options.class_names()) is None:
        return loaded.classes if len(loaded.classes) == count else numbered(count)
    source = options.classes if isinstance(options.classes, str) else "the list of classes"
    if len(names) != count:
        raise InputError(
            f"{loaded.name} has {count} classes, but {source} names {len(names)}. List each once, in order."
        )
    return names


def classes_and_trained(
    loaded: LoadedModel, options: ModelOptions, count: int, train_classes: tuple[str, ...] | None
) -> tuple[tuple[str, ...], tuple[nn.Module, ...]]:
    """Return the run's classes, and the networks that have already learned those classes.

    Args:
        loaded: The model with the user's weights.
        options: The user's settings, which may name the classes.
        count: How many classes the networks have.
        train_classes: The classes to train on, or None if nothing is trained.
    """
    if train_classes is None:
        return class_names(loaded, options, count), loaded.members
    # Any names that the user stated are those to train on, so only the source can tell what was learned before.
    learned = class_names(loaded, options.model_copy(update={"classes": None}), count)
    usable = loaded.fully_trained and learned in (train_classes, numbered(len(train_classes)))
    return train_classes, loaded.members if usable else ()


def uses_published_preprocess(loaded: LoadedModel, options: ModelOptions, from_data: Preprocess | None) -> bool:
    """Whether some of the preprocessing comes from the model's source, and not from the user or their own files."""
    return bool(loaded.preprocess) and not (loaded.load_member or from_data or states_everything(options))


def preprocessing_warnings(
    model: Model, loaded: LoadedModel, scores: ScoreFormat, examples: Examples
) -> tuple[str, ...]:
    """Return a warning if another usual preprocessing makes the model much more accurate."""
    published = model.preprocess == loaded.preprocess and loaded.knows_normalisation and not model.assumed
    only_near_chance = published or model.is_costly(examples.batches[0].shape[1:])
    return check_preprocessing(model.trained[0], scores, examples, model.preprocess, only_near_chance=only_near_chance)
