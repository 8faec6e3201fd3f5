"""One network's tensors, and the proof that a rebuilt network is the one that was calibrated."""

from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from surefoot.core.copying import copy_module
from surefoot.core.errors import InputError, some
from surefoot.core.images import Batch
from surefoot.core.model import Model
from surefoot.core.storage import Entry, grouped, prefixed
from surefoot.guard.manifest import Member
from surefoot.models.weights import load_state
from surefoot.predictors.heads.catalogue import head_from
from surefoot.predictors.network import Network, NetworkPredictor, Placement

_TOLERANCE = 0.01  # of the outputs' size: wide enough for a weak box to come or go
_LARGEST_PROBE = 1 << 18  # pixels or voxels. Of a larger shape, only so much of each side is tried:
_PROBE_SIDES = {2: 256, 3: 64}


def member_of(predictor: NetworkPredictor) -> Member:
    network = predictor.network
    return Member(passes=predictor.passes, dropout=network.dropout, head=network.head and network.head.description)


def network_entry(predictor: NetworkPredictor, shape: tuple[int, ...], device: torch.device) -> Entry:
    """With its outputs on a made-up image, which is smaller than large images of this `shape` if the network allows."""
    network = predictor.network
    try:
        outputs = _fingerprint(predictor, probe_for(small_shape(shape), device))
        shape = small_shape(shape)
    except InputError:
        outputs = _fingerprint(predictor, probe_for(shape, device))
    tensors = prefixed("network", _state(network.module))
    tensors |= {"check/outputs": outputs, "check/shape": torch.tensor(shape)}
    if network.head is not None:
        tensors |= prefixed("head", network.head.state_dict())
    return Entry(
        tensors, {name: found for name, layer in network.module.named_modules() if (found := _numeric_settings(layer))}
    )


def predictor_from(entry: Entry, member: Member, model: Model, bare: nn.Module) -> NetworkPredictor:
    parts, module = grouped(entry.tensors), copy_module(bare).eval()
    state, own = parts.get("network", {}), _state(module)
    if odd := sorted(key for key in state.keys() ^ own.keys() if not key.endswith("num_batches_tracked")):
        raise InputError(
            f"The model is not the guard's {model.name}: only one of them has {some(odd, 3)}. "
            "Pass the architecture that was audited."
        )
    load_state(module, {key: tensor for key, tensor in state.items() if key in own}, "The guard")
    for name, layer in module.named_modules():
        kept = entry.info.get(name, {})
        for key in kept.keys() & _numeric_settings(layer).keys():
            setattr(layer, key, tuple(kept[key]) if isinstance(getattr(layer, key), tuple) else kept[key])
    head = member.head and head_from(member.head)
    if head:
        head.load_state_dict(parts["head"])
    dropout = member.dropout and Placement(*member.dropout)
    return NetworkPredictor(Network(model, module, dropout, head or None), member.passes)


def check_outputs(predictor: NetworkPredictor, entry: Entry, shape: tuple[int, ...], device: torch.device) -> None:
    """Refuse a rebuilt network that does not give the stored outputs. `shape` is that of the calibration images."""
    expected = entry.tensors["check/outputs"]

    def agrees(probe: Batch) -> bool:
        found = _fingerprint(predictor, probe)
        return found.shape == expected.shape and not ((found - expected).abs() > allowed).any()

    allowed = _TOLERANCE * expected[:, :1] + 1e-5
    if "check/shape" in entry.tensors:
        shape = tuple(entry.tensors["check/shape"].tolist())
    elif (corner := small_shape(shape)) != shape:
        # Format 1 stored the outputs at full size. The pattern repeats, so a corner of it usually gives the same.
        with suppress(InputError):
            if agrees(probe_for(shape, device, corner)):
                return
    if not agrees(probe_for(shape, device)):
        raise InputError(
            f"With the guard's weights, {predictor.network.model.name} gives other outputs than when it was "
            "calibrated, so the guard's thresholds would not hold. Use the same architecture, and the same version of "
            "its library."
        )


def small_shape(shape: tuple[int, ...]) -> tuple[int, ...]:
    """(channels, *spatial) as it is, or cut down if it is large."""
    channels, *sides = shape
    if torch.Size(sides).numel() <= _LARGEST_PROBE:
        return shape
    return channels, *(min(side, _PROBE_SIDES[len(sides)]) for side in sides)


def probe_for(shape: tuple[int, ...], device: torch.device, corner: tuple[int, ...] | None = None) -> Batch:
    """A made-up image that is the same on every machine and in every version of torch, or its first `corner`."""
    steps = torch.zeros((), dtype=torch.float64)
    for side, kept in zip(shape, corner or shape, strict=True):
        steps = steps[..., None] * side + torch.arange(kept)  # each value's position in the whole image
    images = ((steps * 0.037).sin() * 0.3 + (steps * 0.618).frac() * 0.4 + 0.3).float()[None]
    zero = torch.zeros(1, dtype=torch.int64, device=device)
    return Batch(images.to(device), None, zero, zero, zero)


def _fingerprint(predictor: NetworkPredictor, probe: Batch) -> Tensor:
    """The size, mean and spread of each output with dropout off. They owe nothing to the order of boxes."""
    once = predictor if predictor.passes == 1 else NetworkPredictor(predictor.network)
    (raw,) = once(probe, {})
    outputs = [each.float().nan_to_num(0, 0, 0).cpu() for each in tree_leaves(raw)]
    return torch.stack([torch.stack([each.abs().mean(), each.mean(), each.std(correction=0)]) for each in outputs])


def _state(module: nn.Module) -> dict[str, Tensor]:
    """What safetensors cannot hold, such as quantised weights, stays with the module that the user passes again."""
    tensors = ((key, value) for key, value in module.state_dict().items() if isinstance(value, Tensor))
    return {key: value for key, value in tensors if value.layout == torch.strided and not value.is_quantized}


def _numeric_settings(layer: nn.Module) -> dict[str, Any]:
    """A layer's numeric settings, such as an epsilon or a score cut-off, which loading weights may have changed."""

    def is_numeric(value: Any) -> bool:
        return all(type(each) in (int, float, bool) for each in (value if type(value) in (list, tuple) else [value]))

    settings = ((key, value) for key, value in vars(layer).items() if key != "training" and not key.startswith("_"))
    return {key: value for key, value in settings if is_numeric(value)}
