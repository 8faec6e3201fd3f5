"""The warning for a confidence head that says the same of every answer."""

from collections.abc import Iterator

from surefoot.core.metric import Evaluation
from surefoot.methods import MethodSpec
from surefoot.metrics.curves import auroc
from surefoot.metrics.ranking import Ranked
from surefoot.predictors.heads.confidence import LearnedConfidence

_LEAST_SPREAD = 0.01  # the standard deviation of c


def collapse_warnings(spec: MethodSpec, clean: Evaluation) -> Iterator[str]:
    if spec.lineage != LearnedConfidence.name or spec.score or "ranks" not in clean.details:
        return
    ranks, _, counts, _ = Ranked.of(clean.details).fine
    confidence, shares = ranks.sigmoid(), counts / counts.sum()
    mean = confidence @ shares
    if (spread := ((confidence - mean).square() @ shares).sqrt()) >= _LEAST_SPREAD:
        return
    own, usual = (auroc(*Ranked.of(clean.details, name).levels[1:]) for name in ("ranks", "ranks_of_confidence"))
    beside = "" if own.isnan() else f" Its AUROC is {own:.3f}, beside {usual:.3f} for the same network's max softmax."
    yield (
        f"{spec.name}: the confidence head has collapsed, to {mean:.2f} ± {spread:.3f} on the test images.{beside} "
        f"Train for longer, change learned_confidence.budget, or use {spec.name}+max-softmax."
    )
