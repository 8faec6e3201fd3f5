"""A segmenter's tables and pictures."""

import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from surefoot.core.errors import InputError
from surefoot.core.exhibits import Gallery, Picture, Table, cell
from surefoot.core.task import Evidence
from surefoot.metrics.by_image import KeptAnswers
from surefoot.metrics.per_class import PerClass
from surefoot.tasks.pictures import FOOLED_TITLE
from surefoot.tasks.segmentation.metrics.tallies import Cases
from surefoot.tasks.segmentation.pixels import VOID
from surefoot.tasks.segmentation.report.drawing import case_picture, risk_picture
from surefoot.tasks.segmentation.report.maps import maps_of

_WORST, _TYPICAL = 4, 3
_SCORE = (
    "The quality score needs no truth. It is the Dice between pairs of members or passes; for a single pass, the Dice "
    "that its own probabilities expect."
)


def class_table(evidence: Evidence, classes: Sequence[str]) -> Table:
    details = evidence.evaluation.details
    if "cases" not in details:
        raise InputError(f"{evidence.images.name}: no test image has a labelled pixel. Give more images.")
    figures = dict(zip(PerClass.columns, details["per_class"].T, strict=True))
    figures |= {"dice": details["dice"], **dict(zip(("iou", "iou_low", "iou_high"), details["iou"].T, strict=True))}
    columns = ("iou", "iou_low", "iou_high", "dice", "recall", "precision", "confidence", "ece")
    rows = [
        (name, int(figures["support"][number]), *(cell(figures[column][number]) for column in columns))
        for number, name in enumerate(classes)
        if not figures["iou"][number].isnan()
    ]
    explanation = (
        f"For {evidence.method}, lowest IoU first, with its 95% interval. Dice is the mean over cases. Precision, "
        "confidence and ECE are over the pixels that are predicted as the class."
    )
    ordered = tuple(sorted(rows, key=lambda row: row[2] or 0))
    return Table("per_class", "Class by class", explanation, ("class", "pixels", *columns), ordered)


def case_table(evidence: Evidence) -> Table:
    columns, rows = ("quality", "dice", "accuracy", "ece", "foreground_ece"), []
    for each in (evidence, *evidence.others):
        cases = _cases(each)
        for row in cases["quality"].argsort(stable=True).tolist():
            case = evidence.images.ids[int(cases["position"][row])]
            pixels = int(cases["pixels"][row])
            rows.append((each.method, case, *(cell(cases[column][row]) for column in columns), pixels))
    explanation = f"For each method, the cases that a person should check come first. {_SCORE}"
    return Table("cases", "Case by case", explanation, ("method", "case", *columns, "pixels"), tuple(rows))


def risk_gallery(evidence: Evidence) -> Gallery:
    def running_mean(cases: dict[str, Tensor], by: str) -> Tensor:
        dice = cases["dice"].nan_to_num(1)
        order = cases[by].nan_to_num(1).argsort(descending=True, stable=True)
        return dice[order].cumsum(0) / torch.arange(1, len(dice) + 1)

    others = [each for each in evidence.others if "+" not in each.method or each.method == evidence.recommended]
    risks = {each.method: running_mean(_cases(each), "quality") for each in (evidence, *others)}
    first = risks[evidence.method]
    half = (len(first) - 1) // 2
    caption = (
        f"With {evidence.method}, handing the {len(first) - half - 1:,} cases with the lowest scores to a person takes "
        f"the mean Dice of the rest from {first[-1]:.3f} to {first[half]:.3f}."
    )
    risks[f"{evidence.method}, sorted by true Dice"] = running_mean(_cases(evidence), "dice")
    pictures = (risk_picture(risks, caption),) if len(first) > 1 else ()
    explanation = f"{_SCORE} Where it works, the curve falls from left to right."
    return Gallery("Which images should a person check?", explanation, pictures, wide=True)


def case_galleries(evidence: Evidence, classes: Sequence[str], background: int | None) -> list[Gallery]:
    cases = _cases(evidence)
    by_accuracy = cases["accuracy"].argsort(stable=True)
    order = by_accuracy[cases["dice"].nan_to_num(1)[by_accuracy].argsort(stable=True)].tolist()
    worst = order[: min(_WORST, (len(order) + 1) // 2)]
    middle = max(len(worst), (len(order) - _TYPICAL) // 2)

    def pictures(rows: list[int]) -> Iterator[Picture]:
        positions = cases["position"][rows].long().tolist()
        for row, position, (batch, run) in zip(rows, positions, evidence.replay(positions), strict=True):
            truth = batch.targets[0].cpu()
            image = None if batch.images is None else batch.images[0]
            maps, name = maps_of(run(), truth.shape), evidence.images.ids[position]
            if truth.dim() == 3:
                z = int(((maps["prediction"] != truth) & (truth != VOID)).sum((1, 2)).argmax())
                truth = truth[z]
                maps = {kind: each[z] for kind, each in maps.items()}
                name = f"{name}, slice {z}"
                image = None if image is None else image[:, z]
            dice, ece, quality = (float(cases[column][row]) for column in ("dice", "ece", "quality"))
            overlap = "no foreground" if math.isnan(dice) else f"Dice {dice:.3f}"
            caption = f"{name}: {overlap}, ECE {ece:.1%}, quality score {quality:.3f}"
            yield case_picture(image, truth, maps, classes, background, caption)

    how = (
        "Uncertainty runs from black, for certain, to pale yellow, for a confidence of 50% or less; errors where it is "
        "dark are the dangerous ones. A volume shows the slice with the most errors."
    )
    typical = tuple(pictures(order[middle : middle + _TYPICAL]))
    return [
        Gallery("The worst cases", f"Where {evidence.method} has the lowest Dice. {how}", tuple(pictures(worst)), True),
        Gallery("Typical cases", "Those around the median Dice.", typical, wide=True),
    ]


def fooled_gallery(evidence: Evidence, classes: Sequence[str], background: int | None) -> Gallery:
    answered, count = KeptAnswers.of(evidence.evaluation), len(evidence.images)
    behind = VOID if background is None else background
    in_front = answered.predicted != behind
    accepted, found = (answered.share(among, count) for among in (answered.accepted, answered.accepted & in_front))
    positions = sorted(range(count), key=lambda at: (-found[at].item(), -accepted[at].item()))[:_WORST]
    pictures = []
    for position, (batch, run) in zip(positions, evidence.replay(positions), strict=True):
        assert batch.images is not None
        image, name = batch.images[0], evidence.images.ids[position]
        maps = maps_of(run(), image.shape[1:])
        if image.dim() == 4:
            z = int((maps["prediction"] != behind).sum((1, 2)).argmax())
            image = image[:, z]
            maps = {kind: each[z] for kind, each in maps.items()}
            name = f"{name}, slice {z}"
        caption = f"{name}: about {accepted[position]:.0%} of the pixels pass, {found[position]:.0%} as foreground"
        pictures.append(case_picture(image, None, maps, classes, background, caption))
    explanation = (
        f"Those in which {evidence.method} finds the most foreground that passes the threshold. Uncertainty runs from "
        "black, for certain, to pale yellow; on an unknown image it should be bright."
    )
    return Gallery(FOOLED_TITLE, explanation, tuple(pictures), wide=True)


def _cases(evidence: Evidence) -> dict[str, Tensor]:
    return dict(zip(Cases.columns, evidence.evaluation.details["cases"].T, strict=True))
