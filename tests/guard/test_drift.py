import pytest
import torch
from scipy import stats
from synthetic import logits_and_labels

import surefoot
from surefoot.guard import drift


def changes(values, reference):
    baseline = drift.baseline_of({"confidence": reference}, len(reference))
    return drift.changes(drift.gaps({"confidence": values}, baseline))


@pytest.fixture
def draw():
    generator = torch.Generator().manual_seed(0)
    return lambda count, mean=2.0: (mean + 2 * torch.randn(count, generator=generator)).sigmoid()


def test_the_gap_is_kolmogorov_and_smirnovs(draw):
    values, reference = draw(50).round(decimals=1), draw(300, 3).round(decimals=1)
    assert drift.gap(values, reference) == pytest.approx(stats.ks_2samp(values, reference).statistic)


@pytest.mark.parametrize(("images", "calibration"), [(10, 30), (50, 600), (5000, 100)])
def test_false_alarms_are_rare(draw, images, calibration):
    assert sum(bool(changes(draw(images), draw(calibration))) for _ in range(200)) <= 2


@pytest.mark.parametrize("calibrator", ["temperature", "isotonic"])
def test_drift_is_found_where_it_is_and_only_there(calibrator):
    logits, labels = logits_and_labels(3000, classes=2)
    # With labels by chance, each fold's calibrator is flat at a level of its own.
    guard = surefoot.score(logits[:500], labels[-500:], methods=f"vanilla+{calibrator}").guard
    assert guard.survey(guard(logits[500:])).drifted is False
    found = guard.survey(guard.stream(logits[500:700] / 3))
    assert found.changes == ("confidence is lower",) and "drifted" in str(found)
    assert guard.survey(guard(logits[:9] / 100)).drifted is None


def test_accuracy_is_estimated_from_the_share_that_reach_the_pass_mark():
    logits, labels = logits_and_labels(8000)
    results = surefoot.score(logits[:4000], labels[:4000], methods="vanilla+temperature")
    guard, accuracy = results.guard, float((logits.argmax(1) == labels)[4000:].float().mean())
    assert guard.survey(guard(logits[4000:])).estimate == pytest.approx(accuracy, abs=0.03)
    # Logits near 0 reach no mark, though their mean confidence cannot fall below a fifth.
    assert guard.survey(guard(logits[4000:] / 100)).estimate == 0
    assert guard.survey(guard(logits[:3] / 100)).estimate == pytest.approx(0.2, abs=0.02)


def test_the_calibration_data_itself_has_not_drifted():
    logits, labels = logits_and_labels(500, classes=10)
    guard = surefoot.score(logits, labels).guard
    answers = guard(logits)
    assert answers.novelty is not None and guard.survey(answers).drifted is False
