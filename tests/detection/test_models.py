import json

import pytest
import torch
from detection.scenes import results_of, squares, table, truth_of, values, written
from PIL import Image
from torch import nn

import surefoot
from surefoot.core.errors import InputError
from surefoot.core.images import Preprocess
from surefoot.engine.findings import Condition
from surefoot.models.options import ModelOptions
from surefoot.models.registry import load_detector
from surefoot.shifts.registry import apply_shift, find_shift
from surefoot.tasks.detection.boxes import GONE, Found, Objects, as_table
from surefoot.tasks.detection.models.adapters import SsdAdapter
from surefoot.tasks.detection.models.heads import Anchored, Queries
from surefoot.tasks.detection.models.merging import Merger, clustered
from surefoot.tasks.detection.models.ssd_loss import multibox_loss
from surefoot.tasks.detection.options import DetectionOptions
from surefoot.tasks.detection.warping import warped

QUIET = {"shifts": "none", "progress": False}


def around(mask):
    ys, xs = mask.nonzero(as_tuple=True)
    return [int(xs.min()), int(ys.min()), int(xs.max()) + 1, int(ys.max()) + 1]


def colour_finder(images):
    """Labels 0, 1 and 2 are green, a class that nobody annotated, and red."""
    found = []
    for image in images:
        seen = [(label, around(image[c] > 0.5)) for label, c in ((2, 0), (0, 1)) if (image[c] > 0.5).any()]
        seen.append((1, [0, 0, 5, 5]))
        found.append(([box for _, box in seen], [0.9] * len(seen), [label for label, _ in seen]))
    return found


def test_a_plain_callable_with_classes_joined_by_name_and_boxes_that_turn(tmp_path):
    data, classes = squares(tmp_path / "data"), ["green", "other", "red"]
    results = surefoot.audit(
        colour_finder, data, classes=classes, shifts="rotation=30", ood=data, progress=False, out=tmp_path / "run"
    )
    findings = results.findings
    assert (values(findings)["map"], values(findings)["fp"]) == (1, 0)
    assert values(findings, condition=Condition("test", "rotation", 30))["map75"] == 1
    assert values(findings, condition=Condition("truth"))["fp_per_image"] == 1
    assert "black box" in findings.skipped["dropout-inference"] and findings.galleries[0].pictures
    with pytest.raises(InputError, match="--classes"):
        surefoot.audit(colour_finder, data, **QUIET)
    with pytest.raises(InputError, match="evidential cannot be used: it is for classifiers and segmenters"):
        surefoot.audit(colour_finder, data, classes=classes, methods="evidential", **QUIET)


def test_a_factory_and_a_dataset(tmp_path):
    code = "def build():\n    find = lambda images: [([[4, 2, 12, 6]], [0.8], [1]) for _ in images]\n"
    file = written(tmp_path / "net.py", code + "    find.classes = ['a', 'b']\n    return find\n")
    target = {"boxes": torch.tensor([[4.0, 2, 12, 6]]), "labels": torch.tensor([1])}
    data = [(torch.full((3, 10, 20), n, dtype=torch.uint8), target) for n in range(3)]
    assert values(surefoot.audit(f"{file}:build", data, **QUIET).findings)["map"] == 1


@pytest.mark.parametrize(("name", "strength"), [("rotation", 25), ("rotation", 90), ("elastic", 1)])
def test_boxes_follow_the_pixels(name, strength):
    images = torch.zeros(1, 1, 120, 160)
    images[..., 40:70, 60:110] = 1
    moved, warp = apply_shift(find_shift(name), images, strength, torch.tensor([3]))
    (objects,) = warped([Objects(as_table([[60, 40, 110, 70, 0, 0], [0, 0, 4, 4, 0, 0]]), (160, 120))], warp)
    assert objects.table[0, :4].tolist() == pytest.approx(around(moved[0, 0] > 0.5), abs=2.5)
    assert (objects.table[1, 5] == GONE) == (name == "rotation")


def test_clusters_count_an_absent_box_as_zero():
    passes = [[[0, 0, 10, 10, 0, 0.9], [50, 50, 60, 60, 0, 0.6]], [[0, 0, 12, 10, 0, 0.6], [0, 0, 10, 10, 1, 0.3]], []]
    merged = clustered([Found(as_table(rows)) for rows in passes], 0.6, 1)
    expected = as_table([[0, 0, 11, 10, 0, 0.5], [50, 50, 60, 60, 0, 0.2], [0, 0, 10, 10, 1, 0.1]])
    torch.testing.assert_close(merged.table, expected)
    assert merged.spread[0].tolist() == [0, 0, 1, 0] and merged.spread[1].isnan().all()
    assert len(clustered([Found(as_table(rows)) for rows in passes], 0.6, 2).table) == 1


def test_heads_are_averaged_before_boxes_are_chosen():
    logits = torch.tensor([[0.8, 0.1, 0.1], [0.4, 0.5, 0.1]]).log().view(2, 1, 1, 3)
    boxes = torch.tensor([[0.5, 0.5, 0.2, 0.2], [0.6, 0.5, 0.2, 0.2]]).view(2, 1, 1, 4)
    merger = Merger((0, 1), DetectionOptions(merge="heads"))
    (found,) = merger.boxes(merger.shortlists([Queries(logits[:1], boxes[:1]), Queries(logits[1:], boxes[1:])]))
    assert found.table.tolist() == [pytest.approx([0.45, 0.4, 0.65, 0.6, 0, 0.6])]
    assert found.spread[0].tolist() == pytest.approx([0.05, 0, 0.05, 0], abs=1e-6)
    assert found.probs[0].tolist() == pytest.approx([0.6, 0.3])


def test_an_ensemble_of_saved_boxes(tmp_path):
    truth = written(tmp_path / "truth.json", truth_of([(0, 1, [10, 10, 20, 20])]))
    files = [written(tmp_path / f"{x}.json", results_of([(0, 1, [x, 10, 20, 20], 0.8)])) for x in (8, 12)]
    findings = surefoot.score(files, truth).findings
    assert values(findings, "ensemble")["map"] == 1 > values(findings)["map"]
    assert table(findings, "boxes")[0]["sd_x1"] == 2


def small_ssd(labels=3):
    from torchvision.models.detection.anchor_utils import DefaultBoxGenerator
    from torchvision.models.detection.ssd import SSD

    torch.manual_seed(0)
    layers = [part for width in (3, 16, 16) for part in (nn.Conv2d(width, 16, 5, 2, 2), nn.ReLU())]
    anchors = DefaultBoxGenerator([[2]], scales=[0.28, 0.4])
    return SSD(nn.Sequential(*layers), anchors, (64, 64), labels, score_thresh=0.37).eval()


def test_ssd_boxes_and_loss_equal_torchvisions():
    ssd, images = small_ssd(), torch.rand(2, 3, 64, 64)
    heads = SsdAdapter(ssd, Preprocess(mean=ssd.transform.image_mean, std=ssd.transform.image_std))(images)
    stacked = Anchored(*(part.detach()[None] for part in heads))
    merger = Merger((-1, 0, 1), DetectionOptions(floor=0.37, nms=0.45))
    for ours, theirs in zip(merger.boxes(merger.shortlists([stacked])), ssd(images), strict=True):
        assert len(ours.table) > 3
        torch.testing.assert_close(ours.table[:, :4].float() * 64, theirs["boxes"], atol=1e-3, rtol=0)
        torch.testing.assert_close(ours.table[:, 5].float(), theirs["scores"])
    objects = as_table([[5, 7, 25, 30, 0, 0], [31, 30, 60, 49, 1, 0]])
    tables = objects, objects[1:]
    losses = ssd.train()(images, [{"boxes": each[:, :4].float(), "labels": each[:, 4].long() + 1} for each in tables])
    loss = multibox_loss(heads, [Objects(each, (64, 64)) for each in tables], torch.tensor([1, 2]))
    torch.testing.assert_close(loss, sum(losses.values()))


@pytest.mark.parametrize("size", [0.02, 0.2, 0.6])
def test_nms_on_the_best_few_equals_nms_on_all(size):
    from torchvision.ops import batched_nms

    torch.manual_seed(0)
    anchors = torch.cat([torch.rand(1, 1, 2000, 2), torch.full((1, 1, 2000, 2), size)], -1)
    heads = Anchored(torch.randn(1, 1, 2000, 3), torch.zeros_like(anchors), anchors)
    merger, (corners, probs) = Merger((-1, 0, 1), DetectionOptions(floor=0, nms=0.3)), heads.decoded()
    scores = probs[0, 0, :, 1:].T.flatten()
    kept = batched_nms(corners[0, 0].repeat(2, 1), scores, torch.arange(4000) // 2000, 0.3)[:300]
    assert merger.boxes(merger.shortlists([heads]))[0].table[:, 5].tolist() == scores[kept].tolist()


def test_a_study_trains_an_ssd_and_samples_it(tmp_path):
    squares(tmp_path / "train", 16)
    squares(tmp_path / "test", 6, (66, 48))
    written(tmp_path / "net.py", "from detection.test_models import small_ssd\n")
    study = """
        methods = ["vanilla", "mc-dropout"]
        shifts = "none"
        model = { name = "net.py:small_ssd" }
        data = { train = "train", test = "test", validation = 0.2 }
        training = { epochs = 25, batch_size = 4, learning_rate = 0.01 }
        dropout = { p = 0.1, where = "backbone.3", passes = 4 }
    """
    findings = surefoot.study(written(tmp_path / "study.toml", study), progress=False).findings
    assert min(values(findings, method)["map50"] for method in ("vanilla", "mc-dropout")) > 0.8
    assert table(findings, "boxes")[0]["sd_x1"] > 0


def test_the_cut_off_of_a_two_stage_detector_is_undone(tmp_path):
    from torchvision.models.detection import FasterRCNN
    from torchvision.models.detection.anchor_utils import AnchorGenerator
    from torchvision.ops import MultiScaleRoIAlign

    torch.manual_seed(0)
    backbone = nn.Sequential(nn.Conv2d(3, 4, 8, 8), nn.ReLU())
    backbone.out_channels = 4
    parts = {
        "rpn_anchor_generator": AnchorGenerator(((16,),), ((1.0,),)),
        "box_roi_pool": MultiScaleRoIAlign(["0"], 2, 1),
    }
    model = FasterRCNN(backbone, 3, min_size=48, max_size=64, box_score_thresh=0.9, **parts)
    settings = {"methods": "vanilla,dropout-inference", "dropout": 0.2, "dropout_at": "backbone.1", "passes": 2}
    findings = surefoot.audit(model, squares(tmp_path, 3), **settings, **QUIET).findings
    assert values(findings)["fp"] > 0 and model.roi_heads.score_thresh == 0.9
    assert values(findings, "dropout-inference")["confidence"] != values(findings)["confidence"]


def test_the_recommended_boxes_are_saved_and_can_be_scored_again(tmp_path):
    data, saved = squares(tmp_path / "data"), tmp_path / "boxes.json"
    options = {"classes": ["green", "other", "red"], "methods": "platt", **QUIET}
    surefoot.audit(colour_finder, data, settings={"task.save": str(saved)}, **options)
    first = json.loads(saved.read_text())["annotations"][0]
    assert first["bbox"] == pytest.approx([10, 8, 16, 16]) and first["expected_iou"] > 0.95
    assert values(surefoot.score(saved, data).findings)["map"] == 1
    with pytest.raises(InputError, match="did not write it"):
        surefoot.audit(colour_finder, data, settings={"task.save": str(data)}, **options)


EDGES = {"size": {"shortest_edge": 60, "longest_edge": 99}}
PADDED = {"size": {"max_height": 96, "max_width": 96}, "pad_size": {"height": 96, "width": 96}}


@pytest.mark.parametrize(
    ("family", "framing", "frame"),
    [("Detr", EDGES, (48, 64)), ("ConditionalDetr", PADDED, (64, 64)), ("Yolos", EDGES, (48, 64))],
)
def test_hugging_face_boxes_equal_its_processors(tmp_path, family, framing, frame):
    """`frame` is what the model's boxes are shares of: the image, or the image with its padding."""
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    backbone = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8], depths=[1], out_features=["stage1"])
    sizes = {f"{side}coder_{key}": n for side in ("en", "de") for key, n in (("layers", 1), ("ffn_dim", 8))}
    sizes |= {"backbone_config": backbone, "d_model": 16, "num_queries": 5, "init_std": 0.5}
    if family == "Yolos":
        sizes = {"hidden_size": 12, "num_hidden_layers": 1, "intermediate_size": 8, "initializer_range": 0.5}
        sizes |= {"image_size": [32, 32], "num_detection_tokens": 5}
    config = getattr(transformers, f"{family}Config")(id2label={0: "red", 1: "green"}, **sizes)
    model = getattr(transformers, f"{family}ForObjectDetection")(config).eval()
    processor = getattr(transformers, f"{family}ImageProcessor")(**framing)
    for part in (model, processor):
        part.save_pretrained(tmp_path / "model")
    settings = {"task.save": str(tmp_path / "boxes.json"), "task.floor": 0}
    surefoot.audit(f"hf:{tmp_path}/model", squares(tmp_path / "data", 1), methods="vanilla", settings=settings, **QUIET)
    ours = json.loads((tmp_path / "boxes.json").read_text())["annotations"]
    output = model(**processor(Image.open(tmp_path / "data/0.png"), return_tensors="pt"))
    (theirs,) = processor.post_process_object_detection(output, 0, [frame])
    best = theirs["scores"].argmax()
    assert [box["score"] for box in ours] == pytest.approx(sorted(theirs["scores"].tolist())[::-1], abs=1e-4)
    assert ours[0]["bbox"][:2] == pytest.approx(theirs["boxes"][best, :2].tolist(), abs=0.01)


def test_weights_for_other_classes_resize_the_head(tmp_path):
    torch.save(small_ssd().state_dict(), tmp_path / "weights.pt")
    data, options = squares(tmp_path / "data", 3), {"methods": "vanilla", **QUIET}
    loaded = surefoot.audit(small_ssd(labels=7), data, weights=tmp_path / "weights.pt", **options)
    assert (
        table(loaded.findings, "boxes") == table(surefoot.audit(small_ssd(), data, **options).findings, "boxes") != []
    )


def test_weights_that_came_from_torchvisions_first_ones_get_their_batch_norm():
    with torch.device("meta"):
        module = load_detector(ModelOptions(name="torchvision:retinanet_resnet50_fpn", pretrained=False)).module
    assert module.backbone.body.bn1.eps < 1e-20
