"""Files as the formats' own tools write them."""

import numpy as np
import pytest
from detection.scenes import results_of, truth_of, voc_xml, written
from PIL import Image

import surefoot
from surefoot.core.errors import InputError
from surefoot.tasks.detection.data.sources import read_truth

OBJECTS = [(image, 1 + image % 2, [30 + image, 50, 40, 30]) for image in range(24)]
TRUTH = truth_of(OBJECTS, 24, [(1, "cat"), (2, "dog")], (100, 100))
RESULTS = results_of((*each, 0.9) for each in OBJECTS)


def score(boxes, truth, **task):
    return surefoot.score(boxes, truth, methods="vanilla", settings={"task": task})


def score_json(folder, boxes, truth):
    return score(written(folder / "results.json", boxes), written(folder / "truth.json", truth))


def yolo_text(folder, line="{label} {x} 0.65 0.4 0.3 0.9\n"):
    for image, category, (left, *_) in OBJECTS:
        written(folder / f"{image}.txt", line.format(label=category - 1, x=(left + 20) / 100))
    return folder


@pytest.mark.parametrize(
    ("boxes", "truth", "message"),
    [
        ([each | {"bbox": [40, 50, 80, 80]} for each in RESULTS], TRUTH, "x, y, width, height.*outside their images"),
        ([each | {"bbox": [0.4, 0.5, 0.4, 0.3]} for each in RESULTS], TRUTH, "first two pixels"),
        ([{"image_id": 0, "category_id": 1, "score": 1, "segmentation": {}}], TRUTH, "instance masks.*only boxes"),
        (RESULTS, TRUTH | {"annotations": [{"image_id": 0, "segments_info": []}]}, "panoptic"),
        (RESULTS, TRUTH | {"images": [each | {"neg_category_ids": []} for each in TRUTH["images"]]}, "LVIS"),
    ],
)
def test_what_only_looks_like_coco_boxes_is_refused(tmp_path, boxes, truth, message):
    with pytest.raises(InputError, match=message):
        score_json(tmp_path, boxes, truth)


def test_boxes_may_leave_the_image_where_the_objects_do(tmp_path):
    assert score_json(tmp_path, RESULTS, truth_of(OBJECTS, 24, [(1, "cat"), (2, "dog")], (60, 60)))["map"] == 1


def test_boxes_that_find_their_objects_need_not_be_cut_to_the_image(tmp_path):
    objects = [(image, 1, [60, 50, 40, 30]) for image in range(24)]
    boxes = results_of((image, 1, [60, 50, 50, 30], 0.9) for image in range(24))
    assert score_json(tmp_path, boxes, truth_of(objects, 24, size=(100, 100)))["map50"] == 1
    with pytest.raises(InputError, match="outside their images"):
        score_json(tmp_path, [*boxes, boxes[0] | {"bbox": [110, 50, 20, 20]}], truth_of(objects, 24, size=(100, 100)))


def test_guessing_classes_where_one_is_common_is_no_other_numbering(tmp_path):
    objects = [(image, 1, [10, 10, 40, 30]) for image in range(40)]
    boxes = results_of((image, 1 + image % 8, box, 0.9) for image, _, box in objects)
    truth = truth_of(objects, 40, [(number, f"class {number}") for number in range(1, 9)])
    assert score_json(tmp_path, boxes, truth)["tp"] == 5


def test_mmdetections_truth_has_empty_file_names(tmp_path):
    truth = TRUTH | {"images": [each | {"file_name": ""} for each in TRUTH["images"]]}
    assert score_json(tmp_path, RESULTS, truth)["map"] == 1


def test_a_file_name_outranks_an_id_that_is_not_the_truths(tmp_path):
    """Ultralytics takes the id from the file's name, and whole COCO files number their own images."""
    truth = TRUTH | {"images": [each | {"file_name": f"val/{23 - each['id']}.jpg"} for each in TRUTH["images"]]}
    boxes = [each | {"image_id": 23 - each["image_id"]} for each in RESULTS]
    named = [each | {"file_name": f"{each['image_id']}.jpg"} for each in boxes]
    whole = {"annotations": boxes, "images": [{"id": number, "file_name": f"{number}.jpg"} for number in range(24)]}
    assert score_json(tmp_path, named, truth)["map"] == score_json(tmp_path, whole, truth)["map"] == 1


def test_yolo_classes_against_a_truth_that_starts_with_a_heading(tmp_path):
    """As Roboflow's COCO files do."""
    truth = written(tmp_path / "truth.json", TRUTH | {"categories": [{"id": 0, "name": "pets"}, *TRUTH["categories"]]})
    with pytest.raises(InputError, match="boxes of pets lie on objects of cat"):
        score(yolo_text(tmp_path / "found"), truth)
    assert score(tmp_path / "found", truth, names=str(written(tmp_path / "names.txt", "cat\ndog")))["map"] == 1


def test_yolo_text_that_was_appended_to_or_has_the_score_first(tmp_path):
    truth = written(tmp_path / "truth.json", TRUTH)
    assert score(yolo_text(tmp_path / "found", 2 * "{label} {x} 0.65 0.4 0.3 0.9\n"), truth)["fp"] == 0
    with pytest.raises(InputError, match="outside their images"):
        score(yolo_text(tmp_path / "found", "{label} 0.9 {x} 0.65 0.4 0.3\n"), truth)


def test_boxes_of_the_val_split_in_a_yolo_set_with_a_test_split_and_no_names(tmp_path):
    described = written(tmp_path / "data.yaml", "nc: 2\nvalidation: valid/images\ntest: test/images\n")
    for split, stem in (("valid", "a"), ("test", "b")):
        written(tmp_path / split / f"labels/{stem}.txt", "1 0.5 0.5 0.2 0.2")
        (tmp_path / split / "images").mkdir()
        Image.new("RGB", (8, 8)).save(tmp_path / split / f"images/{stem}.png")
    results = score(written(tmp_path / "found/a.txt", "1 0.5 0.5 0.2 0.2 0.9").parent, described)
    assert (results["tp"], results["fn"]) == (1, 0)
    assert any("val split" in note for note in results.findings.notes)


def test_one_fractional_corner_does_not_move_all_of_voc(tmp_path):
    """VOC 2012 has two."""
    written(tmp_path / "a.xml", voc_xml([("cat", (1, 1, 10, 10))] * 1000 + [("cat", (1, 45.7, 10, 47))]))
    assert read_truth(tmp_path, "test").objects[0].table[0, :4].tolist() == [0, 0, 10, 10]


def test_the_list_of_vocs_class_train_is_no_training_split(tmp_path):
    written(tmp_path / "Annotations/a.xml", voc_xml([("train", (1, 1, 10, 10))]))
    written(tmp_path / "ImageSets/Main/test.txt", "a\n")
    listed = written(tmp_path / "ImageSets/Main/train_test.txt", "a -1\n")
    assert read_truth(listed, "test").names == ["a"]
    with pytest.raises(InputError, match="no train split"):
        read_truth(tmp_path, "train")


def devkit_ap(objects, boxes):
    """All points, for one class, with both end pixels inside a box."""

    def pixels(corners):
        return {(x, y) for x in range(corners[0], corners[2] + 1) for y in range(corners[1], corners[3] + 1)}

    taken, hits = set(), []
    for image, _, corners in sorted(boxes, key=lambda box: -box[1]):
        own = pixels(corners)
        overlaps = [len(own & pixels(other)) / len(own | pixels(other)) for other, _ in objects[image]]
        best = int(np.argmax(overlaps))
        if overlaps[best] < 0.5:
            hits.append(False)
        elif not objects[image][best][1]:
            hits.append((image, best) not in taken)
            taken.add((image, best))
    precision = np.cumsum(hits) / np.arange(1, len(hits) + 1)
    counted = sum(not difficult for each in objects.values() for _, difficult in each)
    return sum(precision[at:].max() for at in np.flatnonzero(hits)) / counted


def test_vocs_files_of_results_score_as_in_its_devkit(tmp_path):
    random, expected = np.random.default_rng(0), []
    stems = [f"2008_{number:06}" for number in range(8)]

    def corners():
        return random.integers((1, 1, 5, 5), (5, 5, 9, 9)).tolist()

    truth = {
        name: {stem: [(corners(), int(random.random() < 0.2)) for _ in range(2)] for stem in stems}
        for name in ("traffic_light", "cat")
    }
    for stem in stems:
        rows = [(name, box, f"<difficult>{hard}</difficult>") for name in truth for box, hard in truth[name][stem]]
        written(tmp_path / f"Annotations/{stem}.xml", voc_xml(rows))
    for name, objects in truth.items():
        boxes = [(stem, random.random(), corners()) for stem in stems * 3]
        lines = [" ".join(map(str, (stem, chance, *box))) for stem, chance, box in boxes]
        written(tmp_path / f"results/comp4_det_test_{name}.txt", "\n".join(lines))
        expected.append(devkit_ap(objects, boxes))
    written(tmp_path / "results/comp4_det_test_dog.txt", "")
    assert score(tmp_path / "results", tmp_path)["map_voc12"] == pytest.approx(np.mean(expected))


def test_ids_join_results_whose_images_share_a_file_name(tmp_path):
    truth = truth_of([(n, 1, [50 * n, 1, 20, 20]) for n in range(4)], 4)
    results = results_of([(n, 1, [50 * n, 1, 20, 20], 0.5) for n in range(4)])
    for n, (image, result) in enumerate(zip(truth["images"], results, strict=True)):
        image["file_name"], result["file_name"] = f"camera{n % 2}/{n // 2}.png", f"{n // 2}.png"
    files = written(tmp_path / "results.json", results), written(tmp_path / "truth.json", truth)
    assert surefoot.score(*files, methods="vanilla")["map"] == pytest.approx(1)
