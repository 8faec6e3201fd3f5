"""Every metric against scikit-learn, torchmetrics, or its definition written out plainly."""

import pickle

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn import metrics as sk
from synthetic import logits_and_labels
from torchmetrics.functional.classification import binary_calibration_error, multiclass_calibration_error

import surefoot

seeded = settings(derandomize=True, deadline=None, max_examples=15)


@seeded
@given(st.integers(2, 70), st.floats(0.3, 2), st.integers(0, 99))
def test_the_metrics_of_a_test_set(classes, sharpness, seed):
    logits, labels = logits_and_labels(600, classes, sharpness, seed)
    scorer = surefoot.Scorer()
    scorer.update(logits, labels)
    probs = logits.double().softmax(1)
    confidence, right = probs.amax(1).numpy(), (probs.argmax(1) == labels).numpy()
    order = confidence.argsort()
    errors = (~right[order[::-1]]).cumsum()
    each_class = [binary_calibration_error(probs[:, k].clone(), labels == k) for k in range(classes)]
    brier = sk.brier_score_loss(labels, probs, labels=range(classes), scale_by_half=False)
    expected = {
        "accuracy": sk.accuracy_score(labels, probs.argmax(1)),
        "confidence": confidence.mean(),
        "nll": sk.log_loss(labels, probs, labels=range(classes)),
        "brier": brier,
        "brier_per_class": brier / classes,
        "ece": multiclass_calibration_error(probs, labels, classes).item(),
        "mce": multiclass_calibration_error(probs, labels, classes, norm="max").item(),
        "classwise_ece": np.mean(each_class),
        "adaptive_ece": np.mean([abs((right - confidence)[part].mean()) for part in np.array_split(order, 15)]),
        "smooth_ece": surefoot.metrics.smooth_ece(probs, labels),  # test_smooth_ece.py has its oracle
        "auroc": sk.roc_auc_score(right, confidence),
        "aupr": sk.average_precision_score(right, confidence),
        "aurc": np.mean(errors / np.arange(1, 601)),
        "augrc": np.trapezoid([0, *errors / 600], dx=1 / 600),
    }
    found = scorer.compute()  # test_class_metrics.py has the others
    assert {name: found[name] for name in expected} == pytest.approx(expected, abs=2e-5)
    assert all(each.low <= each.value <= each.high for each in scorer.intervals().values())


def test_tied_answers_count_as_the_mean_over_their_orders():
    rng = np.random.default_rng(0)
    confidence = rng.choice([0.6, 0.75, 0.9], 40)
    right = rng.random(40) < confidence
    scorer = surefoot.Scorer()
    scorer.update(probs=confidence, labels=right)
    orders = [np.lexsort([rng.random(40), -confidence]) for _ in range(4000)]
    aurc = np.mean([(~right[order]).cumsum() / np.arange(1, 41) for order in orders])
    assert scorer.compute()["aurc"] == pytest.approx(aurc, abs=2e-3)
    assert scorer.compute()["auroc"] == pytest.approx(sk.roc_auc_score(right, confidence))
    assert scorer.compute()["aupr"] == pytest.approx(sk.average_precision_score(right, confidence))


def test_out_of_distribution_metrics():
    (inside, labels), (outside, _) = logits_and_labels(700), logits_and_labels(300, sharpness=0.5, seed=1)
    results = surefoot.score(inside, labels, ood={"odd": outside}, methods="vanilla")
    confidence, familiar = torch.cat([inside, outside]).double().softmax(1).amax(1), np.arange(1000) < 700
    false_rate, true_rate, _ = sk.roc_curve(familiar, confidence, drop_intermediate=False)
    expected = {
        "ood_auroc": sk.roc_auc_score(familiar, confidence),
        "ood_aupr_in": sk.average_precision_score(familiar, confidence),
        "ood_aupr_out": sk.average_precision_score(~familiar, -confidence),
        "ood_fpr95": false_rate[np.searchsorted(true_rate, 0.95)],
    }
    assert {name: results.estimate(name, dataset="odd").value for name in expected} == pytest.approx(expected)


def test_classes_and_confusions():
    logits, labels = logits_and_labels()
    findings = surefoot.score(logits, labels, methods="vanilla").findings
    (evaluation,) = (each for (method, _), each in findings.evaluations.items() if method == "vanilla")
    matrix = np.zeros((5, 5))
    truth, predicted, counts = evaluation.details["confusion"].T
    matrix[truth, predicted] = counts
    assert (matrix == sk.confusion_matrix(labels, logits.argmax(1))).all()
    precision, recall, *_ = sk.precision_recall_fscore_support(labels, logits.argmax(1))
    table = findings.tables[0]
    for row in (dict(zip(table.columns, row, strict=True)) for row in table.rows):
        number = int(row["class"])
        named = logits.argmax(1) == number
        ece = multiclass_calibration_error(logits[named].softmax(1), labels[named], 5).item()
        assert (row["recall"], row["precision"], row["ece"]) == pytest.approx(
            (recall[number], precision[number], ece), abs=1e-5
        )


@seeded
@given(st.lists(st.integers(0, 300), min_size=1, max_size=4))
def test_merged_workers_equal_one(cuts):
    logits, labels = logits_and_labels(300)
    whole, merged = surefoot.Scorer(), surefoot.Scorer()
    whole.update(logits, labels)
    for part in torch.arange(300).tensor_split(sorted(cuts)):
        worker = surefoot.Scorer()
        worker.update(logits[part], labels[part])
        merged.merge(pickle.loads(pickle.dumps(worker)))
    assert merged.compute() == pytest.approx(whole.compute(), abs=1e-6)


@pytest.mark.parametrize(
    ("batch", "cause"),
    [
        ({"logits": [[float("nan"), 0]], "labels": [0]}, "NaN"),
        ({"probs": [[float("nan"), 0]], "labels": [0]}, "NaN"),
        ({"logits": [[1.0, 0]], "labels": [2]}, "out of range"),
        ({"logits": [[1.0, 0]], "labels": [0.5]}, "out of range"),
        ({"logits": [[1.0, 0]], "labels": [0, 1]}, "need labels"),
        ({"probs": [[2.0, -1]], "labels": [0]}, "logits="),
        ({"logits": [[1.0, 0, 0]], "labels": [0]}, "2 classes"),
    ],
)
def test_a_bad_batch_is_refused_and_counts_nothing(batch, cause):
    scorer = surefoot.Scorer(metrics=["accuracy"])
    scorer.update([[1.0, 0]], [0])
    with pytest.raises(surefoot.InputError, match=cause):
        scorer.update(**batch)
    assert scorer.compute() == {"accuracy": 1}
