import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

import surefoot
from surefoot.core.errors import InputError
from surefoot.data.batching import decode_and_stack
from surefoot.data.classes import with_labels
from surefoot.data.image_sets import set_of_pixels
from surefoot.data.registry import FORMATS, Format
from surefoot.data.sources import CLASS_LABELS, open_images


class Detector(nn.Module):
    def forward(self, images):
        return [{"boxes": torch.zeros(0, 4), "scores": torch.zeros(0), "labels": torch.zeros(0)} for _ in images]


@pytest.mark.parametrize(
    ("model", "advice"),
    [
        (nn.Conv2d(3, 2, 1), "no images with masks.*images/ and masks/"),
        (nn.Conv2d(1, 2, 1), "no images with masks"),
        (Detector(), "holds no boxes. Give a VOC folder, a COCO JSON file, DOTA's text, or YOLO"),
        (nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Conv2d(3, 2, 1)), "no class folder"),
    ],
)
def test_data_in_no_known_layout_gets_the_advice_for_the_models_task(tmp_path, model, advice):
    for name in "abc":
        Image.new("RGB", (16, 16)).save(tmp_path / f"{name}.png")
    with pytest.raises(InputError, match=advice):
        surefoot.audit(model, tmp_path, methods="vanilla")


def test_a_new_format_is_read_and_named_after_one_registration(tmp_path, monkeypatch):
    def read(request, file):
        with np.load(file) as arrays:
            return with_labels(set_of_pixels(file, torch.from_numpy(arrays["x"])), arrays["y"])

    new = Format(CLASS_LABELS, "a .toy file", lambda ask: ask.path if ask.path.suffix == ".toy" else None, read)
    monkeypatch.setitem(FORMATS, "toy", new)
    with (tmp_path / "set.toy").open("wb") as file:
        np.savez(file, x=np.zeros((2, 1, 4, 4), np.uint8), y=[1, 0])
    assert open_images(tmp_path / "set.toy").targets.tolist() == [1, 0]
    (tmp_path / "set.zip").touch()
    with pytest.raises(InputError, match=r"no known format.*class folders.*or a \.toy file"):
        open_images(tmp_path / "set.zip")


def test_neighbours_are_stacked_in_order_and_each_unreadable_image_stands_alone():
    sides = [2, 2, None, None, 2, 3]

    def decode(position):
        if sides[position] is None:
            raise InputError(f"image {position}")
        return torch.full((1, sides[position], 2), position)

    found = [
        (positions, each[:, 0, 0, 0].tolist() if torch.is_tensor(each) else str(each))
        for positions, each in decode_and_stack(decode, range(6))
    ]
    assert found == [([0, 1], [0, 1]), ([2], "image 2"), ([3], "image 3"), ([4], [4]), ([5], [5])]
