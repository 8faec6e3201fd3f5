import math

import numpy as np
import pytest
from detection.scenes import random_scene, results_of, scored, table, truth_of, values, written

import surefoot
from surefoot.engine.findings import Condition

BOX = [10, 10, 20, 20]


def row(count):
    return [[30 * (n % 30), 30 * (n // 30), 20, 20] for n in range(count)]


def pycocotools_stats(truth_file, results_file):
    from pycocotools.coco import COCO
    from pycocotools.cocoeval import COCOeval

    truth = COCO(truth_file)
    truth.dataset.setdefault("info", {})
    evaluation = COCOeval(truth, truth.loadRes(str(results_file)), "bbox")
    for step in (evaluation.evaluate, evaluation.accumulate, evaluation.summarize):
        step()
    return evaluation.stats[:3].tolist()


@pytest.mark.parametrize("seed", range(12))
def test_ap_equals_pycocotools_on_ties_and_crowds(tmp_path, seed):
    found = values(scored(tmp_path, *random_scene(seed)))
    expected = pycocotools_stats(tmp_path / "truth.json", tmp_path / "results.json")
    assert [found["map"], found["map50"], found["map75"]] == pytest.approx(expected, abs=1e-9)


@pytest.mark.parametrize(
    ("folder", "results", "truth", "published"),
    [
        ("coco-val2014-100", "instances_val2014_fakebbox100_results.json", "instances_val2014_100.json", 0.5046),
        ("voc2012-100", "results.json", "instances.json", 0.3470),
    ],
)
def test_ap_equals_pycocotools_on_real_outputs(real_data, folder, results, truth, published):
    home = real_data("detector-outputs.tar.xz") / "detector-outputs" / folder
    found = values(surefoot.score(home / results, home / truth, methods="vanilla").findings)
    expected = pycocotools_stats(home / truth, home / results)
    assert [found["map"], found["map50"], found["map75"]] == pytest.approx(expected, abs=1e-9)
    assert found["map"] == pytest.approx(published, abs=5e-5)


def voc_ap(truth, boxes, label, least):
    """The development kit's procedure, a box at a time: (11-point, all-point)."""

    def iou(a, b):
        width, height = (max(0, min(a[k] + a[k + 2], b[k] + b[k + 2]) - max(a[k], b[k])) for k in (0, 1))
        return width * height / (a[2] * a[3] + b[2] * b[3] - width * height)

    objects = [each for each in truth["annotations"] if each["category_id"] == label]
    taken, hits = set(), []
    for image, _, box, _ in sorted((b for b in boxes if b[1] == label), key=lambda b: (-b[3], b[0])):
        best = max((o for o in objects if o["image_id"] == image), key=lambda o: iou(box, o["bbox"]), default=None)
        close = best is not None and iou(box, best["bbox"]) >= least
        if not (close and best.get("ignore")):
            hits.append(close and best["id"] not in taken)
            taken |= {best["id"]} if close else set()
    count = sum(not each.get("ignore") for each in objects)
    precision, recall = np.cumsum(hits) / np.arange(1, len(hits) + 1), np.cumsum(hits) / count
    eleven = np.mean([precision[recall >= step / 10].max(initial=0) for step in range(11)])
    return eleven, sum(precision[at:].max() for at in np.flatnonzero(hits)) / count


@pytest.mark.parametrize("seed", range(4))
def test_voc_ap_ignores_difficult_objects(tmp_path, seed):
    truth, boxes = random_scene(seed, crowds=0)
    for each in truth["annotations"][::5]:
        each["ignore"] = 1
    found = values(scored(tmp_path, truth, boxes))
    loose, tight = (np.mean([voc_ap(truth, boxes, label, least) for label in (1, 4, 9)], 0) for least in (0.5, 0.75))
    assert [found["map_voc07"], found["map_voc12"], found["map75_voc07"]] == pytest.approx([*loose, tight[0]])


def test_an_image_with_no_boxes_and_no_boxes_at_all(tmp_path):
    truth = truth_of([(0, 1, BOX), (1, 1, BOX)], 2)
    assert values(scored(tmp_path, truth, [(0, 1, BOX, 0.9)]))["map"] == pytest.approx(0.504950, abs=1e-6)
    findings = scored(tmp_path, truth, [])
    nothing = values(findings)
    assert (nothing["map"], nothing["fn"], nothing["fn_per_image"], nothing["lrp"]) == (0, 2, 1, 1)
    assert math.isnan(nothing["ece"]) and math.isnan(nothing["laece"])
    surefoot.Results(findings).save(tmp_path / "run")


def test_no_ground_truth(tmp_path):
    found = values(scored(tmp_path, truth_of([], 4), [(n % 3, 1, box, 0.9) for n, box in enumerate(row(6))]))
    assert math.isnan(found["map"]) and found["fp_per_image"] == 1.5


def test_false_alarms_on_unfamiliar_images_count_the_empty_ones(tmp_path):
    scored(tmp_path, *random_scene(0))
    ood = written(tmp_path / "other.json", results_of([(n % 3, 4, box, 0.9) for n, box in enumerate(row(6))]))
    files = tmp_path / "results.json", tmp_path / "truth.json"
    findings = surefoot.score(*files, ood=ood, settings={"task.ood_images": 4}).findings
    found = values(findings, condition=Condition("other"))
    assert found["fp_per_image"] == 1.5 and found["ood_auroc"] < 0.5


def test_annotation_id_0_is_a_match(tmp_path):
    truth = truth_of([(0, 1, BOX)])
    truth["annotations"][0]["id"] = 0
    assert values(scored(tmp_path, truth, [(0, 1, BOX, 0.9)]))["map"] == 1


def test_the_cap_is_reported_and_can_be_raised(tmp_path):
    scene = truth_of([(0, 1, box) for box in row(150)]), [(0, 1, box, 0.9) for box in row(150)]
    capped, raised = scored(tmp_path, *scene), scored(tmp_path, *scene, cap=300)
    assert (values(capped)["map"], values(capped)["tp"]) == (pytest.approx(0.663366, abs=1e-6), 150)
    assert any("cap left out 50" in warning for warning in capped.warnings)
    assert values(raised)["map"] == 1 and not any("cap" in warning for warning in raised.warnings)


def test_the_curve_is_not_extrapolated(tmp_path):
    places = row(6)
    truth = truth_of([(0, 1, box) for box in places[:4]])
    boxes = [(0, 1, places[at], score) for at, score in ((0, 0.9), (4, 0.8), (5, 0.7), (1, 0.6))]
    assert values(scored(tmp_path, truth, boxes))["map"] == pytest.approx(0.381188, abs=1e-6)
    assert values(scored(tmp_path, truth, boxes[:1]))["map"] == pytest.approx(0.257426, abs=1e-6)


def test_counts_lrp_and_laece_by_hand(tmp_path):
    truth = truth_of(
        [(0, 1, [0, 0, 10, 10]), (0, 1, [50, 0, 10, 10]), (0, 2, [0, 50, 10, 10])], 1, [(1, "a"), (2, "b")]
    )
    boxes = [
        (0, 1, [0, 0, 10, 8], 0.9),
        (0, 1, [90, 0, 9, 9], 0.5),
        (0, 1, [50, 0, 10, 10], 0.1),
        (0, 2, [0, 50, 10, 10], 0.7),
    ]
    findings = scored(tmp_path, truth, boxes)
    found = values(findings)
    assert (found["tp"], found["fp"], found["fn"]) == (2, 1, 1)
    assert found["lrp"] == pytest.approx(((0.4 + 1 + 1) / 3 + 0) / 2)
    assert found["laece"] == pytest.approx(((0.1 + 0.5) / 2 + 0.3) / 2, abs=1e-6)
    assert found["ece"] == pytest.approx((0.1 + 0.5 + 0.3) / 3, abs=1e-6)
    assert "The lowest score seen is 0.1." in findings.notes
    assert any("cut off" in warning for warning in findings.warnings)


def test_the_interval_of_map_matches_its_spread_between_samples(tmp_path):
    estimates = [scored(tmp_path, *random_scene(seed, 40)).estimate("map50") for seed in range(100, 130)]
    points = np.array([each.value for each in estimates])
    assert 0.65 < np.mean([(each.high - each.low) / 4 for each in estimates]) / points.std(ddof=1) < 1.5
    assert sum(each.low <= points.mean() <= each.high for each in estimates) >= 25


def noisy_scene(chance, images=100, classes=(1,)):
    """Ten boxes of each class an image, each on an object with the chance that `chance` gives its class and score."""
    random, objects, boxes = np.random.default_rng(0), [], []
    for image in range(images):
        for label in classes:
            for box, score in zip(row(10), random.uniform(0.3, 1, 10).tolist(), strict=True):
                boxes.append((image, label, box, score))
                if random.random() < chance(label, score):
                    objects.append((image, label, [*box[:3], 15]))
    return truth_of(objects, images, [(label, str(label)) for label in classes]), boxes


def test_thresholds_find_the_gap_and_the_wanted_precision(tmp_path):
    (best,) = table(scored(tmp_path, *noisy_scene(lambda _, score: score > 0.6)), "thresholds")
    assert best["threshold"] == pytest.approx(0.6, abs=0.005) and best["lrp"] == pytest.approx(0.5, abs=0.01)
    (wanted,) = table(scored(tmp_path, *noisy_scene(lambda _, score: score), precision=0.85), "thresholds")
    assert wanted["threshold"] == pytest.approx(0.7, abs=0.07) and wanted["precision"] == pytest.approx(0.85, abs=0.03)


def test_the_figures_of_thresholds_are_out_of_sample(tmp_path):
    # Scores say nothing here, so a precision of 0.6 is reached only by luck, which other images do not share.
    rows = table(scored(tmp_path, *noisy_scene(lambda *_: 0.4, 20, range(1, 21)), precision=0.6), "thresholds")
    assert np.mean([each["precision"] for each in rows if each["precision"] is not None]) < 0.5


@pytest.mark.parametrize("calibrator", ["platt", "isotonic", "auto"])
def test_calibration_is_by_class_and_to_iou_and_keeps_ap(tmp_path, calibrator):
    scene = noisy_scene(lambda label, score: score**4 if label == 1 else score**0.3, classes=(1, 2))
    findings = scored(tmp_path, *scene, f"vanilla,{calibrator}")
    raw, mended = values(findings), values(findings, f"vanilla+{calibrator}")
    assert mended["map"] == raw["map"] and mended["tp"] == raw["tp"]
    assert mended["hit_nll"] < raw["hit_nll"] - 0.15  # no shared map could do that: the classes err in opposite ways
    assert mended["ece"] < 0.04 and mended["laece"] < 0.06 < raw["laece"]
