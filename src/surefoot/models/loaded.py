"""What a source of models is, and what it returns.

A model is opened in three steps. `models.registry` turns a name or a module into a `LoadedModel`.
`tasks.opening.load_with_weights` puts the user's weights into it. The task then tries it on a few images, and returns
the `core.model.Model` that the rest of surefoot works with.
"""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, NamedTuple

from torch import nn

from surefoot.core.copying import copy_module
from surefoot.core.images import Preprocess
from surefoot.models.options import ModelOptions

Family = Literal["classifier", "segmenter", "detector"]

# These arguments start a download. Libraries take any number other than 0 for True, so not even a number is kept.
_DOWNLOAD_SWITCHES = re.compile(r"(pretrained|weights|checkpoint|remote_code)(_backbone)?$")


@dataclass(frozen=True)
class LoadedModel:
    """A bare network, with all that its source knows about it. It has not yet seen any of the user's images.

    Attributes:
        module: The network. It is surefoot's own copy, so it may be changed.
        trained: Whether it holds learned weights, in its backbone at least.
        build: Makes an untrained network from torch's current seed. It must be picklable and download nothing.
        name: How messages refer to the model. The registry fills it in.
        other_members: The further networks of an ensemble, one for each further file of weights.
        preprocess: How images were prepared in training, if the source says.
        preprocess_origin: Where that comes from. It completes the sentence "The preprocessing is ...".
        knows_normalisation: Whether the mean and std in `preprocess` are those of training, and not just defaults.
        classes: The class names, if the source has any.
        num_outputs: The published model's number of outputs. A network with another number was retrained, perhaps
            with another preprocessing.
        reduces_labels: Whether it was trained with 0 in a mask as void, and the classes counted from 1.
        multi_label: Whether its source says that each output is a sigmoid of its own.
        untrained_head: Whether its last layers are random, although its backbone is trained.
        always_builds: Whether training starts from `build` even if `module` is trained.
        old_keys: Maps keys that a checkpoint may have to the module's own keys, where the two differ.
        opaque: Why it takes no dropout, training or other weights. Empty for an ordinary module.
        digest: A hash of whatever decides its outputs apart from its tensors, such as an ONNX file.
        framing: The `Letterbox` or `Framing` by which a detector's adapter is to resize the images, if there is one.
        load_member: Loads one file of `--weights`, where those are whole models and not state dicts.
        notes: What the source decided about it, for the report.
    """

    module: nn.Module
    trained: bool = False
    build: Callable[[], nn.Module] | None = None
    name: str = ""
    other_members: tuple[nn.Module, ...] = ()
    preprocess: Preprocess | None = None
    preprocess_origin: str = ""
    knows_normalisation: bool = False
    classes: tuple[str, ...] = ()
    num_outputs: int | None = None
    reduces_labels: bool = False
    multi_label: bool = False
    untrained_head: bool = False
    always_builds: bool = False
    old_keys: Mapping[str, str] | None = None
    opaque: str = ""
    digest: str = ""
    framing: Any = None
    load_member: Callable[[str], nn.Module] | None = None
    notes: tuple[str, ...] = ()

    @property
    def members(self) -> tuple[nn.Module, ...]:
        """All of the networks: one, or several for an ensemble."""
        return self.module, *self.other_members

    @property
    def fully_trained(self) -> bool:
        """Whether the head is trained too, so that the network can be evaluated as it is."""
        return self.trained and not self.untrained_head

    @property
    def new_network(self) -> Callable[[], nn.Module]:
        """A picklable function that makes the network from which training starts."""
        return self.build or partial(copy_module, self.module)


class StoredArchitecture(NamedTuple):
    """Plain data from which a guard builds its network again, without weights."""

    options: ModelOptions  # its name is empty if the user must pass the architecture again, or if `config` is set
    config: dict[str, Any] | None = None  # the whole configuration of a Hugging Face model or a YOLO


Load = Callable[[str, ModelOptions], LoadedModel]


@dataclass(frozen=True)
class ModelSource:
    """One place that models come from, such as timm. `models.registry.SOURCES` lists them.

    Attributes:
        form: How its names are written, for messages: "timm:NAME".
        pattern: A regular expression for those names. Its one group is the `name` that the functions below are given.
        load: From (name, options), loads a network that gives class scores for each image or pixel.
        load_detector: From (name, options), loads a network that finds objects.
        family: Says what kind of network a name stands for, or None if only the network or the data can show that.
        storable: A regular expression for the whole names that a guard may store and build again. Building one with
            `pretrained=False` must read no file, download nothing and run none of the user's code.
        to_stored: From (name, options, module), restates a model whose name and options do not suffice for that.
    """

    form: str
    pattern: str
    load: Load | None = None
    load_detector: Load | None = None
    family: Callable[[str], Family | None] = lambda name: None
    storable: str = ""
    to_stored: Callable[[str, ModelOptions, Any], StoredArchitecture] | None = None


def is_numeric_setting(key: str, value: Any) -> bool:
    """Whether a setting is a number or a list of numbers, and so is safe for a guard to store.

    Such a setting names no path, download or code, even if its key suggests one, as `pretrained_window_sizes` does.
    """
    if isinstance(value, list | tuple):
        return bool(value) and all(is_numeric_setting(key, each) for each in value)
    return type(value) in (int, float) and not _DOWNLOAD_SWITCHES.search(key)
