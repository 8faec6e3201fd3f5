import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.optimize import minimize_scalar
from synthetic import logits_and_labels
from torch.nn.functional import cross_entropy

from surefoot import fit_temperature
from surefoot.calibration import Temperature
from surefoot.core.predictions import LabelledPredictions


@pytest.mark.parametrize(("gap", "expected"), [(4.0, 3.640957), (0.5, 0.455120)])
def test_it_converges(gap, expected):
    assert fit_temperature([[gap, 0]] * 4, [0, 0, 0, 1]) == pytest.approx(expected, abs=2e-6)
    assert fit_temperature([-gap] * 4, [0, 0, 0, 1]) == pytest.approx(expected, abs=2e-6)


@settings(derandomize=True, deadline=None, max_examples=20)
@given(st.sampled_from([(50, 3), (3000, 10), (6000, 200)]), st.floats(0.05, 100), st.integers(0, 99))
def test_it_finds_scipys_optimum(shape, sharpness, seed):
    logits, labels = logits_and_labels(*shape, sharpness, seed)

    def nll(log_temperature):
        return cross_entropy(logits.double() / torch.tensor(log_temperature).exp(), labels).item()

    best = torch.tensor(minimize_scalar(nll, bounds=(-5, 7), method="bounded").x).exp().item()
    assert fit_temperature(logits, labels) == pytest.approx(best, rel=2e-4)


def test_a_far_optimum():
    assert fit_temperature(*logits_and_labels(20_000, sharpness=20)) == pytest.approx(20, rel=0.03)


def test_classes_that_are_ruled_out_do_no_harm():
    logits, labels = logits_and_labels(sharpness=2)
    masked = torch.cat([logits, torch.full((len(logits), 1), -torch.inf)], dim=1)
    assert fit_temperature(masked, labels) == pytest.approx(fit_temperature(logits, labels), rel=1e-4)


@pytest.mark.parametrize(("answer", "message"), [(torch.argmax, "was right"), (torch.argmin, "no better than guesses")])
def test_a_missing_optimum_gives_a_bounded_temperature_and_a_warning(answer, message):
    logits, _ = logits_and_labels()
    labels = answer(logits, 1)
    with pytest.warns(UserWarning, match=message):
        temperature = fit_temperature(logits, labels)
    assert 0 < temperature <= 1000
    assert cross_entropy(logits / temperature, labels) <= cross_entropy(logits, labels)


@pytest.mark.parametrize("shape", [(270_000, 2), (6000, 200), (600, 1000)])
def test_the_folds_share_their_passes_and_still_get_their_own_temperatures(shape):
    logits, labels = logits_and_labels(*shape, sharpness=2)
    blocks = torch.arange(len(labels))
    logits[blocks % 5 == 3] *= 4  # so that one fold's search must go its own way
    labels[blocks % 5 == 1] = logits[blocks % 5 == 1].argmax(1)
    rows = LabelledPredictions(logits, labels=labels, blocks=blocks, seeds=blocks)
    alone = [fit_temperature(each.logits, each.labels) for each in (*map(rows.without, range(5)), rows)]
    assert [stage.divisor for stage in Temperature().fitted_by_fold(rows)] == pytest.approx(alone, rel=1e-4)
