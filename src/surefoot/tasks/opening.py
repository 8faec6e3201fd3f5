"""What opening a classifier and opening a segmenter have in common."""

from collections.abc import Sequence
from dataclasses import replace

from torch import nn

from surefoot.core.errors import InputError
from surefoot.core.images import Preprocess
from surefoot.core.model import Model
from surefoot.data.classes import numbered
from surefoot.models.examples import Examples
from surefoot.models.logits import ScoreFormat
from surefoot.models.networks import Networks, class_names
from surefoot.models.options import ModelOptions
from surefoot.models.output_choice import OutputChoice, choose_output, output_name
from surefoot.models.preprocess import states_everything
from surefoot.models.preprocess_check import check_preprocessing


def choose_outputs(networks: Networks, options: ModelOptions, examples: Examples, to_train: bool) -> OutputChoice:
    """How the networks' output is read. An ensemble's other members are held to the output that fits the first."""
    trained = networks.ready and not to_train
    first = choose_output(networks.name, networks.members[0], examples, options, trained=trained)
    same_output = options.model_copy(update={"output": output_name(first.scores.output)})
    others = [
        choose_output(networks.name, each, examples, same_output, trained=trained) for each in networks.members[1:]
    ]
    shared_format(options, [each.scores for each in (first, *others)])
    return first


def with_preprocessing_checked(model: Model, networks: Networks, scores: ScoreFormat, examples: Examples) -> Model:
    """The model, with a warning if another usual preprocessing makes it much more accurate."""
    published = model.preprocess == networks.card.preprocess and networks.card.knows_normalisation and not model.assumed
    spare = published or model.is_costly(examples.batches[0].shape[1:])
    found = check_preprocessing(model.trained[0], scores, examples, model.preprocess, only_near_chance=spare)
    return replace(model, warnings=(*found, *model.warnings))


def shared_format(options: ModelOptions, formats: Sequence[ScoreFormat]) -> ScoreFormat:
    """From that of each member."""
    if any(each != formats[0] for each in formats):
        counts = ", ".join(f"{file} {each.width}" for file, each in zip(options.weights, formats, strict=True))
        raise InputError(f"An ensemble's members must share their classes, but their counts differ: {counts}.")
    return formats[0]


def classes_and_trained(
    networks: Networks, options: ModelOptions, count: int, train_classes: tuple[str, ...] | None
) -> tuple[tuple[str, ...], tuple[nn.Module, ...]]:
    """The model's classes, and its networks if they have learned those. They have `count` classes now."""
    if train_classes is None:
        return class_names(networks.name, options, networks.card, count), networks.members
    # Any stated names are those to train, so only the source can tell what was learned.
    learned = class_names(networks.name, options.model_copy(update={"classes": None}), networks.card, count)
    usable = networks.ready and learned in (train_classes, numbered(len(train_classes)))
    return train_classes, networks.members if usable else ()


def preprocess_is_the_sources(networks: Networks, options: ModelOptions, from_data: Preprocess | None) -> bool:
    return bool(networks.card.preprocess) and not (from_data or states_everything(options))
