"""A second opinion: what a frozen general encoder, which owes nothing to the model, makes of each answer.

It is fitted on held-out images, and learns two things: whether the encoder's view agrees with an answer, which
corrects the confidence, and whether it has seen the like, which gives the novelty. docs/second-opinion.md has the
recipe, and says on which data its constants were chosen.
"""

import math
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from surefoot.calibration.regression import fit_glm, with_offset
from surefoot.calibration.temperature import best_temperature
from surefoot.core.errors import InputError
from surefoot.core.estimator import Inapplicable
from surefoot.core.estimator_arrays import ArrayStyle
from surefoot.core.odds import NEGLIGIBLE, Odds, top_log_odds
from surefoot.core.predictions import FEWEST_OF_A_CLASS, FOLDS, LabelledPredictions, Predictions
from surefoot.core.privacy import reveals_images
from surefoot.core.storage import grouped, prefixed
from surefoot.ood.class_centres import Likeness, fit_centres, likeness, whitened
from surefoot.ood.features import Tensors, unit
from surefoot.ood.gate import RISE, TYPICAL, Gate, familiar_sample, right_and_familiar, upper_deviation
from surefoot.ood.patches import PatchNovelty
from surefoot.ood.score import Inputs, Score

_FEWEST_ROWS = 20
_PARTS = 10  # the held-out images are split into so many, each compared with centres that were fitted on the others
_SUREST = 15.0  # log-odds. The model's own are cut off here before they enter a regression.
_LEAST_TRUST = 0.2
_EVIDENCE = 2.0  # agreement counts only if its weight lies so many standard errors above 0
_SLACKS = (0.0, 1.0, 2.0, 3.0, 4.0, 6.0, 9.0, 30.0)  # see `_slack`
_KEPT_GAIN = 0.8
_LEAD = 1e-3  # by this share the model's answer stays likelier than any other class
_TRUST_POWER = 3
_UNKNOWN_PRIOR = 0.5


class Signals(NamedTuple):
    """The signs that an image is unfamiliar, or their weights. Each is higher for a stranger image."""

    distance: Any  # `Likeness.distance`
    angle: Any  # `Likeness.angle`
    doubt: Any  # minus the log-odds of the model's own confidence
    neighbour: Any  # a gate's novelty, on the embeddings
    own_neighbour: Any  # a gate's novelty, on the model's own features or probabilities
    like_unknowns: Any  # the cosine with the mean of the examples of unknowns


_WEIGHTS = Signals(distance=2.0, angle=1.0, doubt=0.7, neighbour=0.5, own_neighbour=1.5, like_unknowns=0.0)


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

    # Its tensors are:
    # - "centres/", which are missing if under two classes have enough images; "gate/" and "own gate/", which may be;
    # - "line/": the `temperature` of the model's logits; `right`, the coefficients of P(right); each signal's `usual`
    #   value and its `weights` in the novelty, with an `offset`; the `slack`; and `familiar`, as a gate has it.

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
        return self.tensors.get("line/familiar")

    @cached_property
    def _parts(self) -> dict[str, dict[str, Tensor]]:
        return grouped(self.tensors)

    def fitted_to(self, held_out: LabelledPredictions) -> Score:
        if held_out.embedding is None:  # the rows are pixels or boxes
            return PatchNovelty().fitted_to(held_out)
        if held_out.top_label is not None:
            raise Inapplicable("it needs the model's output for every class")
        if len(held_out) < _FEWEST_ROWS or len(held_out.blocks.unique()) < 2:
            raise Inapplicable(f"it needs {_FEWEST_ROWS} images, of two groups or more, besides those being judged")
        temperature = held_out.logits.new_tensor(best_temperature(held_out.logits, held_out.labels).temperature)
        parts = {"gate": _gate_on_embeddings(held_out), "own gate": Gate().fitted_to(held_out).tensors}
        parts = {name: tensors for name, tensors in (parts | {"centres": _centres(held_out)}).items() if tensors}

        sample, unknowns = familiar_sample(held_out), held_out.unknowns
        found, like_unknowns = _held_out_views(held_out, sample, "centres" in parts)
        odds, right = top_log_odds(sample.logits / temperature), sample.logits.argmax(1) == sample.labels
        neighbours = (parts[name]["familiar"] if name in parts else None for name in ("gate", "own gate"))
        signals = _signals(found, odds, *neighbours, like_unknowns)
        usual, scale = _usual_and_scale(signals)
        standard = (signals - usual).nan_to_num(0) * scale
        weights = _trusted_weights(found, sample)
        if unknowns is not None and len(unknowns) >= FEWEST_OF_A_CLASS:
            strangers = _signals_of_unknowns(held_out, unknowns, parts, temperature)
            weights = _learned_weights(weights, standard, (strangers - usual).nan_to_num(0) * scale)
        joined = standard @ weights
        rise = RISE / upper_deviation(joined).clamp(min=1e-2)
        line = {"usual": usual, "weights": weights * scale * rise, "offset": TYPICAL - joined.median() * rise}
        line |= {"temperature": temperature, "familiar": joined * rise + line["offset"]}
        line["right"] = _fit_right(odds, found, right)
        line["slack"] = _slack(
            odds, _right_odds(line["right"], odds, found).clamp(min=_least_odds(sample.logits)), line["familiar"], right
        )

        tensors = {
            key: each for name, part in (parts | {"line": line}).items() for key, each in prefixed(name, part).items()
        }
        return self.with_state(tensors, _summary(held_out, parts, bool(line["right"][2])))

    def score(self, output: Predictions) -> Tensor:
        score = self.apply(output).score
        assert score is not None
        return score

    def apply(self, output: Predictions) -> Predictions:
        parts, line = self._parts, self._parts["line"]
        logits = output.logits / line["temperature"]
        odds = top_log_odds(logits)
        found, like_unknowns = _views(parts.get("centres"), output)
        gates = _through_gates(parts, output)
        signals = _signals(found, odds, *(each and each.novelty for each in gates), like_unknowns)
        novelty = torch.where(signals.isnan(), 0, signals - line["usual"]) @ line["weights"] + line["offset"]
        right = _right_odds(line["right"], odds, found).clamp(min=_least_odds(logits))
        return replace(
            output,
            logits=with_confidence(logits, right),
            score=right_and_familiar(right, novelty - line["slack"]),
            novelty=novelty,
            fitted_on=gates[0] and gates[0].fitted_on,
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


def _as_features(output: Predictions) -> dict[str, Any]:
    """The change by which a gate reads the embeddings in place of the model's features."""
    assert output.embedding is not None
    return {"features": output.embedding[:, None]}


def _gate_on_embeddings(rows: LabelledPredictions) -> Tensors:
    assert rows.embedding is not None
    revealing = reveals_images(rows.embedding, rows.downsampled, rows.image_values)
    alone = replace(rows, **_as_features(rows), training=(), last_layers=(), reveals_images=revealing)
    return Gate().fitted_to(alone).tensors


def _through_gates(parts: dict[str, Any], output: Predictions) -> list[Predictions | None]:
    """What the gate on the embeddings and the model's own gate say, or None for one that was not fitted."""
    inputs = {"gate": replace(output, **_as_features(output)), "own gate": output}
    return [Gate().with_state(parts[name]).apply(each) if name in parts else None for name, each in inputs.items()]


def _centres(rows: LabelledPredictions, kept: Tensor | None = None, kept_unknowns: Tensor | None = None) -> Tensors:
    """Fit the centres of the classes that have enough images, and of any unknowns. It is empty for under two classes.

    Which classes those are is decided on all the held-out images, so that no fit can learn from what it leaves out.
    """
    assert rows.embedding is not None
    classes, covered = rows.logits.shape[1], rows.well_covered
    embeddings, labels = (each if kept is None else each[kept] for each in (rows.embedding, rows.labels))
    if (extra := rows.training_embeddings) is not None:
        covered = covered | (extra.labels.bincount(minlength=classes) >= FEWEST_OF_A_CLASS)
        embeddings, labels = torch.cat([embeddings, extra.features]), torch.cat([labels, extra.labels])
    if len(labels[covered[labels]].unique()) < 2:
        return {}
    fitted = fit_centres(embeddings[covered[labels]], labels[covered[labels]], classes)
    if rows.unknowns is not None and rows.unknowns.embedding is not None:
        unknowns = rows.unknowns.embedding if kept_unknowns is None else rows.unknowns.embedding[kept_unknowns]
        if len(unknowns) >= FEWEST_OF_A_CLASS:
            fitted["unknowns"] = unit(whitened(fitted, unknowns).mean(0))
    return fitted


def _views(centres: Tensors | None, output: Predictions) -> tuple[Likeness, Tensor]:
    """Compare the embeddings with the centres of the classes, and with that of the unknowns. NaN stands for none."""
    assert output.embedding is not None
    answers, nothing = output.logits.argmax(1), torch.full_like(output.logits[:, 0], torch.nan)
    if not centres:
        return Likeness(answers, nothing, nothing, nothing, answers < 0), nothing
    found = likeness(centres, output.embedding, answers)
    return found, unit(whitened(centres, output.embedding)) @ centres["unknowns"] if "unknowns" in centres else nothing


def _joined_views(pieces: list[tuple[Tensor, tuple[Likeness, Tensor]]]) -> tuple[Likeness, Tensor]:
    """Put the `_views` of several parts, each with the mask of its rows, back in the order of the rows."""
    order = torch.cat([own.nonzero()[:, 0] for own, _ in pieces]).argsort()
    *columns, like_unknowns = (torch.cat(each)[order] for each in zip(*((*a, b) for _, (a, b) in pieces), strict=True))
    return Likeness(*columns), like_unknowns


def _held_out_views(
    rows: LabelledPredictions, sample: LabelledPredictions, has_centres: bool
) -> tuple[Likeness, Tensor]:
    """The `_views` of a sample of the rows, each from centres that were fitted without its group."""
    if not has_centres:
        return _views(None, sample)
    blocks = rows.blocks.unique()
    part_of_row, part_of_sample = (torch.searchsorted(blocks, each.blocks) % _PARTS for each in (rows, sample))
    owns = ((part_of_sample == part, part_of_row != part) for part in part_of_sample.unique())
    return _joined_views([(own, _views(_centres(rows, others), sample.select(own))) for own, others in owns])


def _signals_of_unknowns(
    rows: LabelledPredictions, unknowns: LabelledPredictions, parts: dict[str, Any], temperature: Tensor
) -> Tensor:
    """The signals of the examples of unknowns, each compared with the mean of the other folds' examples.

    The engine keeps each class of unknowns in one fold, so a likeness counts only if it carries to other classes.
    """
    folds = unknowns.blocks % FOLDS
    owns = [folds == fold for fold in folds.unique()]
    found, like = _joined_views([(own, _views(_centres(rows, None, ~own), unknowns.select(own))) for own in owns])
    neighbours = (each and each.novelty for each in _through_gates(parts, unknowns))
    return _signals(found, top_log_odds(unknowns.logits / temperature), *neighbours, like)


def _signals(found: Likeness, odds: Tensor, *others: Tensor | None) -> Tensor:
    """Stack the (rows, signals) in the order of `Signals`, with NaN for one that says nothing about a row."""
    by_class = [torch.where(found.judged, each, torch.nan) for each in (found.distance, found.angle)]
    rest = [torch.full_like(odds, torch.nan) if each is None else each for each in others]
    return torch.stack([*by_class, -odds.clamp(-_SUREST, _SUREST), *rest], 1)


def _usual_and_scale(signals: Tensor) -> tuple[Tensor, Tensor]:
    """Each signal's median on familiar images, and the factor that gives it a deviation of 1, or 0 if it has none.

    The gates' novelties are scaled already, by how far each gate trusts its bank, and they keep that scale.
    """
    usual = signals.nanmedian(0).values.nan_to_num(0)
    deviations = torch.stack([upper_deviation(each[~each.isnan()]) for each in signals.T])
    scale = Signals(*torch.where(deviations > 1e-5, 1 / deviations, 0))._replace(
        neighbour=1 / RISE, own_neighbour=1 / RISE
    )
    return usual, signals.new_tensor(list(map(float, scale)))


def _trusted_weights(found: Likeness, rows: LabelledPredictions) -> Tensor:
    """Weigh the signals of the encoder against those of the model. The one that classifies worse counts for less."""
    judged = found.judged
    by_encoder, by_model = (
        int((each == rows.labels)[judged].sum()) + 1 for each in (found.label, rows.logits.argmax(1))
    )
    encoder, model = (
        max((each / max(by_encoder, by_model)) ** _TRUST_POWER, _LEAST_TRUST) for each in (by_encoder, by_model)
    )
    trust = Signals(distance=encoder, angle=encoder, doubt=model, neighbour=1, own_neighbour=model, like_unknowns=1)
    return rows.logits.new_tensor(_WEIGHTS) * rows.logits.new_tensor(trust)


def _learned_weights(usual: Tensor, familiar: Tensor, unknown: Tensor) -> Tensor:
    """Refit the weights to tell these standardised signals apart, with the usual ones as the prior."""
    signals = torch.cat([familiar, unknown]).cpu()
    is_unknown = torch.arange(len(signals)) >= len(familiar)
    counted = min(len(familiar), len(unknown), 100)
    shares = torch.where(is_unknown, counted / len(unknown), counted / len(familiar))
    start = usual.cpu() * 1.5 / upper_deviation(familiar @ usual).cpu().clamp(min=1e-2)
    prior = torch.cat([torch.zeros(1), start]), (10.0, *[_UNKNOWN_PRIOR] * len(start))
    return fit_glm(with_offset(*signals.T), is_unknown, shares, prior)[1:].clamp(min=0).to(usual)


def _fit_right(odds: Tensor, found: Likeness, right: Tensor) -> Tensor:
    """Fit the offset, the slope on the model's log-odds and the weight of agreement in the log-odds of being right.

    Without clear evidence that agreement helps, they leave the model's confidence as it is.
    """
    unchanged = odds.new_tensor([0, 1, 0])
    odds, agreement, right = (each[found.judged].cpu() for each in (odds, found.agreement, right))
    if len(odds) < _FEWEST_ROWS or not agreement.std() > 0:
        return unchanged
    design = with_offset(odds.clamp(-_SUREST, _SUREST), agreement / agreement.std())
    prior = (0.0, 1.0, 0.0), (2.0, 0.5, 2.0)
    line = fit_glm(design, right, torch.ones(len(right)), prior)
    chances = (design @ line).sigmoid()
    information = design.T @ (design * (chances * (1 - chances))[:, None]) + torch.tensor(prior[1]).pow(-2).diag()
    if not line[2] > _EVIDENCE * information.inverse()[2, 2].sqrt():
        return unchanged
    return torch.stack([line[0], line[1].clamp(min=0.05), line[2] / agreement.std()]).to(unchanged)


def _right_odds(line: Tensor, odds: Tensor, found: Likeness) -> Tensor:
    """An answer whose class has no centre keeps the model's confidence. The held-out images may just lack it."""
    return torch.where(found.judged, line[0] + line[1] * odds + line[2] * found.agreement, odds)


def _slack(odds: Tensor, right_odds: Tensor, novelty: Tensor, right: Tensor) -> Tensor:
    """How much is taken off the novelty before it joins the score.

    Novelty demotes some right answers about unusual images. The slack is the least at which the score still keeps most
    of what agreement gained over the model's own confidence in telling right answers from wrong.
    """

    def auroc(score: Tensor) -> float:
        return float((score[right][:, None] > score[~right]).float().mean())

    plain, corrected = auroc(odds), auroc(right_odds)
    least = plain + _KEPT_GAIN * max(corrected - plain, 0) - 0.002
    fitting = (slack for slack in _SLACKS if not auroc(right_and_familiar(right_odds, novelty - slack)) < least)
    return odds.new_tensor(next(fitting, _SLACKS[-1]))


def _summary(rows: LabelledPredictions, parts: dict[str, Any], uses_agreement: bool) -> str:
    source = f"{len(rows):,} held-out"
    source += f" and {len(rows.training_embeddings.labels):,} training" if rows.training_embeddings else ""
    source += " images" + (f", and {len(rows.unknowns):,} unknowns" if rows.unknowns else "")
    if uses_agreement:
        return f"agreement and novelty, from {source}"
    why = "agreement showed no gain" if "centres" in parts else f"no two classes have {FEWEST_OF_A_CLASS} images"
    return f"novelty alone, from {source} ({why})"
