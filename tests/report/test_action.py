"""The verdict names a class that is missed, and gives one action whose command works."""

import csv
import json
import re
import shlex
from dataclasses import replace

import numpy as np
import pytest
import torch
from report.runs import calibrated
from synthetic import write_folders

import surefoot
from surefoot.cli import main
from surefoot.engine.findings import PassedOver
from surefoot.report.assessment.classes import class_results, weakest

JARGON = re.compile(r"vanilla|NLL|ECE|AUROC|unreserved|twins|\bgate\b")


def rare_defects(path, images, share, gap):
    """The calibrated outputs of a model that sees each defect `gap` standard deviations away."""
    labels = (np.arange(images) < images * share).astype(int)
    seen = np.random.default_rng(0).normal(size=images) + gap * labels
    chance = 1 / (1 + np.exp(gap**2 / 2 - gap * seen) * (1 - share) / share)
    rows = (f"{('ok', 'defect')[label]},{1 - each},{each}" for label, each in zip(labels, chance, strict=True))
    path.write_text("\n".join(["label,ok,defect", *rows]))
    return path


def stored(folder):
    return json.loads((folder / "verdict.json").read_text(encoding="utf-8"))


def follow(folder, **placeholders):
    """Type the verdict's command."""
    program, *words = shlex.split(stored(folder)["action"]["command"])
    assert program == "surefoot"
    return main([placeholders.get(word, word) for word in words])


@pytest.fixture
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


def test_a_model_that_never_finds_its_rare_class_is_not_to_be_deployed(tmp_path):
    results = surefoot.score(rare_defects(tmp_path / "a.csv", 8000, 0.001, 1.5), out=tmp_path / "run")
    headline, found = results.verdict.splitlines()[0], stored(tmp_path / "run")
    assert "never finds “defect”, and is no better than always giving the commonest answer. Do not deploy" in headline
    assert "0 of the 8 “defect” images" in results.verdict
    assert not re.search("well calibrated|surefoot predict|Other thresholds", results.verdict)
    assert found["fitness"]["commonest"] == {"name": "ok", "accuracy": 0.999, "beaten": False}
    assert found["fitness"]["never_found"] == found["action"]["classes"] == ["defect"]
    assert (found["action"]["kind"], found["action"]["deploy"]) == ("retrain", False)


def test_finding_a_rare_class_at_the_price_of_accuracy_is_no_fault():
    labels = (torch.arange(2000) < 20).long()
    says_defect = torch.arange(2000) < 80
    verdict = surefoot.score(torch.eye(2)[says_defect.long()] * 4, labels, kind="logits", methods="vanilla").verdict
    assert "commonest answer, “0”, would be right on 99.0%" in verdict
    assert not re.search("no better than|retrain", verdict.splitlines()[0])


def test_an_error_promise_that_hides_missed_defects_leads_to_a_limit_on_them(here):
    rare_defects(here / "a.csv", 8000, 0.015, 2.3)
    assert main(["score", "a.csv", "--max-error", "0.02", "--out", "run"]) == 0
    before = stored(here / "run")
    with (here / "run/guard_classes.csv").open() as file:
        missed = next(float(row["missed"]) for row in csv.DictReader(file) if row["class"] == "defect")
    assert before["guard"]["promises"][0]["kept"] and missed > 0.5
    assert before["guard"]["worst_class"]["missed"] == pytest.approx(missed)
    # The guard accepts everything, so the verdict gives one figure for the misses, and none for the guard.
    text, verdict = before["action"]["text"], surefoot.Results.load("run").verdict
    assert "accepts all the images, even where the model misses “defect”" in text and f"{missed:.1%}" not in verdict
    assert re.search("Promise: It does not protect “defect”. .*at most 2% .* easily met", text)
    assert not re.search("Benefit|Cost|Other thresholds", verdict)
    assert before["action"]["command"] == "surefoot score a.csv --max-error 0.02 --out run --max-miss defect=0.1"

    assert follow(here / "run") == 0
    after = stored(here / "run")
    assert after["action"]["deploy"] and after["guard"]["worst_class"]["missed"] < 0.1


@pytest.mark.parametrize("classes", [3, 200])
def test_every_error_promise_has_a_word_on_misses_beside_it(classes):
    logits, labels = calibrated(1000, classes=classes, spread=25)
    verdict = surefoot.score(logits, labels, kind="logits", methods="vanilla", max_error=0.2).verdict
    line = next(line for line in verdict.splitlines() if "Still missed" in line)
    assert re.search("max.miss", line)
    assert ("too few images of each class" in line) == (classes == 200)


def test_a_limit_above_the_misses_that_were_seen_is_not_offered_as_their_remedy():
    logits, labels = calibrated(300, classes=3, spread=25)
    verdict = surefoot.score(logits, labels, kind="logits", methods="vanilla", max_error=0.2).verdict
    missed, level = re.search(r"Still missed: .*? ([\d.]+)% of .*max_miss=.*?: ([\d.]+)}", verdict).groups()
    assert float(missed) / 100 < float(level)
    assert "If that is too many" not in verdict


@pytest.mark.parametrize(("classes", "each"), [(1000, 1), (100, 3), (10, 1)])
def test_no_class_is_blamed_for_bad_luck(classes, each, tmp_path):
    labels = torch.arange(classes).repeat(each)
    is_right = torch.rand(len(labels), generator=torch.Generator().manual_seed(0)) < 0.6
    logits = torch.eye(classes)[labels.where(is_right, (labels + 1) % classes)] * 8
    results = surefoot.score(logits, labels, kind="logits", methods="vanilla", out=tmp_path)
    fitness = stored(tmp_path)["fitness"]
    assert fitness["classes"][0]["recall"]["value"] == 0
    assert not fitness["never_found"] and fitness["worst_class"] is None
    assert "too few images of each class" in results.verdict


def test_one_class_among_many_is_named_where_it_is_no_luck():
    labels = torch.arange(100).repeat(10)
    logits = torch.eye(100)[labels.where(labels != 7, 8)] * torch.where(labels == 7, 3, 9)[:, None]
    results = surefoot.score(logits, labels, kind="logits", methods="vanilla")
    assert results.verdict.startswith("Your model never finds “7”. For its other classes, use it with the guard")


def assert_named_everywhere(results, name):
    assert f"never finds “{name}”" in results.verdict.splitlines()[0]
    for table in ("per_class.csv", "guard_classes.csv"):
        assert f"\n{name}," in (results.folder / table).read_text()
    page = (results.folder / "report.html").read_text(encoding="utf-8")
    for section in ("classes", "guard"):
        assert re.search(rf"{name} <span[^>]*>never found", page.split(f'id="{section}"')[1].split("</section>")[0])


def score_cells(folder, platelet_score):
    """Each of 40 images has a red cell, which is found, and a platelet, which gets a box only if given a score."""
    images, boxes = range(1, 41), {1: [10, 10, 30, 30], 2: [60, 60, 20, 20]}
    objects = [{"image_id": image, "category_id": kind, "bbox": box} for image in images for kind, box in boxes.items()]
    truth = {
        "images": [{"id": image, "file_name": f"{image}.jpg", "width": 100, "height": 100} for image in images],
        "categories": [{"id": 1, "name": "red"}, {"id": 2, "name": "platelet"}],
        "annotations": [each | {"id": number} for number, each in enumerate(objects)],
    }
    scores = {1: 0.9, 2: platelet_score}
    found = [each | {"score": score} for each in objects if (score := scores[each["category_id"]])]
    (folder / "truth.json").write_text(json.dumps(truth))
    (folder / "boxes.json").write_text(json.dumps(found))
    return surefoot.score(folder / "boxes.json", folder / "truth.json", methods="vanilla", out=folder / "run")


@pytest.mark.parametrize(("platelet_score", "action"), [(None, "retrain"), (0.01, "limit_misses")])
def test_a_detector_that_never_finds_a_class(tmp_path, platelet_score, action):
    results = score_cells(tmp_path, platelet_score)
    assert_named_everywhere(results, "platelet")
    assert "0 of the 40 “platelet” objects" in results.verdict
    assert stored(results.folder)["action"]["kind"] == action


def test_a_segmenter_that_never_finds_a_class(tmp_path):
    masks = torch.zeros(8, 20, 20, dtype=torch.long)
    masks[:, :8], masks[:, -1] = 1, 2
    logits = torch.eye(3)[masks.where(masks != 2, 0)].permute(0, 3, 1, 2) * 6
    settings = {"guard.min_quality": 0.3}
    results = surefoot.score(logits, masks, kind="logits", methods="vanilla", settings=settings, out=tmp_path)
    assert_named_everywhere(results, "2")
    found = stored(tmp_path)
    assert found["fitness"]["classes"][0]["iou"]["value"] == 0
    assert found["guard"]["threshold_setting"] == "guard.min_quality"
    details = (tmp_path / "report.html").read_text(encoding="utf-8").split('id="guard"')[1].split("</section>")[0]
    for words in ("masks that it accepts have a mean Dice", "averaged over images", "For single pixels"):
        assert words in details and words not in results.verdict  # The advice is not to deploy it.


def test_too_few_images_are_said_to_be_so_and_the_number_given_is_enough(tmp_path):
    def judged(images):
        surefoot.score(*calibrated(images), kind="logits", methods="vanilla", out=tmp_path)
        return stored(tmp_path)["calibration"]

    few = judged(153)
    assert few["state"] == "too_few_images"
    assert "Too few images to tell" in few["text"] and f"About {few['images_needed']:,} images" in few["text"]
    assert judged(few["images_needed"])["ece"]["high"] == pytest.approx(0.05, abs=0.015)


def test_a_sound_model_gets_one_command_that_works_and_no_jargon(here, capsys, monkeypatch):
    logits, labels = calibrated(1500)
    np.savez("test.npz", logits=logits.numpy() * 2, labels=labels.numpy())
    monkeypatch.setenv("COLUMNS", "40")
    assert main(["score", "test.npz", "--out", "my run"]) == 0
    printed, verdict = capsys.readouterr().out, surefoot.Results.load("my run").verdict
    command = "surefoot predict 'my run' OUTPUTS --csv answers.csv"
    page = (here / "my run/report.html").read_text(encoding="utf-8")
    for text in (printed, verdict):
        places = [text.index(part) for part in ("fit for use?", "honest?", "break?", command, "Other thr", "Alternat")]
        assert places == sorted(places) and text.count("surefoot predict") == 1
    for text in (printed, verdict, page[page.index("<main>") : page.index('id="alternatives"')]):
        assert not JARGON.search(text)
    assert follow(here / "my run", OUTPUTS="test.npz") == 0
    assert len((here / "answers.csv").read_text().splitlines()) == 1 + 1500


def test_a_row_of_the_thresholds_is_what_a_run_with_it_gives(tmp_path):
    logits, labels = calibrated(600)
    results = surefoot.score(logits, labels, kind="logits", methods="vanilla", out=tmp_path)
    rows = {row["threshold"]: row for row in stored(tmp_path)["guard"]["thresholds"]}
    assert [level for level, row in rows.items() if row["current"]] == [0.8]
    other = surefoot.score(logits, labels, kind="logits", methods="vanilla", settings={"guard.confidence": 0.95})
    answered, wrong = (other.estimate(name, "guard").value for name in ("answered", "answered_error"))
    assert (rows[0.95]["answered"]["value"], rows[0.95]["answered_error"]["value"]) == pytest.approx((answered, wrong))
    assert re.search(rf" 95% +{answered:.1%} +{wrong:.1%}\n", results.verdict)


def test_a_guard_that_refers_some_of_a_weak_class_says_how_much_it_lets_through(tmp_path):
    surefoot.score(rare_defects(tmp_path / "a.csv", 4000, 0.03, 2), out=tmp_path / "run")
    found = stored(tmp_path / "run")
    missed = found["guard"]["worst_class"]["missed"]
    assert f"{missed:.1%} of the “defect” images are accepted under a wrong label" in found["action"]["text"]


def test_the_table_of_thresholds_gives_a_whole_command_and_explains_its_first_row(here):
    logits, labels = calibrated(1500)
    np.savez("test.npz", logits=logits.numpy(), labels=labels.numpy())
    assert (
        main(
            [
                "score",
                "test.npz",
                "--methods",
                "vanilla",
                "--max-error",
                "0.15",
                "--set",
                "guard.reserve=0.5",
                "--out",
                "run",
            ]
        )
        == 0
    )
    verdict = surefoot.Results.load("run").verdict
    assert re.search(r"Minimum confidence.*\n +none +\d\d\.\d%", verdict)
    assert "would put a promise at risk are always referred" in verdict
    assert "The guard was measured on the 750 test images that were not set aside" in verdict
    before = [row["answered"]["value"] for row in stored(here / "run")["guard"]["thresholds"]]
    assert before == sorted(before, reverse=True)  # A higher minimum never accepts more than the promise allows.
    level, command = re.search(r"To choose (\d+)%, for example, type: surefoot (.*)", verdict).groups()
    assert main(command.split()) == 0
    rows = stored(here / "run")["guard"]["thresholds"]
    (chosen,) = (row for row in rows if row["current"])
    assert chosen["threshold"] == int(level) / 100
    assert re.search(rf" {level}% +{chosen['answered']['value']:.1%} ", verdict)


def test_a_guard_that_accepts_nothing_gets_a_lower_threshold_in_place_of_the_old(here):
    logits, labels = calibrated(600, spread=1.5)
    np.savez("test.npz", logits=logits.numpy(), labels=labels.numpy())
    main(["score", "test.npz", "--set", "bins=10", "guard.confidence=0.999", "--out", "run"])
    assert re.fullmatch(
        r"surefoot score test.npz --set guard.confidence=0.\d bins=10 --out run",
        stored(here / "run")["action"]["command"],
    )
    assert follow(here / "run") == 0
    assert stored(here / "run")["action"]["deploy"]


def test_a_promise_that_needs_more_images_is_not_to_be_counted_on(tmp_path):
    logits, _ = calibrated(100)
    surefoot.score(logits, logits.argmax(1), kind="logits", methods="vanilla", max_error=0.01, out=tmp_path)
    found = stored(tmp_path)
    assert (found["action"]["kind"], found["action"]["deploy"]) == ("label_more_images", False)
    assert f"about {found['guard']['promises'][0]['images_needed']:,} labelled images" in found["action"]["text"]


@pytest.mark.parametrize("scale", [1, 1.02, 3])
def test_a_gain_is_quoted_in_a_figure_that_shows_it(scale):
    logits, labels = calibrated(4000, spread=60)
    verdict = surefoot.score(logits * scale, labels, kind="logits").verdict
    moves = re.findall(r"from (\S+%) to (\S+%)", verdict)
    assert all(before != after for before, after in moves)
    assert moves or scale < 3


def test_the_command_passes_on_an_architecture_of_your_own(here):
    write_folders(here / "photos")
    (here / "net.py").write_text("from synthetic import colour_net as build\n")
    options = ["--mean", "0", "--std", "1", "--methods", "vanilla", "--shifts", "none", "--out", "run"]
    assert main(["audit", "net.py:build", "photos", *options]) == 0
    command = stored(here / "run")["action"]["command"]
    assert command == "surefoot predict run IMAGES --model net.py:build --csv answers.csv"
    assert follow(here / "run", IMAGES="photos") == 0


def test_a_method_that_buys_accuracy_with_a_class_is_explained():
    results = surefoot.score(*calibrated(200), kind="logits", methods="vanilla")
    advice = replace(results.findings.advice, passed_over=(PassedOver("vanilla+vector", 2, "recall", 0.6, 0.1, True),))
    verdict = replace(results, findings=replace(results.findings, advice=advice)).verdict
    assert "vector looks better overall, but on “2” it lowers the share found from 60.0% to 10.0%" in verdict


def test_a_model_is_not_called_fit_above_the_advice_not_to_deploy_it(tmp_path):
    outputs = calibrated(150)
    assert "Yes, if" in surefoot.score(*outputs, kind="logits", methods="vanilla").verdict
    results = surefoot.score(*outputs, kind="logits", methods="vanilla", max_error=0.01, out=tmp_path)
    assert not stored(tmp_path)["action"]["deploy"]
    assert "Is it fit for use? Not yet" in results.verdict


def test_a_rare_class_is_in_the_headline_and_its_misses_are_beside_the_guard(tmp_path):
    results = surefoot.score(rare_defects(tmp_path / "a.csv", 8000, 0.05, 4), methods="vanilla", out=tmp_path / "run")
    assert results.verdict.startswith(f"Your model finds {results['sensitivity']:.1%} of the “defect” images and")
    missed = stored(tmp_path / "run")["guard"]["worst_class"]["missed"]
    assert missed < 0.1 and f"Still missed: In its worst class, {missed:.1%} of the “defect”" in results.verdict


def test_a_guard_that_accepts_few_images_says_so_under_the_advice_not_to_deploy(tmp_path):
    score_cells(tmp_path, 0.01)
    results = surefoot.score(tmp_path / "boxes.json", tmp_path / "truth.json", methods="vanilla", allow_misses=0)
    assert "Do not deploy" in results.verdict and "the guard accepts no images" in results.verdict


def test_a_tagger_is_told_what_its_guard_misses_and_why_it_errs_otherwise_with_no_threshold():
    generator = torch.Generator().manual_seed(0)
    logits = torch.randn(400, 4, generator=generator) * 3 - 4
    labels = torch.bernoulli(logits.sigmoid(), generator=generator).long()
    results = surefoot.score(logits - 2, labels, task="multilabel", methods="vanilla,+platt", guard="+platt")
    assert "“none” is still the guard, which gives other tags" in results.verdict
    assert f"Still missed: {results.estimate('missed', 'guard').value:.0%} of the true labels" in results.verdict


def test_the_interval_of_the_accepted_dice_follows_the_spread_of_the_scores():
    masks = torch.zeros(100, 10, 10, dtype=torch.long)
    masks[:, :4] = 1
    drawn = torch.zeros_like(masks)
    drawn[:, :2] = 1  # Every image has a Dice of 2/3.
    logits = torch.eye(2)[drawn].permute(0, 3, 1, 2) * 6
    results = surefoot.score(logits, masks, kind="logits", methods="vanilla", settings={"guard.min_quality": 0.3})
    dice, unseen = results.estimate("answered_dice", "guard"), 1 - 0.025 ** (1 / 100)
    assert (dice.low, dice.high) == pytest.approx((2 / 3 * (1 - unseen), 2 / 3 + unseen / 3), abs=0.002)


def patients(path, hard_patients):
    """Write 100 patients with 20 images each. Some have the class "2", and the model misses half of those."""
    rng, patient = np.random.default_rng(0), np.arange(2000) // 20
    labels = np.where(patient < hard_patients, 2, patient % 2)
    answers = np.where((labels == 2) & (patient % 2 == 0), 0, labels)
    answers = np.where((labels < 2) & (patient % 5 == 4), 1 - labels, answers)
    table = np.column_stack([patient, labels, 5 * np.eye(3)[answers] + rng.normal(size=(2000, 3)) / 2])
    np.savetxt(path, table, "%g", ",", header="patient,label,logit_0,logit_1,logit_2", comments="")
    return path


@pytest.mark.parametrize(("hard_patients", "stands_out"), [(2, False), (40, True)])
def test_a_class_is_measurably_weak_only_if_enough_patients_show_it(tmp_path, hard_patients, stands_out):
    results = surefoot.score(patients(tmp_path / "a.csv", hard_patients), methods="vanilla", out=tmp_path / "run")
    assert results.findings.groups == 100
    assert weakest(results.findings, class_results(results.findings)).stands_out == stands_out


def test_one_missed_patient_does_not_show_that_a_class_is_never_found(tmp_path):
    surefoot.score(patients(tmp_path / "a.csv", 1), methods="vanilla", out=tmp_path / "run")
    assert stored(tmp_path / "run")["fitness"]["state"] == "no_fault_found"


def test_the_weaker_promise_that_is_advised_is_then_certified(here):
    advised = 0
    for seed in range(6):
        rng = np.random.default_rng(seed)
        labels = rng.integers(5, size=200)
        logits = 2 * (rng.normal(size=(200, 5)) + 3 * np.eye(5)[labels])
        np.savez("saved.npz", logits=logits, labels=(labels + (rng.random(200) < 0.06)) % 5)
        main(["score", "saved.npz", "--max-error", "0.01", "--out", f"run{seed}"])
        if stored(here / f"run{seed}")["action"]["kind"] == "ask_weaker_promise":
            advised += 1
            assert follow(here / f"run{seed}") == 0
    assert advised >= 4


def two_classes(rows, gap, offset=0.0):
    labels = np.arange(rows) % 2
    log_odds = gap * (np.random.default_rng(0).normal(size=rows) + gap * (labels - 0.5)) + offset
    return np.column_stack([0 * log_odds, log_odds]), labels


@pytest.mark.parametrize(("gap", "offset", "guesses"), [(1.2, -2, False), (0.2, 0, True)])
def test_a_model_whose_threshold_is_merely_off_is_not_said_to_guess(tmp_path, gap, offset, guesses):
    results = surefoot.score(*two_classes(2000, gap, offset), kind="logits", out=tmp_path)
    assert results["accuracy"] < 0.6
    assert (stored(tmp_path)["action"]["kind"] == "check_loading") == guesses


def test_a_guard_that_a_promise_makes_dearer_is_not_said_to_save():
    terms = {"prevalence": 0.005, "costs": {"miss": 20, "alarm": 1}, "max_miss": {1: 0.05}}
    verdict = surefoot.score(*two_classes(800, 1.2), kind="logits", **terms).verdict
    assert "It saves nothing at your costs" in verdict and "Still missed" not in verdict


def test_a_further_limit_on_misses_keeps_the_earlier_ones():
    rng = np.random.default_rng(0)
    labels = rng.choice(3, 3000, p=[0.45, 0.5, 0.05])
    looks_like = np.where((labels == 2) & (rng.random(3000) < 0.7), 1, labels)
    logits = 3 * (rng.normal(size=(3000, 3)) + 4 * np.eye(3)[looks_like])
    assert re.search(r"max_miss=\{'0': 0.1, '2': 0\.\d+\}", surefoot.score(logits, labels, max_miss={0: 0.1}).verdict)


def with_an_offset(path, gap, offset):
    """The logits of two classes that lie `gap` standard deviations apart, with `offset` in favour of the second."""
    labels = np.arange(2000) % 2
    log_odds = np.random.default_rng(0).normal(size=2000) + gap * (labels - 0.5) + offset
    np.savez(path, logits=np.column_stack([0 * log_odds, log_odds]), labels=labels)


@pytest.mark.parametrize("offset", [5, 12, -12])
def test_a_model_whose_threshold_is_off_gets_a_guard_that_moves_it_and_is_not_retrained(here, offset):
    with_an_offset("a.npz", 3, offset)
    assert main(["score", "a.npz", "--out", "run"]) == 0
    assert stored(here / "run")["action"]["kind"] == "add_offset"
    assert follow(here / "run") == 0
    found = stored(here / "run")
    assert found["action"]["kind"] == "use_guard"
    assert found["headline"].endswith("Use it only with the guard described below.")
    answers = surefoot.Guard.load("run")(torch.tensor([[0, offset - 2.0], [0, offset + 2.0]]))
    assert (answers.label.tolist(), answers.accepted.all()) == ([0, 1], True)


def test_a_threshold_that_two_classes_always_reach_is_not_advised(here):
    with_an_offset("a.npz", 0.7, 1.4)
    main(["score", "a.npz", "--out", "run"])
    assert "confidence=0.5" not in stored(here / "run")["action"]["command"]


def test_all_the_promises_that_failed_are_weakened_in_one_command_that_works(here):
    random = np.random.default_rng(0)
    logits = 3 * random.normal(size=(5000, 4))
    labels = (logits + random.gumbel(size=logits.shape)).argmax(1)
    np.savez("a.npz", logits=logits, labels=np.where(random.random(5000) < 0.1, (labels + 1) % 4, labels))
    assert main(["score", "--max-error", "0.01", "a.npz", "--max-miss", "2=0.001", "--out", "run"]) == 1
    before = stored(here / "run")
    assert before["action"]["kind"] == "ask_weaker_promise"
    assert not any(each["kept"] for each in before["guard"]["promises"])
    assert follow(here / "run") == 0


def test_a_tiny_class_does_not_hide_the_worst_of_the_large_ones():
    labels = torch.cat([torch.arange(3000) % 3, torch.full((10,), 3)])
    logits = torch.randn(3010, 4, generator=torch.Generator().manual_seed(0)) + 2.5 * torch.eye(4)[labels]
    logits[-10:] = 5 * torch.eye(4)[[3] * 8 + [0] * 2]
    verdict = surefoot.score(logits, labels, methods="vanilla", max_error=0.05).verdict
    assert "too few images of each class" not in verdict
    assert "of its 1,000 images" in verdict
