"""Reading image files of which Pillow would lose something: many bands, deep colour, floats and DICOM."""

import io
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import ExifTags, Image
from torch import Tensor

from surefoot.core.errors import InputError, import_extra
from surefoot.data import dicom
from surefoot.data.limits import MAX_ASPECT, MAX_BANDS, MAX_PIXELS, MAX_VOXELS

_WHITE = 65535  # for integers of more than 8 bits
_TIFF_STARTS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_JPEG2000_STREAM = b"\xff\x4f\xff\x51"
_PPM_HEADER = re.compile(rb"P6" + rb"(?:\s|#[^\n]*\n)+(\d+)" * 3 + rb"\s")


@dataclass(frozen=True)
class Bands:
    """A decoded image that Pillow cannot hold. `prepare` accepts it wherever it accepts a PIL image."""

    pixels: Tensor  # (bands, height, width): uint8, or floats. Wider integers were divided by 65,535.
    is_rgb: bool = False  # the file says that its first three bands are red, green and blue
    has_alpha: bool = False  # the file says that its last band is transparency
    is_unbounded: bool = False  # the file's type of number may lie outside [0, 1]

    @property
    def height(self) -> int:
        return self.pixels.shape[1]

    @property
    def width(self) -> int:
        return self.pixels.shape[2]


def read_bands(content: bytes, name: str) -> Bands | None:
    """Decode a file and turn it upright. Return None if Pillow can read all that the file holds.

    Args:
        content: The whole file.
        name: How messages refer to it.
    """
    reader = _reader_for(content)
    try:
        return None if reader is None else reader(content)
    except InputError as error:
        raise InputError(f"{name} cannot be read in full. {error}") from error
    except Exception as error:  # decoders raise almost anything on a damaged file
        raise InputError(f"{name} cannot be read ({error}). Replace or remove it.") from error


def _reader_for(content: bytes) -> Callable[[bytes], Bands | None] | None:
    if dicom.is_dicom(content):  # first, since a DICOM file may also start as a TIFF
        return _read_dicom
    if content.startswith(_TIFF_STARTS):
        return _read_tiff
    if content.startswith(b"\x89PNG") and content[24:26] in (b"\x10\x02", b"\x10\x04", b"\x10\x06"):
        return _read_png  # its header gives 16 bits, and more than one channel
    if content.startswith((b"\0\0\0\x0cjP  ", _JPEG2000_STREAM)):
        return _read_jpeg2000
    return _read_ppm if content.startswith(b"P6") else None


def _read_tiff(content: bytes) -> Bands | None:
    import tifffile

    with tifffile.TiffFile(io.BytesIO(content)) as file:
        page: Any = file.pages.first
        # An array that was saved as it is, or a microscope's channels, has a page for each band.
        series = file.series[0] if file.is_shaped or file.is_ome or file.is_imagej else page
        stored = series if series.axes in ("QYX", "CYX", "YXC") else page
        has_alpha = bool(page.extrasamples) and page.extrasamples[-1] in (1, 2)
        if stored is page and (_suits_pillow(page, has_alpha) or _is_stack(file)):
            return None
        axis = _band_axis(stored.axes, stored.shape)
        height, width = (side for at, side in enumerate(stored.shape) if at != axis)
        _check_size(height, width, 1 if axis is None else stored.shape[axis])
        try:
            values = stored.asarray()
        except (ValueError, NotImplementedError, ImportError) as error:
            if "imagecodecs" not in str(error):
                raise
            if axis is None:
                return None  # Pillow has the usual codecs, and reads one band in full or not at all
            raise InputError("Its compression needs imagecodecs. Run: pip install 'surefoot[codecs]'") from error
        values = values[..., None] if axis is None else np.moveaxis(values, axis, -1)
        return _as_bands(values, page.tags.valueof(ExifTags.Base.Orientation, 1), page.photometric == 2, has_alpha)


def _suits_pillow(page: Any, has_alpha: bool) -> bool:
    """Say whether a TIFF page is one unsigned band of up to 16 bits, or an ordinary 8-bit picture."""
    if page.dtype is None or page.dtype.kind not in "bu" or page.dtype.itemsize > 2:
        return page.dtype is None
    if page.samplesperpixel == 1:
        return True
    colours = {0: 1, 1: 1, 3: 1, 5: 4}.get(page.photometric, 3)
    return page.dtype.itemsize == 1 and page.samplesperpixel == colours + has_alpha


def _is_stack(file: Any) -> bool:
    """Say whether a TIFF has several pages of one size, which `open_image` refuses. Smaller ones are previews."""
    return len(file.pages) > 1 and file.pages[1].shape == file.pages[0].shape


def _band_axis(axes: str, shape: tuple[int, ...]) -> int | None:
    if axes == "QYX":  # nothing names its axes, so the bands are whichever end is shorter
        return 2 if shape[2] < shape[0] else 0
    if len(axes) > 2 and not set(axes) & set("SC"):
        raise ValueError("it is a volume; save it as NIfTI, or each slice by itself")
    return next((at for at, letter in enumerate(axes) if letter in "SC"), None)


def _read_dicom(content: bytes) -> Bands:
    dataset = dicom.read_dataset(content)
    _check_size(dataset.Rows, dataset.Columns, dataset.SamplesPerPixel)
    values = np.atleast_3d(dicom.pixels_of(dataset))
    return _as_bands(values, 1, is_rgb=values.shape[2] == 3, has_alpha=False)


def _read_png(content: bytes) -> Bands:
    codecs = import_extra("imagecodecs", "codecs")
    with Image.open(io.BytesIO(content)) as image:
        _check_size(image.height, image.width, 4)
        orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
    values = codecs.png_decode(content)
    return _as_bands(values, orientation, is_rgb=values.shape[2] > 2, has_alpha=values.shape[2] in (2, 4))


def _read_jpeg2000(content: bytes) -> Bands | None:
    header = content[content.index(_JPEG2000_STREAM) :][:43]
    width, height, bands, bits = (int.from_bytes(header[a:b]) for a, b in ((8, 12), (12, 16), (40, 42), (42, 43)))
    if bands == 1 or (bands <= 4 and bits < 8):  # `bits` is one less than the depth
        return None
    _check_size(height, width, bands)
    values = import_extra("imagecodecs", "codecs").jpeg2k_decode(content)
    if values.dtype == np.uint16:
        values = values << (15 - bits)  # as Pillow widens a single band
    return _as_bands(values, 1, is_rgb=bands in (3, 4), has_alpha=False)


def _read_ppm(content: bytes) -> Bands | None:
    header = _PPM_HEADER.match(content)
    if header is None or int(header[3]) < 256:
        return None
    width, height, white = map(int, header.groups())
    _check_size(height, width, 3)
    values = np.frombuffer(content, ">u2", height * width * 3, header.end()).reshape(height, width, 3)
    return Bands(torch.from_numpy(values.astype(np.float32) / white).permute(2, 0, 1), is_rgb=True)


def _check_size(height: int, width: int, bands: int) -> None:
    if height * width > MAX_PIXELS or height * width * bands > MAX_VOXELS or bands > MAX_BANDS:
        raise InputError(f"At {width:,}×{height:,} with {bands:,} bands it is too large. Cut it into tiles.")
    if max(height, width) > MAX_ASPECT * min(height, width):
        raise ValueError(f"at {width}×{height}, one side is over {MAX_ASPECT:,} times the other")


def _as_bands(values: NDArray[Any], orientation: int, is_rgb: bool, has_alpha: bool) -> Bands:
    """Convert (height, width, bands) values, and turn them upright according to their EXIF `orientation`."""
    if values.dtype.kind not in "iuf":
        raise ValueError(f"it holds {values.dtype} values")
    if values.dtype.kind == "f" and not np.isfinite(values).all():
        raise InputError("It holds NaN or infinity. Fill those pixels in, as was done for training.")
    if orientation in (5, 6, 7, 8):
        values = values.swapaxes(0, 1)
    values = values[:: -1 if orientation in (3, 4, 7, 8) else 1, :: -1 if orientation in (2, 3, 6, 7) else 1]
    kind = values.dtype
    pixels = torch.from_numpy(
        np.array(values.transpose(2, 0, 1), np.uint8 if kind == np.uint8 else np.float32, order="C")
    )
    if kind.kind != "f" and kind != np.uint8:
        pixels /= _WHITE if kind.itemsize > 1 else 255
    return Bands(pixels, is_rgb, has_alpha, is_unbounded=kind.kind != "u" or kind.itemsize > 2)
