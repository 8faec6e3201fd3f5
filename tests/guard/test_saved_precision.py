"""A guard from `score` is given outputs that were saved in another way than those that it was made from."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
import torch
from synthetic import logits_and_labels

import surefoot
from surefoot.cli import main


@pytest.fixture(scope="module")
def sharp():
    """Probabilities of which many round to 1, their labels, and as many new probabilities."""
    logits, labels = logits_and_labels(4000, 10, sharpness=4)
    probs = logits.double().softmax(1).numpy()
    return probs[:2000], labels[:2000], probs[2000:]


def saved_as(probs, precision):
    if precision == "half":
        return probs.astype(np.float16)
    if precision == "bfloat16":
        return torch.tensor(probs).bfloat16().double().numpy()
    if precision == "half, as pandas writes it":
        return probs.astype(np.float16).astype(str).astype(float)
    if precision == "half, to 6 decimals":
        return probs.astype(np.float16).astype(float).round(6)
    if precision == "bfloat16, printed as float32":
        return torch.tensor(probs).bfloat16().float().numpy().astype(str).astype(float)
    if precision == "half, to 7 decimals":
        return probs.astype(np.float16).astype(float).round(7)
    if precision == "pandas' JSON":
        return np.array(json.loads(pd.DataFrame(probs).to_json(orient="values")))
    if str(precision).startswith("%"):
        return np.char.mod(precision, probs).astype(float)
    if precision == "renormalised":
        return probs.round(2) / probs.round(2).sum(1, keepdims=True)
    return (255 * probs).round() / 255 if precision == "bytes" else probs.round(precision)


def assert_same(answers, expected):
    for name in ("label", "confidence", "accepted", "unfamiliar", "novelty"):
        torch.testing.assert_close(getattr(answers, name), getattr(expected, name), atol=2e-3, rtol=0)


@pytest.mark.parametrize(
    "precision", [2, 4, 6, 9, 14, "half", "bfloat16", "%.3g", "bytes", "renormalised", "pandas' JSON"]
)
def test_finer_outputs_get_the_answers_of_those_that_are_rounded_as_the_runs(sharp, precision):
    probs, labels, new = sharp
    guard = surefoot.score(saved_as(probs, precision), labels).guard
    expected = guard(saved_as(new, precision))
    assert not guard.survey(expected).drifted
    assert_same(guard(new), expected)
    assert_same(guard(np.log(new), kind="logits"), expected)
    assert_same(guard(new[0]), guard(saved_as(new[:1], precision)))


@pytest.mark.parametrize("decimals", [2, 6, 300])
def test_real_drift_is_still_found(sharp, decimals):
    probs, labels, new = sharp
    guard = surefoot.score(probs.round(decimals), labels).guard
    unsure = new[new.max(1).argsort()[:500]]
    assert "confidence is lower" in guard.survey(guard(unsure.round(decimals))).changes


def top_class(probs, **columns):
    return pd.DataFrame({"pred_label": probs.argmax(1), "confidence": probs.max(1), **columns})


def test_a_guard_of_the_top_class_rounds_it_in_either_form(sharp):
    probs, labels, new = sharp
    guard = surefoot.score(top_class(probs, true_label=labels).round(2)).guard
    for finer in (top_class(new), new):
        assert_same(guard(finer), guard(top_class(new).round(2)))


def in_form(form, probs, labels, precision=300):
    """Return outputs that are saved in this form and with this precision, and their labels."""
    if form == "top class":
        return top_class(probs).assign(confidence=saved_as(probs.max(1), precision)), labels
    if form == "one column":
        return saved_as(probs[:, :5].sum(1).clip(0, 1), precision), (labels < 5).long()
    return saved_as(probs, precision), labels


COARSE_NEAR_ONE = ["half", "bfloat16", "%.3g", "%.4g", "half, as pandas writes it", "half, to 6 decimals"]
COARSE_NEAR_ONE += ["half, to 7 decimals", "bfloat16, printed as float32"]


@pytest.mark.parametrize("form", ["top class", "one column"])
@pytest.mark.parametrize("precision", COARSE_NEAR_ONE)
def test_a_column_that_is_coarse_near_one_is_matched(sharp, form, precision):
    probs, labels, new = sharp
    guard = surefoot.score(*in_form(form, probs, labels, precision)).guard
    assert_same(guard(in_form(form, new, labels)[0]), guard(in_form(form, new, labels, precision)[0]))


@pytest.mark.parametrize("form", ["top class", "one column"])
def test_a_column_that_is_coarse_near_one_cannot_break_a_promise(form):
    logits, labels = logits_and_labels(8000, 2, sharpness=8)
    probs = logits.double().softmax(1).numpy()

    def saved(rows, precision):
        if form == "one column":
            return saved_as(probs[rows, 1], precision)
        return in_form(form, probs[rows], None, precision)[0]

    guard = surefoot.score(saved(slice(4000), 300), labels[:4000], max_error=0.05).guard
    for precision in COARSE_NEAR_ONE:
        with pytest.raises(surefoot.InputError, match="would change its answers"):
            guard(saved(slice(4000, None), precision))


@pytest.mark.parametrize("decimals", [3, 300])
def test_a_guard_of_the_top_class_is_not_misled_by_the_zeros_of_other_classes(decimals):
    logits, labels = logits_and_labels(4000, 100, sharpness=2)
    probs = logits.double().softmax(1).numpy()
    guard = surefoot.score(*in_form("top class", probs[:2000], labels[:2000], decimals)).guard
    new = probs[2000:].round(min(decimals, 6))
    assert_same(guard(new), guard(top_class(new)))


@pytest.mark.parametrize("form", ["every class", "top class", "one column"])
@pytest.mark.parametrize("precision", [2, 8, "half", "%.3g"])
def test_an_exported_graph_rounds_as_its_guard_does(sharp, tmp_path, form, precision):
    probs, labels, _ = sharp
    guard = surefoot.score(*in_form(form, probs, labels, precision)).guard
    assert "it agrees with the guard" in guard.export(tmp_path / "guard.onnx")


@pytest.mark.parametrize("join", [list, np.stack])
def test_members_are_rounded_as_the_coarsest_of_them(sharp, join):
    probs, labels, new = sharp
    other, other_new = (each**0.5 / (each**0.5).sum(1, keepdims=True) for each in (probs, new))
    mixed, alike = (
        surefoot.score(join([probs.round(3), each]), labels, guard="ensemble+temperature")
        for each in (other, other.round(3))
    )
    assert any("were rounded to 3 decimals" in note for note in mixed.findings.notes)
    assert_same(mixed.guard(join([new.round(3), other_new])), alike.guard([new.round(3), other_new.round(3)]))


def test_the_exact_votes_of_a_forest_get_the_same_answers_in_any_batch(sharp):
    probs, labels, new = sharp
    votes, new_votes = (np.random.default_rng(0).multinomial(120, each) / 120 for each in (probs, new))
    guard = surefoot.score(votes, labels).guard
    singly = torch.cat([guard(row).confidence for row in new_votes[:50]])
    torch.testing.assert_close(singly, guard(new_votes).confidence[:50])


@pytest.fixture(scope="module")
def exact_run(tmp_path_factory):
    """A run on exact probabilities, and new ones with their labels. Six decimals change only their novelty."""
    logits, labels = logits_and_labels(6000, 10, sharpness=3)
    probs, run = logits.double().softmax(1).numpy(), tmp_path_factory.mktemp("run")
    surefoot.score(probs[:2000], labels[:2000], out=run)
    return run, probs[2000:], labels[2000:]


def test_a_novelty_that_rounding_has_changed_is_no_drift(exact_run, tmp_path):
    run, new, labels = exact_run
    guard, coarse = surefoot.Guard.load(run), new.round(6)
    answers = guard(coarse)
    assert not guard.survey(answers).drifted
    assert all(row["signal_novelty"] is None for row in answers.log_rows())
    assert guard(new).signals["novelty"].isfinite().all()
    for data in ((answers,), (coarse, labels)):
        assert "novelty is higher" not in str(surefoot.check(run, *data, dry_run=True))
    np.savez(tmp_path / "new.npz", probs=coarse)
    for kind in ("csv", "json"):
        assert main(["predict", str(run), str(tmp_path / "new.npz"), f"--{kind}", str(tmp_path / f"a.{kind}")]) == 0
        assert "nan" not in (tmp_path / f"a.{kind}").read_text().lower()


@pytest.mark.parametrize("is_older", [False, True])
def test_a_recalibrated_guard_has_the_precision_of_its_new_labels(exact_run, tmp_path, is_older):
    run, new, labels = exact_run
    run = shutil.copytree(run, tmp_path / "run")
    if is_older:
        manifest = json.loads((file := run / "guard" / "guard.json").read_text())
        del manifest["inputs"]["reading"]["precision"], manifest["inputs"]["reading"]["refused"]
        file.write_text(json.dumps(manifest))
    guard = surefoot.recalibrate(run, new[:2000].round(6), labels[:2000]).guard
    assert_same(guard(new[2000:]), guard(new[2000:].round(6)))
    assert not guard.survey(guard(new[2000:])).drifted
    with pytest.raises(surefoot.InputError, match=r"rounded to 2 decimals.*were rounded to 6 decimals"):
        guard(new[2000:].round(2))


@pytest.fixture(scope="module")
def densenet(real_data, tmp_path_factory):
    """A run on exact probabilities of 100 classes, and new probabilities with their labels."""
    folder = real_data("classifier-outputs.tar.xz") / "classifier-outputs" / "probabilities"
    saved, run = np.load(folder / "densenet-bc-100-cifar-100.npz"), tmp_path_factory.mktemp("run")
    probs, labels = saved["predictions"].astype(float), saved["ground_truth"]
    surefoot.score(probs[:3000], labels[:3000], out=run)
    return run, probs[3000:4000], labels[3000:4000]


@pytest.mark.parametrize(
    ("precision", "named"),
    [(6, "6 decimals"), (8, "8 decimals"), ("half", "float16"), ("renormalised", "2 dec"), ("pandas' JSON", "10 dec")],
)
def test_rounding_that_would_mislead_the_gate_is_refused_by_name(densenet, precision, named):
    run, new, labels = densenet
    for call in (surefoot.Guard.load(run), lambda probs: surefoot.check(run, probs, labels, dry_run=True)):
        with pytest.raises(surefoot.InputError, match=f"rounded to {named}.*all their digits.*rounded like these"):
            call(saved_as(new, precision))
    with pytest.raises(surefoot.InputError, match=f"rounded to {named}"):
        surefoot.recalibrate(run, saved_as(new, precision), labels)


def test_rounding_that_only_raises_the_novelty_is_answered_without_drift(real_data):
    folder = real_data("classifier-outputs.tar.xz") / "classifier-outputs" / "probabilities"
    saved = np.load(folder / "wideresnet-16-4-cifar-10.npz")
    probs = saved["predictions"].astype(float)
    guard = surefoot.score(probs[:5000], saved["ground_truth"][:5000]).guard
    for precision in (6, "half"):
        assert not guard.survey(guard(saved_as(probs[5000:], precision))).drifted


def test_exact_rows_and_typed_ones_are_never_refused(densenet):
    run, new, _ = densenet
    guard = surefoot.Guard.load(run)
    for rows in (*new[:300], *new[new.max(1).argsort()[-50:]], np.eye(100), [0.9, 0.07, 0.03] + [0] * 97):
        assert not guard(rows).unreadable.any()
    for row in torch.tensor(new[new.min(1).argsort()[-20:]]).bfloat16():  # which keeps the smallest probabilities
        assert not guard(row.float()).unreadable.any()


def test_rounding_that_would_break_a_promise_is_refused_without_a_gate():
    logits, labels = logits_and_labels(8000, 3, sharpness=4)
    probs = logits.double().softmax(1).numpy()
    guard = surefoot.score(probs[:4000], labels[:4000], max_error=0.05).guard
    with pytest.raises(surefoot.InputError, match="rounded to 2 decimals"):
        guard(probs[4000:].round(2))


@pytest.mark.parametrize(("classes", "decimals"), [(3, 2), (3, 4), (10, 6)])
def test_rounding_that_changes_little_is_answered(classes, decimals):
    logits, labels = logits_and_labels(4000, classes)
    guard, new = surefoot.score(logits[:2000].softmax(1), labels[:2000]).guard, logits[2000:].softmax(1)
    answers = guard(new.round(decimals=decimals))
    assert (answers.accepted != guard(new).accepted).float().mean() < 0.02 and not guard.survey(answers).drifted


@pytest.mark.parametrize("coarse", ["test", "ood", "validation"])
def test_a_runs_files_are_compared_at_the_coarsest_precision(sharp, coarse):
    probs, labels, new = sharp
    files = {"test": probs[:1000], "validation": probs[1000:], "ood": new}

    def run(test, **others):
        return surefoot.score(test, labels[:1000], validation_truth=labels[1000:], **others)

    mixed = run(**files | {coarse: files[coarse].round(3)})
    alike = run(**{name: each.round(3) for name, each in files.items()})
    assert mixed.guard.id == alike.guard.id
    assert mixed.findings.evaluations.keys() == alike.findings.evaluations.keys()
    for key, own in mixed.findings.evaluations.items():
        values = [each.value for each in alike.findings.evaluations[key].metrics.values()]
        assert [each.value for each in own.metrics.values()] == pytest.approx(values, nan_ok=True)
    assert any("were rounded to 3 decimals" in note for note in mixed.findings.notes)


def test_predict_answers_finer_outputs_and_names_only_a_gate_that_acts(sharp, tmp_path, capsys):
    probs, labels, new = sharp
    np.savez(tmp_path / "new.npz", probs=new)
    surefoot.score(probs.round(3), labels, max_error=0.2, out=tmp_path / "run", progress=False)
    assert main(["predict", str(tmp_path / "run"), str(tmp_path / "new.npz")]) == 0
    printed = " ".join(capsys.readouterr().out.split())
    assert "No drift" in printed
    assert "Guard: vanilla+temperature. " in printed


@pytest.mark.parametrize(("kind", "value"), [("logits", -torch.inf), ("probabilities", 0)])
def test_a_row_that_rules_out_every_class_is_referred_and_the_others_are_answered(sharp, kind, value):
    probs, labels, new = sharp
    rows = torch.tensor(np.log(new[:3]) if kind == "logits" else new[:3])
    rows[1] = value
    answers = surefoot.score(probs, labels, progress=False).guard(rows, kind=kind)
    assert answers.unreadable.tolist() == [False, True, False]


def lone_column(rows, seed):
    random = np.random.default_rng(seed)
    is_defect = random.random(rows) < 0.3
    chance = 1 / (1 + np.exp(-2 * random.normal(size=rows) - 6 * (is_defect - 0.5)))
    return pd.DataFrame({"score": chance, "label": np.where(is_defect, "defect", "ok")})


@pytest.mark.parametrize("of", ["defect", "ok"])
def test_a_lone_column_is_of_the_class_for_which_it_is_higher(of):
    test, validation = lone_column(600, 0), lone_column(4, 1).assign(label=["ok", "defect"] * 2)
    if of == "ok":
        test["score"] = 1 - test["score"]
    results = surefoot.score(test, progress=False)
    assert results["accuracy"] == pytest.approx(
        ((lone_column(600, 0)["score"] > 0.5) == (test["label"] == "defect")).mean()
    )
    assert f"taken to be that of “{of}”" in results.verdict
    assert results.guard(pd.DataFrame({"score": [0.99]})).name == [of]
    # A file that is too small to show its class is read as the test set was.
    validation["score"] = np.where(validation["label"] == of, 0.9, 0.1)
    with_validation = surefoot.score(test, validation=validation, methods="vanilla", progress=False)
    assert with_validation.guard(pd.DataFrame({"score": [0.99]})).name == [of]


def test_a_lone_column_of_per_cent_is_not_taken_for_logits():
    fractions = lone_column(600, 0)
    per_cent, guard = fractions.assign(score=100 * fractions["score"]), surefoot.score(fractions, progress=False).guard
    for call in (surefoot.score, guard):
        with pytest.raises(surefoot.InputError, match="If they are per cent, give fractions"):
            call(per_cent)
    of_logits = surefoot.score(fractions.assign(score=np.log(1 / (1 / fractions["score"] - 1))), progress=False).guard
    assert of_logits(pd.DataFrame({"score": np.linspace(2, 9, 50)})).name == ["defect"] * 50
