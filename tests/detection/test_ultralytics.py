"""Ultralytics checkpoints, against that library's own predictions."""

import json
import os
import pickle
import subprocess
import sys

import numpy as np
import pytest
import torch
from detection import yolos
from detection.scenes import values
from detection.yolos import assert_same_boxes, audit, checkpoint, images, label, predictions
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

import surefoot
from surefoot import Guard, InputError


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A checkpoint, its data.yaml, and the library's results."""
    folder = images(tmp_path_factory.mktemp("yolo"))
    results = predictions(model := checkpoint(folder / "best.pt"), folder)
    return model, label(folder, results), results


def coco_map(data, results):
    objects, boxes = [], []
    for image, result in enumerate(results):
        for kind, x, y, *sides in np.loadtxt(data.parent / f"labels/{image:02}.txt", ndmin=2):
            box = (np.array([x - sides[0] / 2, y - sides[1] / 2, *sides]) * (result.orig_shape[::-1] * 2)).tolist()
            place = {"image_id": image, "category_id": int(kind), "bbox": box}
            objects.append(place | {"id": len(objects) + 1, "area": box[2] * box[3], "iscrowd": 0})
        for x1, y1, x2, y2, score, kind in result.boxes.data.tolist():
            boxes.append(
                {"image_id": image, "category_id": int(kind), "bbox": [x1, y1, x2 - x1, y2 - y1], "score": score}
            )
    truth = COCO()
    listed = {"images": [{"id": n} for n in range(len(results))], "categories": [{"id": n} for n in yolos.NAMES]}
    truth.dataset = {"info": {}, "annotations": objects, **listed}
    truth.createIndex()
    evaluation = COCOeval(truth, truth.loadRes(boxes), "bbox")
    evaluation.evaluate(), evaluation.accumulate(), evaluation.summarize()
    return evaluation.stats[0]


def test_the_audit_and_its_guard_give_the_librarys_own_boxes(trained, tmp_path):
    model, data, results = trained
    (copy := tmp_path / "best.pt").write_bytes(model.read_bytes())
    found = values(audit(copy, data, out=tmp_path / "run").findings)
    assert 0.1 < found["map"] == pytest.approx(coco_map(data, results), abs=1e-3)
    copy.unlink()
    guard = Guard.load(tmp_path / "run")
    assert guard.classes == tuple(yolos.NAMES.values())
    assert_same_boxes(guard(data.parent / "images"), results)


@pytest.mark.parametrize(
    ("head", "settings", "ours", "theirs"),
    [
        ("Detect", {"activation": "nn.LeakyReLU(0.2)"}, {"settings": {"task.nms": 0.4}}, {"iou": 0.4}),
        ("Detect", {"end2end": True}, {"settings": {"model.arguments.end2end": True}}, {"nms": False}),
        ("OBB", {}, {}, {}),
        ("OBB26", {"end2end": True, "reg_max": 1}, {}, {}),
    ],
)
def test_other_heads_and_settings(tmp_path, head, settings, ours, theirs):
    model = checkpoint(tmp_path / "best.pt", head, **settings)
    results = predictions(model, images(tmp_path, 6), **theirs)
    audit(model, label(tmp_path, results), out=tmp_path / "run", **ours)
    assert_same_boxes(Guard.load(tmp_path / "run")(tmp_path / "images"), results)


@pytest.mark.parametrize("head", ["Segment", "Segment26"])
def test_masks_are_the_librarys_own(tmp_path, head):
    from pycocotools import mask as rle

    model = checkpoint(tmp_path / "best.pt", head)
    results = predictions(model, images(tmp_path, 6, [(64, 48)]), retina_masks=True)
    objects = []
    for image, result in enumerate(results):
        for box, mask in zip(result.boxes, result.masks.data.numpy(), strict=True):
            code = rle.encode(np.asfortranarray(mask))
            shape = {"segmentation": code | {"counts": code["counts"].decode()}, "bbox": rle.toBbox(code).tolist()}
            objects.append({"id": len(objects) + 1, "image_id": image, "category_id": int(box.cls), **shape})
    listed = [{"id": n, "file_name": f"images/{n:02}.png", "width": 64, "height": 48} for n in range(6)]
    categories = [{"id": number, "name": name} for number, name in yolos.NAMES.items()]
    (tmp_path / "truth.json").write_text(
        json.dumps({"images": listed, "annotations": objects, "categories": categories})
    )
    assert values(audit(model, tmp_path / "truth.json").findings)["mask_map"] > 0.97


def test_a_model_object_that_has_predicted_and_a_stated_size(trained, tmp_path):
    model, data, _ = trained
    results = predictions(used := yolos.library()(model), data.parent, imgsz=128)[::3]
    used.fuse()
    audit(used, data, size=128, out=tmp_path)
    assert_same_boxes(Guard.load(tmp_path)(sorted(data.parent.glob("images/*"))[::3]), results)


def test_an_ensemble_is_merged_by_heads(trained, tmp_path):
    """The second member differs only in its class logits, so each anchor's mean score is known."""
    model, data, results = trained
    saved = torch.load(model, weights_only=False)
    for branch in saved["model"].model[-1].cv3:
        branch[-1].bias.data += 1
    torch.save(saved, other := tmp_path / "other.pt")
    audit(model, data, weights=[model, other], methods="ensemble", guard="ensemble", out=tmp_path / "run")
    best = torch.stack([each.max() for each in Guard.load(tmp_path / "run")(data.parent / "images").score]).float()
    alone = torch.stack([each.boxes.conf.max() for each in results])
    torch.testing.assert_close(best, (alone + (alone.logit() + 1).sigmoid()) / 2, atol=1e-3, rtol=0)

    saved["model"].names = {0: "clot", 1: "cell"}
    torch.save(saved, other)
    with pytest.raises(InputError, match="list different classes"):
        audit(model, data, weights=[model, other])


@pytest.mark.parametrize("head", ["Detect", "OBB", "Segment"])
def test_dropout_reaches_every_scale_and_the_rest_runs_once(tmp_path, head):
    from surefoot.models.options import ModelOptions
    from surefoot.models.registry import load_detector
    from surefoot.predictors.sampling.sampler import Sampler

    network = load_detector(ModelOptions(name=checkpoint(tmp_path / "best.pt", head))).module
    network, calls = surefoot.add_dropout(network, 0.3, "late-blocks"), []
    network.model[0].register_forward_hook(lambda *_: calls.append(1))
    sampler, batch = Sampler(network, 6), torch.rand(2, 3, 64, 64)
    sampler.set_up(batch)
    calls.clear()
    passes = list(sampler(batch))
    assert len(calls) == 1
    for name in ("logits", "boxes"):
        assert (torch.cat([each[name] for each in passes]).std(0).amax(-1) > 0).all()


def test_rare_dropout_leaves_oriented_boxes_as_they_were(tmp_path):
    model = checkpoint(tmp_path / "best.pt", "OBB")
    data = label(tmp_path, predictions(model, images(tmp_path, 6)))
    findings = audit(model, data, methods="vanilla,dropout-inference", dropout=1e-6, passes=3).findings
    assert values(findings, "dropout-inference")["map"] == pytest.approx(values(findings)["map"], abs=1e-3)


def test_a_classifier(tmp_path):
    model = checkpoint(tmp_path / "best.pt", "Classify")
    expected = torch.stack([each.probs.data for each in predictions(model, images(tmp_path))])
    files = sorted(tmp_path.glob("images/*"))
    for number, file in enumerate(files):
        (folder := tmp_path / "classes" / yolos.NAMES[number % 2]).mkdir(parents=True, exist_ok=True)
        (folder / file.name).write_bytes(file.read_bytes())
    nll = float(-expected[range(12), torch.arange(12) % 2].log().mean())
    exported = yolos.library()(model).export(format="onnx", simplify=False)
    for each in (model, exported):
        assert values(audit(each, tmp_path / "classes").findings)["nll"] == pytest.approx(nll, abs=1e-4)
    boxes = label(tmp_path / "boxes", predictions(checkpoint(tmp_path / "other.pt"), images(tmp_path / "boxes", 3)))
    for each in (model, exported, yolos.library()(model)):
        with pytest.raises(InputError, match="is a YOLO classifier, which finds no objects"):
            audit(each, boxes)


class Touch:
    """Pickles as a call that makes a folder."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def edited(model, path, change):
    saved = torch.load(model, weights_only=False)
    change(saved, saved["model"].yaml)
    torch.save(saved, path)
    return path


def test_no_code_in_a_checkpoint_or_a_guard_runs(trained, tmp_path):
    model, data, _ = trained
    mark, file = tmp_path / "ran", tmp_path / "best.pt"
    code = f"__import__('os').mkdir({str(mark)!r})"
    edited(model, file, lambda saved, config: (saved.update(extra=Touch(mark)), config.update(activation=code)))
    audit(file, data, out=tmp_path / "run")
    for layer in ([-1, 1, "Conv", [code]], [-1, 1, "check_file", ["nc"]], [-1, 1, "TorchVision", [8]]):
        edited(model, file, lambda saved, config, layer=layer: config["backbone"].insert(0, layer))
        with pytest.raises(InputError, match=r"best\.pt has a (configuration|layer) that"):
            audit(file, data)
    manifest = json.loads((stored := tmp_path / "run/guard/guard.json").read_text())
    manifest["architecture"]["config"]["layers"][0][3] = [code]
    stored.write_text(json.dumps(manifest))
    with pytest.raises(InputError, match="cannot be built safely"):
        Guard.load(tmp_path / "run")
    assert not mark.exists()


@pytest.mark.parametrize(
    ("head", "name"),
    [
        ("Pose", "a YOLO pose model"),
        ("WorldDetect", "a YOLO-World model"),
        ("YOLOEDetect", "a YOLOE model"),
        ("RTDETRDecoder", "an RT-DETR model.*Export it to ONNX"),
    ],
)
def test_other_kinds_are_refused_by_name(trained, tmp_path, head, name):
    model, data, _ = trained
    file = edited(model, tmp_path / "best.pt", lambda saved, config: config["head"][-1].__setitem__(2, head))
    with pytest.raises(InputError, match=f"best.pt is {name}"):
        audit(file, data)


def test_other_files_are_refused_by_name(trained, tmp_path):
    model, data, _ = trained
    file, saved = tmp_path / "best.pt", torch.load(model, weights_only=False)

    def refused(message):
        with pytest.raises(InputError, match=message):
            audit(file, data)

    refused("no such file")
    file.write_bytes(model.read_bytes()[:5000])
    refused("is damaged")
    torch.save(saved["model"].state_dict(), file)
    refused("only its weights")
    torch.save(saved, file, _use_new_zipfile_serialization=False)
    file.write_bytes(file.read_bytes().replace(b"ultralytics.nn.tasks\n", b"models.yolo\n"))
    refused("YOLOv5's own format")
    edited(model, file, lambda saved, config: config["backbone"][0][3].__setitem__(0, 16))
    refused("other tensors than its configuration gives")
    edited(model, file, lambda saved, _: setattr(saved["model"].model[0], "act", torch.nn.Softsign()))
    refused("Softsign at model.0.act")
    edited(model, file, lambda saved, config: config["backbone"][3][3].__setitem__(0, 99_000))
    refused("past the limit")


WORKER = """
import os, pickle, socket, sys
import cv2, numpy, torch, PIL.Image

def state():
    printing = str(torch.ones(30)), numpy.get_printoptions()
    return dict(os.environ), torch.save, PIL.Image.open, printing, cv2.getNumThreads()

def no_network(*given):
    os._exit(3)

socket.getaddrinfo = socket.socket.connect = no_network
import surefoot.tasks.registry
assert "ultralytics" not in sys.modules
before = state()
pickle.load(sys.stdin.buffer)(torch.rand(1, 3, 64, 64))
assert state() == before
from ultralytics import utils
assert not utils.ONLINE and not utils.AUTOINSTALL
"""


def test_the_library_stays_offline_and_changes_nothing_even_in_a_worker(trained, tmp_path):
    from surefoot.models.options import ModelOptions
    from surefoot.models.registry import load_detector

    network = pickle.dumps(load_detector(ModelOptions(name=trained[0])).module)
    environment = {name: value for name, value in os.environ.items() if not name.startswith("YOLO_")}
    environment["YOLO_CONFIG_DIR"] = str(tmp_path)
    done = subprocess.run([sys.executable, "-c", WORKER], input=network, env=environment, capture_output=True)
    assert (done.returncode, done.stdout) == (0, b""), done.stderr


def test_an_audit_imports_neither_torchvision_nor_torchs_compiler(trained):
    model, data, _ = trained
    script = (
        f"import sys, surefoot; surefoot.audit({str(model)!r}, {str(data)!r}, methods='vanilla', shifts='none'); "
        "assert not {'torchvision', 'torch._dynamo'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", script], check=True, cwd=data.parent)
