"""The chance that a detector has a whole image right: within so many misses, and so many false boxes.

Two Poisson regressions give the expected counts. False boxes follow from the doubt in the boxes that are shown. Misses
follow from the boxes that were too weak to show, and from how crowded the image is. Errors come in clusters, so the
chance that both counts are within the tolerance is calibrated once more. An image with no box has a curve of its own.
"""

from dataclasses import dataclass
from types import MappingProxyType

import torch
from torch import Tensor

from surefoot.calibration.regression import fit_glm, fit_presence, presence, with_offset
from surefoot.core.image_quality import ImageQuality, Tensors, Tolerances
from surefoot.core.images import Batch
from surefoot.core.odds import log_odds_of_pair
from surefoot.core.predictions import Predictions
from surefoot.tasks.detection.metrics.matched import MatchedBoxes, with_slack
from surefoot.tasks.detection.metrics.matching import HIT

WEAKEST = 0.05  # the least raw score of a box that hints at a miss
_LITTLE = 0.05  # of a box; it keeps logarithms finite
# The means of the coefficients, and their standard deviations.
_FALSE_PRIOR, _MISS_PRIOR = ((0.0, 1.0), (1.0, 0.5)), ((-1.0, 0.5, 0.5), (2.0, 0.5, 0.5))
_CHANCE_PRIOR = (0.0, 1.0), (1.0, 0.25)


@dataclass(frozen=True)
class BoxQuality(ImageQuality):
    """An image's quality is 1 if it is right and 0 if not, so its expected quality is the chance that it is right.

    Attributes:
        threshold: The raw score from which a box is shown.
        is_saved: The boxes come from files, which may have been cut off at the threshold.
    """

    threshold: float
    is_saved: bool

    tolerances = MappingProxyType({"allow_misses": 0, "allow_false_boxes": 0})
    expected_name = "chance of being right"

    def summary(self, output: Predictions, image_of_box: Tensor, images: int) -> Tensor:
        """Return (images, 3): the expected hits and false boxes among those shown, and the sum of the weak scores.

        It is plain torch on any number of rows, of which those with a negative raw score count for nothing.
        """
        raw, right = output.extras["raw"], log_odds_of_pair(output.logits).sigmoid()
        shown = raw >= with_slack(self.threshold)
        columns = torch.stack([right * shown, (1 - right) * shown, raw * (~shown & (raw >= WEAKEST))], 1)
        return columns.new_zeros(images, 3).scatter_add(0, image_of_box[:, None].expand_as(columns), columns)

    def summarise(self, output: Predictions, batch: Batch) -> tuple[Tensor, Tensor | None]:
        """The truth is (images, 3): the misses, the false boxes and the hits."""
        matched: MatchedBoxes = output.extras["boxes"]
        summary = self.summary(output, matched.images, len(batch))
        if batch.targets is None:
            return summary, None
        rows = matched.counted(self.threshold)
        images, is_hit = matched.images[rows], matched.status[rows] == HIT
        kinds = matched.object_images[matched.missed(self.threshold)], images[~is_hit], images[is_hit]
        return summary, torch.stack([each.bincount(minlength=len(batch)) for each in kinds], 1).float()

    def fit(self, summary: Tensor, truth: Tensor, tensors: Tensors) -> dict[str, Tensor]:
        # Unless the user asked about whole images, a guard must not come to need weaker boxes than those that it shows.
        fitted = {"uses_weak_boxes": torch.tensor(float("by_image" in tensors or not self.is_saved))}
        fitted |= {f"{name}_factorials": torch.arange(1, float(tensors[name]) + 2).lgamma() for name in self.tolerances}
        (hits, false, weak), has_boxes = _features(summary, fitted), _has_boxes(summary)
        misses, false_boxes, found = truth.unbind(1)
        fitted["miss_line"] = fit_glm(with_offset(hits, weak), misses, has_boxes, _MISS_PRIOR, "log")
        fitted["false_line"] = fit_glm(with_offset(false), false_boxes, has_boxes, _FALSE_PRIOR, "log")
        right, _ = self.real(truth, tensors)
        fitted["chance_line"] = fit_glm(with_offset(_log_odds_within(summary, fitted)), right, has_boxes, _CHANCE_PRIOR)
        too_many_to_miss = misses + found > tensors["allow_misses"]
        return fitted | {"presence": fit_presence(weak[:, None], too_many_to_miss[:, None], ~has_boxes[:, None])}

    def expected(self, summary: Tensor, tensors: Tensors) -> Tensor:
        with_boxes = (with_offset(_log_odds_within(summary, tensors)) @ tensors["chance_line"]).sigmoid()
        _, _, weak = _features(summary, tensors)
        return torch.where(_has_boxes(summary), with_boxes, 1 - presence(weak[:, None], tensors["presence"])[:, 0])

    def real(self, truth: Tensor, tensors: Tensors) -> tuple[Tensor, Tensor]:
        wrong = (truth[:, 0] > tensors["allow_misses"]) | (truth[:, 1] > tensors["allow_false_boxes"])
        return (~wrong).float(), wrong

    def usual_threshold(self, tolerances: Tolerances, has_promise: bool) -> float:
        return 0.5 if has_promise else 0.8

    def wrong_in_words(self, tolerances: Tolerances) -> str:
        def over(most: float, one: str, several: str) -> str:
            return f"more than {most:g} {one if most == 1 else several}" if most else f"a {one}"

        misses = over(tolerances["allow_misses"], "missed object", "missed objects")
        return f"have {misses} or {over(tolerances['allow_false_boxes'], 'false box', 'false boxes')}"


def _has_boxes(summary: Tensor) -> Tensor:
    return summary[:, 0] + summary[:, 1] > 0.5


def _features(summary: Tensor, tensors: Tensors) -> tuple[Tensor, Tensor, Tensor]:
    """Return the logarithms of the summary's columns. That of the weak boxes is 0 for a guard that ignores them."""
    hits, false, weak = (summary + _LITTLE).log().unbind(1)
    return hits, false, weak * tensors["uses_weak_boxes"]


def _log_odds_within(summary: Tensor, tensors: Tensors) -> Tensor:
    """Return the log-odds that both counts are within their tolerance, if they are independent Poisson counts."""
    hits, false, weak = _features(summary, tensors)
    few_misses = _log_poisson_cdf(with_offset(hits, weak) @ tensors["miss_line"], tensors["allow_misses_factorials"])
    few_false = _log_poisson_cdf(with_offset(false) @ tensors["false_line"], tensors["allow_false_boxes_factorials"])
    log_chance = (few_misses + few_false).clamp(-60.0, -1e-4)
    return log_chance - (1 - log_chance.exp()).log()


def _log_poisson_cdf(log_mean: Tensor, log_factorials: Tensor) -> Tensor:
    """Return the log of the chance of any count whose log-factorial is given. Those are the counts from 0 on."""
    counts = torch.arange(len(log_factorials), device=log_mean.device)
    return (counts * log_mean[:, None] - log_factorials).logsumexp(1) - log_mean.exp()
