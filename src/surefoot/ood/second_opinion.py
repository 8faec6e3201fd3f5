"""A second opinion: what a frozen general encoder, which owes nothing to the model, makes of each answer.

It is fitted on held-out images, and learns two things: whether the encoder's view agrees with an answer, which
corrects the confidence, and whether it has seen the like, which gives the novelty. docs/second-opinion.md has the
recipe, and says on which data its constants were chosen.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from surefoot.calibration.regression import fit_glm, with_offset
from surefoot.calibration.temperature import best_temperature
from surefoot.core.errors import InputError
from surefoot.core.estimator import Estimator, Inapplicable
from surefoot.core.estimator_arrays import ArrayStyle
from surefoot.core.odds import NEGLIGIBLE, Odds, top_log_odds
from surefoot.core.predictions import FEWEST_OF_A_CLASS, LabelledPredictions, Predictions
from surefoot.core.privacy import reveals_images
from surefoot.core.storage import grouped, prefixed
from surefoot.ood.class_centres import Likeness, fit_centres, held_out_likeness, likeness, likeness_of_unknowns
from surefoot.ood.features import Tensors
from surefoot.ood.gate import RISE, TYPICAL, Gate, familiar_sample, right_and_familiar, upper_deviation
from surefoot.ood.patches import PatchNovelty
from surefoot.ood.score import Inputs, Score

_FEWEST_ROWS = 20
_GATES = "gate", "own gate"  # on the embeddings, and on the model's own features or probabilities
_SUREST = 15.0  # the model's log-odds are cut off here before they enter a regression
_EVIDENCE = 2.0  # agreement counts only if its weight lies so many standard errors above 0
_FLATTEST = 0.05  # the least weight of the model's log-odds
_STRANGE, _DOUBT = -2.0, 0.5  # above that novelty, each unit of it takes so much off the log-odds of being right
_LEAST_TRUST = 0.2
_SLACKS, _KEPT_GAIN, _AUROC_NOISE = (0.0, 1.0, 2.0, 3.0, 4.0, 6.0, 9.0, 30.0), 0.8, 0.002  # see `_fit_right`
_MOST_COUNTED, _WEIGHT_STD = 100, 0.5  # in learning from unknowns: examples, and the width of each weight's prior
_LEAD = 1e-3  # by this share the model's answer stays likelier than any other class


class _Weights(NamedTuple):
    """Of each sign that an image is unfamiliar, in the order in which `_signals` stacks them."""

    distance: float
    angle: float
    like_unknowns: float
    gate: float
    own_gate: float


_USUAL = _Weights(distance=2, angle=1, like_unknowns=0, gate=0.5, own_gate=1.5)


class SecondOpinion(Score):
    """The log-odds that an answer is both right and about a familiar input, by a frozen general encoder's view.

    In a run it also sets the confidence to the chance of being right, and it never changes an answer. On arrays, pass
    the encoder's embeddings of the images as `features`. `fit` needs those, the logits and the labels.

    Example:
        >>> import torch
        >>> from surefoot import ood
        >>> labels = torch.arange(300) % 3
        >>> embeddings = torch.eye(8)[labels] + torch.randn(300, 8) / 10
        >>> logits = 2 * torch.eye(3)[labels] + torch.randn(300, 3)
        >>> opinion = ood.SecondOpinion().fit(logits=logits, labels=labels, features=embeddings)
        >>> same_logits, seen_as = [[3.0, 0, 0]] * 3, torch.eye(8)[[0, 1, 7]]
        >>> agrees, disagrees, unknown = opinion.score_samples(logits=same_logits, features=seen_as)
        >>> bool(agrees > 0 > max(disagrees, unknown))
        True
    """

    # Its tensors are in these groups, of which the first three are missing where the images are too few:
    # - "centres", "gate" and "own gate", as `fit_centres` and `Gate` make them;
    # - "novelty": each signal's `usual` value and its `weights`, an `offset`, and `familiar`, as a gate has it;
    # - "right": the `temperature` of the model's logits, the `line` that gives the log-odds, and the `slack`.

    name = "second-opinion"
    needs = frozenset({"embedding", "features", "training features", "unknowns"})
    is_log_odds = needs_fit = sets_confidence = True

    @property
    def needs_labels(self) -> bool:
        return True

    @property
    def reads_features(self) -> bool:
        return True

    @property
    def familiar_novelty(self) -> Tensor | None:
        return self.tensors.get("novelty/familiar")

    @cached_property
    def _parts(self) -> dict[str, dict[str, Tensor]]:
        return grouped(self.tensors)

    def fitted_to(self, held_out: LabelledPredictions) -> Score:
        if held_out.embedding is None:  # the rows are pixels or boxes
            return PatchNovelty().fitted_to(held_out)
        if len(held_out) < _FEWEST_ROWS or len(held_out.blocks.unique()) < 2:
            raise Inapplicable(f"it needs {_FEWEST_ROWS} images, of two groups or more, besides those being judged")
        sample = familiar_sample(held_out)
        parts = {"centres": fit_centres(held_out), **_fit_gates(held_out)}
        found = held_out_likeness(held_out, sample) if parts["centres"] else likeness({}, sample)
        parts["novelty"] = _fit_novelty(held_out, sample, found, parts)
        parts["right"] = _fit_right(sample, found, parts["novelty"]["familiar"])
        tensors: dict[str, Tensor] = {}
        for name, part in parts.items():
            tensors |= prefixed(name, part)
        return self.with_state(tensors, _summary(held_out, parts))

    def fitted_like(self, held_out: LabelledPredictions, by_fold: Sequence[Estimator]) -> Score | None:
        """Weigh agreement and novelty as the folds' fits do on average, since the reported figures come from those.

        On thin evidence, a fit of its own could leave agreement out where most folds use it.
        """
        if held_out.embedding is None:
            return None
        tensors = dict(self.fitted_to(held_out).tensors)
        tensors["right/line"] = torch.stack([each.tensors["right/line"] for each in by_fold]).mean(0)
        tensors["right/slack"] = torch.stack([each.tensors["right/slack"] for each in by_fold]).median()
        return self.with_state(tensors, _summary(held_out, grouped(tensors)))

    def score(self, output: Predictions) -> Tensor:
        score = self.apply(output).score
        assert score is not None
        return score

    def apply(self, output: Predictions) -> Predictions:
        parts, line = self._parts, self._parts["novelty"]
        found, gated = likeness(parts.get("centres", {}), output), _through_gates(parts, output)
        signals = _signals(found, {name: each.novelty for name, each in gated.items()})
        novelty = torch.where(signals.isnan(), 0, signals - line["usual"]) @ line["weights"] + line["offset"]
        logits = output.logits / parts["right"]["temperature"]
        right = _odds_of_right(parts["right"]["line"], logits, found, novelty)
        return replace(
            output,
            logits=with_confidence(logits, right),
            score=right_and_familiar(right, novelty - parts["right"]["slack"]),
            novelty=novelty,
            fitted_on=gated["gate"].fitted_on if "gate" in gated else None,
            encoder_label=found.label if "centres" in parts else None,
        )

    def _predictions(self, inputs: Inputs, labels: Any = None) -> tuple[Predictions, ArrayStyle]:
        """On arrays, `features` are the embeddings."""
        if "features" not in inputs:
            raise InputError("SecondOpinion needs features=: a general encoder's (N, width) embeddings of the images.")
        output, style = super()._predictions(inputs, labels)
        assert output.features is not None
        return replace(output, features=None, embedding=output.features[:, 0]), style

    def _widths(self, output: Predictions, stage: Score) -> dict[str, int]:
        assert output.embedding is not None
        return {"outputs": output.logits.shape[1], "features": output.embedding.shape[1]}


def _summary(rows: LabelledPredictions, parts: Mapping[str, Tensors]) -> str:
    source = f"{len(rows):,} held-out"
    source += f" and {len(rows.training_embeddings.labels):,} training" if rows.training_embeddings else ""
    source += " images" + (f", and {len(rows.unknowns):,} unknowns" if rows.unknowns else "")
    if parts.get("centres") and parts["right"]["line"][2] > 0:
        return f"agreement and novelty, from {source}"
    why = "agreement showed no gain" if parts.get("centres") else f"no two classes have {FEWEST_OF_A_CLASS} images"
    return f"novelty alone, from {source} ({why})"


# Whether it has seen the like.


def _fit_gates(rows: LabelledPredictions) -> dict[str, Tensors]:
    """A gate measures the distance to the nearest familiar image, and knows what to do where those are few."""
    assert rows.embedding is not None
    revealing = reveals_images(rows.embedding, rows.downsampled, rows.image_values)
    embedded = replace(rows, features=rows.embedding[:, None], training=(), last_layers=(), reveals_images=revealing)
    return {name: Gate().fitted_to(each).tensors for name, each in zip(_GATES, (embedded, rows), strict=True)}


def _through_gates(parts: Mapping[str, Tensors], output: Predictions) -> dict[str, Predictions]:
    """What each gate that could be fitted says, by its name."""
    assert output.embedding is not None
    inputs = zip(_GATES, (replace(output, features=output.embedding[:, None]), output), strict=True)
    return {name: Gate().with_state(parts[name]).apply(each) for name, each in inputs if parts.get(name)}


def _signals(found: Likeness, by_gate: Mapping[str, Tensor | None]) -> Tensor:
    """Stack the (rows, signals) in the order of `_Weights`, with NaN for one that says nothing about a row."""
    nothing = torch.full_like(found.distance, torch.nan)
    by_class = [torch.where(found.judged, each, nothing) for each in (found.distance, found.angle)]
    gates = [nothing if (novelty := by_gate.get(name)) is None else novelty for name in _GATES]
    return torch.stack([*by_class, found.like_unknowns, *gates], 1)


def _fit_novelty(
    rows: LabelledPredictions, sample: LabelledPredictions, found: Likeness, parts: Mapping[str, Tensors]
) -> Tensors:
    """Join the signals into one novelty, on the scale of a gate's. `found` is the sample's held-out likeness."""
    signals = _signals(found, {name: parts[name].get("familiar") for name in _GATES})
    usual = signals.nanmedian(0).values.nan_to_num(0)
    deviations = torch.stack([upper_deviation(each[~each.isnan()]) for each in signals.T])
    deviations[-len(_GATES) :] = RISE  # a gate has scaled its novelty already, by how far it trusts its bank
    scale = torch.where(deviations > 1e-5, 1 / deviations, 0)
    familiar, weights = (signals - usual).nan_to_num(0) * scale, _trusted_weights(found, sample)
    if (unknowns := rows.unknowns) is not None and len(unknowns) >= FEWEST_OF_A_CLASS:
        by_gate = {name: each.novelty for name, each in _through_gates(parts, unknowns).items()}
        strange = (_signals(likeness_of_unknowns(rows, unknowns), by_gate) - usual).nan_to_num(0) * scale
        weights = _learned_weights(weights, familiar, strange)
    joined = familiar @ weights
    rise = RISE / upper_deviation(joined).clamp(min=1e-2)
    offset = TYPICAL - joined.median() * rise
    return {"usual": usual, "weights": weights * scale * rise, "offset": offset, "familiar": joined * rise + offset}


def _trusted_weights(found: Likeness, rows: LabelledPredictions) -> Tensor:
    """Weigh the encoder's signals against the model's. The one that classifies worse counts for less."""
    hits = [int((each == rows.labels)[found.judged].sum()) + 1 for each in (found.label, rows.logits.argmax(1))]
    encoder, model = (max((each / max(hits)) ** 3, _LEAST_TRUST) for each in hits)
    trust = _Weights(distance=encoder, angle=encoder, like_unknowns=1, gate=1, own_gate=model)
    return rows.logits.new_tensor(_USUAL) * rows.logits.new_tensor(trust)


def _learned_weights(weights: Tensor, familiar: Tensor, unknown: Tensor) -> Tensor:
    """Refit the weights by a logistic regression on standardised signals, with the given ones as its prior.

    Examples of a few classes say little about all other unknowns, so however many there are, they count as few.
    """
    signals = torch.cat([familiar, unknown]).cpu()
    is_unknown = torch.arange(len(signals)) >= len(familiar)
    counted = min(len(familiar), len(unknown), _MOST_COUNTED)
    shares = torch.where(is_unknown, counted / len(unknown), counted / len(familiar))
    means = (weights / upper_deviation(familiar @ weights).clamp(min=1e-2)).tolist()
    prior = (0.0, *means), (10.0, *[_WEIGHT_STD] * len(means))
    learned = fit_glm(with_offset(*signals.T), is_unknown, shares, prior)[1:].clamp(min=0).to(weights)
    return learned if learned.any() else weights


# Whether it agrees with the answer.


def _fit_right(rows: LabelledPredictions, found: Likeness, novelty: Tensor) -> Tensors:
    """Fit the chance of being right, and choose how far novelty may lower it and the score.

    Novelty also demotes right answers about images that are only unusual. So each use of it is as strong as it can be
    while the held-out answers keep most of the AUROC that agreement gained over the model's own confidence.
    """
    temperature = rows.logits.new_tensor(best_temperature(rows.logits, rows.labels).temperature)
    logits, right = rows.logits / temperature, rows.logits.argmax(1) == rows.labels
    odds = top_log_odds(logits)

    def auroc(score: Tensor) -> float:
        return float((score[right][:, None] > score[~right]).float().mean().nan_to_num(1))

    columns = [each[found.judged].cpu() for each in (odds, found.agreement, novelty, right)]
    lines = [_fit_line(*columns, doubt=each).to(odds) for each in (_DOUBT, 0)]
    with_doubt, without = (auroc(_odds_of_right(each, logits, found, novelty)) for each in lines)
    least = auroc(odds) + _KEPT_GAIN * max(without - auroc(odds), 0) - _AUROC_NOISE
    line = lines[0] if with_doubt >= least else lines[1]
    corrected = _odds_of_right(line, logits, found, novelty)
    slack = next(
        (each for each in _SLACKS if auroc(right_and_familiar(corrected, novelty - each)) >= least), _SLACKS[-1]
    )
    return {"temperature": temperature, "line": line, "slack": odds.new_tensor(slack)}


def _fit_line(odds: Tensor, agreement: Tensor, novelty: Tensor, right: Tensor, *, doubt: float) -> Tensor:
    """Return the offset, and the weights of the model's log-odds, agreement and novelty in the log-odds of being right.

    Clean images cannot show how much less a strange image's answer is worth, so `doubt` is given and not fitted.
    Without clear evidence that agreement helps, the line leaves the model's confidence as it is.
    """
    means, stds, unchanged = (0.0, 1.0, 0.0), (2.0, 0.5, 2.0), torch.tensor([0.0, 1, 0, 0])
    if len(odds) < _FEWEST_ROWS or not (spread := float(agreement.std())) > 0:
        return unchanged
    design, start = with_offset(odds.clamp(-_SUREST, _SUREST), agreement / spread), -doubt * (novelty - _STRANGE).relu()
    line = fit_glm(design, right, torch.ones(len(right)), (means, stds), start=start)
    chances = (design @ line + start).sigmoid()
    information = design.T @ (design * (chances * (1 - chances))[:, None]) + torch.tensor(stds).pow(-2).diag()
    offset, slope, weight = line.tolist()
    if not weight > _EVIDENCE * information.inverse()[2, 2].sqrt():
        return unchanged
    return torch.tensor([offset, max(slope, _FLATTEST), weight / spread, -doubt])


def _odds_of_right(line: Tensor, logits: Tensor, found: Likeness, novelty: Tensor) -> Tensor:
    """An answer whose class has no centre keeps the model's confidence. The held-out images may just lack it."""
    odds = top_log_odds(logits)
    corrected = with_offset(odds, found.agreement, (novelty - _STRANGE).relu()) @ line
    return torch.where(found.judged, corrected, odds).clamp(min=_least_odds(logits))


def with_confidence(logits: Tensor, log_odds: Tensor) -> Tensor:
    """Return (rows, classes) log-probabilities whose top class is the same, and has these log-odds of being right.

    The other classes keep their order. Where one of them would overtake the top class, they are evened out just
    enough. So the confidence cannot fall below 1 / classes.
    """
    others, odds = logits.shape[1] - 1, Odds.of(logits)
    log_odds = log_odds.clamp(min=_least_odds(logits))[:, None]
    shares = (odds.others - odds.against).clamp(min=NEGLIGIBLE).exp()  # of what the top class leaves
    highest, allowed = shares.amax(1, keepdim=True), log_odds.clamp(max=1).exp() * (1 - _LEAD)
    evened = ((highest - allowed) / (highest - 1 / others).clamp(min=1e-6)).clamp(0, 1)
    return torch.where(odds.is_top, log_odds, ((1 - evened) * shares + evened / others).log()).log_softmax(1)


def _least_odds(logits: Tensor) -> float:
    """The lowest log-odds that the likeliest of these classes can have."""
    return math.log((1 + 2 * _LEAD) / (logits.shape[1] - 1))
