"""The public functions, against scikit-learn, known answers, and the figures of `score` and `Scorer`."""

import doctest
import math
import pkgutil

import numpy as np
import pytest
import torch
from sklearn import metrics as sk
from synthetic import logits_and_labels

import surefoot
from surefoot import metrics
from surefoot.metrics.registry import METRICS
from surefoot.report import glossary

OF_CLASSES = [name for name in metrics.__all__ if METRICS[name].topic == "classes"]  # see test_class_metrics.py
OF_PROBS = [
    name for name in metrics.__all__ if not name.startswith("ood_") and name not in ("miou", "dice", *OF_CLASSES)
]


@pytest.mark.parametrize("name", metrics.__all__)
def test_each_function_is_registered_and_its_example_runs(name):
    assert glossary.metric(name).meaning
    (example,) = doctest.DocTestFinder().find(getattr(metrics, name))
    assert tuple(doctest.DocTestRunner().run(example)) == (0, 2)


def test_no_module_has_the_name_of_a_function():
    assert not {module.name for module in pkgutil.iter_modules(metrics.__path__)} & set(METRICS)


def test_they_give_the_figures_of_a_run():
    logits, labels = logits_and_labels(500, sharpness=1.5)
    results, probs = surefoot.score(logits, labels, methods="vanilla"), logits.softmax(1)
    for name in OF_PROBS:
        assert getattr(metrics, name)(probs, labels) == pytest.approx(results[name], abs=1e-5), name


def test_every_kind_of_array_gives_the_same_float():
    logits, labels = logits_and_labels(200)
    probs = logits.double().softmax(1)
    expected = sk.log_loss(labels, probs)
    forms = [
        (probs.tolist(), labels.tolist()),
        (probs.numpy()[::-1], labels.numpy().astype(np.uint8)[::-1]),
        (probs.clone().requires_grad_(), labels[:, None]),
    ]
    for form in forms:
        assert type(value := metrics.nll(*form)) is float
        assert value == pytest.approx(expected, abs=1e-6)


def test_masks_give_the_figures_of_a_scorer_and_of_scikit_learn():
    logits, labels = logits_and_labels(4 * 30 * 20, classes=3)
    probs, masks = logits.softmax(1).view(4, 30, 20, 3).movedim(3, 1), labels.view(4, 30, 20)
    masks[0, :9], masks[1] = 255, 255
    scorer = surefoot.Scorer()
    scorer.update(probs=probs, labels=masks)
    expected = scorer.compute()
    for name in (*OF_PROBS, "miou", "dice"):
        assert getattr(metrics, name)(probs, masks) == pytest.approx(expected[name], abs=1e-5), name
    predicted, known = probs.argmax(1), masks != 255
    assert metrics.miou(predicted, masks) == pytest.approx(
        sk.jaccard_score(masks[known], predicted[known], average="macro")
    )
    cases = [sk.f1_score(masks[i][known[i]], predicted[i][known[i]], labels=[1, 2], average="macro") for i in (0, 2, 3)]
    assert metrics.dice(predicted.numpy(), masks.numpy()) == pytest.approx(np.mean(cases))


def test_known_answers():
    saturated = torch.tensor([[20.0, 0], [21, 0], [22, 0], [23, 0]]).softmax(1)
    assert metrics.auroc(saturated, [1, 1, 0, 0]) == 1
    assert metrics.ece([[0.92, 0.08], [1.0, 0.0]], [0, 1], bins=10) == pytest.approx(0.46)
    assert metrics.ece(np.full(5000, 0.75, np.float16), np.arange(5000) < 3750) == pytest.approx(0, abs=1e-7)
    assert math.isnan(metrics.auroc([[0.7, 0.2, 0.1], [0.9, 0.05, 0.05]], [0, 0]))
    assert metrics.aupr([[0.8, 0.2]] * 20, np.arange(20) != 7) == pytest.approx(0.05)
    familiar, unfamiliar = -np.arange(1, 21), [-10.5] * 4 + [-30] * 16
    assert metrics.ood_fpr95(familiar, unfamiliar) == pytest.approx(0.2)
    assert metrics.ood_auroc(familiar, unfamiliar) == pytest.approx(0.9)
    assert metrics.ood_auroc([1 + 1e-12], [1.0]) == 1
    assert metrics.miou(np.eye(4)[[0, 0, 1, 1]], [0, 0, 1, 1]) == 1
    assert metrics.dice([[0.2, 0.9], [0.4, 0.1]], [[0, 1], [1, 0]]) == pytest.approx(2 / 3)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: metrics.ece([[2.0, -1.0]], [0]), "apply softmax"),
        (lambda: metrics.brier([[0.2, 0.3]], [0]), "apply softmax"),
        (lambda: metrics.miou(torch.randn(1, 3, 4, 4), torch.zeros(1, 4, 4)), "apply softmax"),
        (lambda: metrics.ece([[math.nan, 0.5]], [0]), "NaN"),
        (lambda: metrics.ece([[0.5, 0.5]], [2]), "out of range"),
        (lambda: metrics.ece([[0.5, 0.5]], [0, 1]), "need labels"),
        (lambda: metrics.ece([[0.5, 0.5]], ["cat"]), "array of numbers"),
        (lambda: metrics.ece([[0.5, 0.5]], [0], bins=0), "bins"),
        (lambda: metrics.ece([], []), "no probabilities"),
        (lambda: metrics.ood_auroc([[0.5, 0.5]], [0.1]), "one score for each"),
        (lambda: metrics.ood_auroc([0.5], [math.nan]), "out_scores holds NaN"),
        (lambda: metrics.dice([0, 1], [0, 255]), "masks // 255"),
        (lambda: metrics.dice([0, 255], [0, 255]), "divide both"),
    ],
)
def test_bad_input_names_the_mend(call, cause):
    with pytest.raises(surefoot.InputError, match=cause):
        call()
