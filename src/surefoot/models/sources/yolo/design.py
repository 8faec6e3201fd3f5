"""The plain data from which a YOLO is built again, and the checks that make it safe to hand to the library.

The library's parser looks layers up among its own globals, and evaluates some text as Python. So only listed layers,
numbers and a few fixed words reach it. The activation, which it would evaluate, never does.
"""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from surefoot.core.errors import InputError
from surefoot.core.images import Preprocess

Kind = Literal["detect", "segment", "obb", "classify"]

HEADS: dict[str, Kind] = {
    "Detect": "detect",
    "v10Detect": "detect",
    "Segment": "segment",
    "Segment26": "segment",
    "OBB": "obb",
    "OBB26": "obb",
    "Classify": "classify",
}
# By the start of the head's name.
_OTHER_HEADS = {
    "Pose": "a YOLO pose model",
    "World": "a YOLO-World model",
    "YOLOE": "a YOLOE model",
    "RTDETR": "an RT-DETR model",
    "Depth": "a YOLO depth model",
    "Semantic": "a YOLO semantic segmentation model",
}
SUPPORTED = "surefoot runs Ultralytics' detection, segmentation, oriented-box and classification models."
SAVE_BOXES = "To judge its boxes, save them and run surefoot score."

# fmt: off
_LAYERS = {
    "A2C2f", "AConv", "ADown", "AIFI", "Bottleneck", "BottleneckCSP", "C1", "C2", "C2PSA", "C2f", "C2fCIB", "C2fPSA",
    "C3", "C3Ghost", "C3TR", "C3k2", "C3x", "CBFuse", "CBLinear", "Concat", "Conv", "ConvTranspose", "DWConv",
    "DWConvTranspose2d", "ELAN1", "Focus", "GhostBottleneck", "GhostConv", "HGBlock", "HGStem", "PSA", "RepC3",
    "RepNCSPELAN4", "ResNetLayer", "SCDown", "SPP", "SPPELAN", "SPPF",
    "nn.BatchNorm2d", "nn.ConvTranspose2d", "nn.Identity", "nn.MaxPool2d", "nn.Upsample", "nn.ZeroPad2d",
}
Activation = Literal[
    "CELU", "ELU", "GELU", "Hardswish", "Identity", "LeakyReLU", "Mish", "PReLU", "ReLU", "ReLU6", "SELU", "SiLU",
]
# fmt: on
_WORDS = {"None": None, "True": True, "False": False}

_Number = Annotated[int, Field(strict=True, ge=-100_000, le=100_000)] | Annotated[float, Field(ge=-1e5, le=1e5)]
_Argument = Annotated[bool, Field(strict=True)] | _Number | list[_Number] | Literal["nearest", "bilinear"] | None
_Multiple = Annotated[float, Field(gt=0, le=10)]
# Which earlier layers it reads, how often it is repeated, its class and its arguments.
_Layer = tuple[int | list[int], Annotated[int, Field(ge=1, le=100)], str, list[_Argument]]


class Design(BaseModel):
    """A YOLO without its weights. A guard stores this."""

    model_config = ConfigDict(frozen=True, defer_build=True)

    library: Literal["ultralytics"] = "ultralytics"
    layers: list[_Layer] = Field(min_length=2, max_length=500)
    classes: int = Field(ge=1, le=100_000)
    channels: int = Field(ge=1, le=1000)
    scale: str = Field(pattern=r"^[a-z]$")  # n, s, m, l or x. Some blocks differ by it.
    multiples: tuple[_Multiple, _Multiple, _Number]  # of the depth and of the width, and the most channels
    bins: int = Field(ge=1, le=1000)  # over which the distance to each side of a box is predicted
    two_heads: bool  # it was trained with a one-to-one head beside the usual one
    end_to_end: bool = False  # that head is the one that is run
    fused: bool = False  # its BatchNorms were folded into the convolutions before it was saved
    activations: dict[str, Activation] = Field(default_factory=dict)  # by the module's name

    @property
    def kind(self) -> Kind:
        return HEADS[self.layers[-1][2]]

    @classmethod
    def checked(cls, fields: Mapping[str, Any], source: str) -> Self:
        """Validate the fields. `source` names their file in an error."""
        try:
            design = cls.model_validate(fields)
        except ValidationError as error:
            fault = error.errors()[0]
            raise InputError(
                f"{source} has a configuration that cannot be built safely: its {fault['loc'][0]} holds "
                f"{repr(fault['input'])[:80]}. {SAVE_BOXES}"
            ) from None
        *body, head = (layer[2] for layer in design.layers)
        check_head(head, source)
        if unknown := [name for name in body if name not in _LAYERS]:
            raise InputError(f"{source} has a layer that surefoot does not build, {unknown[0][:80]!r}. {SAVE_BOXES}")
        return design

    @classmethod
    def from_yaml(cls, config: Mapping[str, Any], source: str, **more: Any) -> Self:
        """Read the configuration that the library keeps in a model. `more` has the fields that it does not hold."""
        rows = [*config["backbone"], *config["head"]]
        check_head(str(rows[-1][2]), source)
        words = _WORDS | {"nc": config["nc"]}

        def layer(sources: Any, repeats: Any, name: Any, arguments: Any) -> tuple[Any, ...]:
            plain = [words.get(each, each) if isinstance(each, str) else each for each in arguments]
            return sources, repeats, "nn.Identity" if name == "Silence" else name, plain  # YOLOv9's earlier name

        scales = config.get("scales") or {}
        scale = config.get("scale") or next(iter(scales), "n")
        unscaled = config.get("depth_multiple", 1), config.get("width_multiple", 1), 100_000
        fields = {
            "layers": [layer(*row) for row in rows],
            "classes": config["nc"],
            "channels": config.get("channels", 3),
            "scale": scale,
            "multiples": scales[scale] if scales else unscaled,
            "bins": config.get("reg_max", 16),
            "two_heads": bool(config.get("end2end")) or rows[-1][2] == "v10Detect",
        }
        return cls.checked(fields | more, source)

    def for_parser(self) -> dict[str, Any]:
        """Return a configuration for the library's parser, which changes the lists that it is given."""
        return {
            "backbone": [list(layer) for layer in self.model_dump()["layers"]],
            "head": [],
            "nc": self.classes,
            "scale": self.scale,
            "scales": {self.scale: self.multiples},
            "reg_max": self.bins,
            "end2end": self.two_heads,
        }


def check_head(head: str, source: str) -> None:
    """Refuse a model by its own name, unless surefoot runs its kind of head."""
    if head in HEADS:
        return
    kinds = (kind for start, kind in _OTHER_HEADS.items() if head.lower().startswith(start.lower()))
    mend = "Export it to ONNX, and audit that." if head.startswith("RTDETR") else SAVE_BOXES
    raise InputError(f"{source} is {next(kinds, f'a model with the head {head[:80]!r}')}. {SUPPORTED} {mend}")


def classifier_preprocess(size: tuple[int, int], channels: int | None, **normalisation: Any) -> Preprocess:
    """Return the library's resizing and centre crop for a classifier of this input size."""
    return Preprocess(size[0] if size[0] == size[1] else size, size, channels=channels, **normalisation)
