"""Decoding an image file, and resizing and cropping it for a network. Normalising comes later, after any shift."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError
from torch import Tensor
from torch.nn import functional

from surefoot.core.errors import InputError, reading
from surefoot.core.images import Interpolation, Preprocess
from surefoot.data.bands import Bands, read_bands
from surefoot.data.files import DICOM_SUFFIXES
from surefoot.data.limits import MAX_ASPECT, MAX_PIXELS

_WHITE = {"I": 65535, "F": 1}  # the value of white in Pillow's modes of more than 8 bits, by their first letter
_MAY_HAVE_BANDS = (".tif", ".tiff", ".jp2", ".j2k", *DICOM_SUFFIXES)
_LUMA = (19595, 38470, 7471)  # ITU-R 601 weights in 16-bit fixed point, as Pillow has them


def read_image(source: Path | bytes, name: str) -> Image.Image | Bands:
    """Decode a file or its bytes, with every band and bit, and turn it upright. `name` is for messages."""
    with reading(name):
        content = source if isinstance(source, bytes) else source.read_bytes()
    return read_bands(content, name) or open_image(content, name)


def open_image(source: Path | bytes, name: str) -> Image.Image:
    """Decode an image with Pillow and turn it upright. Its mode is kept, so a palette image keeps its indices."""
    with _opened(source, name) as image:
        image.load()
        ImageOps.exif_transpose(image, in_place=True)
    if image.mode in _WHITE:
        values, white = np.asarray(image), _WHITE[image.mode]
        if not 0 <= values.min() <= values.max() <= white:
            raise InputError(f"{name} holds values from {values.min()} to {values.max()}. Scale them to 0 to {white}.")
    return image


def check_image(content: bytes, name: str) -> None:
    """Raise the error that `read_image` would. A PNG or JPEG is checked without being decoded."""
    if read_bands(content, name):
        return
    with _opened(content, name) as image:
        if image.format == "PNG":
            image.verify()
            return
        if image.format == "JPEG" and content.endswith(b"\xff\xd9"):
            return
    open_image(content, name)


def upright_size(file: Path) -> tuple[int, int, bool]:
    """Return the width and height that `read_image` gives, and whether the EXIF orientation swapped them."""
    if file.suffix.lower() in _MAY_HAVE_BANDS and isinstance(bands := read_image(file, str(file)), Bands):
        return bands.width, bands.height, False
    with _opened(file, str(file)) as image:
        turned, size = image.getexif().get(ExifTags.Base.Orientation, 1) in (5, 6, 7, 8), image.size
    # For some formats Pillow has swapped the sides already, so only decoding tells.
    return *(open_image(file, str(file)).size if turned else size), turned


@contextmanager
def _opened(source: Path | bytes, name: str) -> Iterator[Image.Image]:
    try:
        # Given a path, Pillow maps a raw TIFF into memory, and scrambles one that is turned.
        with io.BytesIO(source) if isinstance(source, bytes) else source.open("rb") as file, Image.open(file) as image:
            if image.format == "EPS":  # a program, which Pillow would hand to Ghostscript
                raise UnidentifiedImageError
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            if max(image.size) > MAX_ASPECT * min(image.size):
                raise ValueError(f"at {image.width}×{image.height}, one side is over {MAX_ASPECT:,} times the other")
            if image.format == "TIFF" and _is_stack(image):
                raise ValueError("it is a stack of pages; save a volume as NIfTI, or each page by itself")
            yield image
    except Image.DecompressionBombError:
        raise InputError(f"{name} has more than {MAX_PIXELS:,} pixels. Shrink it, or cut it into tiles.") from None
    except UnidentifiedImageError:
        raise InputError(f"{name} is not an image that can be read. Save it as PNG or JPEG, or remove it.") from None
    except Exception as error:  # Pillow's decoders raise almost anything on a damaged file
        raise InputError(f"{name} cannot be read ({error}). Replace or remove it.") from error


def _is_stack(image: Any) -> bool:
    """Say whether a TIFF has several pages of one size. Smaller pages are only previews of the first."""
    if not image.is_animated:
        return False
    size = image.size
    image.seek(1)
    alike = image.size == size
    image.seek(0)
    return alike


def prepare(image: Image.Image | Bands | Tensor, preprocess: Preprocess) -> Tensor:
    """Choose an image's bands, then resize and crop it.

    The pixels equal those of torchvision's and timm's evaluation transforms on a PIL image.

    Args:
        image: A decoded image, or a (channels, height, width) tensor, which may have a leading batch dimension.
        preprocess: The steps to apply. Its normalisation is not applied here.

    Returns:
        (channels, height, width) pixels, as uint8 or as floats in [0, 1].
    """
    channels = preprocess.channels
    if preprocess.bands or isinstance(image, Bands):
        image = _chosen_bands(image, preprocess)
    elif channels == 4 and not isinstance(image, Tensor) and image.mode[0] not in _WHITE:
        image = _with_fourth_band(image)
    pixels = image if isinstance(image, Tensor) else _pixels(image, preprocess)
    if channels and pixels.shape[-3] > channels:
        pixels = _fewer_channels(pixels, channels)
    if isinstance(image, Tensor) or pixels.is_floating_point():
        size = _resized_size(pixels.shape[-2], pixels.shape[-1], preprocess)
        if size != pixels.shape[-2:]:
            pixels = _resize(pixels, size, preprocess.interpolation)
    if preprocess.crop and preprocess.crop != pixels.shape[-2:]:
        pixels = _centre_crop(pixels, preprocess.crop, preprocess.crop_rounds_down)
    if channels and pixels.shape[-3] < channels:
        if pixels.shape[-3] != 1:
            raise InputError(f"The images have {pixels.shape[-3]} channels, but the model takes {channels}.")
        pixels = pixels.expand(*pixels.shape[:-3], channels, -1, -1)
    return pixels if pixels is image else pixels.contiguous()


def as_floats(pixels: Tensor) -> Tensor:
    """Convert pixels to float32. Bytes are scaled to [0, 1]."""
    return pixels.float().div_(255) if pixels.dtype == torch.uint8 else pixels.float()


def native_shape(image: Image.Image | Bands | Tensor) -> torch.Size:
    """Return an image's (channels, *spatial) before any preprocessing."""
    return prepare(image, Preprocess(any_range=True)).shape


def is_unbounded(image: object) -> bool:
    """Say whether an image is from a file of floats or signed integers, whose values may lie outside [0, 1]."""
    return isinstance(image, Bands) and image.is_unbounded


def unused_bands(image: Image.Image | Bands | Tensor, preprocess: Preprocess) -> list[str]:
    """Return a warning, in a list, if the network is shown only the red, green and blue of a file with more bands."""
    if not isinstance(image, Bands) or preprocess.bands or not preprocess.channels:
        return []
    if (count := len(image.pixels) - image.has_alpha) <= max(3, preprocess.channels):
        return []
    return [
        f"The images have {count} bands, but the model takes {preprocess.channels}, so it was shown only those that "
        "the files call red, green and blue. To choose others, give --set model.bands=[4,1,2] or the like."
    ]


def _chosen_bands(image: Image.Image | Bands | Tensor, preprocess: Preprocess) -> Tensor:
    """Select the bands for the network. Some are dropped only if the user or the file itself says what they are."""
    wanted = preprocess.channels
    if isinstance(image, Bands):
        pixels = image.pixels
        if image.is_unbounded and not preprocess.any_range and not 0 <= pixels.min() <= pixels.max() <= 1:
            raise InputError(
                f"An image holds values from {pixels.min():.4g} to {pixels.max():.4g}, where 0 to 1 is expected. "
                "Scale the images, or audit with the --mean and --std that were applied to such values in training."
            )
    elif isinstance(image, Tensor):
        return image  # the user's own code has chosen its bands
    else:
        pixels = prepare(image, Preprocess(channels=4 if image.mode == "RGBA" else None))
    if preprocess.bands:
        if max(preprocess.bands) > len(pixels):
            raise InputError(f"model.bands names band {max(preprocess.bands)}, but an image has {len(pixels)}.")
        pixels = pixels[[band - 1 for band in preprocess.bands]]
    elif isinstance(image, Bands):
        if image.has_alpha and wanted != len(pixels):
            pixels = pixels[:-1]
        if image.is_rgb and wanted in (1, 3):
            return pixels[:3]
    if wanted and len(pixels) > wanted:
        raise InputError(
            f"The images have {len(pixels)} bands, but the model takes {wanted}. Say which, counting from 1, as in "
            f"--set model.bands=[{','.join(map(str, range(1, wanted + 1)))}]; or state --channels {len(pixels)}."
        )
    return pixels


def _with_fourth_band(image: Image.Image) -> Tensor:
    """Convert to an RGBA tensor, since Pillow would multiply the colours by the fourth band as it resizes them."""
    if image.format in ("JPEG", "TIFF") and image.mode == "RGB":  # a PNG may have lost an alpha that was all opaque
        raise InputError("The images have 3 channels, but the model takes 4.")
    return torch.from_numpy(np.array(image.convert("RGBA"))).permute(2, 0, 1)


def _pixels(image: Image.Image, preprocess: Preprocess) -> Tensor:
    """Convert a PIL image to a tensor. An 8-bit image is also resized here, where Pillow does it quickest."""
    if white := _WHITE.get(image.mode[0]):
        return torch.from_numpy(np.asarray(image).astype(np.float32) / white)[None]
    grey = preprocess.channels == 1 or image.mode in ("1", "L", "LA")
    mode = "L" if grey else "RGB"
    if image.mode == "P" and "transparency" in image.info:
        image = image.convert("RGBA")
    if image.mode != mode:
        image = image.convert(mode)
    height, width = _resized_size(image.height, image.width, preprocess)
    if (width, height) != image.size:
        image = image.resize((width, height), Image.Resampling[preprocess.interpolation.upper()])
    return torch.from_numpy(np.atleast_3d(np.array(image))).permute(2, 0, 1)


def _fewer_channels(pixels: Tensor, channels: int) -> Tensor:
    if pixels.shape[-3] > 4 or channels == 2:
        raise InputError(f"The images have {pixels.shape[-3]} channels, but the model takes {channels}.")
    if channels == 3 or pixels.shape[-3] == 2:
        return pixels[..., :channels, :, :]  # drops alpha
    floating = pixels.is_floating_point()
    red, green, blue = (pixels.float() if floating else pixels.int()).split(1, dim=-3)[:3]
    luma = red * _LUMA[0] + green * _LUMA[1] + blue * _LUMA[2]
    return luma / 65536 if floating else ((luma + 32768) >> 16).to(torch.uint8)


def _resized_size(height: int, width: int, preprocess: Preprocess) -> tuple[int, int]:
    side = preprocess.resize
    if not isinstance(side, int):
        return side or (height, width)
    short, long = sorted((height, width))
    wanted = min(side, preprocess.longest_side * short / long) if preprocess.longest_side else side
    scaled = max(1, round(wanted)), int(wanted * long / short)
    short, long = (each + -each % preprocess.side_multiple for each in scaled)
    return (long, short) if width <= height else (short, long)


def _resize(pixels: Tensor, size: tuple[int, int], interpolation: Interpolation) -> Tensor:
    """Resize each plane with Pillow, since torch's own resizing rounds differently."""
    method = Image.Resampling[interpolation.upper()]
    (height, width), floating = size, pixels.is_floating_point()
    planes = (pixels.float() if floating else pixels).cpu().flatten(end_dim=-3)
    resized = planes.new_empty(len(planes), height, width)
    for source, target in zip(planes.numpy(), resized.numpy(), strict=True):
        target[:] = Image.fromarray(source).resize((width, height), method)
    if floating and interpolation in ("bicubic", "lanczos"):  # these overshoot at edges
        resized.clamp_(min(0, float(planes.min())), max(1, float(planes.max())))
    return resized.view(*pixels.shape[:-2], height, width).to(pixels.device)


def _centre_crop(pixels: Tensor, size: tuple[int, int], rounds_down: bool) -> Tensor:
    """Crop about the centre. An image that is too small is padded with black."""
    margins = []
    for have, want in ((pixels.shape[-1], size[1]), (pixels.shape[-2], size[0])):
        cut = (have - want) // 2 if rounds_down else round((have - want) / 2)
        before = (want - have) // 2 if want > have else -cut
        margins += [before, want - have - before]
    return functional.pad(pixels, margins)
