"""The traffic signs of GTSRB and BelgiumTSC. The photographs of one physical sign, a track, are a group."""

import re
from dataclasses import replace
from pathlib import Path

from surefoot.core.errors import InputError, some
from surefoot.core.images import ImageSet
from surefoot.data.classes import with_labels
from surefoot.data.files import find_images
from surefoot.data.formats import folders
from surefoot.data.image_sets import set_of_files
from surefoot.data.registry import Request
from surefoot.data.tables.files import read_table
from surefoot.data.tables.table import LABEL

_TRACK = re.compile(r"(\d{5}/\d{5})_\d{5}\.ppm")


def locate(request: Request) -> Path | None:
    path = request.path
    patterns = "000[0-9][0-9]/GT-000[0-9][0-9].csv", "[0-9]" * 5 + ".ppm"
    return path if any(any(path.glob(pattern)) for pattern in patterns) else None


def read(request: Request, path: Path) -> ImageSet:
    if request.labelled and any(path.glob("*.ppm")):
        return _read_final_test(path)
    images = folders.read(request, path)
    return replace(images, groups=[track[1] if (track := _TRACK.fullmatch(name)) else name for name in images.ids])


def _read_final_test(folder: Path) -> ImageSet:
    """Read GTSRB's test images, which lie in one folder. Their labels are a separate file, there or further up."""
    places = [place / "GT-final_test.csv" for place in (folder, *folder.resolve().parents[:3])]
    truth = next((file for file in places if file.exists()), None)
    if truth is None:
        raise InputError(f"{folder} has no labels. Put GTSRB's GT-final_test.csv in it, or use class folders.")
    table = read_table(truth)
    labels = dict(zip(table.texts(table.require(["filename"])), table.texts(table.require(LABEL)), strict=True))
    paths = find_images(folder)
    if missing := [name for name in paths if name not in labels]:
        raise InputError(f"{truth} has no label for {some(missing)}. Add them, or remove those images.")
    return with_labels(set_of_files(folder, folder, paths), [labels[name] for name in paths])
