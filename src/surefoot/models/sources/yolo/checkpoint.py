"""best.pt: reading an Ultralytics checkpoint, or a model object of that library, into a `YoloNetwork`.

A checkpoint is a pickled tree of modules. It is read as plain data, so none of its code runs. The network is built from
the configuration in that tree, and then takes the tree's tensors and numeric settings.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import islice
from pathlib import Path
from typing import Any, get_args

import torch
from torch import Tensor, nn

from surefoot.core.errors import InputError, some
from surefoot.core.foreign_errors import as_input_error
from surefoot.core.images import Preprocess
from surefoot.data.classes import listed_names
from surefoot.data.torch_files import PickledObject, read_torch_file
from surefoot.models.letterbox import Letterbox
from surefoot.models.loaded import Family, LoadedModel, ModelSource, StoredArchitecture
from surefoot.models.options import ModelOptions
from surefoot.models.sources.yolo.design import SAVE_BOXES, SUPPORTED, Activation, Design, classifier_preprocess
from surefoot.models.sources.yolo.network import ONE_TO_ONE, YoloNetwork, build, parse
from surefoot.models.structure import numeric_settings

# Other projects' checkpoints, by the start of their model's class name.
_OTHER_FORMATS = {
    "models.yolo.": "in YOLOv5's own format, which YOLOv7 and the first YOLOv9 share",
    "yolov6.": "in YOLOv6's own format",
    "super_gradients.": "a YOLO-NAS model",
}
_LEAST_STRIDE = 32  # the library pads to a multiple of this even for a network that needs less
_MOST_MODULES = 20_000  # a pickle may hold a module that contains itself


@dataclass(frozen=True)
class _Saved:
    """One of the library's models: a module, or the `PickledObject` that stands for one."""

    source: str  # how messages refer to it
    model: Any
    arguments: Mapping[str, Any]  # of its training

    @cached_property
    def modules(self) -> dict[str, Any]:
        return dict(islice(_modules(self.model), _MOST_MODULES))

    @cached_property
    def design(self) -> Design:
        """Its design, which runs the end-to-end head only if the other was not saved."""
        with as_input_error(f"{self.source} holds a configuration that cannot be read"):
            kinds = {name: _class_name(each).rpartition(".")[2] for name, each in self.modules.items()}
            activations = {name: kind for name, kind in kinds.items() if kind in get_args(Activation)}
            config = _attributes(self.model)["yaml"]
            head = f"model.{len(config['backbone']) + len(config['head']) - 1}"
            return Design.from_yaml(
                config,
                self.source,
                activations=activations,
                fused="model.0.conv" in kinds and "model.0.bn" not in kinds,
                end_to_end=f"{head}.{ONE_TO_ONE}cv2.0" in kinds and f"{head}.cv2.0" not in kinds,
            )

    @property
    def classes(self) -> tuple[str, ...]:
        names = _attributes(self.model).get("names") or ()
        names = {str(key): each for key, each in names.items()} if isinstance(names, Mapping) else list(names)
        return listed_names(names, Path(self.source)) if names else ()

    @property
    def size(self) -> tuple[int, int]:
        """The (height, width) that it was trained at."""
        size = self.arguments.get("imgsz") or (224 if self.design.kind == "classify" else 640)
        sides = size if isinstance(size, list | tuple) else [size]
        return int(sides[0]), int(sides[-1])

    def network(self, end_to_end: bool) -> YoloNetwork:
        """Build the network, and give it the saved tensors and settings."""
        design = self.design.model_copy(update={"end_to_end": end_to_end})
        network = build(design)
        state: dict[str, Tensor] = {}
        for name, layer in network.named_modules():
            if name not in self.modules:
                continue
            saved = _attributes(self.modules[name])
            numbers = numeric_settings(saved)
            _check_same_class(self.source, name, _class_name(self.modules[name]), layer)
            # Training changes some settings, such as BatchNorm's epsilon and a classifier's dropout rate.
            vars(layer).update({key: numbers[key] for key in numeric_settings(vars(layer)) if key in numbers})
            if name in design.activations and hasattr(layer, "inplace"):
                vars(layer)["inplace"] = True  # as the library does on loading, which spares a CPU many page faults
            tensors = {**saved.get("_parameters", {}), **saved.get("_buffers", {})}
            state |= {f"{name}.{key}": each for key, each in tensors.items() if isinstance(each, Tensor)}
        own = network.state_dict()
        odd = [key for key in own | state if key not in own or key not in state or own[key].shape != state[key].shape]
        if odd := [key for key in odd if not key.endswith("num_batches_tracked")]:
            raise InputError(
                f"{self.source} has other tensors than its configuration gives, such as {some(odd, 2)}. It may be "
                f"pruned, or come from a changed or newer version of ultralytics. {SAVE_BOXES}"
            )
        network.load_state_dict(own | state)
        return network


def _check_same_class(source: str, name: str, saved: str, built: nn.Module) -> None:
    """Refuse a model in which the user replaced a layer or an activation by their own."""
    is_head = type(built).__module__ == YoloNetwork.__module__
    if not saved.startswith(("ultralytics.", "torch.")) or not (is_head or saved.endswith(f".{type(built).__name__}")):
        raise InputError(f"{source} has a {saved[:80]} at {name}, which its configuration does not give. {SAVE_BOXES}")


def _class_name(saved: Any) -> str:
    return saved.name if isinstance(saved, PickledObject) else f"{type(saved).__module__}.{type(saved).__name__}"


def _attributes(saved: Any) -> Mapping[str, Any]:
    state = saved.state if isinstance(saved, PickledObject) else getattr(saved, "__dict__", None)
    return state if isinstance(state, Mapping) else {}


def _modules(saved: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, child in _attributes(saved).get("_modules", {}).items():
        if child is not None:
            yield f"{prefix}{name}", child
            yield from _modules(child, f"{prefix}{name}.")


def _read(name: str) -> _Saved:
    path = Path(name).expanduser()
    if not path.is_file():
        raise InputError(
            f"{name}: no such file, and none is downloaded. Give a YOLO checkpoint that you have. For any other model, "
            f"name its architecture first, and add --weights {name}."
        )
    with as_input_error(f"{name} is damaged, or is no checkpoint that can be read safely"):
        content = read_torch_file(path)
        entries = content if isinstance(content, Mapping) else {"model": content}
        model = entries.get("ema") or entries.get("model")  # the average is what the library itself predicts with
        return _saved(name, model, entries.get("train_args"))


def _saved(source: str, model: Any, arguments: Any) -> _Saved:
    for start, kind in _OTHER_FORMATS.items():
        if _class_name(model).startswith(start):
            raise InputError(f"{source} is {kind}. {SUPPORTED} {SAVE_BOXES}")
    model = _attributes(model).get("_modules", {}).get("student_model", model)  # of a run that distils
    if "yaml" not in _attributes(model):
        raise only_weights_error(source)
    arguments = arguments or _attributes(model).get("args")
    return _Saved(source, model, arguments if isinstance(arguments, Mapping) else _attributes(arguments))


def only_weights_error(name: str) -> InputError:
    """The error for a file of weights that is given in place of a model."""
    return InputError(
        f"'{name}' does not name a model, only its weights: it is no Ultralytics checkpoint. Name the architecture "
        f"first, as in timm:resnet18 or net.py:build, and add --weights {name}."
    )


def is_library_model(module: Any) -> bool:
    """Whether this is an object such as `ultralytics.YOLO("best.pt")`, or the network inside one."""
    bases = {f"{each.__module__}.{each.__name__}" for each in type(module).__mro__}
    return bool(bases & {"ultralytics.engine.model.Model", "ultralytics.nn.tasks.BaseModel"})


def _of_object(module: Any) -> _Saved:
    model = module if "yaml" in vars(module) else module.model
    if not isinstance(model, nn.Module):
        raise InputError(f"This {type(module).__name__} runs an exported file. Give the path of that file instead.")
    return _saved(f"This {type(module).__name__}", model, vars(module).get("overrides"))


def _family(saved: _Saved) -> Family:
    return "classifier" if saved.design.kind == "classify" else "detector"


def family_of_object(module: Any) -> Family:
    """Say what kind of network an object of the library is."""
    return _family(_of_object(module))


def from_object(family: Family, module: Any, options: ModelOptions) -> LoadedModel:
    """Load a model object of the library, which must be of this family. The object is not changed."""
    return _load(family, _of_object(module), options)


def _load(family: Family, saved: _Saved, options: ModelOptions) -> LoadedModel:
    if (found := _family(saved)) != family:
        labels = "boxes" if found == "detector" else "classes"
        raise InputError(f"{saved.source} is a {found}. Give it images that are labelled with {labels}.")
    end_to_end, notes = _choose_head(saved, options.arguments)
    preprocess, letterbox = Preprocess(channels=saved.design.channels), None
    origin = "as Ultralytics prepares them"
    if saved.design.kind == "classify":
        preprocess = classifier_preprocess(saved.size, saved.design.channels, **_normalisation(saved))
    else:
        stride = max(_LEAST_STRIDE, *map(int, _attributes(saved.model).get("stride", [0])))
        height, width = (math.ceil(side / stride) * stride for side in options.shape or saved.size)
        letterbox = Letterbox((height, width), stride)
        origin = f"{letterbox.describe()}, as Ultralytics predicts"
    return LoadedModel(
        saved.network(end_to_end),
        trained=True,
        preprocess=preprocess,
        preprocess_origin=origin,
        knows_normalisation=True,
        classes=saved.classes,
        framing=letterbox,
        load_member=partial(_member, saved, end_to_end),
        notes=notes + _unused_weights(saved, options),
    )


def _normalisation(saved: _Saved) -> dict[str, tuple[float, ...]]:
    """Return the mean and std in a classifier's own transforms, if it has any."""
    for step in _attributes(_attributes(saved.model).get("transforms")).get("transforms", ()):
        if _class_name(step).endswith(".Normalize"):
            values = {key: torch.as_tensor(_attributes(step)[key]).tolist() for key in ("mean", "std")}
            return {key: tuple(each[:1] if len(set(each)) == 1 else each) for key, each in values.items()}
    return {}


def _choose_head(saved: _Saved, arguments: Mapping[str, Any]) -> tuple[bool, tuple[str, ...]]:
    """Say whether to run the end-to-end head, with a note if there was a choice. The default is the library's own."""
    design, stated = saved.design, arguments.get("end2end")
    if arguments.keys() - {"end2end"} or not isinstance(stated, bool | None):
        raise InputError(f"{saved.source} takes one argument, model.arguments.end2end, which is true or false.")
    heads = {name.split(".")[2].startswith(ONE_TO_ONE) for name in saved.modules if name.endswith("cv2.0.0.conv")}
    if not design.two_heads or len(heads) == 1:
        if stated not in (None, design.end_to_end):
            raise InputError(f"{saved.source} has only one head. Leave model.arguments.end2end out.")
        return design.end_to_end, ()
    if stated is None:
        stated = bool(parse(design)[-1].end2end)
    used = "its end-to-end head" if stated else "the head that needs NMS"
    other = f"If you deploy the other, give --set model.arguments.end2end={str(not stated).lower()}."
    return stated, (f"The model has two heads, and was run with {used}. {other}",)


def _unused_weights(saved: _Saved, options: ModelOptions) -> tuple[str, ...]:
    listed = {Path(each).expanduser().resolve() for each in options.weights}
    if not listed or Path(saved.source).expanduser().resolve() in listed:
        return ()
    return ("The weights of the model that you named were not used. To count it as a member, list it in --weights.",)


def _member(first: _Saved, end_to_end: bool, file: str) -> nn.Module:
    """Load another checkpoint of the same architecture and classes."""
    saved = _read(file)
    if saved.classes != first.classes:
        raise InputError(f"{file} and {first.source} list different classes, or in another order. Members must agree.")
    if saved.design != first.design or saved.size != first.size:
        raise InputError(
            f"{file} has another architecture or image size than {first.source}. To join different models, save each "
            "one's predictions and give them all to surefoot score."
        )
    with as_input_error(f"Cannot open {file}"):
        return saved.network(end_to_end)


def stored(options: ModelOptions, network: YoloNetwork) -> StoredArchitecture:
    """Store the design in place of the name, so that a guard needs no checkpoint."""
    return StoredArchitecture(options.model_copy(update={"name": "", "arguments": {}}), network.design.model_dump())


SOURCE = ModelSource(
    "yolo.pt",
    r"(.+\.pt)",
    lambda name, options: _load("classifier", _read(name), options),
    lambda name, options: _load("detector", _read(name), options),
    family=lambda name: _family(_read(name)),
)
