"""A detector's guard: it answers with boxes in the source image's pixels.

It shows the boxes whose raw score reaches the threshold at which the run counted them.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor

from surefoot.core.errors import InputError, some
from surefoot.core.estimator import Estimator
from surefoot.core.images import Batch, ImageSet
from surefoot.core.pipeline import Pipeline, Raw
from surefoot.core.predictions import Predictions
from surefoot.data.saved.logits import Kind
from surefoot.models.loaded import LoadedModel
from surefoot.models.options import ModelOptions
from surefoot.models.registry import load_detector
from surefoot.models.sources.onnx_model import OnnxDetector
from surefoot.tasks.answers import Answers, Row, reason_for
from surefoot.tasks.detection import graph
from surefoot.tasks.detection.boxes import Found, as_table
from surefoot.tasks.detection.calibration_table import calibration_table
from surefoot.tasks.detection.cut_off import CutOff, CutOffCheck, needed_cut_off
from surefoot.tasks.detection.data import yolo
from surefoot.tasks.detection.data.sources import open_set
from surefoot.tasks.detection.metrics.matched import MatchedBoxes
from surefoot.tasks.detection.models.adapters import BlackBoxAdapter, MaskRcnnAdapter, SsdAdapter, TransformerAdapter
from surefoot.tasks.detection.models.graphs import GraphAdapter
from surefoot.tasks.detection.models.merging import Merger
from surefoot.tasks.detection.models.yolo import YoloAdapter
from surefoot.tasks.detection.saved.reader import open_for_guard
from surefoot.tasks.detection.task import Detection
from surefoot.tasks.image_decision import decide_images, judges_images
from surefoot.tasks.postprocessor import Origin, Postprocessor, common_fields, decide

_CORNERS = ("x1", "y1", "x2", "y2")
_IMAGE_COLUMNS = ("image_confidence", "image_accepted", "image_reason")


@dataclass(frozen=True, eq=False, repr=False)
class Boxes(Answers):
    """A detector's boxes for N images, each box with the guard's decision to accept or refer it.

    The fields of the boxes are lists with one entry for each image. B is the number of boxes in that image.

    Attributes:
        classes: The names of the classes.
        file: Each image's file, or its position if it was passed in memory.
        label: (B,) int64. The class of each box.
        confidence: (B,) floats. The calibrated probability that the box matches an object of that class.
        accepted: (B,) booleans. False means that a person should look at the box.
        unfamiliar: (B,) booleans. The box was referred because it is unlike those that the model knows.
        boxes: (B, 4) corners x1, y1, x2, y2, in the pixels of the original image.
        score: (B,) floats. The detector's own score, before calibration.
        image_confidence: (N,) floats. The calibrated chance that the image is right as a whole: it has no more misses
            and false boxes than the run allowed. This and the next two are None for a guard of version 0.2.0.
        image_accepted: (N,) booleans. False means that a person should look at the image.
        image_unfamiliar: (N,) booleans. The image was referred because it is unlike those that the model knows.

    Example:
        >>> answers = Guard.load("runs/detector")("street.jpg")  # doctest: +SKIP
        >>> sure = answers.boxes[0][answers.accepted[0]]  # doctest: +SKIP
    """

    boxes: list[Tensor]
    score: list[Tensor]
    image_confidence: Tensor | None = None
    image_accepted: Tensor | None = None
    image_unfamiliar: Tensor | None = None

    columns = (*Answers.columns, *_CORNERS, "score", *_IMAGE_COLUMNS)

    def answered_rows(self) -> Iterator[Row]:
        """Yield a row for each box. An image with no box has one row, which holds only what is known of the image."""
        lists = self.label, self.confidence, self.accepted, self.unfamiliar, self.boxes, self.score
        for file, image, *columns in zip(self.file, self._image_cells(), *lists, strict=True):
            if not len(columns[0]):
                yield dict.fromkeys(self.columns) | {"file": file, "name": "", "reason": ""} | image
            for *values, corners, score in zip(*(each.tolist() for each in columns), strict=True):
                yield self.row(file, *values) | dict(zip(_CORNERS, corners, strict=True)) | {"score": score} | image

    def _image_cells(self) -> list[Row]:
        if self.image_confidence is None or self.image_accepted is None or self.image_unfamiliar is None:
            return [dict.fromkeys(_IMAGE_COLUMNS)] * len(self)
        accepted = self.image_accepted.tolist()
        reasons = map(reason_for, accepted, self.image_unfamiliar.tolist())
        images = zip(self.image_confidence.tolist(), accepted, reasons, strict=True)
        return [dict(zip(_IMAGE_COLUMNS, each, strict=True)) for each in images]

    def rank(self, row: Row) -> float | None:
        """Put the boxes of the referred images first, and those of the least likely to be right first among those.

        Args:
            row: One of the `rows`.
        """
        if self.image_accepted is None:
            return None
        return -1 if row["reason"] == "unreadable" else row["image_confidence"] + row["image_accepted"]


class DetectorPostprocessor(Postprocessor[Detection]):
    quality = "precision"
    wrappers = (SsdAdapter, TransformerAdapter, BlackBoxAdapter, MaskRcnnAdapter, YoloAdapter, GraphAdapter)
    graph_type = OnnxDetector
    graph_functions = (graph.KEEP,)
    blank = Found(as_table([]))

    @property
    def portable_task(self) -> Detection:
        return replace(self.task, options=self.task.options.model_copy(update={"names": "", "save": ""}))

    def open_source(self, options: ModelOptions, given: Any) -> LoadedModel:
        return load_detector(options, given)

    def open_set(self, path: Path) -> ImageSet:
        return open_set(path, "test", labelled=False)

    def output_files(self, folder: Path) -> list[Path]:
        return yolo.label_files(folder)

    def check_outputs(self, saved: ImageSet) -> None:
        self._check_cut_off([found.table for found in cast(list[Found], saved.outputs[0])], saved.name)

    def open_outputs(self, source: Any, kind: Kind | None, dimensions: int) -> ImageSet:
        return open_for_guard(source, self.task.classes, self.reading)

    @cached_property
    def _check_cut_off(self) -> CutOffCheck:
        """The check that new boxes were saved with a low enough cut-off. A guard of version 0.2.0 refuses nothing."""
        return CutOffCheck(CutOff(**self.reading.get("cut_off", {"needed": 0, "weakest": ()})))

    def signals(self, output: Predictions, images: int) -> dict[str, Tensor]:
        """Return the drift test's signals: the number and mean confidence of each image's boxes above the threshold."""
        found: MatchedBoxes = output.extras["boxes"]
        rows = found.at_least(self.task.options.threshold)
        counts = found.images[rows].bincount(minlength=images).float()
        total = torch.zeros(images).index_add_(0, found.images[rows], output.logits[rows].softmax(1)[:, 1])
        return {"confidence": total / counts.clamp(min=1), "the number of boxes": counts}

    def answers(
        self, output: Predictions, decider: Estimator, shown: Sequence[int], origins: Sequence[Origin]
    ) -> Boxes:
        found, decision = output.extras["boxes"], decide(decider, output)
        assert decision.shown is not None
        if not found.table.isfinite().all():
            raise InputError(f"The model gives NaN or infinity on one of {some(each.file for each in origins)}.")
        rows = decision.shown.nonzero()[:, 0]
        rows = rows[decision.confidence[rows].argsort(descending=True, stable=True)]
        each = [rows[found.images[rows] == index] for index in range(len(origins))]
        named = common_fields(decision) | {"score": found.scores}
        columns: dict[str, Any] = {name: [values[own] for own in each] for name, values in named.items()}
        boxes = [found.table[own, :4] * _stretch(shown, origin) for own, origin in zip(each, origins, strict=True)]
        files = [origin.file for origin in origins]
        columns |= self.image_decisions(output, found.images, len(origins), decider)
        return Boxes(self.task.classes, files, boxes=boxes, **columns)

    def image_decisions(
        self, output: Predictions, image_of_box: Tensor, images: int, decider: Estimator
    ) -> dict[str, Tensor]:
        """Return the fields of the answers that are about whole images. It is plain torch, so it can be exported."""
        if not judges_images(decider):
            return {}
        quality = self.task.image_quality
        known = output.per_image._replace(summary=quality.summary(output, image_of_box, images))
        return decide_images(quality, decider, known).as_fields("image_confidence")

    def check_exportable(self, wrapper: str | None) -> None:
        if wrapper is None:
            raise InputError(f"This guard was made by score, so it has no model to export. {graph.USE_JSON}")
        if wrapper in (BlackBoxAdapter.__name__, MaskRcnnAdapter.__name__):
            raise InputError(f"This detector picks boxes in its own code, which no graph holds. {graph.USE_JSON}")

    def graph_predictions(self, pipeline: Pipeline, passes: Sequence[Raw], batch: Batch) -> Predictions:
        return graph.fixed_rows(Merger(self.task.numbers, self.task.options), passes)

    def graph_outputs(self, output: Predictions, decider: Estimator, shown: Sequence[int]) -> dict[str, Tensor]:
        """Return (N, rows, ...) tensors of the boxes, of which those that are `shown` are the guard's answers."""
        decision, extras = decide(decider, output), output.extras
        assert decision.shown is not None
        boxes, images = extras["corners"] * torch.tensor([shown[1], shown[0]] * 2), extras["image_count"]
        columns = common_fields(decision) | {"boxes": boxes, "score": extras["raw"], "shown": decision.shown}
        return graph.by_image(columns, images) | self.image_decisions(output, extras["images"], images, decider)

    def graph_difference(self, found: Mapping[str, Tensor], answers: Answers, pipeline: Pipeline, batch: Batch) -> str:
        return graph.difference(found, answers, pipeline.uncalibrated(batch, {}).extras["boxes"], batch)

    def calibration_table(self, stages: Sequence[Estimator]) -> dict[str, Any]:
        options, labels = self.task.options, self.reading.get("labels") or dict(enumerate(self.task.numbers))
        if "cut_off" in self.reading:
            needed = self.reading["cut_off"]["needed"]
        else:
            needed = needed_cut_off(stages[-1], options.threshold, options.floor)
        return {"cut_off": needed, **calibration_table(self.task, stages, labels)}


def _stretch(shown: Sequence[int], origin: Origin) -> Tensor:
    if origin.size is None:
        return torch.ones(4, dtype=torch.float64)
    return torch.tensor([origin.size[1] / shown[1], origin.size[0] / shown[0]] * 2, dtype=torch.float64)
