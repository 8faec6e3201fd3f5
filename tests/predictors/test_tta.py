"""Test-time augmentation against mirrored passes that are written out, for every task."""

import pytest
import torch
from detection.scenes import squares, values
from detection.test_models import colour_finder, small_ssd
from pixel_toys import write_set
from synthetic import write_folders
from torch import nn
from torchvision.ops import box_iou

import surefoot
from surefoot import Guard, InputError
from surefoot.core.images import Batch, Preprocess
from surefoot.core.model import Model
from surefoot.core.pipeline import Pipeline
from surefoot.predictors.methods.tta import AugmentationOptions, MirroredPredictor
from surefoot.predictors.network import Network, NetworkPredictor
from surefoot.tasks.detection.models.adapters import SsdAdapter
from surefoot.tasks.detection.options import DetectionOptions
from surefoot.tasks.detection.task import Detection
from surefoot.tasks.segmentation.task import Segmentation

QUIET = {"mean": 0, "std": 1, "shifts": "none", "progress": False}


def mirrored(module, task, images, flips, wrap=lambda module: module):
    plain = NetworkPredictor(Network(Model("net", (), None, wrap, Preprocess(), "", ()), module.eval()))
    views, rows = AugmentationOptions(flips=flips).views, torch.arange(len(images))
    predictor = MirroredPredictor.around(plain, task, {"views": views}, passes=len(views))
    return Pipeline((predictor,), task.merge)(Batch(images, None, rows, rows, rows))


def exported(guard, path, images):
    runtime = pytest.importorskip("onnxruntime")
    pytest.importorskip("onnxscript")
    guard.export(path)
    return torch.from_numpy(runtime.InferenceSession(path).run(["confidence"], {"images": images.numpy()})[0])


def test_a_classifier_averages_its_views_and_shares_the_plain_one(tmp_path, monkeypatch):
    torch.manual_seed(0)
    net, photos = nn.Sequential(nn.Flatten(), nn.Linear(3 * 12 * 12, 3)), write_folders(tmp_path / "photos", 4)
    settings = {"tta.flips": "vertical,horizontal", "guard.method": "tta"}
    results = surefoot.audit(net, photos, methods="vanilla,tta", settings=settings, out=tmp_path / "run", **QUIET)
    assert [(each.networks, each.passes) for each in results.findings.methods] == [(1, 1), (1, 4)]
    guard, images = Guard.load(tmp_path / "run", model=net), torch.rand(5, 3, 12, 12)
    expected = torch.stack([net(images.flip(axes)).softmax(1) for axes in ((), (2,), (3,), (2, 3))]).mean(0)
    torch.testing.assert_close(guard(images).probs, expected.detach())

    runs, run = [], NetworkPredictor._run
    monkeypatch.setattr(NetworkPredictor, "_run", lambda *both: runs.append(1) or run(*both))
    (predictor,), rows, shared = guard.pipeline.predictors, torch.arange(5), {}
    for each in (predictor, predictor.plain):
        list(each(Batch(images, None, rows, rows, rows), shared))
    assert len(runs) == 4
    with pytest.raises(InputError, match="no depth to flip"):
        surefoot.audit(net, photos, methods="tta", settings={"tta.flips": ["depth"]}, **QUIET)


def test_an_onnx_model_is_mirrored_and_exported_with_its_weights_once(tmp_path):
    onnx = pytest.importorskip("onnx")
    helper, weights = onnx.helper, torch.randn(3 * 12 * 12, 3, generator=torch.Generator().manual_seed(0)) / 5
    given, taken = (
        [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape)]
        for name, shape in (("x", ["n", 3, 12, 12]), ("y", ["n", 3]))
    )
    nodes = [helper.make_node("Flatten", ["x"], ["f"]), helper.make_node("MatMul", ["f", "w"], ["y"])]
    graph = helper.make_graph(nodes, "net", given, taken, [onnx.numpy_helper.from_array(weights.numpy(), "w")])
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)], ir_version=8), tmp_path / "a.onnx")
    options = {"methods": "tta", "settings": {"guard.method": "tta"}, "out": tmp_path / "run"}
    surefoot.audit(tmp_path / "a.onnx", write_folders(tmp_path / "photos", 4), **options, **QUIET)
    images = torch.rand(5, 3, 12, 12)
    expected = sum((view.flatten(1) @ weights).softmax(1) for view in (images, images.flip(3))).amax(1) / 2
    torch.testing.assert_close(exported(Guard.load(tmp_path / "run"), tmp_path / "guard.onnx", images), expected)
    assert (tmp_path / "guard.onnx").read_bytes().count(weights.numpy().tobytes()) == 1


def test_maps_of_volumes_are_turned_back():
    torch.manual_seed(0)
    net, volumes = nn.Conv3d(1, 2, 3, padding=1), torch.rand(2, 1, 4, 5, 6)
    views = [(), (2,), (3,), (4,), (2, 3), (2, 4), (3, 4), (2, 3, 4)]
    expected = torch.stack([net(volumes.flip(axes)).flip(axes).softmax(1) for axes in views]).mean(0)
    found = mirrored(net, Segmentation(("a", "b")), volumes, ["depth", "vertical", "horizontal"])
    torch.testing.assert_close(found.logits.softmax(1), expected.detach())


def test_a_segmenters_guard_answers_a_mirror_image_with_the_mirrored_map_and_exports(tmp_path):
    torch.manual_seed(0)
    net = nn.Sequential(nn.Conv2d(1, 3, 3, padding=1))
    write_set(tmp_path / "set")
    surefoot.audit(net, tmp_path / "set", methods="tta", out=tmp_path / "run", **QUIET)
    guard, images = Guard.load(tmp_path / "run", model=net), torch.rand(2, 1, 16, 24)
    confidence = guard(images).confidence
    torch.testing.assert_close(guard(images.flip(3)).confidence.flip(2), confidence)
    torch.testing.assert_close(exported(guard, tmp_path / "guard.onnx", images), confidence, atol=1e-4, rtol=0)


def test_a_black_box_detectors_boxes_are_turned_back_and_merged(tmp_path):
    data, settings = squares(tmp_path / "data"), {"tta.flips": ["horizontal", "vertical"], "guard.method": "tta"}
    options = {"classes": ["green", "other", "red"], "shifts": "none", "progress": False, "out": tmp_path / "run"}
    results = surefoot.audit(colour_finder, data, methods="vanilla,tta", settings=settings, **options)
    plain, merged = (values(results.findings, name) for name in ("vanilla", "tta"))
    assert (merged["map"], merged["fp"]) == (1, 0)
    assert merged["confidence"] == pytest.approx(plain["confidence"])  # all four views found each box
    image = torch.zeros(1, 3, 40, 60)
    image[:, 0, 5:15, 10:30] = 1
    answers = Guard.load(tmp_path / "run", model=colour_finder)(image)
    assert answers.boxes[0].flatten().tolist() == pytest.approx([10, 5, 30, 15], abs=1e-3)


def test_anchors_are_not_averaged_across_views():
    ssd, images = small_ssd(), torch.rand(1, 3, 64, 64)
    preprocess = Preprocess(mean=ssd.transform.image_mean, std=ssd.transform.image_std)
    task = Detection(("a", "b"), (-1, 0, 1), DetectionOptions(floor=0.37, nms=0.45, cluster_iou=1))
    found = mirrored(ssd, task, images, ["horizontal"], lambda module: SsdAdapter(module, preprocess)).extras["raw"]
    own, other = (ssd(view)[0] for view in (images, images.flip(3)))
    turned_back = other["boxes"][:, [2, 1, 0, 3]] * torch.tensor([-1, 1, -1, 1]) + torch.tensor([64, 0, 64, 0])
    assert box_iou(own["boxes"], turned_back).max() < 1  # so each box is seen in one view of the two
    expected = torch.cat([own["scores"], other["scores"]]).detach() / 2
    torch.testing.assert_close(found.sort().values, expected.sort().values)
