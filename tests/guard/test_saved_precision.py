"""A guard from `score` is given outputs that were saved in another way than those that it was made from."""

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


@pytest.mark.parametrize("decimals", [2, 4, 6])
def test_rounding_is_no_drift_in_the_confidence_and_is_named(sharp, decimals):
    probs, labels, new = sharp
    guard = surefoot.score(probs, labels, progress=False).guard
    with pytest.warns(UserWarning, match="is rounded more than"):
        answers = guard(new.round(decimals))
    assert not any("confidence" in each for each in guard.survey(answers).changes)


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("decimals", [2, 6, 300])
def test_the_same_precision_gets_no_warning_and_real_drift_is_still_found(sharp, decimals):
    probs, labels, new = sharp
    guard = surefoot.score(probs.round(decimals), labels, progress=False).guard
    assert not guard.survey(guard(new.round(decimals))).drifted
    unsure = new[new.max(1).argsort()[:500]]
    assert "confidence is lower" in guard.survey(guard(unsure.round(decimals))).changes


def test_predict_prints_the_warning_and_names_only_a_gate_that_acts(sharp, tmp_path, capsys):
    probs, labels, new = sharp
    np.savez(tmp_path / "new.npz", probs=new)
    surefoot.score(probs.round(3), labels, max_error=0.2, out=tmp_path / "run", progress=False)
    assert main(["predict", str(tmp_path / "run"), str(tmp_path / "new.npz")]) == 0
    printed = " ".join(capsys.readouterr().out.split())
    assert "is rounded less than" in printed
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
