"""A guard's last stage: accept each answer, or refer it to a person."""

from dataclasses import dataclass, replace
from typing import ClassVar, Self

import torch
from torch import Tensor

from surefoot.core.odds import log_odds_of_pair, top_class, top_log_odds
from surefoot.core.pipeline import Decision, Output, Rows, Stage
from surefoot.posthoc.deciding.conformal import CONFORMITIES

FAR = 1e30  # stands in for infinity, which JSON lacks
NEVER = FAR / 2  # a threshold that only FAR exceeds


@dataclass(frozen=True)
class Reading:
    """All that a decision rests on, and none of it depends on a threshold. Each is (rows, *spatial)."""

    label: Tensor
    confidence: Tensor
    score: Tensor
    novelty: Tensor  # -FAR without a gate
    shown: Tensor  # it is an answer at all
    # (rows, watches, *spatial): how much speaks for each watched set of classes; FAR where the answer is one of them.
    suspicion: Tensor
    probs: Tensor | None = None


class Decider(Stage):
    """For a distribution over classes. It acts on each position alone, so it serves at any resolution.

    A watch is a set of classes of which only so much may be missed.

    Tensors: `score` and `confidence`, the least that are accepted; `novelty`, the most; `watched`, (watches, classes)
    booleans; `suspicion`, the most for each watch; and `lac` or `aps`, the least conformity of each class in a set.
    With `by_confidence`, the score is the confidence's log-odds, whatever score an earlier stage has set.
    `pass_mark` decides nothing: the share of answers whose confidence reaches it estimates their accuracy.
    """

    name = "decide"
    # Where an image has many answers, what is not marked is missed. Where it has one, a person sees it if referred.
    dense: ClassVar[bool] = False
    gives_sets: ClassVar[bool] = True
    refers_suspects: ClassVar[bool] = True  # so that a watch's threshold changes what is accepted
    can_find_all: ClassVar[bool] = True  # at a low enough threshold, nothing of a watched class is missed

    @classmethod
    def fit(cls, rows: Rows) -> Self:
        return cls({}).accepting_all(rows.logits.new_zeros(0, rows.logits.shape[1], dtype=torch.bool))

    def accepting_all(self, watched: Tensor) -> Self:
        watching = replace(self, tensors={**self.tensors, "watched": watched})
        return watching.at(score=-FAR, confidence=0, novelty=FAR, suspicion=[NEVER] * len(watched))

    def at(self, **thresholds: float | list[float]) -> Self:
        device = self.tensors["watched"].device
        changed = {
            name: torch.tensor(each, device=device).float().clamp(-FAR, FAR) for name, each in thresholds.items()
        }
        return replace(self, tensors={**self.tensors, **changed})

    def with_pass_mark(self, confidence: Tensor, right: Tensor) -> Self:
        """The confidence that as many held-out answers reach as are right (ATC, Garg et al. 2022).

        There is none where an image has many answers, or where ties keep any from doing so.
        """
        if self.dense or not right.any():
            return self
        mark = confidence.sort().values[-int(right.sum())]
        return self.at(pass_mark=float(mark)) if (confidence >= mark).sum() - right.sum() <= len(right) / 100 else self

    def credit(self, confidence: Tensor) -> Tensor:
        """Its mean over answers estimates the share that are right, without labels."""
        return (confidence >= self.tensors["pass_mark"]).float() if "pass_mark" in self.tensors else confidence

    def read(self, output: Output) -> Reading:
        logits = output.logits
        label, probs = top_class(logits)[:, 0], logits.softmax(1)
        confidence = probs.gather(1, label[:, None])[:, 0]
        score = top_log_odds(logits) if output.score is None or "by_confidence" in self.tensors else output.score
        suspicions = []
        for members in self._broadcast("watched", logits, 1).unbind(0):
            inside, outside = (torch.where(side, logits.clamp(min=-1e4), -FAR) for side in (members, ~members))
            odds = inside.logsumexp(1) - outside.logsumexp(1)
            suspicions.append(torch.where(members.flatten()[label], FAR, odds.clamp(max=1e4)))
        return self._reading(output, label, confidence, score, suspicions, probs)

    def _reading(
        self,
        output: Output,
        label: Tensor,
        confidence: Tensor,
        score: Tensor,
        suspicions: list[Tensor],
        probs: Tensor | None = None,
    ) -> Reading:
        novelty = torch.full_like(confidence, -FAR) if output.novelty is None else output.novelty
        suspicion = torch.stack(suspicions, 1) if suspicions else confidence[:, None][:, :0]
        return Reading(label, confidence, score, novelty, torch.ones_like(label, dtype=torch.bool), suspicion, probs)

    def _broadcast(self, name: str, like: Tensor, axis: int = 0) -> Tensor:
        """With an axis of 1 before this one, and one for each of the spatial axes of (rows, columns, *spatial)."""
        tensor = self.tensors[name].unsqueeze(axis)
        return tensor.view(*tensor.shape, *[1] * (like.dim() - 2))

    def raised(self, reading: Reading) -> Tensor:
        """(rows, watches, *spatial): the answer is of the watched classes, or too likely to be."""
        return reading.suspicion > self._broadcast("suspicion", reading.suspicion)

    def suspected(self, reading: Reading) -> Tensor:
        """(rows, watches, *spatial): the answer is not of the watched classes, but is too likely to be."""
        return self.raised(reading) & (reading.suspicion < FAR)

    def accepts(self, reading: Reading) -> Tensor:
        limits = self.tensors
        sure = (reading.score >= limits["score"]) & (reading.confidence >= limits["confidence"])
        return sure & self.accepts_if_sure(reading)

    def accepts_if_sure(self, reading: Reading) -> Tensor:
        """The answers that only too low a score or confidence could refer."""
        accepted = reading.shown & (reading.novelty <= self.tensors["novelty"])
        return accepted & ~self.suspected(reading).any(1) if len(self.tensors["watched"]) else accepted

    def notice(self, reading: Reading) -> Tensor:
        """(rows, watches), for things of the watched classes: each is missed unless this exceeds the threshold."""
        return reading.suspicion if self.dense else torch.where(self.accepts(reading)[:, None], reading.suspicion, FAR)

    def decide(self, reading: Reading) -> Decision:
        sets = None
        for kind in CONFORMITIES.keys() & self.tensors.keys():
            assert reading.probs is not None
            conforms = CONFORMITIES[kind](reading.probs) >= self.tensors[kind]
            sets = conforms | (torch.arange(conforms.shape[1], device=conforms.device) == reading.label[:, None])
        unfamiliar = reading.novelty > self.tensors["novelty"]
        return Decision(reading.label, reading.confidence, self.accepts(reading), unfamiliar, sets)

    def apply(self, output: Output) -> Output:
        return replace(output, decision=self.decide(self.read(output)))


class PixelDecider(Decider):
    """For many positions an image. One that is suspected of a watched class keeps its label, and is marked."""

    name, dense, gives_sets = "decide and grow", True, False

    def decide(self, reading: Reading) -> Decision:
        decision = super().decide(reading)
        return replace(decision, suspected=self.suspected(reading)) if len(self.tensors["watched"]) else decision


class ClaimDecider(Decider):
    """For a class and a score. Not knowing which other class is likely, it suspects whatever is unsure."""

    name, gives_sets = "decide claims", False

    def read(self, output: Output) -> Reading:
        assert output.claimed is not None
        odds = log_odds_of_pair(output.logits)
        score = odds if output.score is None or "by_confidence" in self.tensors else output.score
        suspicions = [torch.where(members[output.claimed], FAR, -score) for members in self.tensors["watched"]]
        return self._reading(output, output.claimed, odds.sigmoid(), score, suspicions)


class ShowingDecider(ClaimDecider):
    """For many claims an image, which are answers from the raw score `shown` on (`extras["raw"]`).

    A weaker claim of a watched class is shown too, and referred, where its raw score exceeds the watch's threshold.
    """

    name, dense, refers_suspects, can_find_all = "decide and show", True, False, False

    def read(self, output: Output) -> Reading:
        reading, raw = super().read(output), output.extras["raw"]
        shown = raw >= self.tensors["shown"]
        watched = self.tensors["watched"].T[reading.label]
        return replace(reading, shown=shown, suspicion=torch.where(shown, FAR, raw)[:, None].where(watched, -FAR))

    def notice(self, reading: Reading) -> Tensor:
        return torch.where(self.raised(reading).any(1, keepdim=True), FAR, reading.suspicion)

    def decide(self, reading: Reading) -> Decision:
        return replace(super().decide(reading), shown=reading.shown | self.raised(reading).any(1))


DECIDERS = {stage.name: stage for stage in (Decider, PixelDecider, ClaimDecider, ShowingDecider)}
