"""The figures against scikit-learn, and the calibration and thresholds of each label."""

import numpy as np
import pandas as pd
import pytest
import torch
from multilabel.tag_toys import logits_and_truth
from sklearn import metrics as sk
from sklearn.linear_model import LogisticRegression

import surefoot
from surefoot import InputError, calibration


def expected_figures(probs, truth):
    tags, flat = probs > 0.5, (truth.ravel(), probs.ravel())
    gaps = [np.bincount(np.ceil(p * 15).astype(int), y - p) for p, y in zip(probs.T, truth.T, strict=True)]
    return {
        "map": sk.average_precision_score(truth, probs),
        "class_auroc": sk.roc_auc_score(truth, probs),
        "precision": sk.precision_score(truth, tags, average="micro"),
        "recall": sk.recall_score(truth, tags, average="micro"),
        "f1": sk.f1_score(truth, tags, average="micro"),
        "macro_f1": sk.f1_score(truth, tags, average="macro"),
        "exact_match": sk.accuracy_score(truth, tags),
        "hamming_loss": sk.hamming_loss(truth, tags),
        "nll": sk.log_loss(*flat),
        "brier": sk.brier_score_loss(*flat),
        "auroc": sk.roc_auc_score(truth[tags], probs[tags]),
        "classwise_ece": np.mean([np.abs(each).sum() for each in gaps]) / len(probs),
    }


@pytest.mark.parametrize("ties", [False, True])
def test_score_and_scorer_agree_with_scikit_learn(ties):
    logits, truth = logits_and_truth(500, sharpness=1.3)
    logits = (logits * 2).round() / 2 if ties else logits
    probs = logits.double().sigmoid()
    expected = expected_figures(probs.numpy(), truth.numpy())
    results = surefoot.score(logits, truth, methods="vanilla")
    by_logits, by_probs = surefoot.Scorer(), surefoot.Scorer()
    for rows in torch.arange(500).split(7):
        by_logits.update(logits[rows], truth[rows].float())
    by_probs.update(probs=probs.numpy(), labels=truth.int().tolist())
    for name, value in expected.items():
        for estimate in (results.estimate(name), by_logits.intervals()[name]):
            assert estimate.value == pytest.approx(value, abs=1e-5), name
            assert estimate.low < estimate.value < estimate.high, name
    assert {name: by_probs.compute()[name] for name in expected} == pytest.approx(expected, abs=1e-5)
    table = {row["class"]: row for row in results.findings.tables[0].records()}
    for name, oracle in (
        ("ap", sk.average_precision_score(truth, probs, average=None)),
        ("recall", sk.recall_score(truth, probs > 0.5, average=None)),
    ):
        assert [table[str(label)][name] for label in range(6)] == pytest.approx(oracle, abs=1e-5)


def test_the_intervals_cover():
    names = [
        "map",
        "class_auroc",
        "precision",
        "recall",
        "f1",
        "macro_f1",
        "exact_match",
        "hamming_loss",
        "nll",
        "brier",
    ]

    def estimates(images, seed):
        scorer = surefoot.Scorer(metrics=names)
        scorer.update(*logits_and_truth(images, seed=seed))
        return scorer.intervals()

    true, trials = estimates(60_000, 1000), [estimates(200, seed) for seed in range(60)]
    for name in names:
        assert sum(each[name].low <= true[name].value <= each[name].high for each in trials) >= 53, name


def test_a_label_that_never_occurs_and_a_model_that_never_tags():
    logits, truth = logits_and_truth(200)
    truth[:, 5] = False
    results = surefoot.score(logits - 40, truth)
    assert results["map"] == pytest.approx(sk.average_precision_score(truth[:, :5], logits[:, :5]), abs=1e-5)
    assert results.estimate("recall", "vanilla").value == 0 < results.estimate("recall", "vanilla+platt").value
    assert any("No test image has 5" in note for note in results.findings.notes)


def test_the_scorer_asks_about_labels_that_may_be_one_hot():
    logits, one_hot = logits_and_truth(30, 3)[0], torch.eye(3).repeat(10, 1)
    unsure, stated = surefoot.Scorer(), surefoot.Scorer(multilabel=True)
    for scorer in (unsure, stated):
        scorer.update(logits, one_hot)
    with pytest.raises(InputError, match="may be one-hot"):
        unsure.compute()
    assert stated.compute()["map"] == pytest.approx(sk.average_precision_score(one_hot, logits))
    unsure.update(logits[:1], [[1, 1, 0]])
    assert "map" in unsure.compute()
    with pytest.raises(InputError, match="given as logits"):
        surefoot.Scorer().update(logits.sigmoid(), one_hot)


def test_the_scorer_joins_data_frames_by_name():
    logits, truth = logits_and_truth(100, 3)
    outputs, labels = (
        pd.DataFrame(logits.numpy(), columns=list("abc")),
        pd.DataFrame(truth.int().numpy(), columns=list("abc")),
    )
    scorer = surefoot.Scorer(metrics="map")
    scorer.update(outputs[:50], labels[:50][list("cab")])
    scorer.update(outputs[50:][list("bca")], labels[50:])
    assert scorer.compute()["map"] == pytest.approx(sk.average_precision_score(truth, logits))


def test_with_many_positives_each_label_gets_its_own_logistic_regression():
    logits, truth = logits_and_truth(30_000, 3, sharpness=torch.tensor([0.5, 1, 3]), offsets=torch.tensor([2.0, 0, -3]))
    fitted = calibration.PerLabel().fit(logits, truth)
    for label in range(3):
        oracle = LogisticRegression(C=1e6).fit(logits[:, label, None], truth[:, label])
        assert fitted.slope_[label] == pytest.approx(oracle.coef_.item(), rel=0.02)
        assert fitted.offset_[label] == pytest.approx(oracle.intercept_.item(), rel=0.02, abs=0.03)
        precision, recall, _ = sk.precision_recall_curve(truth[:, label], logits[:, label])
        best = (2 * precision * recall / (precision + recall + 1e-12)).max()
        assert sk.f1_score(truth[:, label], fitted.predict(logits)[:, label]) > best - 0.01
    assert torch.equal(fitted.predict(logits), logits.double().sigmoid() > torch.from_numpy(fitted.thresholds_))


def test_rare_labels_gain_by_borrowing():
    offsets = torch.randn(40, generator=torch.Generator().manual_seed(0))
    (logits, truth), (new, new_truth) = (logits_and_truth(count, 40, count, offsets=offsets) for count in (60, 4000))
    apart = np.stack(
        [
            LogisticRegression(C=1e4).fit(x[:, None], y).predict_proba(z[:, None])[:, 1]
            if y.any()
            else np.full(4000, 1 / 62)
            for x, y, z in zip(logits.T, truth.T, new.T, strict=True)
        ],
        1,
    )
    shrunk = calibration.PerLabel().fit(logits, truth).predict_proba(new)
    ours, separate, raw, ideal = (
        sk.log_loss(new_truth.flatten(), each.flatten())
        for each in (shrunk, apart, new.sigmoid(), ((new - offsets) / 2).sigmoid())
    )
    assert ours - ideal < (min(separate, raw) - ideal) / 2


@pytest.mark.parametrize("scale", [1e-3, 1, 1e3])
def test_separable_or_useless_outputs_of_any_scale_give_finite_rising_lines(scale):
    logits, truth = logits_and_truth(200, 3)
    logits[:, 0], logits[:, 1] = 4.0 * truth[:, 0] - 2, -logits[:, 1]
    fitted = calibration.PerLabel().fit(scale * logits, truth)
    assert (fitted.slope_ > 0).all() and fitted.predict_proba(scale * logits).isfinite().all()
    assert torch.equal(fitted.predict(scale * logits)[:, 0], truth[:, 0])


def test_pixels_are_calibrated_as_rows_are():
    logits, truth = logits_and_truth(400, 3)
    maps, masks = (each.view(4, 10, 10, 3).movedim(3, 1) for each in (logits, truth))
    of_rows = calibration.PerLabel().fit(logits, truth).predict_proba(logits)
    of_pixels = calibration.PerLabel().fit(maps, masks).predict_proba(maps)
    torch.testing.assert_close(of_pixels.movedim(1, 3).flatten(0, 2), of_rows)
