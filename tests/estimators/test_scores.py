import math

import numpy as np
import pytest
import torch
from scipy import special
from sklearn.covariance import ledoit_wolf_shrinkage
from synthetic import logits_and_labels
from torch import nn
from torch.nn.functional import normalize

from surefoot.core.estimator import Inapplicable
from surefoot.core.predictions import FeatureSet, LabelledPredictions, LastLayer, Predictions
from surefoot.guard.stages import stages_entry, stages_from
from surefoot.ood.knn import kth_distance
from surefoot.ood.registry import SCORES

OF_LOGITS = ["max-softmax", "entropy", "mutual-information", "max-logit", "energy", "gen", "p-norm"]
OF_FEATURES = ["knn", "mahalanobis", "vim", "fdbd"]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def output_of(members, features=None):
    """From (rows, members, classes, *spatial) logits."""
    return Predictions(members.log_softmax(2).logsumexp(1), member_logits=members, features=features)


def fitted(name, members, references=(), labels=None):
    numbers, logits = torch.arange(len(members)), output_of(members).logits
    labels = numbers % logits.shape[1] if labels is None else labels
    return SCORES[name]().fitted_to(
        LabelledPredictions(
            logits, labels=labels, blocks=numbers, seeds=numbers, member_logits=members, training=tuple(references)
        )
    )


def scored(name, members):
    return fitted(name, members).score(output_of(members))


def reference_of(images=600, width=16, classes=4):
    centres, labels = 2 * torch.randn(classes, width), torch.arange(images) % classes
    features = (centres[labels] + torch.randn(images, width) * torch.linspace(0.5, 2, width) + 1).relu()
    return FeatureSet(features, labels, LastLayer(centres - centres.mean(0), torch.randn(classes)))


def measured(name, reference, features):
    return SCORES[name]().score_features(SCORES[name]().fitted(reference), features)


@pytest.mark.parametrize("classes", [2, 7, 130])
def test_logit_scores_follow_their_formulas(classes):
    members = 3 * torch.randn(50, 4, classes)
    z = members.double().numpy()
    p = special.softmax(z, 2)
    mean, likeliest = p.mean(1), np.sort(p)[..., -100:]
    expected = {
        "max-softmax": special.logit(mean.max(1)),
        "entropy": -np.log(special.entr(mean).sum(1)),
        "mutual-information": -np.log(special.entr(mean).sum(1) - special.entr(p).sum(2).mean(1)),
        "max-logit": z.max(2).mean(1),
        "energy": special.logsumexp(z, 2).mean(1),
        "gen": -10 * np.log(((likeliest * (1 - likeliest)) ** 0.1).mean((1, 2))),
    }
    for name, values in expected.items():
        np.testing.assert_allclose(scored(name, members), values, atol=2e-4, err_msg=name)


def test_p_norm_orders_as_its_formula_does_with_the_best_p():
    from sklearn.metrics import roc_auc_score

    logits, labels = logits_and_labels(500, 8)
    centred, right = (logits - logits.mean(1, keepdim=True)).double(), logits.argmax(1) == labels
    plain = {p: centred.amax(1) / centred.norm(p, dim=1) for p in range(1, 11)}
    best = max(plain, key=lambda p: roc_auc_score(right, plain[p]))
    stage = fitted("p-norm", logits[:, None], labels=labels)
    assert stage.summary == f"p = {best}"
    assert stage.score(Predictions(logits))[plain[best].argsort()].diff().min() > -1e-5


@pytest.mark.parametrize("name", OF_LOGITS[:-1])
def test_very_sure_answers_stay_in_order(name):
    members = torch.zeros(60, 2, 4)
    members[:, :, 0] = 5 + 2 * torch.arange(60.0)[:, None] + torch.tensor([0, 1.0])
    scores = scored(name, members)
    assert (scores.diff() > 0.05).all() and scores.isfinite().all()


@pytest.mark.parametrize("name", OF_LOGITS)
def test_a_class_that_is_ruled_out_changes_no_order(name):
    members = 2 * torch.randn(40, 3, 5)
    wider = torch.cat([members, torch.full((40, 3, 1), -math.inf)], 2)
    stage = fitted(name, members)
    change = stage.score(output_of(wider)) - stage.score(output_of(members))
    assert change.max() - change.min() < 1e-4
    extremes = torch.tensor([[0.0, 0, 0, 0, 0], [3, *[-math.inf] * 4]])[:, None].expand(2, 3, 5)
    flat, certain = stage.score(output_of(extremes))
    assert -math.inf < flat <= certain < math.inf


@pytest.mark.parametrize("name", OF_LOGITS)
def test_a_pixel_is_scored_as_an_image_would_be(name):
    members = 2 * torch.randn(3, 2, 5, 4, 6)
    flat = members.permute(0, 3, 4, 1, 2).flatten(0, 2)
    stage = fitted(name, flat)
    torch.testing.assert_close(stage.score(output_of(members)).flatten(), stage.score(output_of(flat)))
    assert stage.score(output_of(flat[:0])).shape == (0,)


@pytest.mark.parametrize("name", ["energy", "max-logit"])
def test_a_lone_logit_favours_neither_class(name):
    z = torch.tensor([-4.0, 4, 1])
    low, high, unsure = scored(name, torch.stack([0 * z, z], 1)[:, None])
    assert low == high > unsure


@pytest.mark.parametrize(
    ("name", "members", "reason"),
    [
        ("energy", torch.rand(20, 1, 5).log_softmax(2), "only probabilities"),
        ("max-logit", torch.rand(20, 1, 9).softmax(2).round(decimals=2).log(), "only probabilities"),
        ("mutual-information", torch.rand(20, 1, 5), "only one"),
        ("p-norm", torch.rand(20, 1, 2), "three classes"),
        ("knn", torch.rand(20, 1, 5), "features"),
    ],
)
def test_a_score_that_would_be_meaningless_says_why(name, members, reason):
    with pytest.raises(Inapplicable, match=reason):
        fitted(name, members)


def test_scores_agree_with_pytorch_ood():
    peer = pytest.importorskip("pytorch_ood.detector")
    reference, queries = reference_of(3000), 3 * torch.rand(100, 16)
    features, labels, head = reference.features, reference.labels, nn.Linear(16, 4)
    head.load_state_dict({"weight": reference.last_layer.weight, "bias": reference.last_layer.bias})
    gaussian = peer.Mahalanobis(None).fit_features(normalize(features), labels)
    theirs = {
        "knn": peer.KNN(None, k=3).fit_features(features, labels).predict_features(queries),
        "mahalanobis": 2 * 3000 * gaussian.predict_features(normalize(queries)),
        "vim": peer.ViM(None, 8, head.weight, head.bias).fit_features(features, labels).predict_features(queries),
        "fdbd": peer.fDBD(None, head).fit_features(features).predict_features(queries),
    }
    for name, values in theirs.items():
        torch.testing.assert_close(measured(name, reference, queries), -values.float(), atol=1e-3, rtol=1e-3)
    logits = 2 * torch.randn(100, 6)
    ours = {name: scored(name, logits[:, None]) for name in OF_LOGITS if name != "mutual-information"}
    for found, detector in (
        (-ours["max-softmax"].sigmoid(), peer.MaxSoftmax),
        (-ours["max-logit"], peer.MaxLogit),
        (-ours["energy"], peer.EnergyBased),
        ((-ours["entropy"]).exp(), peer.Entropy),
        ((-ours["gen"] / 10).exp(), peer.GEN),
    ):
        torch.testing.assert_close(found, detector(None).predict_logits(logits), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(("dimensions", "outlier"), [(8, 1), (3, 1), (8, 300)])
def test_vim_on_many_images_agrees_with_pytorch_ood(dimensions, outlier):
    peer = pytest.importorskip("pytorch_ood.detector")
    features, queries, head = torch.randn(30_000, 16) * torch.linspace(3, 1, 16), torch.randn(50, 16), nn.Linear(16, 4)
    features[1:100:7] *= outlier**0.5
    ours = SCORES["vim"](dimensions).fit(features=features, last_layer=head).score_samples(features=queries)
    theirs = peer.ViM(None, dimensions, head.weight, head.bias).fit_features(features, None).predict_features(queries)
    torch.testing.assert_close(ours, -theirs, atol=2e-3, rtol=1e-3)


@pytest.mark.parametrize(("images", "k"), [(30, 1), (1003, 4), (1003, 2.25)])
def test_knn_is_exact(images, k, monkeypatch):
    monkeypatch.setattr("surefoot.ood.knn._MOST_VALUES", 9000)
    bank = normalize(torch.randn(images, 8))
    queries = torch.cat([torch.randn(40, 8), bank[-12:]])
    distances = np.sort(np.linalg.norm(normalize(queries)[:, None] - bank, axis=2))
    expected = [np.interp(k, np.arange(1, images + 1), row) for row in distances]
    np.testing.assert_allclose(kth_distance(bank, queries, k), expected, atol=1e-5)


def test_with_few_images_the_covariance_is_ledoit_and_wolfs():
    reference, queries = reference_of(40, 64), torch.rand(20, 64)
    features, labels = normalize(reference.features).double().numpy(), reference.labels.numpy()
    means = np.stack([features[labels == label].mean(0) for label in range(4)])
    deviations = features - means[labels]
    share, plain = ledoit_wolf_shrinkage(deviations, True) * (1 - 40 / 640), deviations.T @ deviations / 40
    precision = np.linalg.inv((1 - share) * plain + share * plain.trace() / 64 * np.eye(64))
    offsets = normalize(queries).numpy()[:, None] - means
    expected = np.einsum("qci,ij,qcj->qc", offsets, precision, offsets).min(1)
    np.testing.assert_allclose(-measured("mahalanobis", reference, queries), expected, rtol=1e-3)


@pytest.mark.parametrize("name", OF_FEATURES)
def test_fewer_images_than_features_with_dead_features_and_a_missing_class(name):
    whole = reference_of(200, 300, 5)
    whole.features[:, :20] = 0
    whole.features[0] = 0
    seen = (whole.labels < 4).nonzero()[:, 0]
    reference = FeatureSet(whole.features[seen[:60]], whole.labels[seen[:60]], whole.last_layer)
    familiar, unfamiliar = whole.features[seen[60:]], (2.3 * torch.randn(50, 300) + 1).relu()
    assert measured(name, reference, familiar).min() > measured(name, reference, unfamiliar).max()
    warning = fitted(name, torch.rand(9, 1, 5), [reference]).warning
    assert ("1 of 5 classes" in warning) == (name in ("knn", "mahalanobis"))


@pytest.mark.parametrize("name", OF_FEATURES)
@pytest.mark.parametrize("features", [torch.zeros(6, 8), torch.ones(6, 8), torch.eye(6, 8), torch.rand(6, 1)])
def test_degenerate_features_give_finite_scores(name, features):
    reference = FeatureSet(features, torch.arange(6), LastLayer(torch.randn(6, features.shape[1]), torch.zeros(6)))
    assert measured(name, reference, torch.cat([features, 0 * features, features + 1])).isfinite().all()


@pytest.mark.parametrize("name", OF_FEATURES)
def test_each_member_is_measured_against_its_own_network_and_stored_once(name):
    references, features = [reference_of(50), reference_of(50)], torch.rand(7, 6, 16)
    stages = [fitted(name, torch.rand(9, 1, 4), references) for _ in range(3)]
    entry = stages_entry(stages)
    assert len(entry.tensors) == len(stages[0].tensors)
    expected = sum(measured(name, references[member // 3], features[:, member]) for member in range(6)) / 6
    torch.testing.assert_close(stages_from(entry)[2].apply(output_of(features[..., :4], features)).score, expected)


def test_every_score_exports_to_onnx():
    runtime, _ = pytest.importorskip("onnxruntime"), pytest.importorskip("onnxscript")
    members, features = 6 * torch.randn(5, 2, 4), torch.rand(5, 2, 16)
    stages = [fitted(name, members, [reference_of(1507)]) for name in OF_LOGITS + OF_FEATURES]

    class Scored(nn.Module):
        def forward(self, members, features):
            return torch.stack([stage.score(output_of(members, features)) for stage in stages])

    rows = {0: torch.export.Dim.DYNAMIC}
    program = torch.onnx.export(
        Scored().eval(), (members[:3], features[:3]), dynamic_shapes=(rows, rows), verbose=False, optimize=False
    )
    session = runtime.InferenceSession(program.model_proto.SerializeToString())
    (found,) = session.run(None, {"members": members.numpy(), "features": features.numpy()})
    np.testing.assert_allclose(found, Scored()(members, features), atol=2e-3, rtol=1e-3)
