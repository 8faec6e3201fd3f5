"""A positive class, costs, a prevalence and the class mix, from the run to the saved guard on fresh data."""

import csv
import json

import numpy as np
import pytest
import torch
from sklearn import metrics as sk
from synthetic import CLASSES, colour_net, logits_and_labels, write_folders

import surefoot
from surefoot import Guard, InputError
from surefoot.cli import main

COSTS = {"miss": 20, "alarm": 1, "refer": 0.25}


def population(count, prevalence, seed=0):
    """The likelihood ratio is exp(3 x − 4.5). The model doubles its logarithm, and takes the classes for even."""
    rng = np.random.default_rng(seed)
    labels = (rng.random(count) < prevalence).astype(int)
    evidence = 3 * rng.normal(3 * labels, 1) - 4.5
    return np.stack([np.zeros(count), 2 * evidence], 1), labels


def true_chance(logits, prevalence):
    return 1 / (1 + (1 / prevalence - 1) * np.exp(-logits[:, 1] / 2))


def cost_of(label, accepted, truth, costs):
    return np.where(accepted, (label != truth) * np.where(truth, costs["miss"], costs["alarm"]), costs["refer"]).mean()


def score(*data, **options):
    return surefoot.score(*data or population(4000, 0.1), progress=False, **options)


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return score(out=tmp_path_factory.mktemp("plain"))


@pytest.fixture(scope="module")
def rare(tmp_path_factory):
    return score(prevalence="1%", costs="miss=20, alarm=1, refer=0.25", out=tmp_path_factory.mktemp("rare"))


def test_two_classes_get_the_figures_of_screening(plain):
    logits, labels = population(4000, 0.1)
    assert plain["class_auroc"] == pytest.approx(sk.roc_auc_score(labels, logits[:, 1]))
    assert plain["ppv"] == pytest.approx(sk.precision_score(labels, logits.argmax(1)))
    page = (plain.folder / "report.html").read_text()
    for words in ("ROC of “1”", "Decision curve", "Class-vs-rest AUROC", "Right-vs-wrong AUROC"):
        assert words in page
    assert ">AUROC<" not in page and "Prediction sets" not in page and "(sensitivity)" in str(plain.verdict)
    said = json.loads((plain.folder / "verdict.json").read_text())["screening"]
    assert said["positive"] == "1" and said["model"]["sensitivity"]["value"] == plain["sensitivity"]
    with (plain.folder / "operating_points.csv").open() as file:
        rows = list(csv.DictReader(file))
    for row in rows:  # each threshold gives the figures that stand beside it
        flagged = logits[:, 1] >= torch.tensor(float(row["threshold"]), dtype=torch.float64).logit().item() - 1e-4
        assert float(row["sensitivity"]) == pytest.approx(sk.recall_score(labels, flagged))
        assert float(row["specificity"]) == pytest.approx(sk.recall_score(1 - labels, ~flagged))
        assert float(row[row["fixed"]]) >= float(row["level"]) - 1e-9
    assert len(rows) == 8


def test_the_decision_curve_follows_its_formula(plain):
    logits, labels = population(4000, 0.1)
    for threshold, benefit, low, high in (
        plain.findings.evaluations["vanilla", ("test", "none", 0)].details["net_benefit"].T
    ):
        acted = logits[:, 1] >= float(threshold.logit())
        expected = (acted * np.where(labels, 1, -float(threshold / (1 - threshold)))).mean()
        assert low <= benefit == pytest.approx(expected, abs=1e-6) and benefit <= high


def test_prediction_sets_of_two_classes_must_be_asked_for(plain):
    logits, _ = population(5, 0.1)
    assert plain.guard(logits).prediction_set is None
    assert score(settings={"guard.sets": "lac"}).guard(logits).prediction_set.shape == (5, 2)


@pytest.mark.parametrize(
    ("names", "share", "positive"),
    [(("defect", "ok"), 0.5, "defect"), (("no_mask", "mask"), 0.8, "mask"), (("cat", "dog"), 0.8, "cat")],
)
def test_the_positive_class_is_chosen_by_evidence_and_named(names, share, positive):
    pandas = pytest.importorskip("pandas")
    logits, labels = population(300, share)
    results = score(pandas.DataFrame(logits, columns=names), np.array(names)[labels], methods="vanilla")
    assert f"“{positive}” was taken as the positive class" in str(results.verdict)
    assert results["sensitivity"] == pytest.approx(
        sk.recall_score(labels, logits.argmax(1), pos_label=names.index(positive))
    )


def test_a_prevalence_reaches_the_saved_guard_and_its_figures(rare):
    logits, labels = population(100_000, 0.01, seed=1)
    answers, chance = Guard.load(rare.folder)(logits), true_chance(logits, 0.01)
    assert np.abs(answers.probs[:, 1].numpy() - chance).mean() < 0.002
    label, accepted = answers.label.numpy(), answers.accepted.numpy()
    best = cost_of(chance > 0.5, (chance < 0.25 / 20) | (chance > 0.75), labels, COSTS)
    fresh = {
        "cost": cost_of(label, accepted, labels, COSTS),
        "answered": accepted.mean(),
        "answered_error": (label != labels)[accepted].mean(),
        "ppv": labels[accepted & (label == 1)].mean(),
        "sensitivity": 1 - (accepted & (label == 0))[labels == 1].mean(),
    }
    assert fresh["cost"] < 1.05 * best
    for name, value in fresh.items():
        assert rare.estimate(name, "guard").low <= value <= rare.estimate(name, "guard").high, name
    assert rare.estimate("ppv").low <= sk.precision_score(labels, logits.argmax(1)) <= rare.estimate("ppv").high
    assert not rare.guard.survey(answers).drifted and rare.guard.survey(rare.guard(population(500, 0.1)[0])).drifted
    assert "An image costs" in str(rare.verdict) and "Use your model with the guard" in str(rare.verdict)


def test_a_validation_set_with_another_mix_is_pointed_out(tmp_path):
    for seed, prevalence in enumerate((0.1, 0.5), 1):
        np.savez(
            tmp_path / "val.npz", **dict(zip(("logits", "labels"), population(500, prevalence, seed), strict=True))
        )
        results = score(*population(500, 0.1), validation=tmp_path / "val.npz", methods="vanilla")
        assert ("Give --prevalence" in str(results.verdict)) == (prevalence == 0.5)


def test_costs_rescue_a_model_that_ranks_well_but_never_says_yes():
    logits, labels = population(2000, 0.1)
    results = score(logits / 10 - [0, 5], labels, costs=COSTS, fail_if="sensitivity<0.5")
    assert results["sensitivity"] == 0 and results.estimate("sensitivity", "guard").value > 0.9
    assert "Use it only with the guard" in str(results.verdict) and results.failed
    useless = score(logits + np.random.default_rng(0).normal(0, 50, logits.shape) - [0, 150], labels, costs=COSTS)
    assert "Use your model with the guard" not in str(useless.verdict)


def test_a_referral_that_costs_more_than_an_alarm_is_never_made():
    logits, _ = population(5000, 0.1, seed=1)
    results = score(costs="miss=20,alarm=1,refer=2")
    answers = results.guard(logits)
    assert answers.accepted.all() and torch.equal(answers.label == 1, answers.probs[:, 1] >= 1 / 21)
    assert torch.allclose(answers.confidence, answers.probs.gather(1, answers.label[:, None])[:, 0])
    assert "a referral is never the cheapest" in str(results.verdict)


@pytest.mark.parametrize(
    "options",
    [
        {"max_miss": {1: 0.02}, "prevalence": 0.01, "costs": COSTS},
        {"max_miss": {1: 0.02}, "prevalence": 0.01, "costs": COSTS | {"refer": 2}},
        {"max_miss": {1: 0.03, 0: 0.03}, "costs": COSTS | {"refer": 2}},
        {"max_error": 0.02, "costs": COSTS | {"refer": 2}},
    ],
)
def test_a_promise_holds_beside_costs(options):
    results, (logits, labels) = score(*population(6000, 0.1), **options), population(100_000, 0.1, seed=1)
    answers = results.guard(logits)
    label, accepted = answers.label.numpy(), answers.accepted.numpy()
    assert not results.failed and results.findings.guard.reserved
    for number, level in options.get("max_miss", {}).items():
        assert (accepted & (label != number))[labels == number].mean() <= level
    assert (label != labels)[accepted].mean() <= options.get("max_error", 1)
    # Where only misses are limited and a referral is dear, an alarm takes its place.
    assert accepted.all() == (options.get("max_miss") == {1: 0.02} and options["costs"]["refer"] == 2)


@pytest.mark.parametrize("grouped", [False, True])
@pytest.mark.parametrize(("labelled", "in_use", "level"), [(0.3, 0.01, 0.006), (0.15, 0.5, 0.05)])
def test_an_error_is_promised_at_the_prevalence_in_use(labelled, in_use, level, grouped):
    logits, labels = population(8000, labelled)
    table = {
        "logit_0": logits[:, 0],
        "logit_1": logits[:, 1],
        "label": labels,
        "group": np.arange(8000) // (1 + grouped),
    }
    results = score(pytest.importorskip("pandas").DataFrame(table), prevalence=in_use, max_error=level)
    logits, labels = population(200_000, in_use, seed=1)
    answers = results.guard(logits)
    accepted = answers.accepted.numpy()
    assert not results.failed and f"are wrong at a prevalence of {in_use:.0%}." in results.verdict
    assert (answers.label.numpy() != labels)[accepted].mean() <= level and accepted.mean() > 0.6


def test_a_fall_from_a_tenth_to_a_hundredth_is_reported(plain, tmp_path, capsys):
    logits, labels = population(2000, 0.01, seed=2)
    np.save(tmp_path / "new.npy", logits)
    files = ["--csv", str(tmp_path / "a.csv"), "--json", str(tmp_path / "a.json")]
    assert main(["predict", str(plain.folder), str(tmp_path / "new.npy"), *files]) == 0
    printed = " ".join(capsys.readouterr().out.split())
    assert "The mix of classes has moved" in printed and "--prevalence" in printed and "No drift" not in printed
    share = json.loads((tmp_path / "a.json").read_text())["survey"]["class_mix"][1]
    assert share["moved"] and share["low"] <= labels.mean() <= share["high"] < 0.04
    with (tmp_path / "a.csv").open() as file:
        written = [[float(row["p_0"]), float(row["p_1"])] for row in csv.DictReader(file)]
    assert np.allclose(written, plain.guard(logits).probs, atol=1e-6)


def test_an_unchanged_mix_is_seldom_reported():
    alarms = []
    for run in range(4):
        guard = score(*population(500, 0.1, run), methods="vanilla").guard
        for seed, count in enumerate([12, 50, 300, 3000] * 10, 10):
            alarms.append(guard.survey(guard(population(count, 0.1, seed + 100 * run)[0])).class_mix[1].moved)
    assert np.mean(alarms) <= 0.02


def test_the_mix_of_several_classes():
    logits, labels = logits_and_labels(8000, classes=4)
    guard = score(logits[:3000], labels[:3000], methods="vanilla").guard
    assert not guard.survey(guard(logits[3000:])).drifted
    kept = (labels != 2) | (torch.arange(8000) % 5 == 0)
    kept[:3000] = False
    survey = guard.survey(guard(logits[kept]))
    assert survey.drifted and "“2” is about" in str(survey)
    for share, true in zip(survey.class_mix, labels[kept].bincount() / kept.sum(), strict=True):
        assert share.low <= true <= share.high


def test_one_of_several_classes_through_an_audit_and_onnx(tmp_path):
    runtime = pytest.importorskip("onnxruntime")
    pytest.importorskip("onnxscript")
    photos, positive = write_folders(tmp_path / "photos", per_class=40), CLASSES[1]
    terms = {"positive": positive.upper(), "prevalence": 0.05, "costs": COSTS, "max_miss": {positive: 0.3}}
    quick = {"mean": 0.1, "std": 0.9, "shifts": "noise=0.3", "methods": "vanilla", "progress": False}
    results = surefoot.audit(colour_net(), photos, **terms, **quick)
    assert results.estimate("sensitivity", "guard", shift="noise", strength=0.3).defined
    results.guard.export(tmp_path / "guard.onnx", check=photos)
    images = torch.rand(50, 3, 1, 1, generator=torch.Generator().manual_seed(0)).repeat(1, 1, 12, 12)
    session, answers = runtime.InferenceSession(tmp_path / "guard.onnx"), results.guard(images)
    label, probs, accepted = session.run(["label", "probs", "accepted"], {"images": images.numpy()})
    assert np.allclose(probs, answers.probs, atol=1e-4) and 0 < (label == 1).sum() < 50
    assert (label == answers.label.numpy()).all() and (accepted == answers.accepted.numpy()).all()
    assert f"5% are “{positive}”" in session.get_modelmeta().custom_metadata_map["promise"]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"prevalence": 0}, "no share between 0 and 1"),
        ({"prevalence": 1}, "no share between 0 and 1"),
        ({"prevalence": "rare"}, "no share between 0 and 1"),
        ({"prevalence": 0.01, "max_error": 0.05, "ood": {"odd": np.eye(2)}, "promise_on": "odd"}, "Leave one"),
        ({"positive": "defect"}, "defect"),
        ({"costs": "20,1,2"}, "name each cost once"),
        ({"costs": "miss=20"}, "both a miss and a false alarm"),
        ({"costs": "mis=20,alarm=1"}, "miss"),
        ({"costs": "miss=-1,alarm=1"}, "greater than 0"),
        ({"costs": "miss=1e30,alarm=1"}, "billion"),
    ],
)
def test_bad_terms_are_refused(options, cause):
    with pytest.raises(InputError, match=cause):
        score(**options)


def test_terms_that_the_data_cannot_serve_are_refused():
    with pytest.raises(InputError, match="which of the 4 classes"):
        score(*logits_and_labels(100, classes=4), prevalence=0.1)
    with pytest.raises(InputError, match="at least 10 labelled images"):
        score(*population(200, 0.01), costs=COSTS)
    with pytest.raises(InputError, match="for classifiers"):
        score(torch.randn(8, 2, 4, 4), torch.randint(2, (8, 4, 4)), positive=1)
