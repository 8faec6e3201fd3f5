"""A method's answer for each pixel, as maps; and those as files that lie exactly over the masks."""

import math
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from surefoot.core.errors import InputError, some
from surefoot.core.images import Lazy
from surefoot.core.pipeline import Output
from surefoot.core.task import Evidence
from surefoot.data.files import listing
from surefoot.tasks.categorical import likeliest
from surefoot.tasks.segmentation.data.encoding import voc_colours
from surefoot.tasks.segmentation.data.masks import MaskFile
from surefoot.tasks.segmentation.data.nifti import write_like
from surefoot.tasks.segmentation.pixels import Maps, entropy_share, maps_by_band, resized

_MARKER = "surefoot-maps.txt"  # the method, and then each file that was written, a line each


@torch.inference_mode()
def maps_of(output: Output, size: Sequence[int], with_entropy: bool = False) -> Maps:
    """Of the first image. Entropy and mutual information are shares of the most that there can be."""

    def of_band(run: slice, band: Tensor) -> Maps:
        prediction, confidence = likeliest(band.T)
        maps = {"prediction": prediction.short(), "confidence": confidence}
        return maps | {"entropy": entropy_share(band[None])} if with_entropy else maps

    classes, maps = output.logits.shape[1], maps_by_band(output.logits[0], size, of_band)
    if output.mutual_information is not None:
        maps["mutual_information"] = resized(output.mutual_information[:1, None], size)[0, 0].cpu() / math.log(classes)
    return maps


def check_folder(folder: Path, flag: str = "task.maps") -> None:
    """Before any work is done, and so that nothing of the user's is overwritten."""
    if folder.exists() and not (folder / _MARKER).exists():
        held = [name for names in listing(folder) for name in names] if folder.is_dir() else ["a file"]
        if held:
            raise InputError(f"{folder} holds {some(held, 3)}, and no maps. Give {flag} a new folder.")


class MapFolder:
    """KIND/CASE.png, or KIND/CASE.nii.gz beside NIfTI files. Only files that surefoot wrote are ever replaced."""

    def __init__(self, folder: Path, method: str, flag: str, afresh: bool = False) -> None:
        self._folder, self._flag, marker = folder, flag, folder / _MARKER
        check_folder(folder, flag)
        with self._writing():
            folder.mkdir(parents=True, exist_ok=True)
            if afresh:
                _remove_earlier(folder)
            self._ours = set(marker.read_bytes().splitlines()[1:] if marker.exists() and not afresh else ())
            marker.write_bytes(b"".join(line + b"\n" for line in (os.fsencode(method), *sorted(self._ours))))

    def write(self, case: str, maps: Mapping[str, Tensor], source: Path | None) -> None:
        """`source` is the file whose place in space a volume takes."""
        *above, last = [part for part in re.split(r"[/\\:]", case) if part.strip(".")] or ["_"]
        for kind, values in maps.items():
            name = Path(kind, *above, f"{last}.{'png' if values.dim() < 3 else 'nii.gz' if source else 'npy'}")
            path = self._folder / name
            with self._writing():
                if os.fsencode(name) not in self._ours:
                    if path.exists():
                        raise InputError(
                            f"{path} exists, and surefoot did not write it. Give {self._flag} a new folder."
                        )
                    self._ours.add(os.fsencode(name))
                    with (self._folder / _MARKER).open("ab") as marker:
                        marker.write(os.fsencode(f"{name}\n"))
                path.parent.mkdir(parents=True, exist_ok=True)
                _write(path, values, source)

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            mend = f"Give {self._flag} another folder."
            raise InputError(f"{self._folder} cannot be written ({error.strerror}). {mend}") from error


def write_maps(folder: Path, evidence: Evidence) -> None:
    images, maps = evidence.images, MapFolder(folder, evidence.method, "task.maps", afresh=True)
    masks = images.targets.keys if isinstance(images.targets, Lazy) else [None] * len(images)
    for case, mask, (batch, run) in zip(images.ids, masks, evidence.replay(range(len(images))), strict=True):
        found = maps_of(run(), batch.targets[0].shape, with_entropy=True)
        maps.write(case, found, mask.path if isinstance(mask, MaskFile) else None)


def _remove_earlier(folder: Path) -> None:
    """The files that the last run listed, and the folders that this empties."""
    marker = folder / _MARKER
    for line in marker.read_bytes().splitlines()[1:] if marker.exists() else ():
        name = Path(os.fsdecode(line))
        if not name.is_absolute() and (folder / name).resolve().is_relative_to(folder.resolve()):
            (folder / name).unlink(missing_ok=True)
            with suppress(OSError):
                for parent in name.parents[:-1]:
                    (folder / parent).rmdir()


def _write(path: Path, values: Tensor, source: Path | None) -> None:
    if values.dim() == 3 and source:
        write_like(path, values.numpy(), source)
    elif values.dim() == 3:
        np.save(path, values.numpy())
    elif values.is_floating_point() or values.max() > 255:
        levels = values.clamp(0, 1).mul(65535).round() if values.is_floating_point() else values
        Image.fromarray(levels.numpy().astype(np.uint16)).save(path)
    else:
        image = Image.fromarray(values.byte().numpy())
        image.putpalette(voc_colours().tobytes())
        image.save(path)
