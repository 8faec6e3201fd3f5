"""Beside sound data, a model that cannot be run is what the message blames."""

import pytest
from detection.scenes import written
from PIL import Image
from torch import nn

import surefoot
from surefoot import InputError


class RawHeads(nn.Module):
    def forward(self, images):
        return images.flatten(2)


@pytest.fixture
def data(tmp_path):
    for folder in ("yolo/images", "pixels/images", "pixels/masks"):
        (tmp_path / folder).mkdir(parents=True)
        Image.new("L", (32, 32), 1).save(tmp_path / folder / "a.png")
    written(tmp_path / "yolo/labels/a.txt", "0 .5 .5 .2 .2")
    written(tmp_path / "yolo/data.yaml", "val: images\nnames: [cell]")
    return tmp_path


@pytest.mark.parametrize("entry", ["yolo/data.yaml", "yolo"])
@pytest.mark.parametrize(("model", "name"), [(RawHeads(), "RawHeads"), ("best.onnx", "best.onnx"), ("unet", "unet")])
def test_beside_boxes(data, entry, model, name):
    with pytest.raises(InputError, match=f"^{name} is not a detector.*surefoot score"):
        surefoot.audit(model, data / entry)


@pytest.mark.parametrize("model", ["timm:resnet18", "torchvision:retinanet_resnet50_fpn"])
def test_beside_masks(data, model):
    with pytest.raises(InputError, match=f"^{model} is not a segmenter"):
        surefoot.audit(model, data / "pixels")


def test_faulty_data_is_still_blamed(data):
    written(data / "yolo/labels/a.txt", "7 .5 .5 .2 .2")
    with pytest.raises(InputError, match=r"a\.txt has the class 7"):
        surefoot.audit("torchvision:retinanet_resnet50_fpn", data / "yolo/data.yaml")
