"""Figures by slice, the verdict on them, and the slices and labels that a run finds by itself."""

import csv
import json
import re
import shlex

import numpy as np
import pandas
import pyarrow
import pytest
import torch
from PIL import Image
from pyarrow import parquet
from sklearn.metrics import accuracy_score, average_precision_score, log_loss, roc_auc_score
from synthetic import colour_net, logits_and_labels, write_folders
from torch import nn

import surefoot
from surefoot.cli import main
from surefoot.core.errors import InputError
from surefoot.metrics.disparity import Rates
from surefoot.metrics.weak_slices import Candidate, weak_slices
from surefoot.report.slices import estimates

QUICK = {"mean": 0, "std": 1, "methods": "vanilla", "shifts": "none", "progress": False}


def figures(results, name, method="vanilla"):
    return {row["metric"]: row["value"] for row in results.slices() if (row["slice"], row["method"]) == (name, method)}


def rows_of(file):
    with file.open(newline="") as text:
        return list(csv.DictReader(text))


def states(results):
    return {each.name: each.state for each in results.findings.slices}


def sites_frame(rows=1500):
    """At the site "south", a third of the labels are drawn anew, whatever the model says."""
    logits, labels = logits_and_labels(rows, 3)
    random = np.random.default_rng(0)
    site = random.choice(["north", "east", "south"], rows)
    labels = np.where((site == "south") & (random.random(rows) < 0.5), random.integers(3, size=rows), labels)
    frame = pandas.DataFrame(logits.numpy(), columns=["ant", "bee", "cow"])
    return frame.assign(label=frame.columns[labels], Site=site, age=random.integers(20, 90, rows), camera="one")


def test_a_table_of_outputs_gives_each_figure_by_slice_and_names_the_worse_one(tmp_path, capsys):
    frame, run = sites_frame(), tmp_path / "run"
    frame.to_csv(tmp_path / "outputs.csv", index=False)
    assert main(["score", str(tmp_path / "outputs.csv"), "--by", "site", "age", "--out", str(run)]) == 0
    said = " ".join(capsys.readouterr().out.split())
    assert "measurably worse where Site is “south”" in said
    assert "the guard accepts there" in said
    rows, results = rows_of(run / "slices.csv"), surefoot.Results.load(run)
    assert list(rows[0]) == ["by", "slice", "count", "method", "metric", "value", "low", "high"]
    assert {row["method"] for row in rows} == {*results.methods, "guard"}
    assert "camera was ignored" in results.verdict
    accepted = np.asarray(results.guard(frame).accepted)  # `age` is no class here either
    for name, part in frame.groupby("Site"):
        probs = torch.tensor(part[["ant", "bee", "cow"]].to_numpy()).softmax(1).numpy()
        truth, own = pandas.Categorical(part.label).codes, figures(results, name)
        assert {row["count"] for row in rows if row["slice"] == name} == {str(len(part))}
        assert own["accuracy"] == pytest.approx(accuracy_score(truth, probs.argmax(1)))
        assert own["nll"] == pytest.approx(log_loss(truth, probs), rel=1e-5)
        assert own["auroc"] == pytest.approx(roc_auc_score(truth == probs.argmax(1), probs.max(1)), abs=1e-5)
        assert figures(results, name, "guard")["answered"] == pytest.approx(accepted[part.index].mean(), abs=0.04)
    listed = json.loads((run / "verdict.json").read_text())["failures"]["slices"]
    assert [each["slice"] for each in listed if each["state"] == "worse"] == ["south"]
    assert estimates(results.findings, 0)["accuracy"].draws is not None  # for comparing two runs later


@pytest.mark.parametrize("output", ["prob_sick", "score"])
def test_measurements_beside_a_lone_probability_are_not_taken_for_classes(output):
    random = np.random.default_rng(0)
    chance, age = random.random(100), random.integers(20, 90, 100)
    is_sick = random.random(100) < chance
    frame = pandas.DataFrame({output: chance, "label": is_sick * 1, "age": age, "bmi": random.normal(25, 3, 100)})
    results = surefoot.score(frame, methods="vanilla")
    assert results["accuracy"] == pytest.approx(accuracy_score(is_sick, chance > 0.5))
    assert "The columns age, bmi were ignored" in results.verdict


def test_a_slice_of_a_multi_label_model_has_its_own_map():
    random, site = np.random.default_rng(0), np.array(["new", "old"] * 100)
    present = random.random((200, 4)) < 0.3
    logits = 4 * present - 2 + random.normal(size=(200, 4)) * np.where(site == "old", 3, 1)[:, None]
    results = surefoot.score(logits, present * 1, kind="logits", methods="vanilla", by={"site": site})
    assert figures(results, "old")["map"] == pytest.approx(average_precision_score(present[1::2], logits[1::2]))
    assert states(results) == {"new": "not_worse", "old": "worse"}


def test_a_study_takes_its_slices_to_the_test_set_that_it_cuts(tmp_path):
    files = sorted(write_folders(tmp_path / "photos").rglob("*.png"))
    rows = "".join(f"{file.parent.name}/{file.name},{file.parent.name == 'red'}\n" for file in files)
    (tmp_path / "sites.csv").write_text("file,indoors\n" + rows)
    sets, training = '[data]\ntrain = "photos"\ntest = 0.5\n', '[model]\nname = "lenet5"\n[training]\nepochs = 1\n'
    (tmp_path / "study.toml").write_text(
        'metadata = "sites.csv"\nmethods = "vanilla"\nshifts = "none"\n' + sets + training
    )
    results = surefoot.study(tmp_path / "study.toml", by="indoors", progress=False)
    assert [each.name for each in results.findings.slices] == ["False", "True"]
    assert sum(each.count for each in results.findings.slices) == 30


def test_other_columns_in_the_same_folder_give_other_slices(tmp_path):
    logits, labels = logits_and_labels(200)
    for sites in (["a", "b"] * 100, ["a"] * 100 + ["b"] * 100):
        results = surefoot.score(logits, labels, kind="logits", methods="vanilla", by={"site": sites}, out=tmp_path)
        right = (logits.argmax(1) == labels).numpy()[np.array(sites) == "a"]
        assert figures(results, "a")["accuracy"] == pytest.approx(right.mean())


def test_a_few_bad_patients_do_not_make_their_site_worse_and_are_not_named(tmp_path):
    random, patient = np.random.default_rng(0), np.arange(30).repeat(40)
    wrong = random.random(1200) < np.where(patient < 2, 0.9, 0.1)
    frame = pandas.DataFrame({"label": wrong * 1, "pred_label": 0, "confidence": random.uniform(0.8, 0.95, 1200)})
    frame["site"] = np.where(patient < 8, "small", "large")
    assert states(surefoot.score(frame, by="site", methods="vanilla"))["small"] == "worse"
    frame["patient"] = [f"Smith-{number}" for number in patient]
    results = surefoot.score(frame, by="site,patient", methods="vanilla", out=tmp_path)
    assert (states(results)["small"], states(results)["Smith-0"]) == ("not_worse", "too_few_groups")
    assert "Smith" in (tmp_path / "slices.csv").read_text()
    assert not any("Smith" in (tmp_path / name).read_text() for name in ("report.html", "verdict.json"))


def test_a_slice_that_is_only_more_overconfident_is_named():
    random, site = np.random.default_rng(0), np.array(["old", "new"] * 500)
    frame = pandas.DataFrame({"label": (random.random(1000) < 0.3) * 1, "pred_label": 0, "site": site})
    frame["confidence"] = np.where(site == "new", 0.95, 0.7) + random.uniform(-0.02, 0.02, 1000)
    assert "more overconfident where site is “new”" in surefoot.score(frame, by="site", methods="vanilla").verdict


@pytest.mark.parametrize("kept_in", ["manifest", "parquet", "table", "metadata.csv"])
def test_columns_are_found_wherever_a_set_keeps_them(tmp_path, kept_in):
    root = write_folders(tmp_path / "set", per_class=10)
    files = sorted(file.relative_to(root) for file in root.rglob("*.png"))[::-1]
    frame = pandas.DataFrame({"file": map(str, files), "label": [file.parent.name for file in files]})
    frame["site"] = ["=1+1<b>" if name == "red" else "other" for name in frame.label]
    data, options = root, {}
    if kept_in == "manifest":
        frame.to_csv(data := root / "list.csv", index=False, sep=";")
    elif kept_in == "parquet":
        columns = {"image": [(root / file).read_bytes() for file in files], "label": frame.label, "site": frame.site}
        parquet.write_table(pyarrow.table(columns), data := tmp_path / "set.parquet")
    else:
        frame.drop(columns="label").to_csv(table := root / "metadata.csv", index=False)
        options = {"metadata": table.rename(tmp_path / "sites.csv")} if kept_in == "table" else {}
    results = surefoot.audit(colour_net(), data, by="site", out=tmp_path / "run", **options, **QUICK)
    recall = next(row["recall"] for row in rows_of(tmp_path / "run" / "per_class.csv") if row["class"] == "red")
    assert figures(results, "=1+1<b>")["accuracy"] == pytest.approx(float(recall))
    assert "'=1+1" in (tmp_path / "run" / "slices.csv").read_text()
    assert "1<b>" not in (tmp_path / "run" / "report.html").read_text()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"by": "sight"}, "no column 'sight' for --by.*Site"),
        ({"by": "remark"}, "a different value for every image"),
        ({"by": {"site": ["a", "b"]}}, "a row for each in order"),
        ({"by": "site", "metadata": "nowhere.csv"}, "does not exist"),
        ({"by": [1, 2]}, "names of columns"),
    ],
)
def test_bad_columns_are_refused_before_any_work(tmp_path, options, message):
    frame = sites_frame(50).drop(columns="age").assign(remark=[f"seen by {row}" for row in range(50)])
    with pytest.raises(InputError, match=message):
        surefoot.score(frame, out=tmp_path / "run", **options)
    assert not (tmp_path / "run").exists()


def test_a_slice_of_masks_has_the_figures_of_those_masks_alone():
    torch.manual_seed(0)
    masks = (torch.rand(40, 16, 16) < 0.1).long()
    noise = torch.tensor([1.0, 2.5]).repeat(20).view(-1, 1, 1, 1)
    logits = 3 * nn.functional.one_hot(masks).movedim(3, 1) + noise * torch.randn(40, 2, 16, 16)
    results = surefoot.score(logits, masks, kind="logits", methods="vanilla", by={"scanner": ["new", "old"] * 20})
    alone = surefoot.score(logits[1::2], masks[1::2], kind="logits", methods="vanilla")
    for name in ("miou", "dice", "ece", "nll", "auroc"):
        assert figures(results, "old")[name] == pytest.approx(alone[name])
    assert states(results) == {"new": "not_worse", "old": "worse"}
    assert results.findings.slices[1].error[0] == pytest.approx(1 - alone["foreground_iou"])


def test_a_field_of_cocos_images_slices_a_detector_and_its_misses_count(tmp_path):
    random = np.random.default_rng(0)
    images = [{"id": at, "file_name": f"{at}.jpg", "width": 400, "height": 99, "light": "day"} for at in range(60)]
    for image in images[::3]:
        image["light"] = "night"
    images[1]["light"] = "fog"  # nothing is found in it
    objects = [
        {"image_id": at, "category_id": 1 + x % 2, "bbox": [80 * x, 0, 50, 50]} for at in range(60) for x in range(4)
    ]
    found = [each for each in objects if each["image_id"] != 1 and (each["image_id"] % 3 or random.random() < 0.5)]
    boxes = [
        each | {"bbox": [*each["bbox"][:2], random.uniform(22, 60), 50], "score": random.uniform(0.5, 1)}
        for each in found
    ]

    def scored(kept, **options):
        ids, categories = {image["id"] for image in kept}, [{"id": 1, "name": "a"}, {"id": 2, "name": "b"}]
        annotations = [each | {"id": number} for number, each in enumerate(objects, 1) if each["image_id"] in ids]
        (tmp_path / "truth.json").write_text(
            json.dumps({"images": kept, "annotations": annotations, "categories": categories})
        )
        (tmp_path / "boxes.json").write_text(json.dumps([each for each in boxes if each["image_id"] in ids]))
        return surefoot.score(tmp_path / "boxes.json", tmp_path / "truth.json", methods="vanilla", **options)

    results, alone = scored(images, by="light"), scored(images[::3])
    for name in ("map", "map50", "recall", "fp", "fn", "ece", "lrp"):
        assert figures(results, "night")[name] == pytest.approx(alone[name])
    assert states(results) == {"day": "not_worse", "fog": "too_few_groups", "night": "worse"}
    assert figures(results, "fog")["recall"] == 0


class StrongestColour(nn.Module):
    def forward(self, images):
        return 3 * images.mean((2, 3)).log()


@pytest.mark.parametrize("weakness", ["darkest", "smallest", None])
def test_a_weak_slice_is_found_without_a_column(tmp_path, weakness):
    random = np.random.default_rng(0)
    for number in range(400):
        colour, is_planted = number % 3, weakness and number < 40
        label = (colour + (random.random() < (0.6 if is_planted else 0.08))) % 3
        side = 8 if is_planted and weakness == "smallest" else 12
        pixels = (random.uniform(60, 140, (side, side, 3)) + 60 * np.eye(3)[colour]) * random.uniform(0.8, 1.2)
        pixels *= 0.4 if is_planted and weakness == "darkest" else 1
        (folder := tmp_path / "set" / str(label)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels.astype(np.uint8)).save(folder / f"image-{number}.png")
    results = surefoot.audit(StrongestColour(), tmp_path / "set", size=12, out=tmp_path / "run", **QUICK)
    if not weakness:
        assert not results.findings.weak_slices
        assert "Is it worse on some images?" not in results.verdict
        return
    assert f"In the {weakness} 10% of the images" in results.verdict
    members = {row["id"].partition("-")[2] for row in rows_of(tmp_path / "run" / "weak_slices.csv")}
    assert members == {f"{number}.png" for number in range(40)}
    picture = results.findings.weak_slices[0].pictures[0].uri
    assert picture in (tmp_path / "run" / "report-examples.js").read_text()
    assert picture not in (tmp_path / "run" / "report.html").read_text()


def test_a_site_that_misses_a_rare_class_is_named_though_its_error_is_no_higher(tmp_path):
    places = np.arange(3000)
    site, is_defect = places % 3, places < 90
    is_wrong = np.where(is_defect, (site == 0) & (places < 54), places // 3 % np.where(site == 0, 33, 20) == 0)
    chance = np.where(is_defect != is_wrong, 0.9, 0.1) + np.random.default_rng(0).uniform(-0.05, 0.05, 3000)
    sites = np.array(["Porto", "Lyon", "Graz"])[site]
    results = surefoot.score(chance, is_defect * 1, by={"site": sites}, progress=False, out=tmp_path)
    assert states(results) == {"Porto": "misses_more", "Lyon": "not_worse", "Graz": "not_worse"}
    assert "It misses measurably more where site is “Porto”" in results.verdict
    assert "it finds 40.0% (" in results.verdict and "“1” images, against 100.0% elsewhere" in results.verdict
    assert surefoot.Results.load(tmp_path).findings.slices == results.findings.slices


@pytest.mark.parametrize("asked", [[], ["--max-error", "0.1"]])
def test_the_options_that_the_verdict_gives_for_a_promise_in_every_slice_work(tmp_path, asked):
    sites_frame(6000).drop(columns="age").to_csv(tmp_path / "outputs.csv", index=False)
    command = ["score", str(tmp_path / "outputs.csv"), "--by", "site", "--out", str(tmp_path / "run")]
    main([*command, *asked])
    verdict = " ".join(surefoot.Results.load(tmp_path / "run").verdict.split())
    options = re.search(r"repeat the run with (--max-error \S+ --promise-on Site)", verdict)[1]
    assert ("in place of the level that you gave" in verdict) == bool(asked)
    assert main([*command, *shlex.split(options)]) == 0


def test_the_arguments_that_the_verdict_gives_for_misses_in_every_slice_work():
    random = np.random.default_rng(0)
    site, is_defect = random.choice(["Porto", "Lyon"], 6000), random.random(6000) < 0.1
    log_odds = random.normal(size=6000) + np.where(is_defect, np.where(site == "Porto", 0, 3), -3)
    given = {"predictions": 1 / (1 + np.exp(-log_odds)), "truth": is_defect * 1, "by": {"site": site}}
    verdict = " ".join(surefoot.score(**given).verdict.split())
    level = float(re.search(r"with max_miss=\{'1': (\S+)\}, promise_on='site'\.", verdict)[1])
    assert surefoot.score(**given, max_miss={"1": level}, promise_on="site").findings.guard.promises[0].kept


def test_a_weak_class_is_shown_as_itself_and_named_once(tmp_path):
    random = np.random.default_rng(0)
    labels = np.arange(300) % 3
    colours = (labels + (random.random(300) < np.where(labels == 2, 0.4, 0.03))) % 3
    images = torch.from_numpy(random.uniform(0.2, 0.6, (300, 3, 8, 8)) + 0.3 * np.eye(3)[colours, :, None, None])
    data = torch.utils.data.TensorDataset(images.float(), torch.from_numpy(labels))
    results = surefoot.audit(StrongestColour(), data, methods="vanilla", shifts="none", progress=False, out=tmp_path)
    assert [(each.by, each.name, each.count) for each in results.findings.weak_slices] == [("class", "2", 100)]
    assert "“2”" in results.verdict and "Is it worse on some images?" not in results.verdict
    assert "The “2” images" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize(("named_size", "reported"), [(120, "sharpness"), (200, "cluster")])
def test_a_named_slice_stands_in_for_a_cluster_only_if_they_are_much_the_same(named_size, reported):
    places = np.arange(2000)
    wrong = places // 2 % 10 < np.select([places < 100, places < 200], [5, 2], 1)
    tried = [Candidate("sharpness", "sharpest", places < named_size), Candidate("cluster", "", places < 100)]
    found = weak_slices(Rates(wrong * 1.0, np.ones(2000), places), tried, places % 2 == 0)
    assert found[0].by == reported


@pytest.mark.parametrize("flipped_share", [0, 0.05])
def test_flipped_labels_come_first_and_their_share_is_estimated(tmp_path, flipped_share):
    random = np.random.default_rng(0)
    honest = torch.from_numpy(6 * random.standard_normal((4000, 10))).float()
    truth = (honest + torch.from_numpy(random.gumbel(size=(4000, 10)))).argmax(1).numpy()
    flipped = random.random(4000) < flipped_share
    labels = np.where(flipped, (truth + random.integers(1, 10, 4000)) % 10, truth)
    results = surefoot.score(2 * honest, labels, kind="logits", methods="vanilla", out=tmp_path)
    _, low, high = results.findings.label_noise.share
    assert low <= flipped.mean() <= high
    assert ("of the labels look wrong" in results.verdict) == bool(flipped_share)
    rows = rows_of(tmp_path / "label_errors.csv")
    probabilities, listed = np.array([float(row["probability"]) for row in rows]), [int(row["id"]) for row in rows]
    assert (np.diff(probabilities) <= 0).all()
    probable = flipped[listed][probabilities > 0.5]
    assert len(probable) - probable.sum() <= 3 + 0.15 * len(probable)
    assert probable.sum() >= 0.7 * flipped.sum()


def test_a_mask_with_a_wrong_region_is_listed(tmp_path):
    torch.manual_seed(0)
    masks = torch.randint(3, (60, 1, 1)).expand(-1, 32, 32).clone()
    logits = 7 * nn.functional.one_hot(masks).movedim(3, 1) + 2 * torch.randn(60, 3, 32, 32)
    masks[17, :16] = (masks[17, :16] + 1) % 3
    surefoot.score(logits, masks, kind="logits", methods="vanilla", out=tmp_path)
    first = rows_of(tmp_path / "label_errors.csv")[0]
    assert (first["id"], float(first["area"])) == ("17", pytest.approx(0.45, abs=0.1))


def test_reencoded_and_resized_training_images_are_listed_and_kept(tmp_path):
    random = np.random.default_rng(0)
    made = {}
    for split, count in (("train", 60), ("test", 30)):
        for number in range(count):
            (folder := tmp_path / split / ("blue", "green", "red")[number % 3]).mkdir(parents=True, exist_ok=True)
            coarse = Image.fromarray(random.integers(0, 255, (5, 5, 3), dtype=np.uint8))
            made[split, number] = coarse.resize((96, 96), Image.Resampling.BICUBIC)
            made[split, number].save(folder / f"{number}.png")
    made["train", 0].save(tmp_path / "test" / "blue" / "again.jpg", quality=60)
    made["train", 4].resize((200, 150)).save(tmp_path / "test" / "green" / "larger.jpg")
    made["train", 5].resize((40, 40)).save(tmp_path / "test" / "red" / "smaller.png")
    options = {"train": tmp_path / "train", "size": 16, "out": tmp_path / "run"}
    results = surefoot.audit(colour_net(), tmp_path / "test", **options, **QUICK)
    pairs = {row["id"]: row["training_id"] for row in rows_of(tmp_path / "run" / "near_copies.csv")}
    assert pairs == {"blue/again.jpg": "blue/0.png", "green/larger.jpg": "green/4.png", "red/smaller.png": "red/5.png"}
    assert results.findings.images["test"] == 33
    assert "3 of 33 test images look like near-copies" in results.verdict


def test_defective_parts_that_look_like_training_images_stay_in_the_figures(tmp_path):
    generator = torch.Generator().manual_seed(0)
    parts = nn.functional.interpolate(torch.rand(560, 3, 4, 4, generator=generator), 32, mode="bilinear")
    train, test = parts[:60], torch.cat([parts[60:], parts[:4]])
    test[-4:, :, 9, 9] = 0  # the same parts on the same fixture, but with a pinhole
    labels = torch.arange(60) % 2, torch.cat([torch.arange(500) % 2, torch.full((4,), 2)])
    train, test = (torch.utils.data.TensorDataset(*each) for each in zip((train, test), labels, strict=True))
    options = {"methods": "vanilla", "shifts": "none", "progress": False}
    results = surefoot.audit(StrongestColour(), test, train=train, classes=["bolt", "nut", "defect"], **options)
    assert results.findings.images["test"] == 504
    assert "among them 4 of the 4 “defect” images. They were kept" in results.verdict
