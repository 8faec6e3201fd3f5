"""A deployed classifier: a label for each image."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from surefoot.core.estimator import Estimator
from surefoot.core.images import ImageSet
from surefoot.core.predictions import Predictions
from surefoot.data.saved.logits import Kind
from surefoot.models.logits import Classifier
from surefoot.tasks.answers import Answers, Row
from surefoot.tasks.classification import saved
from surefoot.tasks.classification.task import Classification
from surefoot.tasks.postprocessor import Origin, Postprocessor, common_fields, decide


@dataclass(frozen=True, eq=False, repr=False)
class Labels(Answers):
    probs: Tensor | None  # (images, classes), calibrated; None where only the top class was saved
    prediction_set: Tensor | None  # (images, classes) booleans
    novelty: Tensor | None  # the log-odds that the image is unfamiliar, where there is a gate

    columns = (*Answers.columns, "prediction_set")

    def answered_rows(self) -> Iterator[Row]:
        columns = (each.tolist() for each in (self.label, self.confidence, self.accepted, self.unfamiliar))
        for index, values in enumerate(zip(self.file, *columns, strict=True)):
            yield self.row(*values) | {"prediction_set": self._set(index)}

    def _set(self, index: int) -> list[str] | None:
        """The likeliest class first."""
        if self.prediction_set is None or self.probs is None:
            return None
        members = self.prediction_set[index].nonzero()[:, 0]
        order = self.probs[index, members].argsort(descending=True, stable=True)
        return [self.classes[label] for label in members[order].tolist()]


class ClassifierPostprocessor(Postprocessor[Classification]):
    quality = "accuracy"
    wrappers = (Classifier,)
    sensitive_to_size = True

    def open_outputs(self, source: Any, kind: Kind | None, dimensions: int) -> ImageSet:
        return saved.open_for_guard(source, kind, self.task, self.reading)

    def signals(self, output: Predictions, images: int) -> dict[str, Tensor]:
        probs = output.logits.softmax(1)
        found = {"confidence": probs.amax(1) if output.top_label is None else probs[:, 1], "novelty": output.novelty}
        return {name: values for name, values in found.items() if values is not None}

    def answers(
        self, output: Predictions, decider: Estimator, shown: Sequence[int], origins: Sequence[Origin]
    ) -> Labels:
        decision = decide(decider, output)
        found = common_fields(decision) | {"prediction_set": decision.prediction_set, "novelty": output.novelty}
        found["probs"] = output.logits.softmax(1) if output.top_label is None else None
        on_cpu: dict[str, Any] = {name: None if each is None else each.cpu() for name, each in found.items()}
        files = [origin.file for origin in origins]
        return Labels(self.task.classes, files, **on_cpu)
