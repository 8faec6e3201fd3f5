"""The public estimators, on arrays and tensors."""

import pickle
import subprocess
import sys
import warnings

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import special, stats
from sklearn.base import clone
from sklearn.isotonic import IsotonicRegression
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import cross_val_predict
from sklearn.neighbors import NearestNeighbors
from synthetic import logits_and_labels
from torch import nn
from torch.nn.functional import normalize

from surefoot import InputError, calibration, conformal, ood
from surefoot.calibration.registry import CALIBRATORS
from surefoot.ood.registry import SCORES

CALIBRATOR_TYPES = [CALIBRATORS[name] for name in sorted(CALIBRATORS.built_in - {"shift-aware"})]
SCORE_TYPES = [SCORES[name] for name in sorted(SCORES.built_in)]
THRESHOLD_TYPES = [conformal.PredictionSets, conformal.ErrorControl, conformal.MissControl]


def read_only(tensor):
    array = tensor.numpy().copy()
    array.flags.writeable = False
    return array


FORMS = {
    "list": (torch.Tensor.tolist, np.float64),
    "float64": (lambda tensor: tensor.double().numpy(), np.float64),
    "float16": (lambda tensor: tensor.half().numpy(), np.float32),
    "read-only": (read_only, np.float32),
    "with grad": (lambda tensor: tensor.clone().requires_grad_(), torch.float32),
}


def classifier_outputs(rows=400, width=12, classes=4, seed=0):
    """Features, labels, the last layer and its logits."""
    torch.manual_seed(0)
    layer, labels = nn.Linear(width, classes).requires_grad_(False), torch.arange(rows) % classes
    torch.manual_seed(seed + 1)
    features = (6 * layer.weight[labels] + torch.randn(rows, width) * torch.linspace(0.5, 1.5, width) + 1).relu()
    return features, labels, layer, layer(features)


def test_the_parts_import_without_the_engine():
    code = "import sys\nfrom surefoot import calibration, conformal, metrics, ood\nprint(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert not {"timm", "torchvision", "sklearn", "scipy", "surefoot.engine", "surefoot.tasks"} & set(loaded)


def test_the_public_classes_are_those_that_runs_use():
    assert {CALIBRATORS[name] for name in CALIBRATORS.built_in} < {getattr(calibration, n) for n in calibration.__all__}
    assert set(SCORE_TYPES) < {getattr(ood, name) for name in ood.__all__}


@pytest.mark.parametrize("kind", CALIBRATOR_TYPES)
def test_a_calibrator_follows_the_conventions(kind):
    logits, labels = logits_and_labels(300, 3, sharpness=3)
    logits = logits.half().float()
    with pytest.raises(InputError, match="not fitted"):
        kind().predict_proba(logits)
    calibrator, before = clone(kind()), logits.clone()
    assert calibrator.fit(logits, labels) is calibrator and repr(calibrator) == f"{kind.__name__}()"
    expected = pickle.loads(pickle.dumps(calibrator)).predict_proba(logits)
    assert torch.equal(logits, before) and torch.equal(calibrator.predict(logits), expected.argmax(1))
    assert not hasattr(clone(calibrator), "stage_")
    for form, dtype in FORMS.values():
        found = calibrator.predict_proba(form(logits))
        assert found.dtype == dtype
        np.testing.assert_allclose(found, expected, atol=1e-5)
    np.testing.assert_allclose(calibrator.predict_proba(probs=logits.softmax(1)), expected, atol=1e-4)
    assert calibrator.predict_proba(logits[:0]).shape == (0, 3)


@pytest.mark.parametrize("form", FORMS)
def test_fit_takes_every_form_in_any_grad_mode(form):
    logits, labels = logits_and_labels(300, 3, sharpness=3)
    expected, given = calibration.Vector().fit(logits, labels).coef_, FORMS[form][0](logits)
    with warnings.catch_warnings(action="error"), torch.inference_mode():
        found = calibration.Vector().fit(given, read_only(labels)).coef_
    np.testing.assert_allclose(found, expected, atol=5e-3)


def test_the_known_temperature_for_logits_probabilities_and_a_sigmoid_map():
    fit, labels = calibration.Temperature().fit, [0, 0, 0, 1]
    assert fit([[4, 0]] * 4, labels).temperature_ == pytest.approx(3.640957, abs=2e-6)
    assert fit(probs=[special.expit(-4.0)] * 4, labels=labels).temperature_ == pytest.approx(3.640957, abs=1e-5)
    maps = np.full((1, 1, 2, 3), 4.0)
    fitted = fit(maps, [[[1, 1, 1], [0, 255, 255]]])
    assert fitted.temperature_ == pytest.approx(3.640957, abs=2e-6)
    np.testing.assert_allclose(fitted.predict_proba(maps)[:, 1], np.full((1, 2, 3), 0.75), atol=1e-6)
    with pytest.warns(UserWarning, match="was right"):
        assert fit([[4, 0]] * 4, [0] * 4).temperature_ == 1


@pytest.mark.parametrize("kind", CALIBRATOR_TYPES)
def test_a_map_is_fitted_as_its_pixels_would_be(kind):
    logits, labels = logits_and_labels(1200, 3, sharpness=3)
    maps = logits.view(20, 6, 10, 3).movedim(-1, 1)
    expected = kind().fit(logits, labels, groups=np.arange(1200) // 60).predict_proba(logits)
    found = kind().fit(maps, labels.view(20, 6, 10)).predict_proba(maps)
    torch.testing.assert_close(found.movedim(1, -1).reshape(-1, 3), expected, atol=1e-4, rtol=0)


def test_one_column_follows_scikit_learn():
    rng = np.random.default_rng(0)
    scores = rng.normal(0, 2, 8000)
    right = rng.random(8000) < special.expit(0.5 * scores - 1)
    platt, theirs = calibration.Platt().fit(scores, right), LogisticRegression(C=1e9).fit(scores[:, None], right)
    assert [platt.slope_, platt.offset_] == pytest.approx([theirs.coef_[0, 0], theirs.intercept_[0]], abs=3e-3)
    found = calibration.Isotonic().fit(scores, right).predict_proba(scores)[:, 1]
    assert np.abs(found - IsotonicRegression().fit_transform(scores, right)).mean() < 0.01


@pytest.mark.parametrize("period", [2, 10, 11, 12, 22])
def test_platt_does_not_depend_on_the_order_of_many_rows(period):
    """Rows that repeat a pattern can make any regular sample of them all of one class."""
    rng = np.random.default_rng(period)
    right = np.arange(70_000) % period == 0
    scores = rng.normal(3.0 * right, 2)
    platt, theirs = calibration.Platt().fit(scores, right), LogisticRegression(C=1e9, tol=1e-8)
    theirs.fit(scores[:, None], right)
    assert [platt.slope_, platt.offset_] == pytest.approx([theirs.coef_[0, 0], theirs.intercept_[0]], abs=1e-2)


def test_scikit_learn_can_cross_validate_a_calibrator():
    logits, labels = (each.numpy() for each in logits_and_labels(1500, sharpness=3))
    found = cross_val_predict(calibration.Temperature(), logits, labels, method="predict_proba")
    assert np.abs(found - special.softmax(logits / 3, 1)).max() < 0.05


@pytest.mark.parametrize("kind", SCORE_TYPES)
def test_a_score_follows_the_conventions(kind):
    features, labels, _, logits = classifier_outputs()
    inputs = {"features": features.half().float(), "logits": logits.half().float()}
    if kind is ood.MutualInformation:
        inputs = {"members": torch.stack([logits, logits.flip(0)], 1).half().float()}
    before = {name: each.clone() for name, each in inputs.items()}
    score = clone(kind())
    assert score.fit(labels=labels, **inputs) is score
    expected = pickle.loads(pickle.dumps(score)).score_samples(**inputs)
    assert expected.shape == (400,) and all(torch.equal(inputs[name], before[name]) for name in inputs)
    for form, dtype in FORMS.values():
        found = score.score_samples(**{name: form(each) for name, each in inputs.items()})
        assert found.dtype == dtype
        np.testing.assert_allclose(found, expected, atol=1e-4, rtol=1e-4)
    assert score.score_samples(**{name: each[:0] for name, each in inputs.items()}).shape == (0,)
    if kind.needs_fit:
        with pytest.raises(InputError, match="not fitted"):
            kind().score_samples(**inputs)
    else:
        torch.testing.assert_close(kind().score_samples(**inputs), expected)


def test_hyperparameters_follow_pytorch_ood():
    peer = pytest.importorskip("pytorch_ood.detector")
    (features, labels, layer, logits), (new, *_) = classifier_outputs(), classifier_outputs(50, seed=1)
    vim = peer.ViM(None, 3, layer.weight, layer.bias).fit_features(features, labels).predict_features(new)
    pairs = [
        (ood.Energy(temperature=3).score_samples(logits), peer.EnergyBased(None, t=3).predict_logits(logits)),
        (
            ood.KNN(k=7).fit(features).score_samples(new),
            peer.KNN(None, k=7).fit_features(features, labels).predict_features(new),
        ),
        (ood.ViM(dimensions=3).fit(features, last_layer=layer).score_samples(new), vim),
        (ood.ViM(dimensions=3).fit(features, logits=logits).score_samples(new), vim),
        (-(-0.5 * ood.GEN(gamma=0.5).score_samples(logits)).exp(), peer.GEN(None, gamma=0.5).predict_logits(logits)),
    ]
    for ours, theirs in pairs:
        torch.testing.assert_close(ours, -theirs.float(), atol=1e-3, rtol=1e-3)


def test_set_params_takes_effect_at_the_next_fit():
    features, new = classifier_outputs()[0], classifier_outputs(50, seed=1)[0]
    knn = ood.KNN().fit(features)
    assert knn.k_ == 1 and repr(knn.set_params(k=9)) == "KNN(k=9)" and clone(knn).get_params() == {"k": 9}
    expected = NearestNeighbors(n_neighbors=9).fit(normalize(features)).kneighbors(normalize(new))[0][:, -1]
    np.testing.assert_allclose(-knn.fit(features).score_samples(new), expected, atol=1e-5)


def test_scores_of_maps_of_one_logit_and_of_members():
    maps = 3 * torch.randn(2, 4, 5, 6)
    torch.testing.assert_close(ood.Energy().score_samples(maps), maps.logsumexp(1))
    assert ood.PNorm().fit(maps, torch.randint(4, (2, 5, 6))).score_samples(maps).shape == (2, 5, 6)
    low, high, unsure = ood.Energy().score_samples([-4.0, 4.0, 1.0])
    assert low == high > unsure
    opposed = ood.MutualInformation().score_samples([[[0, -np.inf], [-np.inf, 0]]])
    assert np.exp(-opposed) == pytest.approx(0.693147, abs=1e-5)


LOGITS, LABELS = logits_and_labels(60, 3)
PROBS, FEATURES = LOGITS.softmax(1), torch.rand(60, 5)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: calibration.Temperature().fit(PROBS, LABELS), "given as logits.*probs="),
        (lambda: calibration.Temperature().fit(LOGITS, LABELS).predict_proba(PROBS), "given as logits"),
        (lambda: calibration.Temperature().fit(LOGITS, LABELS).predict_proba(LOGITS[:, :2]), "2 columns.*fitted on 3"),
        (lambda: calibration.Temperature().fit(LOGITS, LABELS + 1), "out of range"),
        (lambda: calibration.Temperature().fit(LOGITS, LABELS).predict_proba(PROBS[:1]), "given as logits"),
        (lambda: calibration.Platt().fit(probs=PROBS[:, 0], labels=LABELS == 0).predict_proba([0.8]), "probs= here"),
        (lambda: calibration.Temperature().fit(LOGITS), "needs labels"),
        (lambda: calibration.Temperature().fit(LOGITS[:0], LABELS[:0]), "nothing labelled"),
        (lambda: calibration.Temperature().temperature_, "not fitted"),
        (lambda: calibration.ShiftAware().fit(LOGITS, LABELS), "shifted images"),
        (lambda: ood.Energy().score_samples(PROBS), "given as logits"),
        (lambda: ood.Energy().score_samples(probs=PROBS), "raw logits"),
        (lambda: ood.Energy().score_samples(PROBS.log()), "raw logits"),
        (lambda: ood.Energy(temperature=0).score_samples(LOGITS), "temperature should be a number above 0"),
        (lambda: ood.Energy().set_params(temprature=2), "Did you mean 'temperature'"),
        (lambda: ood.KNN().fit(logits=LOGITS), "needs features="),
        (lambda: ood.KNN(k=61).fit(FEATURES), "between 1 and the 60"),
        (lambda: ood.KNN().fit(FEATURES).score_samples(FEATURES[:, :4]), "4 columns.*fitted on 5"),
        (lambda: ood.KNN().fit(FEATURES / 0), "NaN or infinity"),
        (lambda: ood.Mahalanobis().fit(FEATURES), "needs labels"),
        (lambda: ood.FDBD().fit(FEATURES), "last_layer="),
        (lambda: ood.FDBD().fit(FEATURES, logits=LOGITS), "not a linear function"),
        (lambda: ood.Gate().fit(LOGITS, LABELS, features=FEATURES).score_samples(LOGITS), "needs features="),
        (lambda: ood.MutualInformation().score_samples(logits=LOGITS), "needs members="),
        (lambda: ood.MutualInformation().score_samples([LOGITS, LOGITS]), "along axis 1"),
        (lambda: conformal.PredictionSets().fit(LOGITS, LABELS), "pass logits="),
        (lambda: conformal.PredictionSets(coverage=95).fit(PROBS, LABELS), "below 1"),
        (lambda: conformal.PredictionSets().predict(PROBS), "not fitted"),
        (lambda: conformal.MissControl(positive=3).fit(PROBS, LABELS), "positive should be"),
    ],
)
def test_bad_input_is_explained(call, message):
    with pytest.raises(InputError, match=message):
        call()


def probs_and_labels(rows, classes=5, seed=0):
    logits, labels = logits_and_labels(rows, classes, seed=seed)
    return logits.double().softmax(1).numpy(), labels.numpy()


@pytest.mark.parametrize("kind", THRESHOLD_TYPES)
def test_a_threshold_follows_the_conventions(kind):
    logits, labels = logits_and_labels(2400, 2)
    fitted = pickle.loads(pickle.dumps(clone(kind()).fit(logits.softmax(1), labels)))
    expected = fitted.predict(logits=logits)
    assert expected.dtype == torch.bool and 0 < expected.float().mean() < 1
    assert (fitted.predict(read_only(logits.softmax(1))) != expected.numpy()).mean() < 1e-3
    maps = logits.view(400, 2, 3, 2).movedim(-1, 1)
    as_maps = kind(0.95 if kind is conformal.PredictionSets else 0.12).fit(logits=maps, labels=labels.view(400, 2, 3))
    found = as_maps.predict(logits=maps)
    assert found.shape[-2:] == (2, 3) and 0 < found.float().mean() < 1


@pytest.mark.parametrize(("rows", "rank"), [(19, 18), (99, 90)])
def test_the_conformal_rank(rows, rank):
    probs = 1 - np.arange(1, rows + 1) / 1000
    sets = conformal.PredictionSets(coverage=0.9).fit(probs, [1] * rows)
    assert sets.thresholds_[1] == pytest.approx(1 - rank / 1000, abs=2e-5)


def test_too_few_rows_give_full_sets_and_a_warning():
    with pytest.warns(UserWarning, match="fewer than the 9"):
        assert (
            conformal.PredictionSets(coverage=0.9)
            .fit(*probs_and_labels(8))
            .predict(PROBS[:, [0, 1, 2, 0, 0]].softmax(1))
            .all()
        )


def test_sets_follow_mapie():
    mapie = pytest.importorskip("mapie.classification")
    (probs, labels), (new, new_labels) = probs_and_labels(999), probs_and_labels(500, seed=1)
    model = LogisticRegression().fit(np.log(new), new_labels)
    theirs = mapie.SplitConformalClassifier(model, confidence_level=0.9).conformalize(np.log(probs), labels)
    ours = conformal.PredictionSets(0.9, allow_empty=True).fit(model.predict_proba(np.log(probs)), labels)
    differ = ours.predict(model.predict_proba(np.log(new))) != theirs.predict_set(np.log(new))[1][..., 0]
    assert differ.mean() < 2e-3


@pytest.mark.parametrize("method", ["lac", "aps"])
def test_sets_cover_each_class(method):
    (probs, labels), (new, truth) = probs_and_labels(10_000), probs_and_labels(20_000, seed=1)
    skewed = [each * [8, 1, 1, 1, 0.1] / (each @ [8, 1, 1, 1, 0.1])[:, None] for each in (probs, new)]

    def coverages(per_class):
        sets = conformal.PredictionSets(0.95, method, per_class).fit(skewed[0], labels).predict(skewed[1])
        return np.bincount(truth, sets[np.arange(len(truth)), truth]) / np.bincount(truth)

    assert coverages(False).mean() == pytest.approx(0.95, abs=0.01) and coverages(False).min() < 0.9
    assert coverages(True) == pytest.approx([0.95] * 5, abs=0.02)


@pytest.mark.filterwarnings("ignore:An error of")
def test_the_error_is_kept_on_new_data():
    new = probs_and_labels(50_000, seed=99)[0]
    errors = []
    for seed in range(40):
        accepted = conformal.ErrorControl(0.15).fit(*probs_and_labels(2000, seed=seed)).predict(new)
        errors.append(1 - new.max(1)[accepted].mean() if accepted.any() else 0)
    assert np.mean(np.greater(errors, 0.15)) <= 0.1 and np.median(errors) > 0.1


def test_copies_of_one_group_are_no_evidence():
    probs, labels, groups = [0.99] * 1000, [1] * 1000, np.arange(1000) // 100
    for kind in (conformal.ErrorControl, conformal.MissControl):
        assert kind().fit(probs, labels).certified_
        with pytest.warns(UserWarning, match="cannot be certified"):
            fitted = kind().fit(probs, labels, groups=groups)
        assert fitted.predict([0.0, 0.5, 1.0]).tolist() == [kind is conformal.MissControl] * 3


def test_the_miss_threshold_is_the_binomial_order_statistic():
    probs = np.arange(1, 301) / 400
    allowed = max(misses for misses in range(300) if stats.binom.cdf(misses, 300, 0.1) <= 0.05)
    assert (~conformal.MissControl(0.1).fit(probs, [1] * 300).predict(probs)).sum() == allowed
    assert (~conformal.MissControl(0.1, on_average=True).fit(probs, [1] * 300).predict(probs)).sum() == 29


@pytest.mark.parametrize(
    ("kind", "method"),
    [
        (calibration.Vector, "predict_proba"),
        (calibration.PerLabel, "predict_proba"),
        (conformal.PredictionSets, "predict"),
        (ood.Gate, "score_samples"),
    ],
)
def test_a_data_frame_with_its_columns_in_another_order_is_refused(kind, method):
    logits, labels = logits_and_labels(500, 8)
    frame = pd.DataFrame(logits.numpy(), columns=list("abcdefgh"))
    fitted = kind().fit(logits=frame, labels=torch.eye(8)[labels] if kind is calibration.PerLabel else labels)
    assert len(getattr(fitted, method)(logits=frame.to_numpy())) == 500
    with pytest.raises(InputError, match="another order"):
        getattr(fitted, method)(logits=frame[list("bacdefgh")])
