"""A YOLO that is made of the library's layers, and stops before any score cut-off or NMS.

The library's own head keeps state between calls and picks boxes by their values, so its convolutions are run from here.
"""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from surefoot.core.errors import InputError
from surefoot.core.process import keeping_generators
from surefoot.models.sources.yolo.design import Design
from surefoot.models.sources.yolo.library import import_library

ONE_TO_ONE = "one2one_"  # starts the names of the end-to-end head's branches

_BRANCHES = ("cv2", "cv3", "cv4")  # for the boxes, the classes, and the masks' coefficients or the angles
_MOST_WEIGHTS = 2_000_000_000


class YoloNetwork(nn.Module):
    """Takes (N, channels, height, width) images in [0, 1], whose sides are multiples of its largest stride.

    A classifier returns (N, classes) logits, and a detector what its `_Head` does. Modules keep the library's names.
    """

    def __init__(self, design: Design, layers: nn.Sequential) -> None:
        super().__init__()
        self.design, self.model = design, layers
        self._reads = [[each] if isinstance(each, int) else each for each, *_ in design.layers]
        self._kept = {at % number for number, reads in enumerate(self._reads) for at in reads if at != -1}

    def __reduce__(self) -> tuple[Any, ...]:
        """A worker that unpickles this must not import the library before `import_library` has."""
        return _empty_network, (), vars(self)

    @property
    def late_blocks(self) -> list[str]:
        """Where dropout reaches the boxes and scores of every scale at the least cost: before their last layers."""
        if not isinstance(head := self.model[-1], _Head):
            return []
        return [
            f"model.{len(self.model) - 1}.{name}.{scale}.{len(list(layers.children())) - 2}"
            for name, branch in head.named_children()
            if name.endswith(_BRANCHES[:2])
            for scale, layers in branch.named_children()
        ]

    def forward(self, images: Tensor) -> Any:
        outputs: dict[int, Any] = {}
        latest: Any = images
        for number, (layer, (sources, *_)) in enumerate(zip(self.model, self.design.layers, strict=True)):
            given = [latest if at == -1 else outputs[at % number] for at in self._reads[number]]
            if isinstance(layer, _Head):
                return layer(given, images.shape[-1])
            latest = layer(given[0] if isinstance(sources, int) else given)
            if number in self._kept:
                outputs[number] = latest
        return latest if isinstance(latest, Tensor) else latest[1]  # outside training, the probabilities come first


def _empty_network() -> YoloNetwork:
    import_library()
    return YoloNetwork.__new__(YoloNetwork)


class _Head(nn.Module):
    """One of a detector's heads. It has an anchor at each cell of each scale, and returns a dict of:

    - `logits`, (N, anchors, classes), and `boxes`, (N, anchors, 4) centres and sizes in pixels;
    - for oriented boxes, `angles`, (N, anchors, 1) radians;
    - for masks, `coefficients`, (N, anchors, 32), of the `prototypes`, (N, 32, height / 4, width / 4).
    """

    def __init__(self, original: nn.Module, design: Design) -> None:
        super().__init__()
        self._prefix, self._kind = ONE_TO_ONE if design.end_to_end else "", design.layers[-1][2]
        for name, part in original.named_children():
            if name == "proto" or (name.startswith(self._prefix) and name.removeprefix(self._prefix) in _BRANCHES):
                self.add_module(name, part)
        if hasattr(getattr(self, "proto", None), "semseg"):  # only training uses it
            del self.get_submodule("proto").semseg

    def forward(self, maps: list[Tensor], width: int) -> dict[str, Tensor]:
        cells = torch.cat([_cells(each, width) for each in maps])
        centres, strides = cells[:, :2], cells[:, 2:]
        near, far = torch.cat([_distances(each) for each in self._run("cv2", maps)], 1).chunk(2, -1)
        moves, output = (far - near) / 2, {"logits": torch.cat(self._run("cv3", maps), 1)}
        if self._kind.startswith("OBB"):
            angles = torch.cat(self._run("cv4", maps), 1)
            output["angles"] = angles = (angles.sigmoid() - 0.25) * math.pi if self._kind == "OBB" else angles
            along, across = moves.chunk(2, -1)
            cos, sin = angles.cos(), angles.sin()
            moves = torch.cat([along * cos - across * sin, along * sin + across * cos], -1)
        elif self._kind.startswith("Segment"):
            output["coefficients"] = torch.cat(self._run("cv4", maps), 1)
            output["prototypes"] = self.get_submodule("proto")(maps[0] if self._kind == "Segment" else maps)
        return output | {"boxes": torch.cat([centres + moves, near + far], -1) * strides}

    def _run(self, branch: str, maps: list[Tensor]) -> list[Tensor]:
        """Return a branch's (N, cells, channels) output at each scale."""
        parts = self.get_submodule(self._prefix + branch).children()
        return [part(each).permute(0, 2, 3, 1).flatten(1, 2) for part, each in zip(parts, maps, strict=True)]


def _cells(features: Tensor, width: int) -> Tensor:
    """Return each cell's centre, in cells, and the stride, as (cells, 3)."""
    rows, columns = (torch.arange(side, device=features.device) + 0.5 for side in features.shape[2:])
    x, y = torch.meshgrid(columns, rows, indexing="xy")
    return torch.stack([x, y, torch.full_like(x, width / features.shape[3])], -1).flatten(0, 1)


def _distances(values: Tensor) -> Tensor:
    """Return the distance to each of four sides. With several bins a side it is their mean (Li et al. 2020)."""
    if (bins := values.shape[-1] // 4) == 1:
        return values
    return values.unflatten(-1, (4, bins)).softmax(-1) @ torch.arange(bins, device=values.device, dtype=values.dtype)


@keeping_generators()
def build(design: Design) -> YoloNetwork:
    """Build the network, with every weight 0."""
    library = import_library()
    layers = parse(design)
    if design.kind != "classify":
        layers[-1] = _Head(layers[-1], design)
    network = YoloNetwork(design, layers)
    # The library's layers share one activation, which would make them share any dropout that follows it too.
    modules = dict(network.named_modules(remove_duplicate=False))
    for name in design.activations.keys() & modules.keys():
        network.set_submodule(name, getattr(nn, design.activations[name])())
    if sum(each.numel() for each in network.parameters()) > _MOST_WEIGHTS:
        raise InputError(f"This YOLO is past the limit of {_MOST_WEIGHTS:,} weights.")
    # `to_empty` would do too, but it imports SymPy.
    zeros = {
        name: torch.zeros(each.shape, dtype=each.dtype, device="cpu") for name, each in network.state_dict().items()
    }
    network.eval().load_state_dict(zeros, assign=True)
    if design.fused:
        holder = library.BaseModel()
        holder.model = layers
        holder.fuse(verbose=False)
    return network.requires_grad_()


def parse(design: Design) -> nn.Sequential:
    """Return the library's own layers for a design, head and all. They are on the meta device, and take no memory."""
    library = import_library()
    with torch.device("meta"), _RangesOnCpu():
        return library.parse_model(design.for_parser(), design.channels, verbose=False)[0]


class _RangesOnCpu(TorchFunctionMode):
    """The head numbers its bins with `arange`. On the meta device that would import torch's compiler."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return function(*args, **(kwargs or {}) | ({"device": "cpu"} if function is torch.arange else {}))
