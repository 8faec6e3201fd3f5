"""What a verdict suggests can be typed and succeeds, and what it says of the bare model is true."""

import json
import shlex
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image
from report.runs import calibrated, evaluate, run
from report.test_action import follow, rare_defects, stored

import surefoot
from surefoot.cli import main
from surefoot.engine.findings import Condition
from surefoot.models.options import ModelOptions
from surefoot.report.words.guard import worse_under_shift


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


def score_cells(folder, images, lost, sure=0, options=()):
    """Every image has a red cell, which is found, and a platelet with a weak box.

    The first `lost` platelets have no box, and the last `sure` have a strong one.
    """
    boxes = {1: [10, 10, 30, 30], 2: [60, 60, 20, 20]}
    objects = [{"image_id": at, "category_id": kind, "bbox": boxes[kind]} for at in range(images) for kind in boxes]
    truth = {
        "images": [{"id": at, "file_name": f"{at}.jpg", "width": 100, "height": 100} for at in range(images)],
        "categories": [{"id": 1, "name": "red"}, {"id": 2, "name": "platelet"}],
        "annotations": [each | {"id": number} for number, each in enumerate(objects)],
    }
    weak = np.random.default_rng(0).uniform(0.01, 0.09, images)
    weak[images - sure :] = 0.9
    found = [
        each | {"score": 0.9 if each["category_id"] == 1 else weak[each["image_id"]]}
        for each in objects
        if each["category_id"] == 1 or each["image_id"] >= lost
    ]
    (folder / "truth.json").write_text(json.dumps(truth))
    (folder / "boxes.json").write_text(json.dumps(found))
    assert main(["score", "boxes.json", "--truth", "truth.json", "--out", "run", *options]) == 0
    return stored(folder / "run")["action"]


@pytest.mark.parametrize(("images", "lost", "level"), [(40, 0, 0.3), (40, 7, 0.5), (200, 30, 0.3)])
def test_a_suggested_limit_on_missed_objects_is_certified(here, images, lost, level):
    action = score_cells(here, images, lost)
    assert action["kind"] == "limit_misses" and action["command"].endswith(f"platelet={level}")
    assert follow(here / "run") == 0


def test_no_limit_is_suggested_where_too_many_objects_have_no_box(here):
    action = score_cells(here, 40, 16)
    assert action["kind"] == "retrain" and "--max-miss" not in action["command"]
    assert "40% of that class gets no box at any score" in action["text"]
    assert main([*shlex.split(action["command"])[1:], "--max-miss", "platelet=0.5"]) == 1


def test_a_limit_on_another_class_does_not_clear_a_weak_one(here):
    action = score_cells(here, 60, 0, sure=15, options=["--max-miss", "red=0.2"])
    assert (action["kind"], action["classes"]) == ("limit_misses", ["platelet"])
    assert follow(here / "run") == 0
    assert [each["kept"] for each in stored(here / "run")["guard"]["promises"]] == [True, True]
    assert stored(here / "run")["action"]["deploy"]


def test_no_limit_is_suggested_for_a_class_with_too_few_images(here):
    labels = (np.arange(600) < 9).astype(int)
    says = (np.arange(600) < 2).astype(int)
    np.savez("a.npz", logits=np.eye(2)[says] * np.random.default_rng(0).uniform(4, 6, (600, 1)), labels=labels)
    assert main(["score", "a.npz", "--out", "run"]) == 0
    action = stored(here / "run")["action"]
    assert (action["kind"], action["classes"]) == ("label_more_images", ["1"])
    assert "--max-miss" not in action["command"]


def test_no_limit_is_suggested_that_would_cost_the_promise_on_the_error(here):
    logits, _ = calibrated(390, classes=3, spread=200)
    np.savez("a.npz", logits=logits.numpy(), labels=logits.argmax(1).numpy())
    command = ["score", "a.npz", "--max-error", "0.02", "--out", "run"]
    assert main(command) == 0
    assert "it would probably need more labelled images" in stored(here / "run")["action"]["text"]
    assert main([*command, "--max-miss", "0=0.1"]) == 1


def test_unguarded_false_alarms_are_the_models_own_at_any_prevalence(here):
    file = rare_defects(here / "a.csv", 4000, 0.3, 2.5)
    results = surefoot.score(file, prevalence=0.01, max_miss={"defect": 0.05})
    table = np.genfromtxt(file, delimiter=",", names=True, dtype=None, encoding="utf-8")
    own = (table["defect"][table["label"] == "ok"] > 0.5).mean()
    before = results.estimate("false_alarms_unguarded:defect", "guard")
    assert own > 0.04 and before.value == pytest.approx(own, abs=0.01)
    assert f"false alarms go from {before.value:.1%}" in results.verdict


def test_a_guard_with_only_a_prevalence_is_offered_a_limit_on_its_misses(here):
    rare_defects(here / "a.csv", 2000, 0.2, 4.5)
    assert main(["score", "a.csv", "--prevalence", "0.005", "--out", "run"]) == 0
    found = stored(here / "run")
    assert found["action"]["kind"] == "use_guard" and found["guard"]["worst_class"]["missed"] > 0.1
    assert "add --max-miss defect=0.05" in found["action"]["text"]


@pytest.mark.parametrize("scale", [1, 0.3])
def test_a_guard_whose_method_is_less_honest_under_a_shift_says_so(scale):
    logits, labels = calibrated()
    guard = surefoot.score(logits[:200], labels[:200], kind="logits", methods="vanilla").findings.guard
    methods = {"vanilla+temperature": logits, "vanilla+shift-aware": logits * scale}
    findings = run({"vanilla": logits} | dict.fromkeys(methods, logits), labels, shifted={("noise", 0.1): logits})
    noisy = Condition("test", "noise", 0.1)
    more = {(name, noisy): evaluate(each, labels) for name, each in methods.items()}
    findings = replace(findings, evaluations=findings.evaluations | more, command="surefoot audit")
    point = worse_under_shift(findings, replace(guard, method="vanilla+shift-aware+gate"))
    assert (point is None) == (scale == 1)
    if point:
        own, bare = (findings.estimate("ece", name, noisy).value for name in ("vanilla+shift-aware", "vanilla"))
        assert f"{own:.1%} against {bare:.1%} under noise at strength 0.1" in point.text
        assert "--guard vanilla+temperature" in point.text


def test_the_options_that_an_audit_and_its_guard_suggest_can_be_typed(here):
    noise = np.random.default_rng(0).integers(0, 60, (60, 8, 8), dtype=np.uint8)
    for number, pixels in enumerate(noise):
        (folder := here / "test" / ("ok", "defect")[number % 2]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels + 190 * (number % 2)).save(folder / f"{number}.png")
    (here / "net.py").write_text(
        "from torch import nn\ndef build():\n    return nn.Sequential(nn.Conv2d(1, 2, 8), nn.Flatten())\n"
    )
    weight = torch.tensor([-0.1, 0.1]).view(2, 1, 1, 1).expand(2, 1, 8, 8).clone()
    torch.save({"0.weight": weight, "0.bias": torch.tensor([3.2, -3.2])}, "best.pt")
    command = "audit net.py:build test --weights best.pt --mean 0 --std 1 --methods vanilla --shifts none --out run"
    assert main(shlex.split(f"{command} --set guard.unfamiliar=0")) == 0
    assert stored(here / "run")["action"]["command"].endswith("--classes ok,defect")
    assert follow(here / "run") == 0
    assert surefoot.Results.load("run").estimate("accuracy").value == 1

    with pytest.raises(surefoot.InputError, match=r"--model net\.py:build"):
        surefoot.Guard.load("run")
    assert "--shifts tries" in surefoot.Results.load("run").verdict
    for file in (here / "test").glob("*/*.png"):  # recalibrating takes new images
        Image.open(file).rotate(90).save(file)
    again = surefoot.recalibrate("run", "test", model="net.py:build", out="again").verdict
    assert "--shifts" not in again and "surefoot audit tries noise" in again


def test_classes_with_commas_are_a_file_only_if_they_name_one(here):
    (here / "a,b").write_text("cat\ndog\n")
    assert ModelOptions(name="lenet5", classes="a,b").class_names() == ("cat", "dog")
    assert ModelOptions(name="lenet5", classes="ok, no good").class_names() == ("ok", "no good")
    with pytest.raises(surefoot.InputError, match="cannot be read"):
        ModelOptions(name="lenet5", classes="gone, names.txt").class_names()
