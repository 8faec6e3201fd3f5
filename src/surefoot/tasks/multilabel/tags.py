"""Turns a multi-label model's outputs into answers.

An answer is a tag: a label that a method gives to an image. It is right if the image has that label. The labels that
are not given are no answers, just as a detector's missing boxes are none. They are most of all labels and nearly all
easy, so they would flatter every figure.

`Predictions.logits` holds (images, labels) log-odds. `extras["raw"]` keeps them as they were before any calibration,
`extras["own"]` marks the labels that the model itself gives, and `extras["tagged"]` those that the method gives.
"""

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from surefoot.conformal.quantiles import FAR
from surefoot.core.estimator import Estimator
from surefoot.core.odds import log_odds_of_pair, pair_of_logits
from surefoot.core.predictions import AnswerSample, Predictions
from surefoot.tasks.deciders import DecisionInputs, TopLabelDecider


class TagDecider(TopLabelDecider):
    """Decides on labels. A tag is accepted or referred, and any other label is dropped or referred.

    A label is flagged, and referred, if the model itself gave it or if it exceeds the threshold of a `--max-miss`.
    The decider reads what `every_label` or `marked_labels` gives.
    """

    name = "decide tags"
    dense, refers_suspects = True, False

    def read(self, output: Predictions) -> DecisionInputs:
        inputs = super().read(output)
        score = torch.where(output.extras["kept"], FAR, log_odds_of_pair(output.logits))
        scores = [torch.where(members[inputs.label], score, -FAR) for members in self.tensors["constrained"]]
        class_score = torch.stack(scores, 1) if scores else inputs.class_score
        return replace(inputs, shown=output.extras["tagged"], class_score=class_score)

    def has_many_positives(self, constraint: int) -> bool:
        return bool(self.tensors["constrained"][constraint].sum() > 1)

    def wording(self, subject: str = "", constraint: int = 0) -> str:
        if not subject:
            return "of accepted tags are false"
        return "of an image's labels are missed" if self.has_many_positives(constraint) else f"of “{subject}” is missed"

    def is_referred_anyway(self, inputs: DecisionInputs) -> Tensor:
        """Mark the labels that a person sees even if they are no tags.

        Those are the flagged ones, those whose absence is not sure enough, and all those of an unfamiliar image.
        """
        referred = (1 - inputs.confidence < self.tensors["confidence"]) | (inputs.novelty > self.tensors["novelty"])
        return referred | self.flagged(inputs).any(1) if len(self.tensors["constrained"]) else referred

    def positive_scores(self, inputs: DecisionInputs) -> Tensor:
        return torch.where(self.is_referred_anyway(inputs)[:, None], FAR, inputs.class_score)


def every_label(output: Predictions) -> Predictions:
    """Restate each label of each image as a box is stated: a class, with the logits of (wrong, right).

    The logits are (images, 2, labels), and all other tensors (images, labels).
    """
    log_odds = output.logits

    def by_label(values: Tensor | None) -> Tensor | None:
        return values if values is None or values.dim() == 2 else values[:, None].expand_as(log_odds)

    labels = torch.arange(log_odds.shape[1], device=log_odds.device).expand_as(log_odds)
    extras = {"tagged": output.extras["tagged"], "kept": output.extras["tagged"] | output.extras["own"]}
    return Predictions(
        pair_of_logits(log_odds), labels, extras=extras, score=by_label(output.score), novelty=by_label(output.novelty)
    )


def marked_places(marked: Tensor) -> tuple[Tensor, Tensor]:
    """Return the images and the labels that (images, labels) booleans mark. On a CPU, NumPy is far quicker at that."""
    flat = marked.flatten()
    places = torch.from_numpy(flat.numpy().nonzero()[0]) if flat.is_cpu else flat.nonzero()[:, 0]
    images = places // marked.shape[1]
    return images, places.sub(images, alpha=marked.shape[1])


def marked_labels(output: Predictions, marked: Tensor, present: Tensor | None) -> AnswerSample:
    """Return a row for each label that the (images, labels) booleans mark. An absent label has the truth -1."""
    images, labels = marked_places(marked)

    def at_marks(values: Tensor | None) -> Tensor | None:
        return None if values is None else values[images] if values.dim() == 1 else values[images, labels]

    tagged, own = (output.extras[name][images, labels] for name in ("tagged", "own"))
    rows = Predictions(
        pair_of_logits(output.logits[images, labels]),
        labels,
        extras={"tagged": tagged, "kept": tagged | own},
        score=at_marks(output.score),
        novelty=at_marks(output.novelty),
    )
    return AnswerSample(rows, None if present is None else labels.where(present[images, labels], -1), images)


class LabelDecisions(NamedTuple):
    """What a guard does with each label of each image. All but the last are (images, labels) booleans."""

    tagged: Tensor
    accepted: Tensor  # the guard stands by the tag, or by its absence
    unfamiliar: Tensor  # (images,)

    @classmethod
    def of(cls, output: Predictions, decider: Estimator) -> "LabelDecisions":
        labels, decider = every_label(output), decider.on(output.logits.device)
        assert isinstance(decider, TagDecider)
        inputs = decider.read(labels)
        decision, is_dropped = decider.decide(inputs), ~(labels.extras["kept"] | decider.is_referred_anyway(inputs))
        return cls(inputs.shown, decision.accepted | is_dropped, decision.unfamiliar[:, 0])
