"""Samples pixels at the mask's resolution, interpolating the logits only where they are needed."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from surefoot.core.columns import join
from surefoot.core.devices import to_device
from surefoot.core.images import Batch
from surefoot.core.predictions import AnswerSample, Predictions
from surefoot.core.seeds import reseed
from surefoot.tasks.segmentation.pixels import VOID, finite, has_void, stacks


def drawn_pixels(output: Predictions, batch: Batch, most: int, classes: Tensor | None = None) -> AnswerSample:
    """Draw `most` of each image's labelled pixels with replacement, only from the marked `classes` if given."""
    maps = {"logits": output.logits, "score": output.score, "novelty": output.novelty}
    present = {name: each if name == "logits" else each[:, None] for name, each in maps.items() if each is not None}
    pieces = []
    for images, masks in stacks(batch):
        size = output.logits.shape[2:] if masks is None else masks.shape[1:]
        drawn = drawn_places(batch.seeds[images], most, size.numel(), masks, classes)
        for name, each in present.items():
            drawn[name] = interpolated_at(each[images], size, drawn["places"]).squeeze(2 if name != "logits" else ())
        pieces.append(drawn)
    rows = joined_draws(pieces)
    flat_output = Predictions(rows["logits"] / output.divisor, score=rows.get("score"), novelty=rows.get("novelty"))
    return AnswerSample(flat_output, rows.get("truth"), rows["images"], rows["among"] / most, draws=most)


def drawn_places(
    seeds: Tensor, most: int, total: int, masks: Tensor | None, classes: Tensor | None
) -> dict[str, Tensor]:
    """Draw `most` of each image's `total` places with replacement. With masks, only labelled ones are drawn.

    Each column is (images, draws): the `places` in the flattened image, the number of places that they were drawn
    `among` and, with masks, their `truth`. `classes` marks the only true classes to draw from.
    """
    draws = reseed(seeds[:, None] + torch.arange(most, device=seeds.device), "guard")
    flat = None if masks is None else to_device(masks, seeds.device).flatten(1)
    if flat is None or (classes is None and not has_void(flat)):
        places, among = draws % total, draws.new_full((1, 1), total)
    else:
        wanted = (flat - VOID).clamp_(max=1)
        if classes is not None:
            wanted *= to_device(classes, flat.device).index_select(0, flat.clamp(min=0).int().flatten()).view_as(flat)
        seen = wanted.cumsum(1, dtype=torch.int32)
        among = seen[:, -1:].clone()
        places = torch.searchsorted(seen, (draws % among.clamp(min=1)).int() + 1) % total
    drawn = {"places": places, "among": among.expand_as(places)}
    return drawn if flat is None else drawn | {"truth": flat.gather(1, places).clamp_(min=0).long()}


def joined_draws(pieces: Sequence[dict[str, Tensor]]) -> dict[str, Tensor]:
    """Join the (images, draws, ...) columns of a batch's stacks into rows, and add each row's place in `images`."""
    columns = {name: join([piece[name] for piece in pieces]) for name in pieces[0]}
    places = columns["places"]
    columns["images"] = torch.arange(len(places), device=places.device)[:, None].expand_as(places)
    return {name: column.flatten(0, 1) for name, column in columns.items()}


def interpolated_at(maps: Tensor, size: Sequence[int], pixels: Tensor) -> Tensor:
    """Read (images, channels, *spatial) maps at the (images, draws) pixels of a grid of `size`, interpolating linearly.

    The result is (images, draws, channels).
    """
    if maps.shape[2:] == tuple(size):
        return maps.flatten(2).gather(2, pixels[:, None].expand(-1, maps.shape[1], -1)).mT
    centres = []
    for side in reversed(size):
        centres.append((2 * (pixels % side) + 1) / side - 1)
        pixels = pixels // side
    grid = torch.stack(centres, 2).view(*pixels.shape, *[1] * (len(size) - 1), len(size))
    return functional.grid_sample(finite(maps), grid, padding_mode="border", align_corners=False).flatten(2).mT
