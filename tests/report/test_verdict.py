import re
from dataclasses import replace

import pytest
import torch
from report.runs import calibrated, evaluate, full_run, noisy, picture, resampling, run

import surefoot
from surefoot.core.metric import Evaluation
from surefoot.engine.findings import CLEAN, Condition
from surefoot.metrics.ood import separation
from surefoot.report.words.verdict import verdict

LOGITS, TRUTH = calibrated(5000)
HONESTY, BREAKAGE, ADVICE = "Is its confidence honest?", "Where does it break?", "On clean images"


def point(findings, label):
    found = next(point for point in verdict(findings).points if point.label == label)
    return " ".join([str(found), *found.evidence])


@pytest.mark.parametrize(
    ("scale", "words"), [(4, "is badly overconfident"), (1.3, "is overconfident"), (0.7, "is underconfident")]
)
def test_the_verdict_gives_the_direction_and_the_figures(scale, words):
    findings = run({"vanilla": LOGITS * scale}, TRUTH)
    headline = verdict(findings).headline
    confidence, predicted = (LOGITS * scale).softmax(1).max(1)
    assert words in headline
    assert f"{confidence.mean():.1%} sure" in point(findings, HONESTY)
    assert f"right on {(predicted == TRUTH).double().mean():.1%}" in headline


@pytest.mark.parametrize("images", [100, 1000])
def test_calibrated_models_are_rarely_accused(images):
    samples = (calibrated(images, seed=seed) for seed in range(30))
    headlines = [verdict(run({"vanilla": logits}, truth)).headline for logits, truth in samples]
    assert sum("honest" in line for line in headlines) >= 27


def test_only_a_narrow_interval_earns_well_calibrated():
    few, many = (calibrated(images) for images in (200, 30000))
    assert "is well calibrated" in point(run({"vanilla": many[0]}, many[1]), HONESTY)
    assert "Too few images to tell" in point(run({"vanilla": few[0]}, few[1]), HONESTY)


def test_errors_that_cancel_are_not_called_calibrated():
    logits = torch.tensor([[0.6, 0.4], [0.9, 0.1]]).log().repeat_interleave(1000, 0)
    truth = torch.cat([torch.arange(1000) % 10 >= 8, torch.arange(1000) % 10 >= 7]).long()
    assert "in both directions" in verdict(run({"vanilla": logits}, truth)).headline


def test_quality_near_chance_leads_with_its_causes():
    said = verdict(run({"vanilla": LOGITS.roll(1, 0)}, TRUTH))
    assert "guessing" in said.headline
    assert all(cause in str(said.step) for cause in ("order", "normalised", "weights", "crop"))
    assert "guessing" not in str(verdict(run({"vanilla": noisy(LOGITS, 6)}, TRUTH)))


def test_a_shift_breaks_at_its_mildest_material_strength():
    amounts = {("noise", 0.1): 0.5, ("noise", 0.2): 3, ("noise", 0.3): 6, ("fog", 1): 0.1}
    shifted = {condition: noisy(LOGITS, amount) for condition, amount in amounts.items()}
    text = point(run({"vanilla": LOGITS}, TRUTH, shifted=shifted), BREAKAGE)
    accuracy = (shifted["noise", 0.2].argmax(1) == TRUTH).double().mean()
    assert f"to {accuracy:.1%} under noise at strength 0.2" in text
    assert "no clear harm from fog" in text


def test_a_few_calibrated_answers_under_a_shift_are_no_break():
    breaks = 0
    for seed in range(20):
        logits, truth = calibrated(60, seed=seed)
        findings = run({"vanilla": LOGITS}, TRUTH, shifted={("noise", 0.1): LOGITS})
        few = {("vanilla", Condition("test", "noise", 0.1)): evaluate(logits, truth, len(TRUTH))}
        breaks += "under noise at" in point(replace(findings, evaluations=findings.evaluations | few), BREAKAGE)
    assert breaks <= 2


@pytest.mark.parametrize(("strength", "word"), [(0.05, "mild"), (0.1, "moderate"), (0.3, "strong")])
def test_a_built_in_shift_is_called_mild_or_strong(strength, word):
    findings = run({"vanilla": LOGITS}, TRUTH, shifted={("noise", strength): noisy(LOGITS, 6)})
    sweeps = tuple(replace(sweep, unit="standard deviation") for sweep in findings.sweeps)
    assert f"noise at strength {strength} ({word})" in point(replace(findings, sweeps=sweeps), BREAKAGE)


def test_a_collapse_is_told_even_without_intervals():
    findings = run({"vanilla": LOGITS}, TRUTH, shifted={("noise", 2): noisy(LOGITS, 9)}, groups=1)
    assert re.search("accuracy falls .* under noise at strength 2", point(findings, BREAKAGE))


def test_a_drop_within_luck_is_no_break():
    truth, logits = torch.zeros(12, dtype=torch.int64), torch.tensor([[4.0, 0]]).repeat(12, 1)
    one_wrong = torch.cat([logits[:1].flip(1), logits[1:]])
    assert "no clear harm" in point(run({"vanilla": logits}, truth, shifted={("noise", 1): one_wrong}), BREAKAGE)


@pytest.mark.parametrize(
    ("scale", "spread", "words"),
    [(0.05, 2.5, "(0.0%), but it is unsure of many familiar images too."), (16, 0.2, "on the set “odd”, but ")],
)
def test_the_share_that_is_confident_does_not_contradict_the_drop(scale, spread, words):
    ood = {"odd": scale * calibrated(500, seed=7, spread=spread)[0]}
    results = surefoot.score(scale * LOGITS, TRUTH, ood=ood, kind="logits", methods="vanilla", progress=False)
    assert words in point(results.findings, BREAKAGE)


@pytest.mark.parametrize(
    ("spread", "words"), [(0.2, "drops clearly"), (3, "does not measurably drop"), (12, "surer of")]
)
def test_unfamiliar_inputs(spread, words):
    findings = run({"vanilla": LOGITS}, TRUTH, ood={"{odd}": calibrated(500, seed=7, spread=spread)[0]})
    assert words in point(findings, BREAKAGE)
    assert "{odd}" in point(findings, BREAKAGE)


def test_the_advice_says_what_each_budget_buys_and_costs():
    findings = full_run()
    cheap, dear = point(findings, "In one pass"), point(findings, "At any cost")
    assert "Plain + temperature is recommended" in cheap and "Ensemble is recommended" in dear
    gain = findings.estimate("nll").value - findings.estimate("nll", "plain+temperature").value
    assert f"cuts log loss by {gain:.3f}" in cheap
    assert "no measurable difference in accuracy" in cheap
    assert "no extra pass" in cheap
    assert "raises accuracy" in dear
    assert "4 more training runs and 5 passes an image (5.0× the time)" in dear


def test_no_gain_is_claimed_where_the_paired_interval_holds_zero():
    findings = run({"vanilla": noisy(LOGITS, 0.1, 1), "other": noisy(LOGITS, 0.1, 2)}, TRUTH, choose="other")
    text = point(findings, ADVICE)
    assert re.search("no measurable difference in log loss", text)
    assert "cuts log loss" not in text


def test_a_loss_is_told_as_well_as_a_gain():
    findings = run({"vanilla": LOGITS * 5, "other": noisy(LOGITS, 1)}, TRUTH)
    assert re.search("cuts log loss.*worsens accuracy", point(findings, ADVICE))


def test_the_baseline_is_kept_when_nothing_beats_it():
    findings = run({"vanilla": LOGITS, "ensemble": noisy(LOGITS, 1)}, TRUTH, passes={"ensemble": 5})
    assert "No method is clearly better than your model as it is" in point(findings, ADVICE)


@pytest.mark.parametrize(
    ("basis", "images", "reason"),
    [
        ("validation", "on the 10 validation images", "which the advice leaves aside, ensemble cuts"),
        ("test", "on the test images", "Taken alone on all test images, ensemble cuts log loss"),
    ],
)
def test_a_gain_that_the_advice_passes_over_is_explained(basis, images, reason):
    findings = run({"vanilla": noisy(LOGITS, 1), "ensemble": LOGITS}, TRUTH, passes={"ensemble": 5}, choose="vanilla")
    findings = replace(findings, advice=replace(findings.advice, basis=basis), images={"validation": 10, "test": 5000})
    assert images in point(findings, ADVICE)
    assert reason in point(findings, ADVICE)


@pytest.mark.parametrize(("spread", "named"), [(0.2, True), (3, False)])
def test_the_best_catcher_of_unknowns_in_one_pass_is_set_beside_a_costlier_one(spread, named):
    widths = {"vanilla": 2.5, "other": 1, "ensemble": spread}
    findings = run(dict.fromkeys(widths, LOGITS[:500]), TRUTH[:500], passes={"ensemble": 5})
    evaluations, labels = dict(findings.evaluations), torch.zeros(500, dtype=torch.int64)
    for name, each in widths.items():
        odd = evaluate(calibrated(500, seed=7, spread=each)[0], labels)
        evaluations[name, Condition("odd")] = separation(
            evaluations[name, CLEAN], resampling(500), odd, resampling(500)
        )
    text = point(replace(findings, evaluations=evaluations, ood=("odd",)), "For unknown inputs")
    assert "other catches them best" in text.lower()
    figure = evaluations["ensemble", Condition("odd")].metrics["ood_auroc"].value
    assert ("In one pass, other" in text) == (f"At any cost, ensemble reaches {figure:.3f}." in text) == named


def test_the_guard_says_how_it_differs_from_the_advice():
    logits, truth = calibrated(400, classes=10)
    findings = surefoot.score(logits * 3, truth, methods="vanilla,temperature", kind="logits").findings

    def said(**changes):
        return point(replace(findings, guard=replace(findings.guard, **changes)), "Inside the guard")

    assert "It starts from your model + temperature and refers inputs that look unfamiliar." in said()
    assert "swaps temperature for shift-aware in case images change" in said(method="vanilla+shift-aware+gate")
    assert "starts from" not in said(method="vanilla+temperature")
    asked = surefoot.score(logits, truth, methods="vanilla", guard="Temperature", kind="logits").findings
    assert "It starts from your model + temperature (your choice)" in point(asked, "Inside the guard")


def test_confidence_that_says_nothing_of_mistakes_is_named():
    top = torch.nn.functional.one_hot(LOGITS.argmax(1), LOGITS.shape[1])
    at_random = top * (1 + torch.rand(len(top), 1, generator=torch.Generator().manual_seed(0)))
    assert "does not tell right answers from wrong" in point(run({"vanilla": at_random}, TRUTH), HONESTY)
    assert "does not tell right" not in str(verdict(run({"vanilla": LOGITS}, TRUTH)))


def test_top_1_outputs_are_judged_by_hit_nll():
    assert "cuts log loss" in point(run({"vanilla": LOGITS * 3, "cooled": LOGITS}, TRUTH, top1=True), ADVICE)


def test_warnings_assumptions_and_few_groups_are_told():
    findings = run({"vanilla": LOGITS}, TRUTH, groups=12, warnings=("Scores were cut.",), seen=picture("Crop to 224."))
    text = str(verdict(findings))
    assert "Scores were cut." in text
    assert "only 12 independent groups" in text
    assert "Crop to 224" not in text
    assert "Crop to 224" in str(verdict(replace(findings, assumed=True)))


def test_nothing_is_claimed_without_intervals_or_answers():
    findings = run({"vanilla": LOGITS * 4, "cooled": LOGITS}, TRUTH, groups=1)
    assert not re.search("overconfident|cuts", str(verdict(findings)))
    assert "no answers" in verdict(replace(findings, evaluations={("vanilla", CLEAN): Evaluation()})).headline
