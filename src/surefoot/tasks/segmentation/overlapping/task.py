"""Segmentation into overlapping regions: each pixel that is not void is one outcome for each region."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional

from surefoot.core.devices import to_device
from surefoot.core.estimator import Estimator
from surefoot.core.images import Batch
from surefoot.core.metric import Metric, Outcomes
from surefoot.core.odds import log_odds_of_pair
from surefoot.core.pipeline import Raw
from surefoot.core.predictions import AnswerSample, LabelledPredictions, Predictions
from surefoot.core.task import Evidence, Scope
from surefoot.predictors.mixture import mix, with_absent_class
from surefoot.tasks.deciders import Decider
from surefoot.tasks.segmentation.metrics.overlap import agreement
from surefoot.tasks.segmentation.metrics.sampling import drawn_places, interpolated_at, joined_draws
from surefoot.tasks.segmentation.models.loss import dice_loss, on_one_grid
from surefoot.tasks.segmentation.overlapping.counting import region_outcomes
from surefoot.tasks.segmentation.overlapping.pairs import class_logits, of_region, true_classes
from surefoot.tasks.segmentation.overlapping.quality import RegionQuality
from surefoot.tasks.segmentation.overlapping.stages import RegionDecider, for_regions
from surefoot.tasks.segmentation.pixels import VOID, Maps, resized
from surefoot.tasks.segmentation.regions import binary_mask, painted
from surefoot.tasks.segmentation.report.maps import folder_names, maps_of
from surefoot.tasks.segmentation.task import Segmentation


@dataclass(frozen=True)
class RegionSegmentation(Segmentation):
    """A pixel may lie in any number of regions. `pairs.py` says what an answer is, and what the predictions hold.

    The first of the classes is the background, and the others are the regions.

    Attributes:
        class_order: The value that each region is painted with in a label map. Without it, no label map is made.
    """

    class_order: tuple[int, ...] = ()
    takes_heads = False

    @property
    def regions(self) -> tuple[str, ...]:
        return self.classes[1:]

    def loss(self, raw: Raw, batch: Batch) -> Tensor:
        bits, log_odds = on_one_grid(batch, raw)
        labelled = (bits != VOID)[:, None]
        truth = self._inside(bits) & labelled
        losses = functional.binary_cross_entropy_with_logits(log_odds, truth.float(), reduction="none")
        loss = (losses * labelled).sum() / (labelled.sum().clamp(min=1) * len(self.regions))
        return loss + self.dice_loss * dice_loss(log_odds.sigmoid() * labelled, truth) if self.dice_loss else loss

    def _inside(self, bits: Tensor) -> Tensor:
        """Turn (N, *spatial) masks of regions into (N, regions, *spatial) booleans."""
        return torch.stack([binary_mask(bits, number) == 1 for number in range(len(self.regions))], 1)

    def mixed(self, passes: Iterable[Tensor], batch: Batch) -> Predictions:
        """Average each region's probability, as that of the second of two classes."""
        pairs = (with_absent_class(one) for chunk in passes for one in chunk.split(1))
        output = mix(pairs, information=bool(self.maps), votes=batch.targets is not None)
        extras = output.extras and {
            "agreement": agreement(
                batch.targets, self.foreground[1:], output.extras["votes"][:, 1], output.extras["passes"]
            )
        }
        return replace(output, logits=log_odds_of_pair(output.logits).contiguous(), extras=extras)

    def adapted(self, estimator: Estimator) -> Estimator:
        return for_regions(estimator)

    def calibration_rows(
        self, output: Predictions, batch: Batch, max_seed: Tensor | None = None
    ) -> LabelledPredictions:
        """Return a row for each labelled pixel, with all its regions."""
        rows = super().calibration_rows(output, batch, max_seed)
        return replace(rows, multi_hot=self._inside(rows.labels))

    def outcomes(self, output: Predictions, batch: Batch) -> Iterable[Outcomes]:
        return region_outcomes(output, batch, self.foreground)

    def metric_types(self, scope: Scope) -> Sequence[type[Metric]]:
        """Leave out the class-wise ECE, which the answers about the other regions would dilute."""
        return [each for each in super().metric_types(scope) if "classwise_ece" not in each.metrics]

    @property
    def decider(self) -> Decider:
        return RegionDecider()

    @property
    def image_quality(self) -> RegionQuality:
        return RegionQuality(self.foreground)

    def sample_answers(self, output: Predictions, batch: Batch, most: int) -> AnswerSample:
        return self._drawn(output, batch, most, None)

    def sample_positives(self, output: Predictions, batch: Batch, most: int, classes: Tensor) -> AnswerSample:
        return self._drawn(output, batch, most, classes)

    def _drawn(self, output: Predictions, batch: Batch, most: int, classes: Tensor | None) -> AnswerSample:
        """Draw `most` of each image's answers with replacement, only from the marked true `classes` if given."""
        count, device = len(self.regions), output.logits.device
        novelty = None if output.novelty is None else output.novelty[:, None]
        maps = {"logits": output.logits, "score": output.score, "novelty": novelty}
        pieces = []
        for index in range(len(batch)):
            size = output.logits.shape[2:] if batch.targets is None else batch.targets[index].shape
            truth = (
                None if batch.targets is None else true_classes(to_device(batch.targets[index], device), count)[None]
            )
            drawn = drawn_places(batch.seeds[index, None], most, count * size.numel(), truth, classes)
            region, pixels = drawn["places"] // size.numel(), drawn["places"] % size.numel()
            for name, values in maps.items():
                if values is not None:
                    own = interpolated_at(values[index, None], size, pixels).expand(-1, -1, count)
                    drawn[name] = own.gather(2, region[..., None])[..., 0]
            pieces.append(drawn | {"region": region})
        rows = joined_draws(pieces)
        logits = class_logits(rows["logits"], rows["region"], count)
        flat = Predictions(logits, score=rows.get("score"), novelty=rows.get("novelty"))
        return AnswerSample(flat, rows.get("truth"), rows["images"], rows["among"] / most, draws=most)

    def false_alarms(self, sample: AnswerSample, raised: Tensor, classes: Tensor, images: int) -> tuple[Tensor, Tensor]:
        """Count only the answers about these regions, since no other could be a false alarm of theirs."""
        assert sample.truth is not None
        outside = classes[1:][sample.output.logits[:, 1:].argmax(1)] & ~classes[sample.truth]
        return sample.by_image(raised & outside, images), sample.by_image(outside, images)

    def notes(self, evidence: Evidence) -> Sequence[str]:
        return [
            f"The {len(self.regions)} regions may overlap, so each pixel gives one answer for each of them: inside or "
            "outside. Figures over all pixels pool those answers, and “background” stands for outside."
        ]

    def written_maps(self, output: Predictions, size: Sequence[int]) -> Maps:
        """Return each region's own maps, and the label map if the regions' class order is known."""
        found: Maps = {}
        for number, name in enumerate(folder_names(self.regions)):
            information = None if output.mutual_information is None else output.mutual_information[:, number]
            own = maps_of(replace(of_region(output, number), mutual_information=information), size, with_entropy=True)
            found |= {f"{kind}-{name}": values for kind, values in own.items()}
        inside = [values.bool() for kind, values in found.items() if kind.startswith("prediction-")]
        return found | {"prediction": painted(inside, self.class_order)} if self.class_order else found

    def pictured(self, output: Predictions, size: Sequence[int], mask: Tensor | None) -> tuple[Tensor | None, Maps]:
        """Draw the smaller regions on top of the larger ones, and each pixel's least sure answer."""
        log_odds = resized(output.logits[:1], size).cpu()
        predicted, truth = log_odds[0] > 0, None if mask is None else self._inside(mask[None])[0]
        areas = sum(each.flatten(1).sum(1) for each in (predicted, truth) if each is not None)
        order = torch.as_tensor(areas).argsort(descending=True, stable=True)
        classes = (order + 1).tolist()
        confidence = log_odds[0].abs().amin(0).sigmoid()
        maps = {"prediction": painted(predicted[order].unbind(), classes), "confidence": confidence}
        if mask is None or truth is None:
            return None, maps
        return painted(truth[order].unbind(), classes).masked_fill(mask == VOID, VOID), maps
