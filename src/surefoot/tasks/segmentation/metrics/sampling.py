"""Samples pixels at the mask's resolution, interpolating the logits only where they are needed."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from surefoot.core.devices import to_device
from surefoot.core.images import Batch
from surefoot.core.predictions import AnswerSample, Predictions
from surefoot.core.seeds import reseed
from surefoot.tasks.segmentation.pixels import VOID, finite


def drawn_pixels(output: Predictions, batch: Batch, most: int, classes: Tensor | None = None) -> AnswerSample:
    """Draw `most` of each image's labelled pixels with replacement, only from the marked `classes` if given."""
    device, maps = output.logits.device, {"logits": output.logits, "score": output.score, "novelty": output.novelty}
    present = {name: each if name == "logits" else each[:, None] for name, each in maps.items() if each is not None}
    draws = reseed(batch.seeds[:, None] + torch.arange(most, device=device), "guard")
    columns: dict[str, list[Tensor]] = {name: [] for name in (*present, "truth", "pixels", "images")}
    for index, draw in enumerate(draws):
        if batch.targets is None:
            size = output.logits.shape[2:]
            pixels = draw % size.numel()
            columns["pixels"].append(torch.full_like(pixels, size.numel()))
        else:
            size, flat = batch.targets[index].shape, to_device(batch.targets[index], device).flatten()
            wanted = (flat - VOID).clamp_(max=1)
            if classes is not None:
                wanted *= to_device(classes, device).index_select(0, flat.clamp(min=0).int())
            seen = wanted.cumsum(0, dtype=torch.int32)
            pixels = torch.searchsorted(seen, (draw % seen[-1].clamp(min=1)).int() + 1) % len(seen)
            columns["truth"].append(flat[pixels].clamp_(min=0).long())
            columns["pixels"].append(seen[-1].expand(most))
        columns["images"].append(torch.full_like(pixels, index))
        for name, each in present.items():
            columns[name].append(_interpolated_at(each[index], size, pixels).squeeze(1 if name != "logits" else ()))
    joined = {name: torch.cat(pieces) for name, pieces in columns.items() if pieces}
    flat_output = Predictions(joined["logits"], score=joined.get("score"), novelty=joined.get("novelty"))
    return AnswerSample(flat_output, joined.get("truth"), joined["images"], joined["pixels"] / most)


def _interpolated_at(maps: Tensor, size: Sequence[int], pixels: Tensor) -> Tensor:
    """Read (channels, *spatial) maps at these pixels of a grid of `size`, by linear interpolation."""
    if maps.shape[1:] == tuple(size):
        return maps.flatten(1)[:, pixels].T
    centres = []
    for side in reversed(size):
        centres.append((2 * (pixels % side) + 1) / side - 1)
        pixels = pixels // side
    grid = torch.stack(centres, 1).view(1, len(pixels), *[1] * (len(size) - 1), len(size))
    sampled = functional.grid_sample(finite(maps[None]), grid, padding_mode="border", align_corners=False)
    return sampled[0].flatten(1).T
