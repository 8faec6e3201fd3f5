"""Balanced accuracy, each class against the rest, and the figures of a positive class, against scikit-learn."""

import math
from collections import Counter

import numpy as np
import pytest
import torch
from sklearn import metrics as sk
from synthetic import logits_and_labels

import surefoot
from surefoot import metrics
from surefoot.core.images import Batch
from surefoot.core.metric import Layout
from surefoot.core.predictions import Predictions
from surefoot.core.screening import Costs, Screening
from surefoot.metrics import class_ranking
from surefoot.metrics.intervals import resample
from surefoot.metrics.metric_set import MetricSet
from surefoot.metrics.screening import ScreeningCurves, ScreeningMetrics
from surefoot.tasks.classification.task import Classification


def at_prevalence(is_positive, prevalence):
    share = is_positive.mean()
    return np.where(is_positive, prevalence / share, (1 - prevalence) / (1 - share))


@pytest.mark.parametrize("tied", [False, True])
def test_means_over_classes(tied):
    logits, labels = logits_and_labels(600, classes=5)
    probs = logits.double().softmax(1).numpy()
    if tied:  # the votes of twenty trees
        probs = np.random.default_rng(0).multinomial(20, probs) / 20
    one_hot = np.eye(5)[labels]
    expected = {
        "balanced_accuracy": sk.balanced_accuracy_score(labels, probs.argmax(1)),
        "class_auroc": sk.roc_auc_score(labels, probs, multi_class="ovr"),
        "class_aupr": sk.average_precision_score(one_hot, probs),
    }
    scorer = surefoot.Scorer()
    for part in np.array_split(np.arange(600), 7):
        scorer.update(probs=probs[part], labels=labels[part])
    for name, value in expected.items():
        assert getattr(metrics, name)(probs, labels) == pytest.approx(value, abs=1e-5), name
        found = scorer.intervals()[name]
        assert found.low < found.value == pytest.approx(value, abs=1e-5) and found.value < found.high
    assert "sensitivity" not in scorer.compute()


@pytest.mark.parametrize(("classes", "positive", "prevalence"), [(2, None, None), (2, 0, 0.02), (4, 2, 0.3)])
def test_the_figures_of_a_positive_class(classes, positive, prevalence):
    logits, labels = logits_and_labels(800, classes=classes)
    probs, number = ((4 * logits).round() / 4).double().softmax(1).numpy(), 1 if positive is None else positive
    truth, called, score = labels.numpy() == number, probs.argmax(1) == number, probs[:, number].round(12)
    weights = None if prevalence is None else at_prevalence(truth, prevalence)
    scorer = surefoot.Scorer(positive=positive, prevalence=prevalence)
    scorer.update(probs=probs, labels=labels)
    fixed = {
        "sensitivity": sk.recall_score(truth, called),
        "specificity": sk.recall_score(~truth, ~called),
        "class_auroc": sk.roc_auc_score(truth, score),
    }
    carried = {
        "ppv": sk.precision_score(truth, called, sample_weight=weights),
        "npv": sk.precision_score(~truth, ~called, sample_weight=weights),
        "class_aupr": sk.average_precision_score(truth, score, sample_weight=weights),
    }
    for name, value in (fixed | carried).items():
        arguments = {"positive": positive} | ({"prevalence": prevalence} if name in carried else {})
        assert getattr(metrics, name)(probs, labels, **arguments) == pytest.approx(value, abs=2e-4), name
        assert scorer.compute()[name] == pytest.approx(value, abs=2e-4), name
    alarms, found, _ = sk.roc_curve(truth, score, drop_intermediate=False)
    for level in (0.5, 0.9, 1):
        best = metrics.sensitivity_at_specificity(probs, labels, specificity=level, positive=positive)
        assert best == pytest.approx(found[1 - alarms >= level - 1e-12].max())
        best = metrics.specificity_at_sensitivity(probs, labels, sensitivity=level, positive=positive)
        assert best == pytest.approx(1 - alarms[found >= level - 1e-12].min())


def test_what_is_undefined_is_nan():
    probs = [0.1, 0.2, 0.3]
    for function in (metrics.sensitivity, metrics.ppv, metrics.class_auroc, metrics.sensitivity_at_specificity):
        assert math.isnan(function(probs, [0, 0, 0])), function
    assert metrics.specificity(probs, [0, 0, 0]) == 1
    assert metrics.class_auroc(np.eye(3)[[0, 1, 1]], [0, 1, 1]) == 1  # the third class is left out


def test_many_logits_are_kept_only_when_the_areas_are_asked_for(monkeypatch):
    monkeypatch.setattr(class_ranking, "MOST_KEPT_LOGITS", 1000)
    logits, labels = logits_and_labels(300, classes=5)
    everything, named = surefoot.Scorer(), surefoot.Scorer(metrics="class_auroc")
    for scorer in (everything, named):
        for part in torch.arange(300).split(100):
            scorer.update(logits[part], labels[part])
    assert "class_auroc" not in everything.compute()
    assert named.compute()["class_auroc"] == pytest.approx(metrics.class_auroc(logits.softmax(1), labels))


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: metrics.sensitivity(np.eye(3), [0, 1, 2]), "number of the positive one"),
        (lambda: metrics.class_aupr(np.eye(3), [0, 1, 2], prevalence=0.1), "number of the positive one"),
        (lambda: metrics.ppv([0.2, 0.8], [0, 1], positive=2), "from 0 to 1"),
        (lambda: metrics.ppv([0.2, 0.8], [0, 1], prevalence=1), "between 0 and 1"),
        (lambda: metrics.sensitivity_at_specificity([0.2, 0.8], [0, 1], specificity=95), "such as 0.95"),
        (lambda: metrics.class_auroc(torch.full((1, 2, 4, 4), 0.5), torch.zeros(1, 4, 4)), "for classifiers"),
        (lambda: surefoot.Scorer(metrics="npv").update(torch.eye(3) * 5, [0, 1, 2]), "positive=NUMBER"),
    ],
)
def test_bad_input_names_the_mend(call, cause):
    with pytest.raises(surefoot.InputError, match=cause):
        call()


def screened(seed, count, prevalence, copies=1, draws=200):
    """A tenth are positive. Each image is repeated `copies` times within its group."""
    generator = torch.Generator().manual_seed(seed)
    labels = (torch.rand(count, generator=generator) < 0.1).long()
    log_odds = 2 * torch.randn(count, generator=generator) + 5 * labels - 4
    logits = torch.stack([torch.zeros(count), log_odds], 1).repeat(copies, 1)
    positions, screening = torch.arange(count * copies), Screening(1, prevalence, Costs(20, 1, 1))
    batch = Batch(None, labels.repeat(copies), positions, positions % count % 50, positions)
    metric_types = [ScreeningMetrics(ScreeningCurves, screening), class_ranking.BalancedAccuracy]
    metric_set = MetricSet(metric_types, Layout(2, 50))
    metric_set.update(Classification(("no", "yes")).outcomes(Predictions(logits), batch))
    return metric_set.compute(resample(50, count, draws=draws)).metrics


@pytest.mark.parametrize(("prevalence", "copies"), [(None, 5), (0.01, 1)])
def test_the_intervals_hold_the_truth(prevalence, copies):
    truth, trials, held = screened(-1, 200_000, prevalence, draws=0), 60, Counter()
    for seed in range(trials):
        found = screened(seed, 400, prevalence, copies)
        held.update({name: int(found[name].low <= each.value <= found[name].high) for name, each in truth.items()})
    assert len(held) == 11 and min(held.values()) >= 0.88 * trials, held
