"""What a user can state about a model: the [model] table of a study file, and the audit's flags."""

import os
from typing import Any, Literal

from pydantic import Field, PositiveFloat, PositiveInt, field_validator

from surefoot.core.images import Interpolation
from surefoot.core.options import Options
from surefoot.data.class_lists import read_class_names


class ModelOptions(Options):
    """Whatever is left as None comes from the model itself."""

    name: str = ""  # timm:NAME, hf:NAME, torchvision:NAME, file.py:factory, file.onnx or lenet5
    weights: tuple[str, ...] = ()  # several make an ensemble
    pretrained: bool = True
    classes: str | tuple[str, ...] | None = None  # a file of names, or the names
    size: PositiveInt | tuple[PositiveInt, PositiveInt] | None = None  # the network's input: (height, width)
    resize: PositiveInt | None = None  # the shorter side, before a centre crop to `size`
    interpolation: Interpolation | None = None
    channels: PositiveInt | None = None
    bands: tuple[PositiveInt, ...] | None = Field(None, min_length=1)  # of each file, counted from 1 as GDAL does
    mean: tuple[float, ...] | None = Field(None, min_length=1)  # of pixels in [0, 1]; one value, or one a channel
    std: tuple[PositiveFloat, ...] | None = Field(None, min_length=1)
    bgr: bool | None = None  # the network takes blue first, as OpenCV gives it. `mean` and `std` are then in that order
    output: str | int | None = None  # the position or key of the class scores among several outputs, such as 1 or "out"
    kind: Literal["logits", "probabilities"] | None = None  # what those scores are
    arguments: dict[str, Any] = Field(default_factory=dict)  # for the constructor or factory
    small_images: bool = False  # remove the first two halvings of the image, as is usual for CIFAR

    @field_validator("name", "classes", mode="before")
    @classmethod
    def _path_as_text(cls, value: Any) -> Any:
        return os.fspath(value) if isinstance(value, os.PathLike) else value

    @field_validator("weights", "bands", "mean", "std", mode="before")
    @classmethod
    def _one_or_several(cls, value: Any) -> Any:
        if isinstance(value, str | os.PathLike | int | float):
            value = [value]
        return [cls._path_as_text(item) for item in value] if isinstance(value, list | tuple) else value

    @property
    def shape(self) -> tuple[int, int] | None:
        """`size` as (height, width)."""
        return (self.size, self.size) if isinstance(self.size, int) else self.size

    def class_names(self) -> tuple[str, ...] | None:
        return read_class_names(self.classes) if isinstance(self.classes, str) else self.classes

    @property
    def wants_own_weights(self) -> bool:
        """Whether the source's pretrained weights will be used, and so are worth downloading."""
        return self.pretrained and not self.weights
