"""The inputs of the exported guard of a classifier's saved outputs."""

import math
from collections.abc import Mapping
from typing import Any

import pyarrow as pa
import torch
from torch import Tensor

from surefoot.core.images import Batch
from surefoot.core.pipeline import Pipeline
from surefoot.core.predictions import Predictions
from surefoot.data.saved.rounding import FORMATS, in_words, rounded
from surefoot.tasks.saved_graph import BATCH, Axes, Feed, SavedGraph, SavedScores

_SMALLEST = 1e-7  # a probability of 0 counts as less than this


class SavedLogits(SavedScores):
    """Takes every class's logit or probability."""

    @property
    def description(self) -> str:
        return super().description + _precision(self.reading) * (self.kind == "probabilities")

    def logits(self, values: Tensor) -> Tensor:
        if precision := self.reading.get("precision"):
            values = rounded(values.softmax(1) if self.kind == "logits" else values, precision)
            return _floored(values.log(), self.reading["floor"])
        return _floored(values if self.kind == "logits" else values.log(), self.reading.get("floor"))


class SavedTopClass(SavedGraph):
    """Takes the predicted class and its probability, which is all that the run had."""

    @property
    def inputs(self) -> dict[str, Axes]:
        return {"top_label": (BATCH,), "top_probability": (BATCH,)}

    @property
    def description(self) -> str:
        said = "the predicted class, as an int64 position in the metadata's classes, and its probability"
        return said + _precision(self.reading)

    def made_up(self, images: int, generator: torch.Generator) -> Feed:
        return {
            "top_label": torch.randint(len(self.task.classes), (images,), generator=generator),
            "top_probability": (4 * torch.randn(images, generator=generator)).abs().sigmoid().clamp(0.51, 1 - 1e-6),
        }

    def for_guard(self, feed: Feed) -> Any:
        names = [self.task.classes[label] for label in feed["top_label"].tolist()]
        return pa.table({"pred_label": names, "confidence": feed["top_probability"].numpy()})

    def predictions(self, feed: Feed, pipeline: Pipeline, batch: Batch) -> Predictions:
        right = feed["top_probability"]
        if precision := self.reading.get("precision"):
            right = rounded(right[:, None], precision)[:, 0]
        return Predictions(
            _floored(torch.stack([1 - right, right], 1).log(), self.reading.get("floor")), feed["top_label"]
        )


def _precision(reading: Mapping[str, Any]) -> str:
    """A graph cannot refuse its input, so its description says what the guard would refuse."""
    refused = {name: FORMATS[name] for name in reading.get("refused", ())}
    finest = [name for name, own in refused.items() if sum(map(own.covers, refused.values())) == 1]
    return f", with more digits than {in_words(finest, 'or')}" if finest else ""


def _floored(logits: Tensor, floor: float | None) -> Tensor:
    """Give a probability of 0 the run's floor. If the run had no such value, each row gets a floor of its own."""
    total, is_zero = logits.logsumexp(1, keepdim=True), logits == -math.inf
    smallest = (logits - total).where(~is_zero, 0).amin(1, keepdim=True).clamp(max=math.log(_SMALLEST))
    return logits.where(~is_zero, total + (smallest - math.log(2 * logits.shape[1]) if floor is None else floor))
