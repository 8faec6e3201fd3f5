"""Reading DICOM through pydicom: one file as a flat image, and a folder of slices as a volume."""

import io
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from surefoot.core.errors import InputError, import_extra
from surefoot.data.files import DICOM_SUFFIXES, is_image, listing

_MAGIC, _MAGIC_AT = b"DICM", 128
_NOT_IMAGES = {"SEG": "a DICOM segmentation", "RTSTRUCT": "a DICOM structure set"}
_UNEVEN = 0.5  # a slice is missing if a gap between two differs from the usual one by this share of it


def is_dicom(content: bytes) -> bool:
    return content.startswith(_MAGIC, _MAGIC_AT)


def read_dataset(source: Path | bytes, with_pixels: bool = True) -> Any:
    """Parse a file that holds one image. Its pixels are not decoded yet."""
    pydicom = import_extra("pydicom", "dicom")
    dataset = pydicom.dcmread(io.BytesIO(source) if isinstance(source, bytes) else source, None, not with_pixels)
    if kind := _NOT_IMAGES.get(dataset.get("Modality")):
        raise ValueError(f"it is {kind}; export its masks as NIfTI or NRRD")
    if "Rows" not in dataset:
        raise ValueError("it is a DICOM file without an image")
    if (frames := int(dataset.get("NumberOfFrames") or 1)) > 1:
        raise ValueError(f"it is a multi-frame DICOM file of {frames} frames; save a volume as NIfTI")
    return dataset


def pixels_of(dataset: Any) -> NDArray[Any]:
    """Return a file's (height, width) or (height, width, 3) values, in which higher is brighter.

    Colour and plain 8-bit images are unsigned integers. Any other is float32 in its own units, such as Hounsfield's.
    """
    pixels = import_extra("pydicom.pixels", "dicom")
    syntax = dataset.file_meta.TransferSyntaxUID
    if not pixels.get_decoder(syntax).is_available:
        raise InputError(f"It is compressed as '{syntax.name}', which needs a decoder: pip install python-gdcm")
    values = dataset.pixel_array
    if dataset.PhotometricInterpretation == "PALETTE COLOR":
        return pixels.apply_color_lut(values, dataset)
    if values.ndim == 3:
        return values
    if dataset.PhotometricInterpretation == "MONOCHROME1":
        values = -1 - values if dataset.PixelRepresentation else (2**dataset.BitsStored - 1) - values
    rescaled = pixels.apply_modality_lut(values, dataset)
    return values if values.dtype == np.uint8 and np.array_equal(values, rescaled) else rescaled.astype(np.float32)


def dicom_files(folder: Path, names: Sequence[str] | None = None) -> list[Path]:
    """List the DICOM files directly in a folder. Scanners often give them no suffix, so those are looked into."""

    def holds_dicom(name: str) -> bool:
        if is_image(name) or name.upper().startswith("DICOMDIR"):
            return name.lower().endswith(DICOM_SUFFIXES)
        with (folder / name).open("rb") as file:
            return is_dicom(file.read(_MAGIC_AT + len(_MAGIC)))

    return [folder / name for name in (listing(folder)[1] if names is None else names) if holds_dicom(name)]


def patients_of(paths: Sequence[Path]) -> list[str] | None:
    """Return the patient of each DICOM file or series, to group them by. Return None if they do not all have one.

    Anonymising may give every patient the same id, and then the studies stand in for them.
    """
    if not all(path.name.lower().endswith(DICOM_SUFFIXES) or path.is_dir() for path in paths):
        return None
    headers = (read_dataset(dicom_files(path)[0] if path.is_dir() else path, with_pixels=False) for path in paths)
    ids = [(str(header.get("PatientID") or ""), str(header.get("StudyInstanceUID") or "")) for header in headers]
    return next((list(each) for each in zip(*ids, strict=True) if all(each) and len(set(each)) > 1), None)


@dataclass(frozen=True)
class Series:
    """The slices of one DICOM series, in order along their normal, as ITK orders them."""

    files: list[Path]
    size: tuple[int, int, int]  # (x, y, z)
    affine: NDArray[Any]  # from (x, y, z) indices to DICOM's own LPS coordinates

    @classmethod
    def of(cls, folder: Path) -> Self:
        """Read the headers of a folder's slices, and refuse any that do not make up one evenly spaced volume."""
        files = dicom_files(folder)
        headers = [read_dataset(file, with_pixels=False) for file in files]
        if len({header.get("SeriesInstanceUID") for header in headers}) != 1:
            raise ValueError("it should hold one series; give each series its own folder")
        needed = ("ImagePositionPatient", "ImageOrientationPatient", "PixelSpacing")
        if not all(header.get(keyword) for header in headers for keyword in needed):
            raise ValueError("its slices do not say where they lie in space")
        first, planes = headers[0], np.array([header.ImageOrientationPatient for header in headers], float)
        if np.ptp(planes, axis=0).max() > 1e-3 or len({(each.Rows, each.Columns) for each in headers}) > 1:
            raise ValueError("its slices differ in size or orientation; remove any scout image")
        along_row, along_column = planes[0, :3], planes[0, 3:]
        normal = np.cross(along_row, along_column)
        places = np.array([header.ImagePositionPatient for header in headers], float)
        order = np.argsort(places @ normal)
        gaps = np.diff(places[order] @ normal)
        if len(gaps) and not (abs(gaps - np.median(gaps)) < _UNEVEN * np.median(gaps)).all():
            raise ValueError("its slices are unevenly spaced, so some are missing or there twice")
        affine = np.eye(4)
        affine[:3, 0] = along_row * float(first.PixelSpacing[1])
        affine[:3, 1] = along_column * float(first.PixelSpacing[0])
        affine[:3, 2] = (places[order[-1]] - places[order[0]]) / len(gaps) if len(gaps) else normal
        affine[:3, 3] = places[order[0]]
        return cls([files[at] for at in order], (first.Columns, first.Rows, len(files)), affine)

    def voxels(self) -> NDArray[Any]:
        """Decode the slices as (z, y, x), with a last axis for any colours."""
        return np.stack([pixels_of(read_dataset(file)) for file in self.files])
