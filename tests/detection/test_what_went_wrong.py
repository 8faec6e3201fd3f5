"""The breakdown of a detector's errors, by type and by size, and its lists and pictures of single mistakes."""

import contextlib
import io
from collections import Counter

import hotcoco
import numpy as np
import pytest
from detection.scenes import results_of, scored, squares, table, truth_of, values, written
from PIL import Image, ImageFont
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

import surefoot
from surefoot.cli import main
from surefoot.tasks.detection.boxes import overlap
from surefoot.tasks.detection.drawing import Mark, placed_labels

TIDE = {
    "wrong class": "Cls",
    "loose fit": "Loc",
    "wrong class and loose fit": "Both",
    "duplicate": "Dupe",
    "background": "Bkg",
    "miss": "Miss",
}


def faulty_scene(seed, crowds, images=40):
    """Objects of every size, some of them crowds, and boxes that make every type of error."""
    random, objects, boxes = np.random.default_rng(seed), [], []

    def place():
        return [*random.uniform(0, 300, 2), *(random.choice([20, 60, 150]) * random.uniform(0.7, 1.4, 2))]

    for image in range(images):
        for _ in range(random.integers(0, 6)):
            objects.append((image, label := int(random.integers(1, 4)), box := place(), int(random.random() < crowds)))
            for _ in range(random.integers(0, 3)):
                moved = box + np.tile(box[2:], 2) * random.choice([0.04, 0.3]) * random.uniform(-1, 1, 4)
                given = label if random.random() < 0.8 else int(random.integers(1, 4))
                boxes.append((image, given, moved.tolist(), random.beta(3, 2)))
        boxes.append((image, int(random.integers(1, 4)), place(), random.beta(2, 3)))
    return truth_of(objects, images, [(1, "a"), (2, "b"), (3, "c")]), boxes


@pytest.mark.parametrize("seed", range(3))
def test_errors_and_their_costs_equal_hotcocos(tmp_path, seed):
    """There are no crowds, since hotcoco takes a box beside one for a loose fit, and TIDE does not."""
    truth, boxes = faulty_scene(seed, crowds=0)
    findings = scored(tmp_path, truth, boxes)
    annotations = hotcoco.COCO(str(tmp_path / "truth.json"))
    tide = hotcoco.COCOeval(annotations, annotations.loadRes(results_of(boxes)), "bbox")
    tide.evaluate()
    expected, rows, metrics = tide.tide_errors(), table(findings, "errors"), values(findings)
    for row in rows:
        assert row["at_any_score"] == expected["counts"].get(TIDE[row["error"]], 0)
        assert row["gain_if_mended"] == pytest.approx(expected["delta_ap"][TIDE[row["error"]]], abs=1e-9)
    assert sum(row["at_threshold"] for row in rows) == metrics["fp"] + metrics["fn"]
    assert len(table(findings, "misses")) == metrics["fn"]


@pytest.mark.parametrize("seed", range(2))
def test_ap_by_size_equals_pycocotools(tmp_path, seed):
    truth, boxes = faulty_scene(seed, crowds=0.1)
    for entry in truth["annotations"]:
        entry["area"] *= 0.6  # COCO states the area of the mask
    findings = scored(tmp_path, truth, boxes)
    with contextlib.redirect_stdout(io.StringIO()):
        annotations = COCO(tmp_path / "truth.json")
        coco = COCOeval(annotations, annotations.loadRes(results_of(boxes)), "bbox")
        coco.evaluate(), coco.accumulate(), coco.summarize()
    sizes = table(findings, "by_size")
    assert [row["map"] for row in sizes] == pytest.approx(coco.stats[3:6].tolist(), abs=1e-9)
    assert all(row["map_low"] < row["map"] < row["map_high"] for row in sizes)
    assert sum(row["objects"] * row["recall"] for row in sizes) == pytest.approx(values(findings)["tp"])


def test_a_class_with_one_object_widens_the_interval_by_its_share_of_the_mean(tmp_path):
    """Two classes are always found. The third has one object, which is missed, and could have any AP."""
    found = [(image, label, [300 * label, 0, 200, 200]) for image in range(200) for label in (1, 2)]
    truth = truth_of([*found, (0, 3, [0, 300, 200, 200])], 200, [(1, "a"), (2, "b"), (3, "c")])
    (large,) = table(scored(tmp_path, truth, [(*each, 0.9) for each in found]), "by_size")
    assert [large[f"map50{end}"] for end in ("_low", "", "_high")] == pytest.approx([2 / 3, 2 / 3, 1], abs=0.02)


def test_calibration_by_size(tmp_path):
    """Every box is 90% sure. The large ones are all right, and half of the small ones."""
    objects = [(image, 1, [0, 0, 200, 200]) for image in range(10)] + [(n, 1, [300, 0, 9, 9]) for n in range(5)]
    boxes = [(image, 1, box, 0.9) for image in range(10) for box in ([0, 0, 200, 200], [300, 0, 9, 9])]
    rows = table(scored(tmp_path, truth_of(objects, 10), boxes), "by_size")
    assert [(row["size"], row["precision"], round(row["ece"], 5)) for row in rows] == [
        ("small", 0.5, 0.4),
        ("large", 1, 0.1),
    ]


def test_sizes_are_left_out_where_only_shares_are_known(tmp_path):
    written(tmp_path / "found/0.txt", "0 .5 .5 .2 .2 .9"), written(tmp_path / "labels/0.txt", "0 .5 .5 .2 .2")
    found = surefoot.score(tmp_path / "found", tmp_path / "labels", methods="vanilla").findings
    assert {each.name for each in found.tables} & {"errors", "by_size"} == {"errors"}


def test_each_miss_has_its_cause(tmp_path):
    box, neighbour = [0, 0, 100, 100], [40, 0, 100, 100]
    objects = [*((image, 1, box) for image in range(5)), (3, 1, neighbour)]
    boxes = [(0, 1, box, 0.1), (1, 2, box, 0.9), (2, 1, [60, 0, 100, 100], 0.8), (3, 1, neighbour, 0.7)]
    rows = table(scored(tmp_path, truth_of(objects, 5, [(1, "a"), (2, "b")]), boxes), "misses")
    assert [(row["cause"], row["score"]) for row in sorted(rows, key=lambda row: row["id"])] == [
        ("low score", 0.1),
        ("wrong class", 0.9),
        ("loose fit", 0.8),
        ("merged", 0.7),
        ("not found", None),
    ]


@pytest.mark.parametrize("strays", [1, 12])
def test_objects_whose_labels_were_removed_are_found_unless_the_detector_is_poor(tmp_path, strays):
    """Stray boxes are weak in a good detector. In a poor one they are many, and as confident as its hits."""
    random = np.random.default_rng(0)
    objects = [(image, 1, [100 * at, 0, 50, 50]) for image in range(40) for at in range(8)]
    boxes = [(*each, random.uniform(0.5, 1)) for each in objects]
    scores = (0.3, 0.6) if strays == 1 else (0.5, 1)
    boxes += [(n, 1, [60 * at, 500, 50, 50], random.uniform(*scores)) for n in range(40) for at in range(strays)]
    findings = scored(tmp_path, truth_of([each for each in objects if each[2][0]], 40), boxes)
    is_warned = any("unlabelled.csv" in warning for warning in findings.warnings)
    assert is_warned == any(each.name == "unlabelled" for each in findings.tables) == (strays == 1)
    if is_warned:
        places = Counter((row["x1"], row["y1"]) for row in table(findings, "unlabelled"))
        assert places.keys() == {(0, 0)} and places[0, 0] >= 12


@pytest.mark.parametrize(("bound", "is_easy"), [(0.26, False), (0.5, True)])
def test_a_promise_is_not_called_easy_where_the_model_only_just_meets_it(tmp_path, bound, is_easy):
    """A quarter of the boxes are false, and those are the weak ones. The second class is never found."""
    objects = [(image, label, [300 * label, 0, 50, 50]) for image in range(300) for label in (1, 2)]
    boxes = [(*each, 0.9) for each in objects[::2]] + [(image, 1, [0, 500, 50, 50], 0.4) for image in range(100)]
    truth = written(tmp_path / "truth.json", truth_of(objects, 300, [(1, "a"), (2, "b")]))
    verdict = surefoot.score(written(tmp_path / "found.json", results_of(boxes)), truth, max_error=bound).verdict
    assert "It does not protect “b”" in verdict and ("easily met" in verdict) == is_easy


def test_predict_shows_a_corner_at_the_edge_in_whole_pixels(tmp_path, capsys):
    objects = [(image, 1, [0.536 + 40 * image, 10, 50, 50]) for image in range(10)]
    found = written(tmp_path / "found.json", results_of((*each, 0.9) for each in objects))
    surefoot.score(found, written(tmp_path / "truth.json", truth_of(objects, 10)), out=tmp_path / "run")
    assert main(["predict", str(tmp_path / "run"), str(found)]) == 0
    assert ["1", "10", "51", "60"] in [line.split()[3:7] for line in capsys.readouterr().out.splitlines()]


def test_score_draws_on_the_images_that_it_can_find(tmp_path):
    truth = squares(tmp_path / "set", 4)
    boxes = written(tmp_path / "found.json", results_of([(0, 1, [10, 8, 16, 16], 0.9)]))
    (tmp_path / "set/1.png").unlink()
    (tmp_path / "set/2.png").write_text("damaged")
    Image.new("RGB", (9, 9)).save(tmp_path / "set/3.png")
    found = surefoot.score(boxes, truth, methods="vanilla", out=tmp_path / "run").findings
    assert [each.caption for each in found.galleries[0].pictures] == ["0.png: hits 1, false alarms 0, misses 0."]
    assert "data:image/jpeg" not in (tmp_path / "run/report.html").read_text()


def test_labels_hide_neither_small_objects_nor_each_other():
    starts = np.random.default_rng(0).uniform(0, 380, (60, 2))
    boxes = np.hstack([starts, starts + 14])
    marks = [Mark(box, (0, 0, 0), ["platelet 0.93", "0.93"]) for box in boxes]
    places = np.array([place for *_, place in placed_labels(marks, boxes, (400, 400), ImageFont.load_default(11))])
    assert len(places) > 40 and places.min() >= 0 and places.max() <= 400
    assert not overlap(places[:, None], boxes).any()
    assert np.count_nonzero(overlap(places[:, None], places)) == len(places)
