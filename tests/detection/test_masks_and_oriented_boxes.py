"""Instance masks and oriented boxes are matched by their own IoU, as pycocotools and shapely compute it."""

import contextlib
import io
import json

import numpy as np
import pytest
import torch
from detection.scenes import (
    bars,
    blob_scene,
    bright_bar,
    bright_mask,
    results_of,
    squares,
    table,
    text,
    truth_of,
    values,
    voc_xml,
    written,
)
from pycocotools import mask as rle
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from shapely import Polygon

import surefoot
from surefoot import InputError
from surefoot.engine.findings import CLEAN, Condition
from surefoot.tasks.detection.boxes import Found, Objects, as_table
from surefoot.tasks.detection.metrics.errors import BACKGROUND, BOTH, WRONG_CLASS
from surefoot.tasks.detection.metrics.matched import MatchedBoxes
from surefoot.tasks.detection.metrics.matching import stacked
from surefoot.tasks.detection.models.instances import Prototypes
from surefoot.tasks.detection.shapes import Masks

OBJECTS = [(image, 1, [20, 20, 40, 40]) for image in range(3)]
TRUTH, RESULTS = truth_of(OBJECTS, 3, size=(100, 100)), results_of((*each, 0.9) for each in OBJECTS)
DIAMOND, HEXAGON = ".4 .2 .6 .4 .4 .6 .2 .4", ".3 .2 .5 .2 .6 .4 .5 .6 .3 .6 .2 .4"
OUTLINED = TRUTH | {
    "annotations": [each | {"segmentation": [[40, 20, 60, 40, 40, 60]]} for each in TRUTH["annotations"]]
}
BOXES_ONLY = {"task.boxes_only": True}
QUICK = {"methods": "vanilla", "shifts": "none", "progress": False}


def score(folder, boxes=RESULTS, truth=TRUTH, settings=None):
    """A dict of text files stands for a folder, and anything else for a JSON file."""
    paths = []
    for name, content in (("found", boxes), ("truth", truth)):
        if isinstance(content, dict) and "images" not in content:
            for file, lines in content.items():
                written(folder / name / file, lines)
            paths.append(folder / name)
        else:
            paths.append(written(folder / f"{name}.json", content))
    return surefoot.score(*paths, methods="vanilla", settings=settings or {})


def coco_stats(truth, results, kind):
    """mAP, mAP50, mAP75, and the mAP of small, medium and large objects."""
    with contextlib.redirect_stdout(io.StringIO()):
        annotations = COCO(truth)
        evaluation = COCOeval(annotations, annotations.loadRes(json.loads(json.dumps(results))), kind)
        evaluation.evaluate(), evaluation.accumulate(), evaluation.summarize()
    return evaluation.stats[:6].tolist()


@pytest.mark.parametrize("seed", range(3))
def test_mask_map_equals_pycocotools(tmp_path, seed):
    truth, results = blob_scene(seed)
    bare = [{key: value for key, value in each.items() if key != "bbox"} for each in results]
    found = score(tmp_path, bare if seed else results, truth)
    ours = [found[name] for name in ("mask_map", "mask_map50", "mask_map75")]
    ours += [row["mask_map"] for row in table(found.findings, "by_size")]
    assert ours == pytest.approx(coco_stats(tmp_path / "truth.json", bare, "segm"), abs=1e-9)
    assert found["map"] == pytest.approx(coco_stats(tmp_path / "truth.json", results, "bbox")[0], abs=1e-9)
    assert 0 < found["mask_map"] != found["map"]


def test_the_overlap_of_masks_equals_pycocotools_and_never_passes_its_bound():
    """Among them are empty and full masks, and runs that go on from one column to the next."""
    random = np.random.default_rng(0)
    pixels = random.random((90, 7, 9)) < random.choice([0, 0.03, 0.5, 1], (90, 1, 1))
    pixels[::2] &= (random.random((45, 7, 1)) < 0.5) & (random.random((45, 1, 9)) < 0.5)
    found, true, crowd = Masks.of(pixels[:60]), Masks.of(pixels[60:]), random.random(30) < 0.3
    expected = rle.iou(found.codes, true.codes, crowd.tolist())
    assert np.array_equal(found.overlap(true, crowd), expected)
    assert (found.highest_overlap(true, crowd) >= expected).all()


def test_a_mask_of_the_wrong_class_is_typed_by_its_own_iou_and_not_by_its_bound():
    pixels = np.zeros((4, 8, 8), dtype=bool)
    pixels[0, :, ::2], pixels[1, :6, ::2], pixels[2, :, 1::2], pixels[3, :2, ::2] = True, True, True, True
    truth = [Objects(as_table([[0, 0, 8, 8, 0, 0]]), (8, 8), shapes=Masks.of(pixels[:1]))]
    found = [Found(as_table([[0, 0, 8, 8, 1, 0.9]] * 3), shapes=Masks.of(pixels[1:]))]
    matched = MatchedBoxes.of(found, truth, stacked(truth), cap=100)
    assert (matched.near.box.tolist(), matched.near.iou.tolist()) == ([0, 2], [0.75, 0.25])
    assert matched.errors.types.tolist() == [WRONG_CLASS, BACKGROUND, BOTH]


def test_right_boxes_with_wrong_masks_are_false_alarms(tmp_path):
    other_half = [each | {"segmentation": [[40, 20, 40, 60, 20, 40]]} for each in RESULTS]
    found = score(tmp_path, other_half, OUTLINED)
    assert [found[name] for name in ("map", "mask_map", "accuracy", "recall")] == [1, 0, 0, 0]
    assert score(tmp_path, other_half, OUTLINED, BOXES_ONLY)["accuracy"] == 1


@pytest.mark.parametrize("shape", [None, [], [[]], [[20, 20, 60, 20, 60, 60, 20, 60]]])
def test_a_segmentation_that_adds_nothing_to_the_box_is_no_mask(tmp_path, shape):
    assert score(tmp_path, [each | {"segmentation": shape} for each in RESULTS])["map"] == 1


def test_an_object_with_no_outline_is_not_judged(tmp_path):
    truth = OUTLINED | {"annotations": [*OUTLINED["annotations"][:2], TRUTH["annotations"][2]]}
    found = score(tmp_path, [each | {"segmentation": [[40, 20, 60, 40, 40, 60]]} for each in RESULTS], truth)
    assert (found["tp"], found["fp"], found["fn"]) == (2, 0, 0)
    assert any("1 objects" in note and "no outline" in note for note in found.findings.notes)


def test_yolo_outlines_are_masks(tmp_path):
    """The second outline has the hexagon's box and under half of its area. The last mask is empty."""
    lines = {"0.txt": f"0 {HEXAGON} .9", "1.txt": "0 .2 .2 .3 .2 .6 .6 .55 .6 .2 .25 .8\n0 .4"}
    found = score(tmp_path, lines, {f"labels/{name}": f"0 {HEXAGON}" for name in lines})
    assert (found["map50"], found["tp"], found["fp"], found["fn"]) == (1, 1, 2, 1)


def rotated(random, count):
    centres, sides = random.uniform(30, 70, (count, 1, 2)), random.uniform(5, 28, (count, 1, 2))
    angles = random.uniform(0, np.pi, count) * (random.random(count) < 0.8)
    turns = np.array([[np.cos(angles), np.sin(angles)], [-np.sin(angles), np.cos(angles)]]).transpose(2, 0, 1)
    return (centres + np.array([[-1, -1], [1, -1], [1, 1], [-1, 1]]) * sides / 2 @ turns).round(2)


@pytest.mark.parametrize("form", ["yolo", "dota", "task1", "json"])
def test_oriented_boxes_are_matched_by_shapelys_iou(tmp_path, form):
    random = np.random.default_rng(0)
    true = rotated(random, 60)
    found = (true + random.normal(0, 1.5, true.shape) * (np.arange(60) > 4)[:, None, None] / 2).round(2)
    found = (found + random.normal(0, 2, (60, 1, 2)) * (np.arange(60) > 2)[:, None, None]).round(2)
    found[::2] = found[::2, ::-1]
    truth = {f"labelTxt/{at}.txt": f"gsd:0.1\n{text(each)} small vehicle 0" for at, each in enumerate(true)}
    boxes = {
        "yolo": {f"{at}.txt": f"0 {text(each, 100)} .9" for at, each in enumerate(found)},
        "dota": {f"{at}.txt": f"{text(each)} small vehicle .9" for at, each in enumerate(found)},
        "task1": {"Task1_small vehicle.txt": "\n".join(f"{at} .9 {text(each)}" for at, each in enumerate(found))},
        "json": [
            {"image_id": at, "category_id": 0, "score": 0.9, "rbox": [0] * 5, "poly": each.ravel().tolist()}
            for at, each in enumerate(found)
        ],
    }[form]
    if form == "yolo":
        truth = {f"labels/{at}.txt": f"0 {text(each, 100)}" for at, each in enumerate(true)}
    pairs = [(Polygon(first), Polygon(second)) for first, second in zip(true, found, strict=True)]
    ious = np.array([first.intersection(second).area / first.union(second).area for first, second in pairs])
    rows = table(score(tmp_path, boxes, truth).findings, "boxes")
    assert 10 < (ious >= 0.5).sum() < 55
    ours = [row["iou"] for row in sorted(rows, key=lambda row: int(row["id"].removesuffix(".txt")))]
    assert ours == pytest.approx(np.where(ious >= 0.5, ious, 0), abs=1e-9)


def test_a_difficult_object_of_dota_is_ignored(tmp_path):
    truth = {"labelTxt/a.txt": "40 20 60 40 40 60 20 40 ship 0\n1 1 9 2 8 9 0 8 ship 1"}
    assert score(tmp_path, {"Task1_ship.txt": "a .9 40 20 60 40 40 60 20 40"}, truth)["map"] == 1


TURNED = "<attributes><attribute><name>rotation</name><value>30.0</value></attribute></attributes>"
BOX_LINE = {"0.txt": "0 .4 .4 .4 .4 .9"}


def with_masks(shape):
    return [each | {"segmentation": shape} for each in RESULTS]


@pytest.mark.parametrize(
    ("boxes", "truth", "message"),
    [
        (with_masks([[40, 20, 60, 40, 40, 60]]), TRUTH, r"only boxes.*task\.boxes_only=true"),
        (with_masks({"size": [50, 50], "counts": [2500]}), OUTLINED, "mask of 50×50, but the image is 100×100"),
        (with_masks({"size": [100, 100], "counts": "!?"}), OUTLINED, r"found\.json, image 0\.png, has a mask that"),
        (with_masks([[0, 0, 1e9, 0, 5, 5]]), OUTLINED, "far outside the image"),
        (with_masks("abc"), OUTLINED, "has a mask that cannot be read"),
        ({"0.txt": f"0 {HEXAGON}"}, OUTLINED, "save_conf=True"),
        ({"0.txt": f"0 {DIAMOND} .9"}, {"labels/0.txt": "0 .4 .4 .4 .4"}, r"four corners.*task\.boxes_only=true"),
        ([each | {"bbox": [40, 40, 20, 20, 30]} for each in RESULTS], TRUTH, "by their angles"),
        (BOX_LINE, {"labels/0.txt": f"0 {DIAMOND}"}, r"are oriented.*task\.boxes_only=true"),
        (BOX_LINE, {"labelTxt/0.txt": "40 20 60 40 40 60 20 40 ship 0\n40 20 ship"}, "a line should be"),
        (BOX_LINE, {"0.xml": voc_xml([("a", (1, 1, 9, 9), "<robndbox><angle>1</angle></robndbox>")])}, "angles"),
        (BOX_LINE, {"0.xml": voc_xml([("a", (1, 1, 9, 9), TURNED)])}, "angles"),
        (RESULTS, TRUTH | {"annotations": [TRUTH["annotations"][0] | {"attributes": {"rotation": 30}}]}, "angles"),
    ],
)
def test_what_cannot_be_judged_is_named(tmp_path, boxes, truth, message):
    with pytest.raises(InputError, match=message):
        score(tmp_path, boxes, truth)


def test_keypoints_are_not_read_as_an_outlines_box(tmp_path):
    with pytest.raises(InputError, match="keypoints"):
        score(tmp_path, {"0.txt": "0 .4 .4 .4 .4 .3 .3 1 .5 .5 1 .9"}, {"labels/0.txt": "0 .4 .4 .4 .4"}, BOXES_ONLY)


@pytest.mark.parametrize(
    ("outline", "settings"), [(DIAMOND, BOXES_ONLY), (HEXAGON, {}), (".2 .2 .6 .2 .6 .6 .2 .6", {})]
)
def test_yolo_outlines_are_truth_for_boxes(tmp_path, outline, settings):
    assert score(tmp_path, BOX_LINE, {"labels/0.txt": f"0 {outline}"}, settings)["map"] == 1


@pytest.mark.parametrize(("model", "metric"), [(bright_mask, "mask_map"), (bright_bar, "map")])
def test_a_right_model_stays_right_when_mirrored_or_warped(tmp_path, model, metric):
    shifts = {"rotation": [30], "elastic": [1]}
    found = surefoot.audit(model, bars(tmp_path), classes=["bar"], methods="vanilla,tta", shifts=shifts, progress=False)
    # A bar that is bent is no longer quite a quadrilateral.
    for condition, iou in ((CLEAN, 75), (Condition("test", "rotation", 30), 75), (Condition("test", "elastic", 1), 50)):
        assert [values(found.findings, method, condition)[f"{metric}{iou}"] for method in ("vanilla", "tta")] == [1, 1]
    assert not any("generous" in note for note in found.findings.notes)


def test_masks_are_judged_at_the_annotated_size(tmp_path):
    assert surefoot.audit(bright_mask, bars(tmp_path), classes=["bar"], size=(60, 80), **QUICK)["mask_map75"] == 1


def test_a_models_masks_need_outlines_or_boxes_only(tmp_path):
    def segment(images):
        return [{"boxes": [[10, 8, 26, 24]], "scores": [0.9], "labels": [0], "masks": images[:1, 0]}]

    data, options = squares(tmp_path, 1), {"classes": ["red", "green"], **QUICK}
    with pytest.raises(InputError, match="only boxes"):
        surefoot.audit(segment, data, **options)
    assert surefoot.audit(segment, data, settings=BOXES_ONLY, **options)["map"] == 1


def test_a_model_that_gives_angles(tmp_path):
    with pytest.raises(InputError, match="four corners"):
        surefoot.audit(lambda _: [([[9, 9, 4, 4, 0.5]], [0.9], [0])], squares(tmp_path, 1), classes=["red"], **QUICK)


def test_mask_rcnn_gives_torchvisions_own_masks(tmp_path):
    """An untrained network is judged on a Dataset of its own output, so any pixel that differs would lower the IoU."""
    from torchvision.models.detection import MaskRCNN
    from torchvision.models.detection.rpn import AnchorGenerator
    from torchvision.ops import MultiScaleRoIAlign

    torch.manual_seed(0)
    backbone = torch.nn.Conv2d(3, 8, 4, 4)
    backbone.out_channels = 8
    pools = {f"{name}_roi_pool": MultiScaleRoIAlign(["0"], size, 2) for name, size in (("box", 3), ("mask", 4))}
    sizes = {"min_size": 48, "max_size": 64, "rpn_post_nms_top_n_test": 4, "box_score_thresh": 0.001}
    model = MaskRCNN(backbone, 2, rpn_anchor_generator=AnchorGenerator(((24,),), ((1.0,),)), **pools, **sizes).eval()
    model.roi_heads.mask_predictor.mask_fcn_logits.bias.data.zero_()
    images = torch.rand(2, 3, 48, 64)
    with torch.no_grad():
        targets = [each | {"masks": each["masks"][:, 0] > 0.5} for each in model(images)]
    data = torch.utils.data.Subset(list(zip(images, targets, strict=True)), range(2))
    found = surefoot.audit(model, data, settings={"task.threshold": 0.01}, **QUICK)
    assert all(rle.area(rle.encode(np.asfortranarray(mask))) > 0 for each in targets for mask in each["masks"])
    assert found["fp"] == found["fn"] == 0
    assert min(row["iou"] for row in table(found.findings, "boxes")) > 0.99


def test_an_ensemble_keeps_the_mask_of_its_surest_member(tmp_path):
    right, wrong = [[40, 20, 60, 40, 40, 60]], [[40, 20, 40, 60, 20, 40]]
    members = [with_masks(right), [each | {"score": 0.5} for each in with_masks(wrong)[1:]]]
    files = [written(tmp_path / f"{at}.json", member) for at, member in enumerate(members)]
    found = surefoot.score(files[::-1], written(tmp_path / "truth.json", OUTLINED), methods="ensemble")
    assert values(found.findings, "ensemble")["mask_map"] == 1
    assert found.guard(files[::-1]).masks == [[{"polygons": right}]] * 3


def test_prototype_masks_equal_their_enlargement_as_a_whole():
    """The image covers all but the planes' first and last row, which are padding."""
    torch.manual_seed(0)
    weights, planes, box = torch.randn(3, 4), torch.randn(4, 10, 12), torch.tensor([0.2, 0, 1, 0.75]).expand(3, 4)
    raw = Prototypes(weights[None, None], planes[None, None], torch.tensor([[[0, 0.1, 1, 0.9]]], dtype=torch.float64))
    masks = np.stack(list(raw.shapes((0, 0), torch.arange(3), box).scaled(64, 40).pixels()))
    logits = torch.einsum("nk,khw->nhw", weights, planes[:, 1:-1])
    expected = (torch.nn.functional.interpolate(logits[None], (40, 64), mode="bilinear")[0] > 0).numpy()
    expected[:, 30:], expected[..., :13] = False, False
    assert (masks == expected).all()
