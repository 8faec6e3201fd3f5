"""A deployed classifier: a label for each image."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from surefoot.core.errors import InputError, some
from surefoot.core.estimator import Estimator
from surefoot.core.images import ImageSet
from surefoot.core.predictions import Predictions
from surefoot.data.classes import name_key, numbered
from surefoot.data.files import is_image
from surefoot.data.saved.files import read_outputs
from surefoot.data.saved.logits import Kind
from surefoot.data.saved.outputs import SavedOutputs, outputs_from_arrays
from surefoot.data.tables.files import is_frame
from surefoot.models.logits import Classifier
from surefoot.tasks.answers import Answers, Row
from surefoot.tasks.classification.task import Classification, TopClassOnly
from surefoot.tasks.postprocessor import Origin, Postprocessor, as_numbers, common_fields, decide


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
        saved = self._read(source, kind).floored_at(self.reading.get("floor"))
        if isinstance(self.task, TopClassOnly):
            members = [self._top_class(saved)]
        elif saved.top_label is not None and len(self.task.classes) == 2:  # the top class's share tells the other's
            rows = self._top_class(saved)
            members = [torch.where(rows[:, 2:] == 1, rows[:, :2], rows[:, :2].flip(1))]
        elif saved.top_label is not None:
            raise InputError(f"{saved.name} holds the top class only. Save every class's output, as for the run.")
        else:
            members = list(self._in_order(saved))
        return ImageSet(saved.name, saved.ids, None, None, (), outputs=tuple(members))

    def _read(self, source: Any, kind: Kind | None) -> SavedOutputs:
        is_path = isinstance(source, str | PathLike)
        if is_path and ((path := Path(source).expanduser()).is_dir() or is_image(path.name)):
            raise InputError(f"{path}: this guard has no model, so it takes a file of outputs, as score does.")
        if _is_row_of_frame(source, self.task.classes):
            source = source.to_frame("0").T.reset_index(drop=True)
        if is_path or is_frame(source):
            stated = kind or self.reading.get("stated")
            saved = read_outputs(source, None, stated, False, isinstance(self.task, TopClassOnly))
            if self.reading.get("kind") == "logits" and saved.could_be_logits:
                raise InputError(
                    f"{saved.name}: the values lie in [0, 1] as probabilities do, but the guard was made from logits. "
                    "Say which they are: --kind logits or --kind probabilities (in Python, kind=)."
                )
            return saved
        values = as_numbers(source)
        if values.dim() == 1 and len(self.task.classes) > 2:
            values = values[None]
        if values.dim() > 3:
            raise InputError(f"This guard has no model, so it takes (N, classes) outputs, not {list(values.shape)}.")
        return outputs_from_arrays(values, None, self.kind_of(values[0] if values.dim() == 3 else values, kind))

    def _in_order(self, saved: SavedOutputs) -> Tensor:
        """Columns are joined by name, unless a side has only numbers, or is the lone column of a sigmoid."""
        saved = saved.ordered_as(self.task.classes)
        own = [name_key(name) for name in saved.classes]
        classes = [name_key(name) for name in self.task.classes]
        if len(own) == len(classes) and saved.classes[0] == f"not {saved.classes[1]}" and own[1] in classes:
            return saved.logits if own[1] == classes[1] else saved.logits.flip(-1)
        if own == classes or (len(own) == len(classes) and numbered(len(own)) in (saved.classes, self.task.classes)):
            return saved.logits
        raise InputError(
            f"{saved.name} has {len(own):,} classes ({some(saved.classes)}), but the guard has {len(classes):,} "
            f"({some(self.task.classes)}). Give the outputs of the model that it was made for."
        )

    def _top_class(self, saved: SavedOutputs) -> Tensor:
        """Rows of (wrong, right, the class)."""
        if saved.top_label is None:
            confidence, top_label = self._in_order(saved)[0].double().softmax(1).max(1)
            return torch.stack([torch.zeros_like(confidence), confidence.logit(1e-7), top_label], 1).float()
        known = {name_key(name): number for number, name in enumerate(self.task.classes)}
        names = [saved.classes[label] for label in saved.top_label.tolist()]
        if unknown := sorted({name for name in names if name_key(name) not in known}):
            raise InputError(
                f"{saved.name} predicts {some(unknown)}, which the guard never saw: "
                f"it knows {some(self.task.classes)}. Score outputs that hold every class."
            )
        return torch.cat([saved.logits[0], torch.tensor([[known[name_key(name)]] for name in names])], 1)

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


def _is_row_of_frame(source: Any, classes: Sequence[str]) -> bool:
    """Whether it is a pandas Series with a value for each class, whose index names them."""
    if not (hasattr(source, "to_frame") and hasattr(source, "index")) or len(source) != len(classes):
        return False
    return (
        all(any(name_key(name) in name_key(str(key)) for key in source.index) for name in classes)
        and source.index.dtype.kind not in "iu"
    )
