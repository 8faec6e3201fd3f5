"""Loading a classifier whose head is not its own: one made from the class names, or a linear probe yet to be fitted."""

import re
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from surefoot.core.errors import InputError, some
from surefoot.core.exhibits import RoutineNote
from surefoot.core.foreign_errors import as_input_error
from surefoot.core.images import ImageSet
from surefoot.data.classes import align, numbered
from surefoot.models.backbones import WithHead, is_bare, load_backbone, pooled, reads_text, set_head
from surefoot.models.features import feature_layer
from surefoot.models.loaded import LoadedModel
from surefoot.models.logits import ScoreFormat, unwrap
from surefoot.models.names import imagenet_name_of
from surefoot.models.options import DEFAULT_PROMPT, ModelOptions
from surefoot.models.registry import load_model
from surefoot.models.sources.huggingface import read_config
from surefoot.tasks.opening import load_with_weights


class Headed(NamedTuple):
    """A loaded classifier, and where its head is to come from."""

    loaded: LoadedModel
    is_zero_shot: bool = False
    probe_classes: tuple[str, ...] = ()  # if its head is to be fitted, with `with_blank_head`
    appends_head: bool = False  # that head is a new layer on the model's output, and does not replace its last one


def load_classifier(
    options: ModelOptions, module: nn.Module | None, test: ImageSet | None, train: ImageSet | None
) -> Headed:
    """Load a classifier that the run does not train from the start.

    Args:
        options: The user's settings for the model.
        module: The user's module, or None to load the model that the options name.
        test: Labelled images, whose class names a model of images and text is asked for.
        train: The images on which a backbone's probe is fitted, if there are any.
    """
    config = _config_of_bare_model(options) if module is None else None
    is_zero_shot = config is not None and reads_text(config) and not options.probe
    is_zero_shot &= bool(options.prompts) or train is None
    if options.prompts and not is_zero_shot:
        raise InputError(
            "--prompt is for a model of images and text, such as hf:google/siglip-base-patch16-224, without --weights "
            "or --probe. Leave it out."
        )
    if options.probe and train is None:
        raise InputError("--probe fits a new head, so it needs labelled images to fit it on: --train FOLDER.")
    if is_zero_shot:
        return Headed(_with_weights(_zero_shot(options, config, test), options), is_zero_shot=True)
    loaded = load_model(options, module) if config is None else _load_backbone(options, config)
    is_own = module is not None or loaded.always_builds
    has_random_head = loaded.trained and loaded.untrained_head and not options.weights
    lacks_head = has_random_head or (is_own and _is_headless(loaded.module))
    if lacks_head and train is None:
        raise InputError(
            f"{loaded.name} comes without a trained head. Give --train FOLDER to fit a linear probe on its features, "
            "give your own head with --weights FILE, or train it in a study."
        )
    if not (lacks_head or options.probe):
        return Headed(_with_weights(loaded, options))
    if loaded.opaque or len(options.weights) > 1:
        reason = loaded.opaque or "an ensemble's members would each need their own"
        raise InputError(f"{loaded.name} cannot be given a linear probe: {reason}.")
    assert train is not None
    classes = _probe_classes(options, train)
    loaded = _with_weights(replace(loaded, untrained_head=False), options)
    return Headed(loaded, probe_classes=classes, appends_head=is_own)


def with_blank_head(headed: Headed, images: Tensor) -> LoadedModel:
    """Return the model with a last layer of zeros for the probe's classes. It accepts these normalised images."""
    loaded, count = headed.loaded, len(headed.probe_classes)
    module = loaded.module
    with torch.no_grad(), as_input_error(f"Cannot put a linear probe on {loaded.name}"):
        if headed.appends_head:
            module = WithHead(module, pooled(module(images)).shape[1])
        width = unwrap(module(images)).shape[1]
    if not (name := feature_layer(module, images, ScoreFormat("logits", width, True))):
        raise InputError(f"{loaded.name} does not end in one linear layer, which a probe could take the place of.")
    layer: Any = module.get_submodule(name)
    set_head(layer, torch.zeros(count, layer.weight[0].numel()), torch.zeros(count))
    return replace(loaded, module=module, classes=headed.probe_classes, num_outputs=None)


def _with_weights(loaded: LoadedModel, options: ModelOptions) -> LoadedModel:
    return load_with_weights(options, None, to_train=False, load=lambda *_: loaded)


def _config_of_bare_model(options: ModelOptions) -> Any:
    """Return the configuration of a model of transformers that needs a `HubBackbone`, and None for any other model."""
    if not (options.name.lower().startswith("hf:") and options.wants_own_weights):
        return None
    with as_input_error(f"Cannot open {options.name}"):
        config = read_config(options.name[3:], **options.arguments)
        return config if is_bare(config) else None


def _load_backbone(options: ModelOptions, config: Any, *texts: tuple[str, ...]) -> LoadedModel:
    with as_input_error(f"Cannot open {options.name}"):
        return replace(load_backbone(options.name[3:], config, *texts), name=options.name)


def _zero_shot(options: ModelOptions, config: Any, test: ImageSet | None) -> LoadedModel:
    classes, prompts = options.class_names() or (test and test.classes) or (), options.prompts or (DEFAULT_PROMPT,)
    words = tuple(" ".join(imagenet_name_of(name).replace("_", " ").split()) for name in classes)
    if len(classes) < 2 or not all(re.search(r"[^\W\d]", each) for each in words):
        found = f"The labels' classes are {some(classes)}" if classes else "The labels are bare numbers"
        raise InputError(
            f"{options.name} makes its classifier from the names of two or more classes. {found}. Give --classes with "
            "a file of their names, one a line and in the labels' order, or --train for a linear probe."
        )
    loaded = _load_backbone(options, config, words, prompts)
    example = prompts[0].replace("{}", words[0])
    others = f", averaged with {len(prompts) - 1} more" if len(prompts) > 1 else ""
    note = f"The classifier was made from the class names, in sentences such as “{example.rstrip('.')}”{others}."
    note = RoutineNote(note) if options.prompts else f"{note} --prompt changes the wording."
    return replace(loaded, classes=classes, notes=(note,))


def _is_headless(module: Any) -> bool:
    """Whether the user's own module is plainly a backbone of timm or of transformers."""
    if hasattr(module, "pretrained_cfg"):
        return module.num_classes == 0
    return hasattr(module, "main_input_name") and type(module).__name__.endswith("Model")


def _probe_classes(options: ModelOptions, train: ImageSet) -> tuple[str, ...]:
    assert isinstance(train.targets, Tensor)
    classes = options.class_names() or train.classes or numbered(int(train.targets.max()) + 1)
    labels = align(train, classes).targets
    assert isinstance(labels, Tensor)
    counts = labels.bincount(minlength=len(classes)).tolist()
    if missing := [name for name, count in zip(classes, counts, strict=True) if not count]:
        raise InputError(f"A linear probe needs images of every class, and {train.name} has none of {some(missing)}.")
    if len(classes) < 2:
        raise InputError(f"A linear probe needs images of at least two classes, and {train.name} has one.")
    return classes
