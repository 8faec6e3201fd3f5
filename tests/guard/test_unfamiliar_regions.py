"""A second opinion on masks and boxes finds what the model never learned, although the model is sure of it."""

import json

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

import surefoot
from surefoot import Guard

SIDE, CELL, IMAGES = 32, 8, 60
RED, STRANGE = (0.9, 0.1, 0.1), (0.9, 0.1, 0.9)  # the models look only at the red channel


def scene(seed, colour=RED):
    """A noisy image with a square in one cell of the encoder's grid, its mask, and its corners."""
    generator = torch.Generator().manual_seed(seed)
    image, mask = torch.full((3, SIDE, SIDE), 0.2), torch.zeros(SIDE, SIDE, dtype=torch.uint8)
    x, y = (CELL * torch.randint(SIDE // CELL, (2,), generator=generator)).tolist()
    image[:, y : y + CELL, x : x + CELL], mask[y : y + CELL, x : x + CELL] = torch.tensor(colour)[:, None, None], 1
    return (image + 0.03 * torch.randn(image.shape, generator=generator)).clamp(0, 1), mask, [x, y, x + CELL, y + CELL]


def save(folder, scenes):
    for kind in ("images", "masks"):
        (folder / kind).mkdir(parents=True)
    for number, (image, mask, _) in enumerate(scenes):
        Image.fromarray((image * 255).byte().permute(1, 2, 0).numpy()).save(folder / f"images/{number}.png")
        Image.fromarray(mask.numpy()).save(folder / f"masks/{number}.png")
    return folder


class Segmenter(nn.Module):
    def forward(self, images):
        red = images[:, :1] - 0.55
        return 10 * torch.cat([-red, red], 1)


def detector(images):
    corners = [(image[0] > 0.55).nonzero().flip(1).float() for image in images]
    boxes = [torch.cat([each.amin(0), each.amax(0) + 1])[None] for each in corners]
    return [{"boxes": box, "labels": torch.zeros(1, dtype=torch.int64), "scores": torch.tensor([0.9])} for box in boxes]


@pytest.fixture(scope="module")
def options(tmp_path_factory):
    transformers, folder = pytest.importorskip("transformers"), tmp_path_factory.mktemp("encoder")
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "image_size": SIDE}
    with torch.random.fork_rng():
        torch.manual_seed(0)
        transformers.Dinov2Model(transformers.Dinov2Config(**sizes, patch_size=CELL)).save_pretrained(folder)
    usual = {"mean": 0, "std": 1, "methods": "vanilla", "shifts": "none", "progress": False}
    return usual | {"second_opinion": str(folder), "settings": {"encoder.size": SIDE}}


@pytest.fixture(scope="module")
def segmented(options, tmp_path_factory):
    folder = tmp_path_factory.mktemp("masks")
    data = save(folder / "set", map(scene, range(IMAGES)))
    strangers = save(folder / "strangers", [scene(200 + seed, STRANGE) for seed in range(10)]) / "images"
    results = surefoot.audit(Segmenter(), data, ood={"strangers": strangers}, out=folder / "run", **options)
    return results, Guard.load(folder / "run", Segmenter())


def fresh(colour, count=20):
    images, masks, _ = zip(*(scene(100 + seed, colour) for seed in range(count)), strict=True)
    return torch.stack(images), torch.stack(masks).bool()


def test_a_segmenter_refers_an_image_with_a_strange_object_and_marks_where_it_is(segmented):
    results, guard = segmented
    (images, masks), familiar = fresh(STRANGE), guard(fresh(RED)[0])
    strange = guard(images)
    assert guard.method.endswith("+second-opinion")
    assert familiar.image_accepted.float().mean() >= 0.85 and familiar.unfamiliar.float().mean() < 0.05
    assert strange.expected_dice.min() > 0.9 and strange.reason == ["unfamiliar"] * len(images)
    assert strange.unfamiliar[masks].float().mean() > 0.9 > 0.2 > strange.unfamiliar[~masks].float().mean()
    on_strangers = {row["metric"]: row["value"] for row in results.rows() if row["dataset"] == "strangers"}
    assert (on_strangers["images_unfamiliar"], on_strangers["images_answered"]) == (1, 0)


def test_the_exported_graph_finds_the_same_images_unfamiliar(segmented, tmp_path):
    runtime = pytest.importorskip("onnxruntime")
    pytest.importorskip("onnxscript")
    guard, images = segmented[1], torch.cat([fresh(RED, 3)[0], fresh(STRANGE, 3)[0]])
    guard.export(tmp_path / "guard.onnx")
    (found,) = runtime.InferenceSession(tmp_path / "guard.onnx").run(["image_unfamiliar"], {"images": images.numpy()})
    assert found.tolist() == guard(images).image_unfamiliar.tolist() == [False] * 3 + [True] * 3


def test_what_is_void_in_the_held_out_masks_does_not_become_familiar(options, tmp_path):
    strange = [(image, mask * 255, box) for image, mask, box in (scene(seed, STRANGE) for seed in range(200, 230))]
    data = save(tmp_path, [*map(scene, range(30)), *strange])
    guard = surefoot.audit(Segmenter(), data, **options | {"settings": options["settings"] | {"task.void": 255}}).guard
    images, masks = fresh(STRANGE)
    assert guard(images).unfamiliar[masks].float().mean() > 0.8


def test_a_detector_refers_a_sure_box_on_a_strange_object(options, tmp_path):
    scenes = list(map(scene, range(IMAGES)))
    truth = {
        "images": [{"id": n, "file_name": f"{n}.png", "width": SIDE, "height": SIDE} for n in range(IMAGES)],
        "categories": [{"id": 0, "name": "square"}],
        "annotations": [
            {"id": n + 1, "image_id": n, "category_id": 0, "bbox": [*box[:2], CELL, CELL]}
            for n, (_, _, box) in enumerate(scenes)
        ],
    }
    (file := save(tmp_path, scenes) / "images/truth.json").write_text(json.dumps(truth))
    guard = surefoot.audit(detector, file, classes=["square"], **options).guard
    familiar, strange = guard(fresh(RED)[0]), guard(fresh(STRANGE)[0])
    assert np.mean(familiar.reason == np.array("")) >= 0.85 <= familiar.image_accepted.float().mean()
    assert strange.reason == ["unfamiliar"] * 20 and torch.cat(strange.confidence).min() > 0.8
    assert {row["image_reason"] for row in strange.rows()} == {"unfamiliar"}
