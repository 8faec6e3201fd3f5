"""A guard's last stage, which accepts each answer or refers it to a person. Each kind of answer has its own."""

from dataclasses import dataclass, replace
from typing import ClassVar, Self

import torch
from torch import Tensor

from surefoot.conformal.quantiles import CONFORMITIES, FAR, NEVER, in_sets
from surefoot.core.estimator import Estimator
from surefoot.core.odds import log_odds_of_pair, top_class, top_log_odds
from surefoot.core.predictions import Decision, LabelledPredictions, Predictions

# The name of a tensor that only a fold's copy of a decider has: the `class_score` at which its misses are counted.
WITHOUT_FOLD = "class_score_without_fold"


@dataclass(frozen=True)
class DecisionInputs:
    """All that a decision rests on, none of which depends on a threshold. Each is (rows, *spatial)."""

    label: Tensor
    confidence: Tensor
    score: Tensor
    novelty: Tensor  # -FAR where no stage measures it
    shown: Tensor  # whether it is an answer at all, which a weak box is not
    # (rows, constraints, *spatial): how much speaks for each constraint's classes; FAR where the label is one of them.
    class_score: Tensor
    probs: Tensor | None = None


class Decider(Estimator):
    """Decides on a distribution over classes. It acts on each position alone, so it serves at any resolution.

    A constraint is one `--max-miss`: a set of classes of which only so much may be missed. The tensors are:

    - `score` and `confidence`, the least that are accepted, and `novelty`, the most.
    - `by_confidence`, if present, makes the score the confidence's log-odds, whatever score an earlier stage has set.
    - `temperature`, if present, is the calibrator's. It is undone for `score` and `class_score`, where a promise was
      tested on the images that it was fitted on.
    - `constrained`, as (constraints, classes) booleans, and `class_score`, the most that each constraint lets pass.
    - `lac` or `aps`, the least conformity that puts each class into a prediction set.
    - `min_quality`, `image_novelty` and an `ImageQuality`'s own, by which `decide_images` judges whole images.
    - `by_image`, if present, makes `score` a threshold on an image's expected quality, and not on each answer.
    - `pass_mark`, which decides nothing: the share of answers whose confidence reaches it estimates their accuracy.
    """

    name = "decide"
    # Where an image has many answers, what is not marked is missed. Where it has one, a person sees it if referred.
    dense: ClassVar[bool] = False
    gives_sets: ClassVar[bool] = True
    gives_margins: ClassVar[bool] = False  # its task's `sample_answers` then has the extra `needed_margin`
    refers_suspects: ClassVar[bool] = True  # so that a constraint's threshold changes what is accepted
    limits_raw_scores: ClassVar[bool] = False  # no calibrator changes what a constraint's threshold is compared with
    can_find_all: ClassVar[bool] = True  # at a low enough threshold, nothing of a constrained class is missed

    def fitted_to(self, held_out: LabelledPredictions) -> Self:
        """One that accepts everything. A `Certifier` sets the thresholds, since a promise needs reserved images."""
        return self.accepting_all(held_out.logits.new_zeros(0, held_out.logits.shape[1], dtype=torch.bool))

    @property
    def by_image(self) -> bool:
        """Whether a promise on the error is about whole images."""
        return "by_image" in self.tensors

    def has_many_positives(self, constraint: int) -> bool:
        """Whether an image can hold many instances of a constraint's classes, so that their mean share is bounded."""
        return self.dense

    def wording(self, subject: str = "", constraint: int = 0) -> str:
        """The words after "at most 5%" in the promise on the error, or on a constraint. Empty for the usual ones."""
        return ""

    def accepting_all(self, constrained: Tensor) -> Self:
        decider = self.with_tensors({"constrained": constrained})
        return decider.at(score=-FAR, confidence=0, novelty=FAR, class_score=[NEVER] * len(constrained))

    def at(self, **thresholds: float | list[float]) -> Self:
        """A copy with these thresholds."""
        device = self.tensors["constrained"].device
        return self.with_tensors(
            {name: torch.tensor(each, device=device).float().clamp(-FAR, FAR) for name, each in thresholds.items()}
        )

    def with_pass_mark(self, confidence: Tensor, right: Tensor) -> Self:
        """Add the confidence that as many held-out answers reach as are right (ATC, Garg et al. 2022).

        There is none where an image has many answers, or where ties keep any confidence from doing so.
        """
        if self.dense or not right.any():
            return self
        mark = confidence.kthvalue(len(right) + 1 - int(right.sum())).values
        return self.at(pass_mark=float(mark)) if (confidence >= mark).sum() - right.sum() <= len(right) / 100 else self

    def estimated_correctness(self, confidence: Tensor) -> Tensor:
        """The mean of this over some answers estimates the share that are right, without their labels."""
        return (confidence >= self.tensors["pass_mark"]).float() if "pass_mark" in self.tensors else confidence

    def read(self, output: Predictions) -> DecisionInputs:
        return self.read_as(output, top_class(output.logits)[:, 0])

    def read_as(self, output: Predictions, label: Tensor) -> DecisionInputs:
        """Do what `read` does, for answers with these labels. The score is still that of the likeliest class."""
        logits, probs = self._uncalibrated(output.logits), output.logits.softmax(1)
        confidence = probs.gather(1, label[:, None])[:, 0]
        score = top_log_odds(logits) if output.score is None or "by_confidence" in self.tensors else output.score
        class_scores = []
        for members in self._broadcast("constrained", logits, 1).unbind(0):
            inside, outside = (torch.where(side, logits.clamp(min=-1e4), -FAR) for side in (members, ~members))
            odds = inside.logsumexp(1) - outside.logsumexp(1)
            class_scores.append(torch.where(members.flatten()[label], FAR, odds.clamp(max=1e4)))
        return replace(_inputs(output, label, confidence, score, class_scores), probs=probs)

    def _uncalibrated(self, logits: Tensor) -> Tensor:
        return logits * self.tensors["temperature"] if "temperature" in self.tensors else logits

    def _broadcast(self, name: str, like: Tensor, axis: int = 0) -> Tensor:
        """The named tensor with a new axis here, and one for each spatial axis of `like`."""
        tensor = self.tensors[name].unsqueeze(axis)
        return tensor.view(*tensor.shape, *[1] * (like.dim() - 2))

    def flagged(self, inputs: DecisionInputs) -> Tensor:
        """(rows, constraints, *spatial): the answer is of the constrained classes, or too likely to be."""
        return inputs.class_score > self._broadcast("class_score", inputs.class_score)

    def suspected(self, inputs: DecisionInputs) -> Tensor:
        """(rows, constraints, *spatial): the answer is not of the constrained classes, but is too likely to be."""
        return self.flagged(inputs) & (inputs.class_score < FAR)

    def accepts(self, inputs: DecisionInputs) -> Tensor:
        accepted = (inputs.confidence >= self.tensors["confidence"]) & self.accepts_if_sure(inputs)
        return accepted if self.by_image else accepted & (inputs.score >= self.tensors["score"])

    def accepts_if_sure(self, inputs: DecisionInputs) -> Tensor:
        """The answers that only too low a score or confidence could refer."""
        accepted = inputs.shown & (inputs.novelty <= self.tensors["novelty"])
        return accepted & ~self.suspected(inputs).any(1) if len(self.tensors["constrained"]) else accepted

    def positive_scores(self, inputs: DecisionInputs) -> Tensor:
        """(rows, constraints), for true instances of the constrained classes. One is missed unless this exceeds the
        constraint's threshold, so it is FAR for an image that is referred anyway."""
        return inputs.class_score if self.dense else torch.where(self.accepts(inputs)[:, None], inputs.class_score, FAR)

    def decide(self, inputs: DecisionInputs) -> Decision:
        sets = None
        for kind in CONFORMITIES.keys() & self.tensors.keys():
            assert inputs.probs is not None
            sets = in_sets(inputs.probs, kind, self.tensors[kind], inputs.label)
        unfamiliar = inputs.novelty > self.tensors["novelty"]
        return Decision(inputs.label, inputs.confidence, self.accepts(inputs), unfamiliar, sets)

    def apply(self, output: Predictions) -> Predictions:
        return replace(output, decision=self.decide(self.read(output)))


class PixelDecider(Decider):
    """Decides on each pixel. One that is suspected of a constrained class keeps its label, and is marked."""

    name = "decide and grow"
    dense, gives_sets = True, False

    def decide(self, inputs: DecisionInputs) -> Decision:
        decision = super().decide(inputs)
        return replace(decision, suspected=self.suspected(inputs)) if len(self.tensors["constrained"]) else decision


class TopLabelDecider(Decider):
    """Decides on a class and its confidence. It cannot know the second choice, so it suspects whatever is unsure."""

    name = "decide claims"
    gives_sets = False

    def read(self, output: Predictions) -> DecisionInputs:
        assert output.top_label is not None
        odds = log_odds_of_pair(output.logits)
        score = self._uncalibrated(odds) if output.score is None or "by_confidence" in self.tensors else output.score
        class_scores = [torch.where(members[output.top_label], FAR, -score) for members in self.tensors["constrained"]]
        return _inputs(output, output.top_label, odds.sigmoid(), score, class_scores)


class BoxDecider(TopLabelDecider):
    """Decides on boxes. A box is an answer if its raw score, `extras["raw"]`, reaches the tensor `shown`.

    A weaker box of a constrained class is shown too, and referred, if its raw score exceeds the constraint's threshold.
    The tensor `margin`, if present, has each class's conformal margin, and `pooled_margin` is 1 for a class that had
    too few images for one of its own.
    """

    name = "decide and show"
    limits_raw_scores = True
    dense, refers_suspects, can_find_all, gives_margins = True, False, False, True

    def read(self, output: Predictions) -> DecisionInputs:
        inputs, raw = super().read(output), output.extras["raw"]
        shown = raw >= self.tensors["shown"]
        constrained = self.tensors["constrained"].T[inputs.label]
        return replace(inputs, shown=shown, class_score=torch.where(shown, FAR, raw)[:, None].where(constrained, -FAR))

    def positive_scores(self, inputs: DecisionInputs) -> Tensor:
        return torch.where(self.flagged(inputs).any(1, keepdim=True), FAR, inputs.class_score)

    def decide(self, inputs: DecisionInputs) -> Decision:
        # In onnxruntime, `any` over no constraints is true.
        shown = inputs.shown | self.flagged(inputs).any(1) if len(self.tensors["constrained"]) else inputs.shown
        margin = self.tensors["margin"][inputs.label] if "margin" in self.tensors else None
        return replace(super().decide(inputs), shown=shown, margin=margin)


DECIDERS = {kind.name: kind for kind in (Decider, PixelDecider, TopLabelDecider, BoxDecider)}


def _inputs(
    output: Predictions, label: Tensor, confidence: Tensor, score: Tensor, class_scores: list[Tensor]
) -> DecisionInputs:
    novelty = torch.full_like(confidence, -FAR) if output.novelty is None else output.novelty
    class_score = torch.stack(class_scores, 1) if class_scores else confidence[:, None][:, :0]
    return DecisionInputs(label, confidence, score, novelty, torch.ones_like(label, dtype=torch.bool), class_score)
