"""A deployed detector: boxes in the source image's pixels, from the raw score at which the run counted them."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from surefoot.core.errors import InputError, reading, some
from surefoot.core.images import Batch, ImageSet
from surefoot.core.pipeline import Inapplicable, Output, Stage
from surefoot.data.classes import numbered
from surefoot.data.saved.logits import Kind
from surefoot.models.options import ModelOptions
from surefoot.models.sources.source import Source
from surefoot.tasks.answers import Answers, Row
from surefoot.tasks.detection.boxes import Found, as_table
from surefoot.tasks.detection.data.annotations import by_image
from surefoot.tasks.detection.data.classes import positions
from surefoot.tasks.detection.data.sources import open_set
from surefoot.tasks.detection.metrics.matched import MatchedBoxes
from surefoot.tasks.detection.models.adapters import BlackBoxAdapter, SsdAdapter, TransformerAdapter, read_boxes
from surefoot.tasks.detection.models.sources import open_detector_source
from surefoot.tasks.detection.saved import results
from surefoot.tasks.detection.task import Detection
from surefoot.tasks.serving import Origin, Serving, common_fields, decide

_CORNERS = ("x1", "y1", "x2", "y2")
_KNOTS = torch.arange(-96, 97, dtype=torch.float64) / 8  # in log-odds
_THRESHOLDS = {"show": "shown", "accept": "accepted"}


@dataclass(frozen=True, eq=False, repr=False)
class Boxes(Answers):
    """Each field is a list, with a tensor of boxes for each image."""

    boxes: list[Tensor]  # (boxes, 4) corners
    score: list[Tensor]  # the detector's own

    columns = (*Answers.columns, *_CORNERS, "score")

    def rows(self) -> Iterator[Row]:
        """One a box. An image with none has a row that holds only its file."""
        lists = self.label, self.confidence, self.accepted, self.unfamiliar, self.boxes, self.score
        for file, *columns in zip(self.file, *lists, strict=True):
            if not len(columns[0]):
                yield dict.fromkeys(self.columns) | {"file": file, "name": "", "reason": ""}
            for *values, corners, score in zip(*(each.tolist() for each in columns), strict=True):
                yield self.row(file, *values) | dict(zip(_CORNERS, corners, strict=True)) | {"score": score}


class DetectorServing(Serving[Detection]):
    quality = "precision"
    wrappers = (SsdAdapter, TransformerAdapter, BlackBoxAdapter)
    exports_graph = False
    blank = Found(as_table([]))

    @property
    def portable_task(self) -> Detection:
        return replace(self.task, options=self.task.options.model_copy(update={"names": "", "save": ""}))

    def open_source(self, options: ModelOptions, given: Any) -> Source:
        return open_detector_source(options.name, options, given)

    def open_set(self, path: Path) -> ImageSet:
        return open_set(path, "test", labelled=False)

    def open_outputs(self, source: Any, kind: Kind | None, dimensions: int) -> ImageSet:
        known = {int(label): number for label, number in self.reading["labels"].items()}
        if not isinstance(source, str | PathLike):
            listed = [source] if isinstance(source, Mapping) else source
            tables = [table.double() for table in read_boxes(listed, len(listed) if isinstance(listed, list) else 1)]
            return _boxes_set(Path("The detector's output"), numbered(len(tables)), tables, known)
        path = Path(source).expanduser()
        with reading(path):
            if not results.recognises(path):
                raise InputError(f"{path} holds no saved boxes. This guard has no model, so it takes what score does.")
            file = results.read(path, "")
        if file.names is not None:
            known = dict(enumerate(positions(file.names, self.task.classes, str(path), set())))
        elif file.numbered_as_truth != self.reading["by_id"]:
            raise InputError(
                f"{path} and the run's boxes are in formats that number classes differently. "
                "Save these as those were, or with their class names."
            )
        places = {name: position for position, name in enumerate(file.images)}
        return _boxes_set(path, file.images, by_image(file.table, file.owners, places, len(places), path, ""), known)

    def signals(self, output: Output, images: int) -> dict[str, Tensor]:
        """Of the boxes that the run would count, whether or not the images are labelled."""
        found: MatchedBoxes = output.extras["boxes"]
        rows = found.reach(self.task.options.threshold)
        counts = found.images[rows].bincount(minlength=images).float()
        total = torch.zeros(images).index_add_(0, found.images[rows], output.logits[rows].softmax(1)[:, 1])
        return {"confidence": total / counts.clamp(min=1), "the number of boxes": counts}

    def answers(self, output: Output, decider: Stage, shown: Sequence[int], origins: Sequence[Origin]) -> Boxes:
        found, decision = output.extras["boxes"], decide(decider, output)
        assert decision.shown is not None
        rows = decision.shown.nonzero()[:, 0]
        rows = rows[decision.confidence[rows].argsort(descending=True, stable=True)]
        each = [rows[found.images[rows] == index] for index in range(len(origins))]
        named = common_fields(decision) | {"score": found.scores}
        columns: dict[str, Any] = {name: [values[own] for own in each] for name, values in named.items()}
        boxes = [found.table[own, :4] * _stretch(shown, origin) for own, origin in zip(each, origins, strict=True)]
        files = [origin.file for origin in origins]
        return Boxes(self.task.classes, files, boxes=boxes, **columns)

    def calibration_table(self, stages: Sequence[Stage]) -> dict[str, Any]:
        """Within a class everything rises with the raw score, so a curve and two thresholds say it all."""
        labels = self.reading.get("labels") or dict(enumerate(self.task.numbers))
        scores, classes = _KNOTS.sigmoid(), []
        for number, name in enumerate(self.task.classes):
            output = self._applied(stages, number, scores)
            assert output.decision is not None
            own = [int(label) for label, each in labels.items() if each == number]
            entry: dict[str, Any] = {"name": name, "labels": own}
            entry |= {f"{word}_from": self._least(stages, number, flag) for word, flag in _THRESHOLDS.items()}
            curves = {"confidence": output.decision.confidence, "expected_iou": output.extras.get("grade")}
            classes.append(entry | {key: each.tolist() for key, each in curves.items() if each is not None})
        return {"scores": scores.tolist(), "classes": classes}

    def _applied(self, stages: Sequence[Stage], number: int, scores: Tensor) -> Output:
        """To boxes of one class with these raw scores."""
        table = torch.zeros(len(scores), 6, dtype=torch.float64)
        table[:, 4], table[:, 5] = number, scores
        index = torch.zeros(1, dtype=torch.int64)
        output = self.task.merge([[Found(table)]], Batch(None, None, index, index, index))
        try:
            return reduce(lambda output, stage: stage(output), stages, output)
        except Inapplicable as error:
            raise InputError(
                "This guard ranks boxes by more than their scores, which a table cannot hold. "
                "Repeat the run without that score: --set guard.method=vanilla+platt."
            ) from error

    def _least(self, stages: Sequence[Stage], number: int, flag: str) -> float | None:
        """The lowest raw score at which the decision has this flag, narrowed down in a few rounds."""
        low, high = 0.0, 1.0
        for _ in range(4):
            scores = torch.linspace(low, high, 101, dtype=torch.float64)
            raised = getattr(self._applied(stages, number, scores).decision, flag).nonzero()[:, 0]
            if not len(raised):
                return None
            low, high = scores[max(0, raised[0] - 1)].item(), scores[raised[0]].item()
        return high


def _boxes_set(path: Path, ids: Sequence[str], tables: Sequence[Tensor], known: Mapping[int, int]) -> ImageSet:
    """Boxes of classes that the run did not judge are left out."""
    for table in tables:
        if unknown := [f"{label:g}" for label in table[:, 4].unique().tolist() if label not in known]:
            raise InputError(
                f"{path} has the class numbers {some(unknown)}, but the run's were {some(known)}. "
                "Give boxes of the detector that it scored."
            )
        table[:, 4] = table.new_tensor([known[label] for label in table[:, 4].long().tolist()])
    return ImageSet(str(path), ids, None, None, (), outputs=([Found(table[table[:, 4] >= 0]) for table in tables],))


def _stretch(shown: Sequence[int], origin: Origin) -> Tensor:
    if origin.size is None:
        return torch.ones(4, dtype=torch.float64)
    return torch.tensor([origin.size[1] / shown[1], origin.size[0] / shown[0]] * 2, dtype=torch.float64)
