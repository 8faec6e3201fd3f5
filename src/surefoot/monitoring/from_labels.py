"""Evidence from labelled images, or from saved outputs with their labels."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from surefoot.conformal.bounds import Array
from surefoot.core.columns import join_on_host
from surefoot.core.errors import InputError, some
from surefoot.core.images import ImageSet
from surefoot.data.fingerprints import fingerprints
from surefoot.data.loader import Loader
from surefoot.data.slicing import Slicing, has_column
from surefoot.data.splits import has_stated_groups, subset
from surefoot.engine.findings import CLEAN, Findings
from surefoot.engine.progress import Progress
from surefoot.engine.used_images import group_keys, used_images
from surefoot.guard import drift, selection
from surefoot.guard.guard import Guard
from surefoot.guard.info import GUARD
from surefoot.guard.outcomes import image_outcomes
from surefoot.monitoring.claims import Claim, came_in_groups, usually_answered
from surefoot.monitoring.evidence import (
    ACCEPTED,
    CONFIDENCE,
    LABEL,
    LABELLED,
    SOURCE,
    TIME,
    Evidence,
    Keys,
    Labels,
    Mask,
    Traffic,
    among,
    traffic_rows,
)

Columns = dict[str, Array]

_BY_CHANCE = 1e-6  # a sample that is less likely than this was chosen, and not drawn at random
_FEW_CLASSES = 0.6  # of the run's images; a sample of classes that make up more is not told from a new mix
_SAY_SO = "If they are a random sample of what the guard now sees, add --representative (representative=True)."


@dataclass(frozen=True)
class LabelledSet:
    """Runs a guard on a labelled set, and says what that shows about each claim.

    Attributes:
        guard: The guard.
        findings: Those of its run.
        claims: What is watched.
        representative: The user has said that the images are a random sample, however they look.
        queued: The images of the review queues that were checked before.
    """

    guard: Guard
    findings: Findings
    claims: Sequence[Claim]
    representative: bool
    queued: selection.Queued

    def evidence(self, images: ImageSet, time: float, counted: Keys, progress: Progress) -> Evidence:
        """Measure the images, apart from those whose keys are `counted` for every claim already."""
        self._refuse_own_set(images)
        self._refuse_without_groups(images)
        keys, source, signals = fingerprints(images).numpy(), Path(images.name).name, drift.names(self.guard.baseline)
        groups = keys if images.groups is None else group_keys(images).numpy()
        is_own, is_counted = (among(each, keys, groups) for each in (self._used, counted))
        from_queues = self.queued.why_chosen(keys)
        notes, is_new = self._left_out(images, is_own, is_counted & ~is_own), ~(is_own | is_counted)
        if not is_new.any():
            return Evidence(source, time, {}, Traffic(keys[:0], traffic_rows(0, signals, {}, {})), notes)
        images, keys, groups = subset(images, torch.from_numpy(is_new)), keys[is_new], groups[is_new]
        counts, columns, found, margins = self._measure(images, progress)
        if images.reading.get("blurs_novelty"):
            found.pop("novelty", None)
        usual = selection.usually_referred(lambda metric: self.findings.estimate(metric, GUARD))
        bias = from_queues or str(selection.find_cliff(margins, groups, usual) or "")
        known = {SOURCE: LABELLED, TIME: time, ACCEPTED: columns["accepted"]}
        known |= {LABEL: columns["label"], CONFIDENCE: columns["confidence"]} if "label" in columns else {}
        if drift.FITTED_ON in found and not len(self._used):  # the gate knows the images that it was fitted on
            counts[found[drift.FITTED_ON] > 0] = 0
        labels, doubts = {}, dict[str, None]()
        for claim, own in zip(self.claims, counts.transpose(1, 0, 2), strict=True):
            if claim.slice and not has_column(images, claim.slice.name):
                notes.append(f"{source} has no column '{claim.slice.name}', so it says nothing of those slices.")
            elif doubt := self._why_not_random(claim, images, columns["accepted"], bias):
                doubts[doubt] = None
            else:
                labels[claim.name] = self._labels(claim, images, keys, groups, own)
        if doubts and not any(each.name in labels for each in self.claims if each.level is not None):
            raise InputError(f"{images.name} was not counted. {' '.join(doubts)} {_SAY_SO}")
        notes += [f"{doubt} So they were counted only where that does not matter. {_SAY_SO}" for doubt in doubts]
        rows = traffic_rows(len(keys), signals, dict(known), found)
        traffic = Traffic(keys[:0], rows[:0]) if doubts or (bias and not self.representative) else Traffic(keys, rows)
        return Evidence(source, time, labels, traffic, notes)

    @property
    def _used(self) -> Keys:
        return used_images(self.findings).numpy()

    def _refuse_own_set(self, images: ImageSet) -> None:
        """A run of format 1 keeps no fingerprints, so its test set is known by its name and its size."""
        is_alike = self.findings.title.endswith(Path(images.name).name) and len(images) == self.findings.images["test"]
        if is_alike and not (len(self._used) or self.representative):
            raise InputError(
                f"{images.name} has the name and the size of the run's own test set, which cannot test the guard "
                "again. If these are new images, add --representative (representative=True)."
            )

    def _refuse_without_groups(self, images: ImageSet) -> None:
        if images.groups is None and len(images) > 1 and came_in_groups(self.findings) and not self.representative:
            raise InputError(
                f"The run's images came in groups, such as patients, and {images.name} names none. One hard group "
                "could then raise a false alarm. Name them as the run's data did. If these images do not depend on "
                "each other, add --representative (representative=True)."
            )

    def _left_out(self, images: ImageSet, is_own: Mask, is_counted: Mask) -> list[str]:
        group = ", or share a group with such images" if has_stated_groups(images) else ""
        reasons = {"were used by the guard's run": is_own, "have been checked before": is_counted}
        notes = [
            f"{int(found.sum()):,} of {len(images):,} images {reason}{group}, and were left out."
            for reason, found in reasons.items()
            if found.any()
        ]
        if not len(self._used):
            notes.append("A run of surefoot 0.2 does not record its images, so not all of them can be recognised.")
        return notes

    def _measure(self, images: ImageSet, progress: Progress) -> tuple[Array, Columns, Columns, Columns]:
        """Return the (N, claims, 3) counts, the columns of a log, the signals and the margins, in the set's order."""
        guard = self.guard
        loader = Loader(
            images, guard.preprocess, guard.manifest.seed, guard.device, guard.postprocessor.task.batch_size
        )
        promises, parts = list(dict.fromkeys(claim.promise for claim in self.claims)), []
        with progress.step("Checking", len(images)) as advance:
            for part in image_outcomes(guard, promises, loader):
                parts.append(part)
                advance(len(part.positions))
        order = torch.cat([part.positions for part in parts]).argsort()

        def in_order(columns: Sequence[dict[str, Tensor]]) -> Columns:
            return {name: values[order].double().numpy() for name, values in join_on_host(columns).items()}

        counts = torch.cat([part.counts for part in parts])[order].numpy()
        counts = counts[:, [promises.index(claim.promise) for claim in self.claims]]
        _, _, columns, signals, margins = zip(*parts, strict=True)
        return counts, in_order(columns), in_order(signals), in_order(margins)

    def _labels(self, claim: Claim, images: ImageSet, keys: Keys, groups: Keys, counts: Array) -> Labels:
        if claim.promise.subject and isinstance(images.targets, Tensor) and images.targets.dim() == 1:
            counts = counts * (images.targets >= 0).numpy()[:, None]  # an unknown image has no class to miss
        labels = Labels(keys, groups, np.stack([counts[:, :2]] * 2, 1), counts[:, 2])
        if (screening := self.findings.profile.screening) and screening.prevalence and not claim.promise.subject:
            is_positive = torch.as_tensor(images.targets).numpy() == screening.positive
            labels = replace(labels, prevalence=screening.prevalence, is_positive=is_positive)
        if claim.slice:
            return labels.select(Slicing(claim.slice.name, (claim.slice.value,)).assign(images).numpy() == 0)
        return labels

    def _why_not_random(self, claim: Claim, images: ImageSet, accepted: Array, bias: str) -> str:
        """Say so if the images were evidently chosen by their class or by the guard's decision, and that matters."""
        is_one_answer = self.guard.postprocessor.task.classifies_images
        if self.representative:
            return ""
        if is_one_answer and not claim.promise.subject:
            return self._why_few_classes(torch.as_tensor(images.targets), len(set(images.groups or images.ids)))
        if claim.promise.wrong_images:
            return ""
        return self._why_one_decision(images, accepted) or (bias and f"It is a biased sample: {bias}")

    def _why_one_decision(self, images: ImageSet, accepted: Array) -> str:
        usual = usually_answered(self.findings)
        if not usual.defined or accepted.min() != accepted.max():
            return ""
        if (usual.high if accepted[0] else 1 - usual.low) ** len(set(images.groups or images.ids)) >= _BY_CHANCE:
            return ""
        return (
            f"The guard {'accepts' if accepted[0] else 'refers'} all {len(images):,} new images, where it accepted "
            f"{usual.value:.0%} in its run, so they seem to have been chosen for that."
        )

    def _why_few_classes(self, truth: Tensor, groups: int) -> str:
        usual = self.findings.evaluations[GUARD, CLEAN].details.get("all")
        screening = self.findings.profile.screening
        if usual is None or (screening and screening.prevalence):  # a stated prevalence is weighed in instead
            return ""
        present = truth[truth >= 0].unique()
        # A class that a small run lacked may be common all the same, so each is also given one more image.
        share = max(1e-9, *(float(each[present].sum() / each.sum()) for each in (usual, usual + 1)))
        classes = len(usual)
        choices = math.lgamma(classes + 1) - math.lgamma(len(present) + 1) - math.lgamma(classes - len(present) + 1)
        if share > _FEW_CLASSES or choices + groups * math.log(share) > math.log(_BY_CHANCE):
            return ""
        names = some(self.guard.classes[number] for number in present.tolist()) or "unknown classes"
        return (
            f"All {len(truth):,} new images are of {names}, which made up {share:.0%} of the run's, so they seem to "
            "have been chosen by class. A promise on the error is about all classes together."
        )
