"""Ordinary inputs that have one right reading, or none."""

import json

import pytest
import torch
from PIL import Image

import surefoot

CORNERS = [[10 * step, 10, 10 * step + 8, 30] for step in range(4)]
QUICK = {"methods": "vanilla", "shifts": "none", "progress": False}


def detector(images):
    boxes = {"boxes": torch.tensor(CORNERS).float(), "scores": torch.full((4,), 0.9), "labels": torch.ones(4).long()}
    return [boxes] * len(images)


def entries(count, objects, score=None):
    boxes = [{"category_id": 1, "bbox": [left, top, 8, 20], "score": score} for left, top, *_ in CORNERS[:objects]]
    return [box | {"image_id": image, "id": 9 * image + at} for image in range(count) for at, box in enumerate(boxes)]


@pytest.fixture
def saved(tmp_path):
    def save(name, content):
        (tmp_path / f"{name}.json").write_text(json.dumps(content))
        return tmp_path / f"{name}.json"

    images = [{"id": number, "file_name": f"{number}.png", "width": 64, "height": 48} for number in range(15)]
    truth = {"images": images, "annotations": entries(15, 4), "categories": [{"id": 1, "name": "cell"}]}
    return save, save("truth", truth)


def test_a_method_is_not_recommended_for_missing_objects(saved):
    save, truth = saved
    sure = entries(15, 1, 0.99)
    members = [save("first", sure + [box for box in entries(15, 4, 0.5) if box["bbox"][0]]), save("second", sure)]
    results = surefoot.score(members, truth, methods="vanilla,ensemble", settings={"task.votes": 2})
    assert results.estimate("hit_nll", "ensemble").value < results["hit_nll"]
    assert results.recommended == "vanilla"


@pytest.mark.parametrize("boxes", [[], entries(1, 1, 0.9), entries(15, 4, 0.25)])
def test_too_few_boxes_leave_the_calibrators_out(saved, boxes):
    save, truth = saved
    results = surefoot.score(save("few", boxes), truth)
    assert results.methods == ["vanilla"]
    assert "too few boxes" in results.findings.skipped["vanilla+temperature"]


def test_an_empty_folder_of_labels_found_nothing(saved, tmp_path):
    (tmp_path / "predict/labels").mkdir(parents=True)
    assert surefoot.score(tmp_path / "predict", saved[1])["map"] == 0


def test_voc_files_in_split_folders_and_the_boxes_saved_from_them(tmp_path):
    sides = [
        "".join(f"<{tag}>{value}</{tag}>" for tag, value in zip(("xmin", "ymin", "xmax", "ymax"), box, strict=True))
        for box in CORNERS
    ]
    objects = "".join(f"<object><name>cell</name><bndbox>{box}</bndbox></object>" for box in sides)
    for split, count in (("train", 3), ("test", 2)):
        (tmp_path / "data" / split).mkdir(parents=True)
        for number in range(count):
            Image.new("RGB", (64, 48), number).save(tmp_path / f"data/{split}/im{number}.png")
            (tmp_path / f"data/{split}/im{number}.xml").write_text(f"<annotation>{objects}</annotation>")
    settings = {"task.save": str(tmp_path / "boxes.json")}
    results = surefoot.audit(
        detector, tmp_path / "data", classes=["__background__", "cell"], settings=settings, **QUICK
    )
    assert (results["map"], results["tp"]) == pytest.approx((1, 8))
    assert surefoot.score(tmp_path / "boxes.json", tmp_path / "data")["map"] == pytest.approx(1)


def test_unnamed_yolo_classes_never_join_the_background(tmp_path):
    for folder in ("images", "labels"):
        (tmp_path / folder).mkdir()
    Image.new("RGB", (64, 48)).save(tmp_path / "images/a.png")
    (tmp_path / "labels/a.txt").write_text("0 0.5 0.5 0.2 0.2")
    with pytest.raises(surefoot.InputError, match="only numbers its classes"):
        surefoot.audit(detector, tmp_path, classes=["__background__", "cell"], **QUICK)


def test_unknown_boxes_must_be_saved_too(saved):
    save, truth = saved
    with pytest.raises(surefoot.InputError, match="in memory"):
        surefoot.score(save("found", entries(15, 4, 0.9)), truth, ood=detector([None]))
