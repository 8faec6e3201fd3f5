"""Finding a COCO annotation file, and reading its images and categories."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from surefoot.core.errors import InputError, some
from surefoot.core.foreign_errors import as_input_error
from surefoot.data.documents import read_json
from surefoot.data.files import files_in, find_entry, listing, of_split, split_named_in
from surefoot.data.limits import MAX_CLASSES
from surefoot.data.registry import Request

_OTHER_KINDS = ("captions", "person_keypoints", "panoptic", "stuff", "image_info")


@dataclass(frozen=True)
class CocoFile:
    """The content of an annotation file. Images and categories are sorted by id, which is how COCO breaks ties."""

    ids: list[str]
    names: list[str]  # of each image's file
    sizes: list[tuple[float, float]]  # (width, height), with 0 for a side that is not stated
    categories: dict[int, str]
    entries: list[Any]  # the annotations, unparsed
    folders: list[Path]  # where the images may lie, the likeliest first


def locate(request: Request) -> Path | None:
    """Return the annotation file. The path may be that file, a folder that holds it or its splits, or its images'."""
    path, split = request.path, request.split
    if not path.is_dir():
        return path if path.suffix.lower() == ".json" and path.is_file() else None
    if found := _files_in(find_entry(path, "annotations")) or _files_in(path):
        names = of_split(found[0].parent, [file.name for file in found], split)
        return _only([file for file in found if file.name in names])
    # Such as val2017, beside annotations/instances_val2017.json
    if found := _files_in(find_entry(path.absolute().parent, "annotations"), path.absolute().name):
        return _only(found)
    splits = [name for name in listing(path)[0] if split_named_in(name) and _files_in(path / name)]
    return locate(Request(path / of_split(path, splits, split)[0], split)) if splits else None


def read(file: Path) -> CocoFile:
    content = read_json(file)
    with as_input_error(f"{file} is not COCO ground truth, which has images, categories and annotations"):
        images = sorted(content["images"], key=lambda image: (isinstance(image["id"], str), image["id"]))
        ids = [image_key(image["id"]) for image in images]
        names = [str(image.get("file_name") or image["id"]).strip().replace("\\", "/") for image in images]
        sizes = [(float(image.get("width") or 0), float(image.get("height") or 0)) for image in images]
        categories = dict(sorted(categories_in(content["categories"], file).items()))
        entries = content["annotations"]
        if not isinstance(entries, list) or not all(isinstance(entry, dict) for entry in entries):
            raise TypeError("the annotations are not a list of objects")
    if entries and "segments_info" in entries[0]:
        raise InputError(f"{file} is panoptic. Give COCO's instances file, or masks that hold class numbers.")
    if images and "neg_category_ids" in images[0]:
        raise InputError(
            f"{file} is in LVIS's format, which marks only some classes in each image, so right answers would count "
            "as wrong. Give annotations that mark every class everywhere."
        )
    _check_distinct(ids, "image id", file)
    _check_distinct(names, "file name", file)
    home, named = file.absolute().parent, file.stem.rpartition("_")[2]
    folders = [root / inner for root in (home.parent, home) for inner in (named, f"images/{named}")]
    root = home.parent if home.name.lower() == "annotations" else home
    return CocoFile(ids, names, sizes, categories, entries, [*folders, root / "images", root])


def categories_in(listed: Sequence[Any], file: Path) -> dict[int, str]:
    """Map each category's id to its name."""
    if len(listed) > MAX_CLASSES:
        raise InputError(f"{file} has {len(listed):,} categories, and the limit is {MAX_CLASSES:,}.")
    _check_distinct([int(each["id"]) for each in listed], "category id", file)
    return {int(each["id"]): str(each.get("name", each["id"])).strip() for each in listed}


def image_key(value: Any) -> str:
    """Normalise an image's id, so that 7, 7.0 and "7" are the same."""
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def _files_in(folder: Path | None, ending: str = "") -> list[Path]:
    return (
        [file for file in files_in(folder, ".json") if file.stem.endswith(ending) and _is_coco(file)] if folder else []
    )


def _is_coco(file: Path) -> bool:
    """Say whether a JSON file holds COCO's instances, without parsing what may be a large file."""
    if file.name.lower().startswith(("instances_", *_OTHER_KINDS)):
        return file.name.lower().startswith("instances_")
    content = file.read_bytes()
    return all(key in content for key in (b'"categories"', b'"annotations"', b'"images"'))


def _only(files: list[Path]) -> Path:
    if len(files) > 1:
        names = some(file.name for file in files)
        raise InputError(f"{files[0].parent} holds several sets of annotations: {names}. Give the path of one.")
    return files[0]


def _check_distinct(values: Sequence[Any], kind: str, file: Path) -> None:
    if repeated := [value for value, count in Counter(values).items() if count > 1]:
        raise InputError(f"{file} repeats the {kind} {some(repeated)}. List each once.")
