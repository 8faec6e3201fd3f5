"""Instance masks and oriented boxes are refused by name, unless the user asks for upright boxes alone."""

import pytest
import torch
from detection.scenes import results_of, squares, truth_of, voc_xml, written

import surefoot
from surefoot import InputError

OBJECTS = [(image, 1, [20, 20, 40, 40]) for image in range(3)]
TRUTH, RESULTS = truth_of(OBJECTS, 3, size=(100, 100)), results_of((*each, 0.9) for each in OBJECTS)
RLE = {"size": [100, 100], "counts": "0" * 200_000}
DIAMOND = ".4 .2 .6 .4 .4 .6 .2 .4"
BOXES_ONLY = {"task.boxes_only": True}
QUICK = {"methods": "vanilla", "shifts": "none", "progress": False}


def score(folder, boxes=RESULTS, truth=TRUTH, settings=None):
    """A dict of text files stands for a folder, and anything else for a JSON file."""
    paths = []
    for name, content in (("found", boxes), ("truth", truth)):
        if isinstance(content, dict) and "images" not in content:
            for file, text in content.items():
                written(folder / name / file, text)
            paths.append(folder / name)
        else:
            paths.append(written(folder / f"{name}.json", content))
    return surefoot.score(*paths, methods="vanilla", settings=settings or {})


@pytest.mark.parametrize("shape", [RLE, [[40, 20, 60, 40, 40, 60, 20, 40]]])
def test_saved_masks_are_judged_by_their_boxes_only_if_asked(tmp_path, shape):
    masks = [each | {"segmentation": shape} for each in RESULTS]
    with pytest.raises(InputError, match=r"found\.json holds instance masks.*task\.boxes_only=true"):
        score(tmp_path, masks)
    assert score(tmp_path, masks, settings=BOXES_ONLY)["map"] == 1


@pytest.mark.parametrize("shape", [None, [], [[]], [[20, 20, 60, 20, 60, 60, 20, 60]]])
def test_a_segmentation_that_adds_nothing_to_the_box_is_no_mask(tmp_path, shape):
    assert score(tmp_path, [each | {"segmentation": shape} for each in RESULTS])["map"] == 1


@pytest.mark.parametrize(
    ("boxes", "kind"),
    [
        ([{"image_id": 0, "category_id": 1, "score": 0.9, "segmentation": RLE}], "instance masks"),
        ({"0.txt": f"0 {DIAMOND} .3 .3 .9\n0 {DIAMOND} .3 .3 .3 .2 .8"}, "instance masks"),
        ({"0.txt": f"0 {DIAMOND} .3 .3 .9"}, "instance masks"),
        ({"0.txt": f"0 {DIAMOND} .9"}, "oriented"),
        ([{"image_id": 0, "category_id": 1, "score": 0.9, "rbox": [40, 40, 20, 20, 1]}] * 3000, "oriented"),
        ([each | {"bbox": [40, 40, 20, 20, 30]} for each in RESULTS], "oriented"),
        ({"Task1_plane.txt": "P0001 0.9 40 20 60 40 40 60 20 40"}, "oriented"),
    ],
)
def test_other_saved_shapes_are_named(tmp_path, boxes, kind):
    with pytest.raises(InputError, match=kind):
        score(tmp_path, boxes)


TURNED = "<attributes><attribute><name>rotation</name><value>30.0</value></attribute></attributes>"


@pytest.mark.parametrize(
    "truth",
    [
        {"labels/0.txt": f"0 {DIAMOND}"},
        {"labelTxt/0.txt": "imagesource:GoogleEarth\ngsd:0.1\n40 20 60 40 40 60 20 40 small-vehicle 0"},
        {"0.xml": voc_xml([("a", (1, 1, 9, 9), "<robndbox><angle>1</angle></robndbox>")])},
        {"0.xml": voc_xml([("a", (1, 1, 9, 9), TURNED)])},
        TRUTH | {"annotations": [each | {"attributes": {"rotation": 30.0}} for each in TRUTH["annotations"]]},
    ],
)
def test_oriented_ground_truth_is_named(tmp_path, truth):
    with pytest.raises(InputError, match=r"oriented \(rotated\) boxes"):
        score(tmp_path, {"0.txt": "0 .4 .4 .4 .4 .9"}, truth)


@pytest.mark.parametrize(
    ("outline", "settings"), [(DIAMOND, BOXES_ONLY), (f"{DIAMOND} .3 .3", {}), (".2 .2 .6 .2 .6 .6 .2 .6", {})]
)
def test_yolo_outlines_are_truth_for_boxes(tmp_path, outline, settings):
    assert score(tmp_path, {"0.txt": "0 .4 .4 .4 .4 .9"}, {"labels/0.txt": f"0 {outline}"}, settings)["map"] == 1


def test_a_model_that_predicts_masks(tmp_path):
    def segment(images):
        return [{"boxes": [[10, 8, 26, 24]], "scores": [0.9], "labels": [0], "masks": torch.ones(1, 1, 48, 64)}]

    data, options = squares(tmp_path, 1), {"classes": ["red", "green"], **QUICK}
    with pytest.raises(InputError, match="predicts instance masks"):
        surefoot.audit(segment, data, **options)
    assert surefoot.audit(segment, data, settings=BOXES_ONLY, **options)["map"] == 1


def test_a_model_that_predicts_oriented_boxes(tmp_path):
    with pytest.raises(InputError, match="oriented"):
        surefoot.audit(lambda _: [([[9, 9, 4, 4, 0.5]], [0.9], [0])], squares(tmp_path, 1), classes=["red"], **QUICK)
