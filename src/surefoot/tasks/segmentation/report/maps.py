"""Turns a method's output into maps for each pixel, and writes those as files that lie exactly over the masks."""

import math
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from surefoot.core.images import Lazy
from surefoot.core.predictions import Predictions
from surefoot.core.task import Evidence
from surefoot.metrics.categorical import likeliest
from surefoot.tasks.segmentation.data.masks import MaskFile
from surefoot.tasks.segmentation.pixels import Maps, entropy_share, maps_by_band, resized
from surefoot.tasks.segmentation.report.map_folder import MapFolder


@torch.inference_mode()
def maps_of(output: Predictions, size: Sequence[int], with_entropy: bool = False) -> Maps:
    """Give the maps of the first image at this size. Entropy and mutual information are shares of their maximum."""

    def of_band(run: slice, band: Tensor) -> Maps:
        prediction, confidence = likeliest(band.T)
        maps = {"prediction": prediction.short(), "confidence": confidence}
        return maps | {"entropy": entropy_share(band[None])[0]} if with_entropy else maps

    classes, maps = output.logits.shape[1], maps_by_band(output.logits[0], size, of_band)
    if output.mutual_information is not None:
        maps["mutual_information"] = resized(output.mutual_information[:1, None], size)[0, 0].cpu() / math.log(classes)
    return maps


def write_maps(folder: Path, evidence: Evidence) -> None:
    images, maps = evidence.images, MapFolder(folder, "task.maps")
    maps.check_for_run()
    maps.start(evidence.method, afresh=True)
    masks = images.targets.keys if isinstance(images.targets, Lazy) else [None] * len(images)
    for case, mask, (batch, run) in zip(images.ids, masks, evidence.replay(range(len(images))), strict=True):
        found = maps_of(run(), batch.targets[0].shape, with_entropy=True)
        maps.write(case, found, mask.path if isinstance(mask, MaskFile) else None)
