"""Whether new images still look like those that the guard was calibrated on, and how well it will do on them."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from surefoot.core.columns import join_on_host
from surefoot.core.predictions import Predictions
from surefoot.guard.class_mix import ClassMix, ClassShare, answer_sums
from surefoot.tasks.answers import Answers
from surefoot.tasks.postprocessor import Postprocessor

FEWEST_IMAGES = 10
_FEWEST_FOR_PASS_MARK = 50  # images; of fewer, all may reach the pass mark by luck
_LEVEL = 0.01  # of a false alarm, for all signals together
# A small gap is no sign of drift: the baseline holds only some quantiles, of a fit that each image was left out of.
_ALLOWANCE = 0.05
_QUANTILES = 1000
_MIX_MOVED = "the mix of classes has moved"
# A classifier's saved confidences above this count as equal, since they differ by how a file was rounded.
SUREST_SAVED = 0.995
FITTED_ON = "fitted on"  # among the signals, though it is no sign of drift


def signals_of(
    postprocessor: Postprocessor[Any], uncalibrated: Predictions, output: Predictions, images: int
) -> dict[str, Tensor]:
    """A few numbers for each image, whose distribution shows drift.

    Confidence is taken before calibration: each fold's calibrator differs a little, which would read as drift.
    """
    signals = postprocessor.signals(replace(uncalibrated, novelty=output.novelty), images)
    signals |= {} if output.fitted_on is None else {FITTED_ON: output.fitted_on}
    return {name: values.float() for name, values in signals.items()}


def baseline_of(signals: Mapping[str, Tensor], groups: int, weights: Tensor | None = None) -> dict[str, Tensor]:
    """Each signal's quantiles, and the number of independent images behind them.

    `weights` sum to 1 over the images. They give the images another mix of classes than their own.
    """
    if weights is not None:
        groups = max(1, round(groups / len(weights) / float(weights.square().sum())))
        drawn = torch.searchsorted(weights.cumsum(0), (torch.arange(4 * len(weights)) + 0.5) / (4 * len(weights)))
        signals = {name: values[drawn] for name, values in signals.items()}
    baseline = {"groups": torch.tensor(groups)}
    for name, values in signals.items():
        if name == FITTED_ON:
            continue
        kept = min(len(values), _QUANTILES)
        baseline[name] = values.sort().values[(torch.arange(kept) * 2 + 1) * len(values) // (2 * kept)]
    return baseline


@dataclass(frozen=True)
class Survey:
    """What a guard can tell about a set of images without their labels. `Guard.survey` returns it.

    Attributes:
        images: How many images were answered. Unreadable ones are left out.
        quality: What `estimate` is an estimate of, such as "accuracy", or "precision" for a detector.
        estimate: That figure, from 0 to 1, judged by the calibrated confidences. None if there are no answers.
        drifted: Whether the images differ measurably from the calibration images. None for fewer than 10 images.
        changes: What has moved, such as "confidence is lower". Empty if nothing has.
        fitted_on: How many of the images are recognised as the guard's own calibration images.
        class_mix: For a classifier, each class's estimated share of the images. An entry has the attributes `name`,
            `estimate`, `low`, `high`, `expected`, `moved` and `precision`, which is how many of the answers that name
            the class are right at that mix. It is empty for fewer than 10 images, and for more than 100 classes.
        positive: The name of the guard's positive class, if it has one.

    Example:
        >>> survey = Survey(images=200, quality="accuracy", estimate=0.912, drifted=False)
        >>> print(survey)
        Estimated accuracy: 91.2%. No drift from the calibration data was found.
    """

    images: int
    quality: str
    estimate: float | None
    drifted: bool | None
    changes: tuple[str, ...] = ()
    fitted_on: int = 0
    class_mix: tuple[ClassShare, ...] = ()
    positive: str = ""

    def __str__(self) -> str:
        estimate = "" if self.estimate is None else f"Estimated {self.quality}: {self.estimate:.1%}. "
        if self.fitted_on:
            estimate = (
                f"{self.fitted_on:,} of these {self.images:,} images are the guard's own calibration images, so they "
                f"are no test of it. None of them was taken for its own neighbour. {estimate}"
            )
        if self.drifted is None:
            return f"{estimate}Drift cannot be judged on fewer than {FEWEST_IMAGES} images."
        if not self.drifted:
            share = "".join(f"{each}. " for each in self.class_mix if each.name == self.positive)
            return f"{estimate}{share}No drift from the calibration data was found."
        others = [each for each in self.changes if each != _MIX_MOVED]
        drift = (
            f"The images have drifted from the calibration data: {', and '.join(others)}. "
            "A promise covers them only if it names such images, and the estimate may be too high."
        )
        if _MIX_MOVED not in self.changes:
            return estimate + drift
        doubt = f" {drift} Images that look different can also seem to be another mix." if others else ""
        return f"{estimate}{self._moved_mix()}{doubt}"

    def _moved_mix(self) -> str:
        """Describe the positive class if it has moved, and otherwise the class that has moved most."""
        moved = (each for each in self.class_mix if each.moved)
        share = max(moved, key=lambda each: (each.name == self.positive, abs(each.estimate - each.expected)))
        said = (
            f"The mix of classes has moved: {share}, where the guard expects {share.expected:.1%}. "
            "Its confidences, and any promise on the error, hold only at the mix that it expects."
        )
        if share.precision is not None and 0 < share.estimate < share.expected:
            said += f" At this one, about {share.precision:.0%} of its “{share.name}” answers are right."
        if share.name == self.positive and share.low > 0 and share.high < 1:
            said += f" If that lasts, repeat the run with --prevalence {share.estimate:.2g}."
        elif share.name == self.positive:
            said += " If that lasts, repeat the run with --prevalence."
        return said


def survey(
    answers: Iterable[Answers],
    baseline: Mapping[str, Tensor],
    quality: str,
    correctness: Callable[[Tensor], Tensor],
    positive: str = "",
) -> Survey:
    """Estimate the answers' quality, and test them for drift.

    The estimate is their mean `correctness`. That is coarse for a few images, which get their mean confidence.
    `positive` is the name of the guard's positive class, if it has one.
    """
    signals, images, total, correct, count = [], 0, 0.0, 0.0, 0
    mix, sums, classes = ClassMix.of(baseline), torch.zeros(()), tuple[str, ...]()
    for part in answers:
        if mix:
            sums, classes = sums + answer_sums(part.label, part.confidence, len(part.classes)), part.classes
        signals.append(part.signals)
        images += len(part)
        for confidence in part.surveyed:
            total, count = total + float(confidence.sum()), count + confidence.numel()
            correct += float(correctness(confidence).sum())
    estimate = (total if images < _FEWEST_FOR_PASS_MARK else correct) / count if count else None
    fitted_on = sum(int(each[FITTED_ON].sum()) for each in signals if FITTED_ON in each)
    if images < FEWEST_IMAGES:
        return Survey(images, quality, estimate, None, fitted_on=fitted_on)
    shares = mix.estimate(sums, images, classes) if mix else ()
    found = changes(gaps(join_on_host(signals), baseline), shares)
    return Survey(images, quality, estimate, bool(found), found, fitted_on, shares, positive)


def names(baseline: Mapping[str, Tensor]) -> list[str]:
    """List the signals of a baseline, in alphabetical order."""
    return sorted(name for name in baseline if name != "groups" and "/" not in name)


def gaps(signals: Mapping[str, Tensor], baseline: Mapping[str, Tensor], level: float = _LEVEL) -> dict[str, float]:
    """A two-sample Kolmogorov-Smirnov test of each signal, with Bonferroni's correction.

    Each result is a share of the gap that counts as drift. It is positive where the signal is lower than it was.
    A `level` under the usual one matters only where the allowance does not cover it already. A signal is NaN
    for an image whose value cannot be compared.
    """
    signals = {name: known for name, each in signals.items() if len(known := each[~each.isnan()]) >= FEWEST_IMAGES}
    shared, found = sorted(signals.keys() & baseline.keys()), {}
    for name in shared:
        sizes = 1 / len(signals[name]) + 1 / int(baseline["groups"])
        usual, asked = (math.sqrt(math.log(2 * len(shared) / each) / 2 * sizes) for each in (_LEVEL, level))
        values = signals[name]
        if name == "confidence":  # its baseline may end at `SUREST_SAVED`
            values = values.clamp(max=float(baseline[name].max()))
        found[name] = gap(values, baseline[name]) / max(usual + _ALLOWANCE, asked)
    if "novelty" in found:  # the images that the gate learned from are less novel than any others, and no drift
        found["novelty"] = min(found["novelty"], 0)
    return found


def changes(found: Mapping[str, float], shares: Iterable[ClassShare] = ()) -> tuple[str, ...]:
    """Say in words which signals have drifted by their `gaps`, and whether any of the classes' `shares` has moved."""
    drifted = tuple(f"{name} is {'lower' if gap > 0 else 'higher'}" for name, gap in found.items() if abs(gap) > 1)
    return drifted + (_MIX_MOVED,) * any(each.moved for each in shares)


def gap(values: Tensor, reference: Tensor) -> float:
    """The widest between the two cumulative distributions; positive where the values are the lower."""
    points = torch.cat([values, reference])
    own, theirs = (
        torch.searchsorted(each.sort().values, points, right=True) / len(each) for each in (values, reference)
    )
    return float((own - theirs)[(own - theirs).abs().argmax()])
