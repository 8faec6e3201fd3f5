"""Pascal VOC: an XML file an image, in Annotations/ or beside the images, and lists of names in ImageSets/Main."""

from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

from surefoot.core.errors import InputError, some
from surefoot.data.classes import plain
from surefoot.data.files import Split, listing, of_split
from surefoot.tasks.detection.boxes import DIFFICULT, Objects, as_table
from surefoot.tasks.detection.formats.annotations import Annotations, check_boxes, child, files_in, lines_of


class _Entry(NamedTuple):
    name: str
    corners: list[float]
    difficult: bool


def locate(path: Path, split: Split) -> Path | None:
    """The folder of XML files."""
    if path.suffix.lower() == ".txt" and path.is_file():
        homes = [child(home, "Annotations") for home in path.absolute().parents[:3]]
    else:
        homes = [child(path, "Annotations"), path]
    return next((home for home in homes if home and files_in(home, ".xml")), None)


def read(path: Path, folder: Path, split: Split) -> Annotations:
    # All the files are read, so that every split has the same classes and counts its pixels alike.
    parsed = {file.stem: (file, *_parse(file)) for file in files_in(folder, ".xml")}
    listed = path if path.is_file() else _split_list(path, split)
    stems = list(dict.fromkeys(line for line in lines_of(listed) if line)) if listed else list(parsed)
    if missing := [stem for stem in stems if stem not in parsed]:
        raise InputError(f"{listed} lists images with no XML file in {folder}: {some(missing)}. Add or unlist them.")
    entries = [entry for *_, found in parsed.values() for entry in found]
    spellings = {plain(entry.name): entry.name for entry in reversed(entries)}
    numbers = {name: number for number, name in enumerate(sorted(spellings))}
    first = int(all(value >= 1 and value.is_integer() for entry in entries for value in entry.corners))
    objects = []
    for file, size, found in map(parsed.__getitem__, stems):
        table = as_table([[*each.corners, numbers[plain(each.name)], DIFFICULT * each.difficult] for each in found])
        check_boxes(table, file)[:, :2] -= first
        objects.append(Objects(table, size))
    homes = [child(folder.absolute().parent, "JPEGImages", "images"), folder]
    classes = tuple(spellings[name] for name in numbers)
    return Annotations(classes, stems, objects, list(filter(None, homes)), first_pixel=first)


def _split_list(root: Path, split: Split) -> Path | None:
    lists = child(child(root, "ImageSets") or root / "ImageSets", "Main")
    names = [name for name in listing(lists)[1] if name.lower() in _LISTS] if lists else []
    return lists / of_split(lists, names, split)[0] if lists and names else None


_LISTS = ("train.txt", "val.txt", "test.txt")


def _parse(file: Path) -> tuple[tuple[float, float], list[_Entry]]:
    """The size, (0, 0) if it is not given, and the objects. The parts nested in an object are none."""
    try:
        root = ElementTree.parse(file).getroot()
        width, height = (float((root.findtext(f"size/{side}") or "").strip() or 0) for side in ("width", "height"))
        return (width, height), [_entry(node) for node in root.findall("object")]
    except (ElementTree.ParseError, ValueError, LookupError) as error:
        raise InputError(f"{file} is not a VOC annotation ({error}). Mend or remove it.") from error


def _entry(node: ElementTree.Element) -> _Entry:
    def text(tag: str) -> str:
        if not (found := (node.findtext(tag) or "").strip()):
            raise ValueError(f"an object has no {tag}")
        return found

    corners = [float(text(f"bndbox/{tag}")) for tag in ("xmin", "ymin", "xmax", "ymax")]
    return _Entry(text("name"), corners, (node.findtext("difficult") or "").strip().lower() in ("1", "true"))
