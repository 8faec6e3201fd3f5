"""Pascal VOC: an XML file for each image, in Annotations/ or beside the images, and lists in ImageSets/Main."""

from pathlib import Path
from typing import NamedTuple
from xml.etree.ElementTree import Element

from surefoot.core.errors import InputError
from surefoot.data.classes import name_key
from surefoot.data.documents import read_xml
from surefoot.data.files import files_in, find_entry, name_as_text
from surefoot.data.registry import Request
from surefoot.tasks.annotated.files import find_list, listed_in
from surefoot.tasks.detection.boxes import DIFFICULT, Objects, as_table
from surefoot.tasks.detection.data.annotations import Annotations, check_boxes
from surefoot.tasks.detection.unsupported import is_tilt, oriented_error


class _VocObject(NamedTuple):
    name: str
    corners: list[float]
    difficult: bool


def locate(request: Request) -> Path | None:
    """Return the folder of XML files."""
    path = request.path
    if path.suffix.lower() == ".txt" and path.is_file():
        homes = [find_entry(home, "Annotations") for home in path.absolute().parents[:3]]
    else:
        homes = [find_entry(path, "Annotations"), path]
    return next((home for home in homes if home and files_in(home, ".xml")), None)


def read(request: Request, folder: Path) -> Annotations:
    # All the files are read, so that every split has the same classes and counts its pixels alike.
    parsed = {name_as_text(file.stem): (file, *_parse(file)) for file in files_in(folder, ".xml")}
    listed = request.path if request.path.is_file() else find_list(request.path, "Main", request.split, parsed)
    stems = listed_in(listed, parsed, folder) if listed else list(parsed)
    entries = [entry for *_, found in parsed.values() for entry in found]
    spellings = {name_key(entry.name): entry.name for entry in reversed(entries)}
    numbers = {name: number for number, name in enumerate(sorted(spellings))}
    strays = sum(not all(value >= 1 and value.is_integer() for value in entry.corners) for entry in entries)
    first = int(strays <= len(entries) // 1000)  # VOC 2012 itself has two fractional corners
    objects = []
    for file, size, found in map(parsed.__getitem__, stems):
        table = as_table([[*each.corners, numbers[name_key(each.name)], DIFFICULT * each.difficult] for each in found])
        check_boxes(table, file)[:, :2] -= first
        objects.append(Objects(table, size))
    homes = [find_entry(folder.absolute().parent, "JPEGImages", "images"), folder]
    classes = tuple(spellings[name] for name in numbers)
    return Annotations(classes, stems, objects, list(filter(None, homes)), first_pixel=first)


def _parse(file: Path) -> tuple[tuple[float, float], list[_VocObject]]:
    """Read the image's size, or (0, 0) if it is not given, and its objects. Parts nested in an object are ignored."""
    root = read_xml(file)
    # roLabelImg writes a tag of its own, and CVAT an attribute beside the unrotated box.
    angles = (node.text for node in root.iterfind("object/attributes/attribute[name='rotation']/value"))
    if root.find("object/robndbox") is not None or any(map(is_tilt, angles)):
        raise oriented_error(f"{file} holds")
    try:
        if root.tag != "annotation" and root.find("object") is None:
            raise ValueError(f"it starts with <{root.tag}>, not <annotation>")
        width, height = (float((root.findtext(f"size/{side}") or "").strip() or 0) for side in ("width", "height"))
        return (width, height), [_entry(node) for node in root.findall("object")]
    except ValueError as error:
        raise InputError(f"{file} is not a VOC annotation ({error}). Mend or remove it.") from error


def _entry(node: Element) -> _VocObject:
    def text(tag: str) -> str:
        if not (found := (node.findtext(tag) or "").strip()):
            raise ValueError(f"an object has no {tag}")
        return found

    corners = [float(text(f"bndbox/{tag}").replace(",", ".")) for tag in ("xmin", "ymin", "xmax", "ymax")]
    return _VocObject(text("name"), corners, (node.findtext("difficult") or "").strip().lower() in ("1", "true"))
