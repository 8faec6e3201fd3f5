import pytest
import torch
from scipy import stats

from surefoot.guard import drift


def survey(values, reference):
    return drift.survey(
        {"confidence": values}, drift.baseline_of({"confidence": reference}, len(reference)), "accuracy"
    )


@pytest.fixture
def draw():
    generator = torch.Generator().manual_seed(0)
    return lambda count, mean=2.0: (mean + 2 * torch.randn(count, generator=generator)).sigmoid()


def test_the_gap_is_kolmogorov_and_smirnovs(draw):
    values, reference = draw(50).round(decimals=1), draw(300, 3).round(decimals=1)
    assert drift._gap(values, reference) == pytest.approx(stats.ks_2samp(values, reference).statistic)


@pytest.mark.parametrize(("images", "calibration"), [(10, 30), (50, 600), (5000, 100)])
def test_false_alarms_are_rare(draw, images, calibration):
    assert sum(survey(draw(images), draw(calibration)).drifted for _ in range(200)) <= 2


def test_drift_is_found_and_described(draw):
    found = survey(draw(200, mean=0), draw(5000))
    assert found.changes == ("confidence is lower",) and "drifted" in str(found)
    assert survey(draw(9, mean=-9), draw(5000)).drifted is None
