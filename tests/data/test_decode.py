import io

import numpy as np
import pytest
import torch
from PIL import Image
from timm.data import create_transform
from torchvision import transforms

from surefoot.core.errors import InputError
from surefoot.core.images import Preprocess
from surefoot.data import decode
from surefoot.data.decode import check_image, open_image, prepare


def noise(height, width, seed=0):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), dtype=np.uint8))


def encoded(image, format, **options):
    buffer = io.BytesIO()
    image.save(buffer, format, **options)
    return buffer.getvalue()


@pytest.mark.parametrize("interpolation", ["nearest", "bilinear", "bicubic", "lanczos"])
def test_images_tensors_and_batches_get_the_pixels_of_torchvision(interpolation):
    rng = np.random.default_rng(0)
    for case in range(40):
        height, width, side, other, *crop = rng.integers(3, 70, 6).tolist()
        resize, channels = (side, other) if case % 3 == 0 else side, 1 + 2 * (case % 2)
        preprocess = Preprocess(resize, tuple(crop), interpolation, channels)
        oracle = transforms.Compose(
            [
                transforms.Resize(resize, transforms.InterpolationMode(interpolation)),
                transforms.CenterCrop(crop),
                transforms.PILToTensor(),
            ]
        )
        images = [noise(height, width, seed) for seed in range(7)]
        expected = torch.stack([oracle(image.convert("L" if channels == 1 else "RGB")) for image in images])
        batch = torch.stack([transforms.PILToTensor()(image) for image in images])
        assert torch.equal(prepare(images[0], preprocess), expected[0])
        assert torch.equal(prepare(batch[1], preprocess), expected[1])
        assert torch.equal(prepare(batch, preprocess), expected)


def test_pixels_are_those_of_timm():
    oracle = create_transform(224, interpolation="bicubic", crop_pct=0.95, normalize=False)
    image = noise(333, 500)
    assert torch.equal(prepare(image, Preprocess(235, (224, 224), "bicubic", 3)), oracle(image))


def test_a_tensor_that_needs_nothing_is_returned_itself():
    batch = torch.rand(4, 3, 8, 8)
    assert prepare(batch, Preprocess(8, (8, 8), channels=3)) is batch


def test_floats_stay_floats_in_range():
    batch = torch.rand(3, 1, 9, 12, generator=torch.Generator().manual_seed(0)).round()
    preprocess = Preprocess(20, (16, 16), "bicubic", 3)
    result = prepare(batch, preprocess)
    assert (result.dtype, result.shape, result.min(), result.max()) == (torch.float32, (3, 3, 16, 16), 0, 1)
    assert torch.equal(result[2], prepare(batch[2], preprocess))


@pytest.mark.parametrize("format", ["PNG", "TIFF", "PPM"])
def test_sixteen_bits_are_scaled_not_clipped(format):
    content = encoded(Image.fromarray(np.array([[0, 256, 32768, 65535]], np.uint16)), format)
    pixels = prepare(open_image(content, "scan"), Preprocess(channels=3))
    assert pixels.shape == (3, 1, 4)
    assert pixels[2, 0].tolist() == pytest.approx([0, 0.003906, 0.500008, 1], abs=1e-6)


def test_floats_outside_the_unit_range_are_refused():
    with pytest.raises(InputError, match=r"ct\.tif holds values from -1000"):
        open_image(encoded(Image.new("F", (2, 2), -1000), "TIFF"), "ct.tif")


@pytest.mark.parametrize("format", ["JPEG", "PNG", "TIFF", "WEBP"])
def test_exif_orientation_is_applied(format):
    stored, exif = Image.new("RGB", (60, 20)), Image.Exif()
    stored.paste("white", (0, 0, 30, 20))
    exif[0x0112] = 6
    image = open_image(encoded(stored, format, exif=exif), "photo")
    assert image.size == (20, 60)
    assert image.getpixel((10, 5))[0] > 240 and image.getpixel((10, 55))[0] < 15


@pytest.mark.parametrize("mode", ["1", "L", "LA", "P", "RGBA", "CMYK"])
def test_every_mode_becomes_rgb(mode):
    stored = noise(5, 7).convert(mode)
    pixels = prepare(open_image(encoded(stored, "TIFF"), "image"), Preprocess(channels=3))
    assert torch.equal(pixels, transforms.PILToTensor()(stored.convert("RGB")))


@pytest.mark.parametrize("format", ["JPEG", "PNG", "BMP", "TIFF", "WEBP", "PPM", "GIF"])
def test_a_truncated_file_is_named(format):
    content = encoded(noise(64, 64), format)
    check_image(content, "whole")
    with pytest.raises(InputError, match=r"^cut "):
        check_image(content[: len(content) * 2 // 3], "cut")


def test_too_many_pixels_are_refused(monkeypatch):
    monkeypatch.setattr(decode, "MAX_PIXELS", 100)
    with pytest.raises(InputError, match="huge has more than 100 pixels"):
        open_image(encoded(noise(11, 10), "PNG"), "huge")
