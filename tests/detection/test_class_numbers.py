"""Classes keep their meaning, however a file numbers or names them."""

import json

import pytest
import torch
from detection.scenes import results_of, squares, truth_of, voc_xml, written
from PIL import Image

import surefoot

NAMES = ["platelet", "red", "white"]
OBJECTS = [(image, label, [10 + 30 * label, 40, 20, 20]) for image in range(8) for label in range(3)]


@pytest.fixture
def described(tmp_path):
    (tmp_path / "data/images").mkdir(parents=True)
    for image in range(8):
        Image.new("RGB", (100, 100)).save(tmp_path / f"data/images/{image}.png")
        written(tmp_path / f"data/labels/{image}.txt", "".join(f"{n} {0.2 + 0.3 * n} .5 .2 .2\n" for n in range(3)))
    return written(tmp_path / "data/data.yaml", f"val: images\nnames: {NAMES}")


def predictions(folder, found=(0, 1, 2), first=1, name="predictions.json"):
    boxes = results_of((image, label + first, box, 0.9) for image, label, box in OBJECTS if label in found)
    return written(folder / name, [each | {"file_name": f"{each['image_id']}.png"} for each in boxes])


def score(boxes, truth, names=None):
    return surefoot.score(boxes, truth, methods="vanilla", settings={"task.names": str(names or "")})


def live_names(guard, labels=(0, 1, 2)):
    return guard(torch.tensor([[0, 0, 9, 9, 0.9, label] for label in labels])).name


@pytest.mark.parametrize("found", [(0, 1, 2), (1, 2), (0, 1)])
@pytest.mark.parametrize("names", [None, "data.yaml", "padded"])
def test_a_guard_from_ultralytics_json_uses_the_models_numbers(tmp_path, described, found, names):
    padded = written(tmp_path / "names.txt", "\n".join(["unused", *NAMES]))
    results = score(predictions(tmp_path, found), described, {"data.yaml": described, "padded": padded}.get(names))
    assert (results["tp"], results["fp"]) == (8 * len(found), 0)
    results.guard.save(tmp_path / "guard")
    guard = surefoot.Guard.load(tmp_path / "guard")
    assert live_names(guard) == NAMES
    assert guard(predictions(tmp_path / "new", [1])).name == ["red"] * 8
    assert guard(written(tmp_path / "text/a.txt", "1 .5 .5 .2 .2 .9").parent).name == ["red"]
    guard.export(json=tmp_path / "table.json")
    assert [each["labels"] for each in json.loads((tmp_path / "table.json").read_text())["classes"]] == [[0], [1], [2]]


def test_results_that_count_from_zero_but_never_find_class_zero(tmp_path, described):
    results = score(predictions(tmp_path, (1, 2), first=0, name="results.json"), described)
    assert (results["tp"], live_names(results.guard)) == (16, NAMES)


@pytest.mark.parametrize(("name", "first"), [("predictions.json", 0), ("test.bbox.json", 0), ("results.json", 1)])
def test_against_coco_truth_the_writer_decides_the_models_numbers(tmp_path, name, first):
    truth = truth_of([(image, label + 1, box) for image, label, box in OBJECTS], 8, list(enumerate(NAMES, 1)))
    guard = score(predictions(tmp_path, name=name), written(tmp_path / "truth.json", truth)).guard
    assert live_names(guard, range(first, first + 3)) == NAMES
    assert guard(predictions(tmp_path / "new", [2])).name == ["white"] * 8


def test_validation_boxes_are_counted_as_the_test_boxes_are(tmp_path, described):
    with pytest.raises(surefoot.InputError, match="has category 0, but the test boxes count from 1"):
        other = predictions(tmp_path / "val", first=0)
        surefoot.score(predictions(tmp_path), described, validation=other, validation_truth=described)


@pytest.mark.parametrize("line", ["{} 0.9 {} 10 30 40", "{},0.9,{},10,30,40", "{}\t0,9\t{}\t10\t30\t40"])
def test_text_files_may_name_their_classes(tmp_path, line):
    lefts = {"traffic light": 1, "class 2": 10, "ant": 20}
    for image in range(3):
        written(tmp_path / f"truth/{image}.xml", voc_xml([(name, (x, 10, 30, 40)) for name, x in lefts.items()]))
        found = [("class 2", 10), ("traffic light", 1), ("unlabelled", 5)]
        written(tmp_path / f"found/{image}.txt", "\n".join(line.format(*each) for each in found))
    results = score(tmp_path / "found", tmp_path / "truth")
    assert (results["tp"], results["fp"], results["fn"]) == (6, 0, 3)
    assert live_names(results.guard) == sorted(lefts)
    assert results.guard(written(tmp_path / "new/a.txt", line.format("ant", 3)).parent).name == ["ant"]


@pytest.mark.parametrize(("names", "label"), [(["dent"], 0), (["dent", "dent"], 1), (["background", "dent"], 1)])
def test_a_class_that_roboflow_lists_twice_is_one(tmp_path, names, label):
    squares(tmp_path, 1)
    truth = truth_of([(0, 1, [10, 8, 16, 16])], 1, [(0, "dent"), (1, "dent")], (64, 48))
    data = written(tmp_path / "truth.json", truth)
    found = [([[10, 8, 26, 24]], [0.9], [label])]
    results = surefoot.audit(lambda _: found, data, classes=names, methods="vanilla", shifts="none", progress=False)
    assert (results["map"], results.guard.classes) == (pytest.approx(1), ("dent",))
    saved = written(tmp_path / "results.json", results_of([(0, label, [10, 8, 16, 16], 0.9)]))
    assert score(saved, data)["map"] == pytest.approx(1)
