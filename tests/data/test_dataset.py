import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import Subset, TensorDataset
from torchvision import datasets, models, transforms
from torchvision.transforms import v2

from surefoot.core.errors import InputError
from surefoot.core.images import Preprocess
from surefoot.data.decode import prepare
from surefoot.data.formats.dataset import prepared_like
from surefoot.data.sources import open_images

PIXELS = np.random.default_rng(0).integers(0, 256, (6, 8, 3), dtype=np.uint8)
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def as_the_model_sees(images, position):
    return transforms.Normalize(images.preprocess.mean, images.preprocess.std)(images.images[position])


@pytest.mark.parametrize(
    "transform",
    [
        transforms.Compose([transforms.ToTensor(), transforms.Normalize(MEAN, STD)]),
        v2.Compose([v2.ToImage(), v2.ToDtype(torch.float32, scale=True), v2.Normalize(MEAN, STD), v2.ToPureTensor()]),
        models.ResNet18_Weights.DEFAULT.transforms(),
    ],
)
def test_a_normalize_is_undone_and_recorded(tmp_path, transform):
    for name in ("bee", "cow"):
        (tmp_path / name).mkdir()
        Image.fromarray(PIXELS).save(tmp_path / name / "1.png")
    dataset = Subset(datasets.ImageFolder(tmp_path, transform), [1])
    images = open_images(dataset)
    assert (images.classes, images.targets.tolist()) == (("bee", "cow"), [1])
    assert images.preprocess == Preprocess(channels=3, mean=MEAN, std=STD)
    assert -1e-6 <= images.images[0].min() < images.images[0].max() <= 1 + 1e-6
    torch.testing.assert_close(as_the_model_sees(images, 0), dataset[0][0])


def test_floats_in_range_are_left_alone():
    values = torch.rand(3, 1, 4, 4)
    images = open_images(TensorDataset(values, torch.tensor([2, 0, 1])))
    assert (images.preprocess, images.classes, images.targets.tolist()) == (Preprocess(channels=1), None, [2, 0, 1])
    assert torch.equal(images.images[1], values[1])


def test_floats_of_unknown_normalisation_reach_the_model_unchanged():
    torch.manual_seed(0)
    values, others = torch.randn(5, 3, 4, 4), 3 * torch.randn(2, 3, 4, 4)
    images = open_images(TensorDataset(values), labelled=False)
    pixels = torch.stack([images.images[position] for position in range(5)])
    assert (float(pixels.min()), float(pixels.max())) == pytest.approx((0, 1), abs=1e-6)
    torch.testing.assert_close(as_the_model_sees(images, 4), values[4])
    unknowns = prepared_like(open_images(TensorDataset(others), labelled=False), images, images.preprocess)
    assert unknowns.preprocess == images.preprocess
    torch.testing.assert_close(as_the_model_sees(unknowns, 1), others[1])


@pytest.mark.parametrize(
    "item",
    [
        (Image.fromarray(PIXELS), 1),
        (PIXELS, np.int64(1), "extra"),
        [torch.from_numpy(PIXELS).permute(2, 0, 1), torch.tensor([0.0, 1.0])],
        {"pixel_values": PIXELS, "labels": torch.tensor([1])},
    ],
)
def test_kinds_of_item(item):
    images = open_images([item])
    assert (images.preprocess, images.targets.tolist()) == (None, [1])
    assert torch.equal(prepare(images.images[0], Preprocess()), torch.from_numpy(PIXELS).permute(2, 0, 1))


@pytest.mark.parametrize(
    ("dataset", "message"),
    [
        ([PIXELS], "item 0 has no single class"),
        ([("a.png", 0)], "item 0 holds no image"),
        ([(torch.full((1, 2, 2), torch.nan), 0)], "NaN"),
        (iter([]), "cannot be indexed"),
        ([], "holds no images"),
    ],
)
def test_bad_datasets(dataset, message):
    with pytest.raises(InputError, match=message):
        open_images(dataset)
