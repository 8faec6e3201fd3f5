"""The smooth ECE against the paper's definition written out plainly, for images, pixels and boxes."""

import numpy as np
import pytest
import torch
from scipy import optimize, stats
from synthetic import logits_and_labels

import surefoot
from surefoot import metrics


def by_definition(confidence, correct):
    confidence, correct, points = np.float64(confidence), np.float64(correct), (np.arange(500)[:, None] + 0.5) / 500

    def error(bandwidth):
        images = [sign * confidence + shift for sign in (1, -1) for shift in (-2, 0, 2)]
        kernel = sum(stats.norm.pdf(points - each, scale=bandwidth) for each in images)
        return np.abs(kernel @ (correct - confidence)).mean() / len(correct)

    return optimize.brentq(lambda bandwidth: error(bandwidth) - bandwidth, 0.004, 0.6, xtol=1e-6)


@pytest.mark.parametrize("sharpness", [0.5, 1, 8])
def test_it_is_the_papers_fixed_point(sharpness):
    logits, labels = logits_and_labels(200, sharpness=sharpness)
    confidence, predicted = logits.softmax(1).max(1)
    expected = by_definition(confidence.numpy(), (predicted == labels).numpy())
    assert metrics.smooth_ece(logits.softmax(1), labels) == pytest.approx(expected, abs=3e-5)


def test_pixels_agree_with_rows_and_void_ones_are_left_out():
    logits, labels = logits_and_labels(2400, sharpness=1.2)
    masks = labels.clone().index_fill_(0, torch.arange(500), 255).view(4, 30, 20)
    scorer = surefoot.Scorer(metrics="smooth_ece")
    scorer.update(logits.view(4, 30, 20, 5).movedim(3, 1), masks)
    estimate = scorer.intervals()["smooth_ece"]
    assert estimate.value == pytest.approx(metrics.smooth_ece(logits[500:].softmax(1), labels[500:]), abs=2e-5)
    assert estimate.low < estimate.value < estimate.high


def test_a_run_reports_it_by_default(tmp_path):
    logits, labels = logits_and_labels(300, sharpness=3)
    results = surefoot.score(logits, labels, methods="vanilla", out=tmp_path)
    assert ",smooth_ece," in (tmp_path / "metrics.csv").read_text("utf-8")
    assert "kernel smoothing in place of bins" in (tmp_path / "report.html").read_text("utf-8")
    assert results.failures("smooth_ece>5%") and not results.failures("smooth_ece>50%")


@pytest.mark.parametrize("sharpness", [1, 1.3])
def test_the_interval_holds_the_populations_value(sharpness):
    logits, labels = logits_and_labels(100_000, sharpness=sharpness)
    truth, held = metrics.smooth_ece(logits.softmax(1), labels), []
    for rows in torch.arange(40 * 500).split(500):
        scorer = surefoot.Scorer(metrics="smooth_ece")
        scorer.update(logits[rows], labels[rows])
        estimate = scorer.intervals()["smooth_ece"]
        held.append(estimate.low <= truth <= estimate.high < 0.2)
    assert np.mean(held) >= 0.95
