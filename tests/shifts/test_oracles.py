import colorsys
import io

import numpy as np
import pytest
import torch
from PIL import Image
from scipy import ndimage, stats
from torch.nn import functional
from torchvision.transforms.v2 import functional as vision

from surefoot.core.seeds import image_seeds, reseed, uniform
from surefoot.shifts.registry import SHIFTS, apply_shift

SEED = image_seeds(0, "a")


def shifted(name, image, strength):
    return apply_shift(SHIFTS[name], image[None], strength, SEED)[0][0]


def picture(channels, height, width, grain=0.1):
    generator = torch.Generator().manual_seed(0)
    smooth = functional.interpolate(
        torch.rand(1, channels, 6, 6, generator=generator), (height, width), mode="bilinear"
    )
    return (smooth[0].lerp(torch.rand(channels, height, width, generator=generator), grain) * 255).round() / 255


def to_pillow(image):
    return vision.to_pil_image((image * 255).round().byte())


def test_rotation_is_scipys_on_a_non_square_image_and_its_warp_moves_other_planes_alike():
    image = picture(3, 30, 50)
    rotated, warp = apply_shift(SHIFTS["rotation"], image[None], 35, SEED)
    expected = ndimage.rotate(image.numpy(), 35, axes=(1, 2), reshape=False, order=1, mode="grid-constant")
    np.testing.assert_allclose(rotated[0], expected, atol=1e-4)
    torch.testing.assert_close(warp.sample(image[None, :1]), rotated[:, :1])


@pytest.mark.parametrize("sigma", [0.1, 0.7, 1.4])
def test_blur_is_torchvisions_kernel_of_five_at_32_pixels(sigma):
    image = picture(3, 32, 45)
    torch.testing.assert_close(shifted("blur", image, sigma), vision.gaussian_blur(image, 5, sigma))


def test_defocus_and_motion_spread_a_point_over_a_disc_and_a_line():
    point = torch.zeros(1, 128, 128)
    point[0, 64, 64] = 1
    offsets = np.indices((128, 128)).reshape(2, -1) - 64
    for name, variances in (("defocus", [16**2 / 4] * 2), ("motion-blur", [0, 16**2 / 12])):
        spread = shifted(name, point, 4).flatten().numpy()
        np.testing.assert_allclose([spread.sum(), *offsets @ spread], [1, 0, 0], atol=0.01)
        np.testing.assert_allclose(np.linalg.eigvalsh(offsets * spread @ offsets.T), variances, rtol=0.08, atol=0.25)


@pytest.mark.parametrize("name", ["blur", "defocus", "motion-blur", "fog", "elastic"])
def test_a_strength_means_the_same_at_32_and_224_pixels(name):
    large, strength = picture(3, 224, 224, grain=0), SHIFTS[name].strengths[-1]
    small = functional.avg_pool2d(large, 7)
    at_small, at_large = shifted(name, small, strength), functional.avg_pool2d(shifted(name, large, strength), 7)
    assert (at_small - at_large).norm() < 0.4 * (at_small - small).norm()


def test_jitter_is_torchvisions_with_the_same_factors():
    image = picture(3, 16, 16)
    light, contrast, saturation = ((uniform(reseed(SEED, "jitter"), (3,))[0] * 2 - 1) * 0.8).tolist()
    expected = vision.adjust_contrast(vision.adjust_brightness(image, 1 + light / 2), 1 + contrast)
    expected = vision.adjust_saturation(expected, 1 + saturation)
    torch.testing.assert_close(shifted("jitter", image, 0.8), expected, atol=1e-3, rtol=0)


def test_brightness_adds_to_the_value_of_hsv():
    image = picture(3, 6, 6)
    image[:, 0, 0] = 0
    hsv = [colorsys.rgb_to_hsv(*pixel) for pixel in image.flatten(1).T.tolist()]
    expected = [colorsys.hsv_to_rgb(hue, saturation, min(value + 0.3, 1)) for hue, saturation, value in hsv]
    np.testing.assert_allclose(shifted("brightness", image, 0.3).flatten(1).T, expected, atol=1e-5)


def test_contrast_is_torchvisions_on_grey():
    image = picture(1, 9, 9)
    torch.testing.assert_close(shifted("contrast", image, 0.7), vision.adjust_contrast(image, 0.3))


def test_the_noises_have_their_distributions():
    grey = torch.full((1, 200, 200), 0.4)
    assert stats.kstest(shifted("noise", grey, 0.05).flatten(), stats.norm(0.4, 0.05).cdf).statistic < 0.01
    counts = (shifted("shot-noise", grey, 0.2) * 25).round().long().flatten().bincount()
    np.testing.assert_allclose(counts[:20] / grey.numel(), stats.poisson(10).pmf(range(20)), atol=0.006)
    values, counts = shifted("impulse-noise", grey, 0.2).unique(return_counts=True)
    np.testing.assert_allclose([values, counts / grey.numel()], [[0, 0.4, 1], [0.1, 0.8, 0.1]], atol=0.006)


def test_pixelate_is_pillows_box_then_nearest():
    image = picture(3, 64, 96)
    expected = to_pillow(image).resize((24, 16), Image.BOX).resize((96, 64), Image.NEAREST)
    assert (shifted("pixelate", image, 1.5) * 255 - vision.pil_to_tensor(expected)).abs().max() <= 1


@pytest.mark.parametrize("shape", [(3, 64, 64), (3, 45, 70), (1, 28, 28)])
@pytest.mark.parametrize("quality", [10, 40, 75])
def test_jpeg_is_close_to_pillows(shape, quality):
    image, file = picture(*shape), io.BytesIO()
    to_pillow(image).save(file, "JPEG", quality=quality)
    expected = vision.pil_to_tensor(Image.open(file)) / 255
    assert (shifted("jpeg", image, 100 - quality) - expected).abs().mean() < 0.25 * (image - expected).abs().mean()
