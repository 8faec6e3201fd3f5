"""Unknown sets from end to end: their classes, their pictures, and other terms without another pass."""

import csv

import numpy as np
import pixel_toys
import pytest
import torch
from detection.scenes import squares
from PIL import Image
from synthetic import colour_net, logits_and_labels, write_folders
from torch.utils.data import TensorDataset

import surefoot
from surefoot.data.sources import open_images
from surefoot.report.abstention import class_rows
from surefoot.report.html.page import render
from surefoot.tasks.classification.loader import ClassificationLoader

QUIET = {"shifts": "none", "methods": "vanilla", "progress": False}
PLAIN = {"mean": 0, "std": 1}


def sheet(path):
    with path.open() as file:
        return list(csv.DictReader(file))


def test_classes_are_ranked_by_acceptance_and_the_surest_unknowns_are_shown(photos):
    net, generator = colour_net().eval(), torch.Generator().manual_seed(0)
    images, labels = torch.rand(60, 3, 1, 1, generator=generator).expand(-1, -1, 12, 12), torch.arange(60) % 4
    confidence, predicted = net(images).softmax(1).max(1)
    threshold = confidence.sort().values[29:31].mean().item()
    ood = {"odd": TensorDataset(images, labels)}
    findings = surefoot.audit(net, photos, ood=ood, threshold=threshold, **QUIET, **PLAIN).findings
    rows, passes = class_rows(findings, "vanilla", "odd"), confidence >= threshold
    expected = {str(label): passes[labels == label].float().mean().item() for label in range(4)}
    assert {row[0]: row[2] for row in rows} == pytest.approx(expected)
    assert [row[2] for row in rows] == sorted((row[2] for row in rows), reverse=True)
    named = predicted[passes & (labels == int(rows[0][0]))].bincount()
    assert named[findings.classes.index(rows[0][5])] == named.max()
    assert f"really “{labels[confidence.argmax()]}”" in findings.fooled["odd"].pictures[0].caption


def test_an_unknown_set_keeps_its_class_names_out_of_its_key_and_needs_none(tmp_path):
    folders, task_loader = (
        write_folders(tmp_path / "odd", per_class=2, classes=("x", "y", "z")),
        ClassificationLoader({}),
    )
    images = task_loader.open_data(folders, "test", labelled=False)
    assert (images.targets, images.select([5, 0]).kinds) == (None, ["z", "x"])
    assert images.key == open_images(folders, labelled=False).key
    assert task_loader.open_data(folders / "x", "test", labelled=False).kinds is None


def test_other_terms_need_no_pass_and_agree_with_every_other_way_to_ask(photos, tmp_path, watcher):
    ood, run = {"odd": write_folders(tmp_path / "odd", per_class=4, seed=5)}, tmp_path / "run"
    options = {"ood": ood, "out": run, "shifts": "none", "methods": "vanilla,energy", "ood_share": 0.4, **PLAIN}
    surefoot.audit(colour_net(), photos, **options)
    first, grid = surefoot.Results.load(run), sheet(run / "abstention.csv")
    watcher.take()
    second = surefoot.audit(colour_net(), photos, threshold=0.6, **options)
    assert watcher.take() == []
    for method, dataset in (("vanilla", "test"), ("vanilla+energy", "odd")):
        counts = first.abstention(0.6, method, dataset=dataset)
        assert counts == pytest.approx({name: second.estimate(name, method, dataset=dataset).value for name in counts})
        (row,) = (row for row in grid if (row["method"], row["dataset"], row["threshold"]) == (method, dataset, "0.6"))
        assert counts == pytest.approx({name: float(row[name]) for name in counts})
    assert sum(counts[name] for name in ("ct", "cf", "ut", "uf")) == pytest.approx(60 / 0.6)
    with pytest.raises(surefoot.InputError, match="from 0 to 1"):
        first.abstention(90)


def test_a_scorer_counts_at_any_threshold():
    logits, labels = map(torch.as_tensor, logits_and_labels(500))
    scorer = surefoot.Scorer()
    scorer.update(logits=logits, labels=labels)
    confidence, predicted = logits.softmax(1).max(1)
    assert scorer.abstention(0.7)["cf"] == ((confidence >= 0.7) & (predicted != labels)).sum()


def test_scores_are_shown_only_where_they_differ():
    logits, labels = logits_and_labels(400)
    names = "vanilla,energy,entropy,gen,max-logit,vanilla+temperature+gen"
    results = surefoot.score(logits, labels, ood={"flat": logits / 8}, methods=names, kind="logits", threshold=0.5)
    page = render(results.findings)
    reliability, ranking = (page.split(f'id="{name}"')[1].split("</section>")[0] for name in ("reliability", "ranking"))
    assert [name for name in results.methods if f">{name}<" in reliability] == ["vanilla", "vanilla+temperature+gen"]
    assert all(f">{name}<" in ranking for name in results.methods)
    assert "not the same rate, but higher by" in results.verdict


def test_the_verdict_sees_when_unknowns_are_flagged_as_mistakes_are():
    logits, labels = map(np.asarray, logits_and_labels(4000))
    ood = {"twins": logits[logits.argmax(1) != labels]}
    results = surefoot.score(logits, labels, ood=ood, methods="vanilla,max-softmax", kind="logits", threshold=0.6)
    assert "about the same rate" in results.verdict
    assert "No one-pass method catches them measurably better than your model" in results.verdict
    assert results.estimate("wrong_ood_auroc", dataset="twins").value == pytest.approx(0.5, abs=1e-4)


def test_a_segmenter_is_judged_on_unknown_pixels(tmp_path):
    pixel_toys.write_set(data := tmp_path / "data")
    pixel_toys.write_set(tmp_path / "odd", sizes=[(8, 8)] * 2, seed=9)
    ood = {"same": data / "images", "small": tmp_path / "odd" / "images"}
    results = pixel_toys.audit(pixel_toys.Threshold(), data, ood=ood, ood_share=0.5)
    pure, mix = results.abstention(0.9), results.abstention(0.9, dataset="same")
    assert mix["rar"] == pytest.approx(pure["rar"] / 2)
    assert mix["cf"] == pytest.approx(pure["ct"] + 2 * pure["cf"])
    assert results.abstention(0.9, dataset="small")["rar"] == pytest.approx(mix["rar"])
    assert "as foreground" in render(results.findings)


def test_a_detector_that_finds_nothing_in_unknown_images_loses_nothing_by_them(tmp_path):
    def find(images):
        return [([[1, 1, 9, 9]], [0.95], [0]) if image.max() > 0.5 else ([], [], []) for image in images]

    for name in ("black", "white"):
        (tmp_path / name).mkdir()
        Image.new("RGB", (64, 48), name).save(tmp_path / name / "one.png")
    ood = {name: tmp_path / name for name in ("black", "white")}
    results = surefoot.audit(find, squares(tmp_path / "data"), classes=["green", "red"], ood=ood, **QUIET)
    assert results.abstention(0.9, dataset="black") == results.abstention(0.9)
    assert results.estimate("corridor", dataset="black").value == 0
    assert results.estimate("cf", dataset="white").value == pytest.approx(results["cf"] + 10 * 0.15 / 0.85)
    assert "“green” at 95.0%\none.png: false alarms 1, accepted 1" in render(results.findings)
