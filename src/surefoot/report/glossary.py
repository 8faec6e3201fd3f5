"""How each metric is named, explained and printed."""

import math
from dataclasses import dataclass, replace
from typing import Literal

from surefoot.core.metric import Estimate

UNDEFINED = "–"


@dataclass(frozen=True)
class Metric:
    name: str
    phrase: str  # as it stands inside a sentence
    better: Literal["higher", "lower", ""] = ""
    form: Literal["percent", "decimal", "fine", "count"] = "decimal"
    meaning: str = ""

    @property
    def title(self) -> str:
        return self.phrase[0].upper() + self.phrase[1:] if self.meaning and self.phrase[:2].islower() else self.phrase

    def gain(self, change: float) -> float:
        """A change, signed so that more is better."""
        return -change if self.better == "lower" else change

    def show(self, value: float) -> str:
        return self._digits(value) + ("%" if self.form == "percent" and math.isfinite(value) else "")

    def interval(self, estimate: Estimate) -> str:
        """Empty where there is none."""
        return "" if math.isnan(estimate.low) else f"{self._digits(estimate.low)} to {self.show(estimate.high)}"

    def quote(self, estimate: Estimate) -> str:
        interval = self.interval(estimate)
        return self.show(estimate.value) + (f" ({interval})" if interval else "")

    def change(self, difference: Estimate) -> str:
        """The size of a difference whose interval lies on one side of 0, with digits enough to show that it does."""
        near, far = sorted((abs(difference.low), abs(difference.high)))
        finer = next((extra for extra in range(4) if float(self._digits(near, extra).replace(",", ""))), 4)
        size, low, high = (self._digits(number, finer) for number in (abs(difference.value), near, far))
        return f"{size}{' points' if self.form == 'percent' else ''} ({low} to {high})"

    def _digits(self, value: float, finer: int = 0) -> str:
        if math.isnan(value):
            return UNDEFINED
        scale, decimals = {"percent": (100, 1), "decimal": (1, 3), "fine": (1, 4), "count": (1, 0)}[self.form]
        return f"{value * scale:z,.{decimals + finer}f}".replace("-", "−").replace("inf", "∞")


# For figures that are no metric of their own.
SHARE, NUMBER = Metric("share", "share", form="percent"), Metric("number", "number")

_ROWS = (
    Metric("accuracy", "accuracy", "higher", "percent", "The share of answers that are right."),
    Metric("confidence", "confidence", "", "percent", "How sure the model is, on average. It should match accuracy."),
    Metric(
        "nll", "NLL", "lower", "decimal", "Negative log-likelihood: rewards being right, punishes confident errors."
    ),
    Metric("hit_nll", "hit NLL", "lower", "decimal", "The NLL of the confidence, as a forecast of right or wrong."),
    Metric("brier", "Brier score", "lower", "decimal", "The squared error of the probabilities, summed over classes."),
    Metric("brier_per_class", "Brier per class", "lower", "fine", "The Brier score divided by the number of classes."),
    Metric("ece", "ECE", "lower", "percent", "Expected calibration error: how far confidence is from accuracy."),
    Metric("adaptive_ece", "adaptive ECE", "lower", "percent", "ECE over bins that hold equal numbers of answers."),
    Metric("classwise_ece", "class-wise ECE", "lower", "fine", "The ECE of each class's probability, averaged."),
    Metric("mce", "MCE", "lower", "percent", "The widest gap between confidence and accuracy in any bin."),
    Metric("auroc", "AUROC", "higher", "decimal", "How often a right answer is surer than a wrong one; 0.5 is chance."),
    Metric("aupr", "AUPR", "higher", "decimal", "The average precision of picking right answers by confidence."),
    Metric("aurc", "AURC", "lower", "fine", "The error among accepted answers, averaged over all coverages."),
    Metric("augrc", "AUGRC", "lower", "fine", "Accepted errors as a share of all answers, averaged over coverages."),
    Metric(
        "ood_auroc", "OoD AUROC", "higher", "decimal", "How often a familiar input is surer than an unfamiliar one."
    ),
    Metric("ood_aupr_in", "AUPR in", "higher", "decimal", "The average precision of picking familiar inputs."),
    Metric("ood_aupr_out", "AUPR out", "higher", "decimal", "The average precision of picking unfamiliar inputs."),
    Metric("ood_fpr95", "FPR95", "lower", "percent", "Unfamiliar inputs accepted when 95% of familiar ones are."),
    Metric("wrong_ood_auroc", "wrong-OoD AUROC", "", "decimal", "How often a mistake is surer than an unknown."),
    Metric("ct", "CT", "higher", "count", "Certain and true: right answers that the threshold accepts."),
    Metric("cf", "CF", "lower", "count", "Certain and false: mistakes and unknowns that the threshold accepts."),
    Metric("ut", "UT", "lower", "count", "Uncertain and true: right answers that the threshold turns away."),
    Metric("uf", "UF", "", "count", "Uncertain and false: mistakes and unknowns that the threshold turns away."),
    Metric("flagged_right", "right, flagged", "lower", "percent", "The share of right answers marked uncertain."),
    Metric("flagged_wrong", "wrong, flagged", "higher", "percent", "The share of wrong answers marked uncertain."),
    Metric("flagged_ood", "unknown, flagged", "higher", "percent", "The share of unknowns marked uncertain."),
    Metric("rar", "RAR", "higher", "percent", "Remaining accuracy: the share of inputs accepted and right."),
    Metric("rer", "RER", "lower", "percent", "Remaining error: the share of inputs accepted and wrong."),
    Metric("rar_at_rer", "best RAR", "higher", "percent", "The highest RAR of any threshold whose RER is tolerated."),
    Metric("corridor", "corridor", "lower", "decimal", "The area between the pure and the mixed RAR-RER curves."),
    Metric("miou", "mIoU", "higher", "decimal", "Intersection over union with the truth, averaged over classes."),
    Metric("foreground_iou", "foreground IoU", "higher", "decimal", "IoU pooled over all classes but the background."),
    Metric("dice", "Dice", "higher", "decimal", "Overlap with the truth, averaged over cases and foreground classes."),
    Metric("foreground_ece", "foreground ECE", "lower", "percent", "ECE over what is predicted as foreground."),
    Metric("case_aurc", "case AURC", "lower", "decimal", "1 − Dice of the accepted cases, averaged over coverages."),
    Metric("map", "mAP", "higher", "decimal", "COCO's mean average precision, over IoU from 0.5 to 0.95."),
    Metric("map50", "mAP50", "higher", "decimal", "COCO's mean average precision at IoU 0.5."),
    Metric("map75", "mAP75", "higher", "decimal", "COCO's mean average precision at IoU 0.75."),
    Metric("map_voc07", "VOC07 mAP", "higher", "decimal", "VOC's 11-point mean average precision at IoU 0.5."),
    Metric("map_voc12", "VOC12 mAP", "higher", "decimal", "VOC's all-point mean average precision at IoU 0.5."),
    Metric("map75_voc07", "VOC07 mAP75", "higher", "decimal", "VOC's 11-point mean average precision at IoU 0.75."),
    Metric("tp", "hits", "higher", "count", "Detections that match an object at IoU 0.5 (true positives)."),
    Metric("fp", "false alarms", "lower", "count", "Detections that match no object (false positives)."),
    Metric("fn", "misses", "lower", "count", "Objects that no detection matches (false negatives)."),
    Metric("recall", "recall", "higher", "percent", "The share of objects that a detection matches."),
    Metric("tp_per_image", "hits an image", "higher", "decimal", "Hits, divided by the number of images."),
    Metric("fn_per_image", "misses an image", "lower", "decimal", "Misses, divided by the number of images."),
    Metric("fp_per_image", "false alarms an image", "lower", "decimal", "On unfamiliar images every detection is one."),
    Metric("laece", "LaECE", "lower", "percent", "How far a detection's score is from its IoU with the object."),
    Metric("lrp", "LRP", "lower", "decimal", "One error for loose fits, false alarms and misses together."),
    Metric("answered", "share answered", "higher", "percent", "Accepted by the guard; a person gets the rest."),
    Metric("unfamiliar", "share called unfamiliar", "", "percent", "Referred for being unlike the calibration data."),
    Metric("answered_error", "error when answering", "lower", "percent", "Wrong answers among the accepted ones."),
    Metric("images_answered", "images accepted", "higher", "percent", "Images whose whole mask the guard accepts."),
    Metric("answered_dice", "Dice when accepted", "higher", "decimal", "The mean Dice of the accepted images."),
    Metric("referred_dice", "Dice when referred", "", "decimal", "The mean Dice of the images that a person gets."),
    Metric("min_expected_dice", "least expected Dice", "", "decimal", "From which the guard accepts an image."),
    Metric("missed", "misses", "lower", "percent", "Neither given this label nor referred."),
    Metric("false_alarms", "false alarms", "lower", "percent", "Of all else, what is labelled or suspected so."),
    Metric("false_boxes", "false boxes an image", "lower", "decimal", "Boxes that are shown, and match no object."),
    Metric("estimated_accuracy", "estimated accuracy", "", "percent", "What `predict` would estimate without labels."),
    Metric("set_coverage", "set coverage", "", "percent", "How often the prediction set holds the true class."),
    Metric("set_size", "set size", "lower", "decimal", "The mean number of classes in a prediction set."),
)
# All that a score suffix can change on the test set.
BY_ORDER = (
    "auroc",
    "aupr",
    "aurc",
    "augrc",
    "flagged_right",
    "flagged_wrong",
    "ct",
    "cf",
    "ut",
    "uf",
    "rar",
    "rer",
    "rar_at_rer",
)
GLOSSARY = {row.name: row for row in _ROWS}


def metric(name: str) -> Metric:
    """A metric that the glossary lacks goes by its name. One such as `missed:cat` is of that class."""
    kind, _, subject = name.partition(":")
    if subject and kind in GLOSSARY:
        return replace(GLOSSARY[kind], name=name, phrase=f"{GLOSSARY[kind].phrase} of “{subject}”")
    return GLOSSARY.get(name) or Metric(name, name)


def in_order(names: set[str]) -> list[str]:
    """As in the glossary, then alphabetically."""
    return [name for name in GLOSSARY if name in names] + sorted(names - GLOSSARY.keys())
