"""A folder of a segmenter's maps or a detector's overlays, as KIND/CASE.SUFFIX. Nothing in it is replaced unasked."""

import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from surefoot.core.digest import digest
from surefoot.core.errors import InputError, some
from surefoot.data.files import listing

MAP_LIST = "surefoot-maps.txt"  # marks a folder of maps that surefoot wrote
# The folder's list has the method, and then a line for each file that was written: its name and its `_Record`.
_LINE = re.compile(r"(.*?)(?:\t(\w+)\t(\w+))?", re.DOTALL)
_RUN = "run"
_SUFFIXES = (".png", ".nii.gz", ".npy", ".jpg")
_KINDS = ("prediction", "confidence", "entropy", "accepted", "suspected", "overlay")


class MapFile(NamedTuple):
    """One map that is yet to be written."""

    suffix: str
    save: Callable[[Path], None]


class _Record(NamedTuple):
    """What the folder's list says of one file. Both fields are empty if it lists only the name."""

    source: str  # the digest of the image that `predict` answered, or `_RUN` for a map of a run's test image
    content: str  # the digest of the map as it was written


class MapFolder:
    """Writes maps, and keeps a list of them, so that it can tell its own files from a user's.

    Args:
        folder: The folder of the maps.
        flag: The option that named the folder, for messages.
        overwrite: Allow any map that surefoot wrote to be replaced.
    """

    def __init__(self, folder: Path, flag: str, overwrite: bool = False) -> None:
        self._folder, self._flag, self._overwrite = folder, flag, overwrite
        self._listed: dict[Path, _Record] = {}
        with self._writing():
            if (folder / MAP_LIST).exists():
                for line in (folder / MAP_LIST).read_bytes().splitlines()[1:]:
                    name, source, content = _LINE.fullmatch(os.fsdecode(line)).groups("")  # type: ignore[union-attr]
                    self._listed[Path(name)] = _Record(source, content)
            elif folder.exists():
                held = [name for names in listing(folder) for name in names] if folder.is_dir() else ["a file"]
                if held:
                    raise InputError(f"{folder} holds {some(held, 3)}, and no maps. Give {flag} a new folder.")
            self._kinds = listing(folder)[0] if folder.is_dir() else []

    def check_for_run(self) -> None:
        """A run replaces the maps of an earlier run, but not those of `predict`, nor any that were edited since."""
        with self._writing():
            for name, record in self._listed.items():
                if record.source and (self._folder / name).is_file() and record != self._record(name, _RUN):
                    reason = "has been edited" if record.source == _RUN else "was written by predict"
                    raise InputError(
                        f"{self._folder / name} {reason}, and would be lost. Give {self._flag} a new folder."
                    )

    def check_for_images(self, images: Mapping[str, Path]) -> None:
        """Stop if a map of one of these cases would be lost. Answering the same image again loses nothing."""
        with self._writing():
            for case, image in images.items():
                for name in self._existing(case):
                    if name not in self._listed:
                        raise self._not_ours(name)
                    if not self._overwrite and self._listed[name] != self._record(name, _digest_of(image)):
                        raise self._in_the_way(name, f"is not the map that surefoot wrote for {image}")

    def start(self, method: str, afresh: bool = False) -> None:
        """Make the folder and its list. `afresh` first removes every file that is listed."""
        with self._writing():
            self._folder.mkdir(parents=True, exist_ok=True)
            for name in list(self._listed) if afresh else ():
                self._remove(name)
            lines = [method, *(_line(name, record) for name, record in self._listed.items())]
            (self._folder / MAP_LIST).write_bytes(os.fsencode("\n".join(lines) + "\n"))

    def write(self, case: str, maps: Mapping[str, MapFile], image: Path | None = None) -> None:
        """Write one case's maps, by their kinds. `image` is `predict`'s input."""
        with self._writing(), TemporaryDirectory(prefix=".", dir=self._folder) as scratch:
            source, drafts = _digest_of(image) if image else _RUN, {}
            for kind, (suffix, save) in maps.items():
                name = _name(kind, case, suffix)
                drafts[name] = Path(scratch, kind + suffix)
                save(drafts[name])
                self._check_replaceable(name, drafts[name])
            for name in self._existing(case) if self._overwrite else ():  # a kind that this guard lacks would be stale
                self._remove(name)
            for name, draft in drafts.items():
                self._listed[name] = _Record(source, _digest_of(draft))
                with (self._folder / MAP_LIST).open("ab") as file:
                    file.write(os.fsencode(_line(name, self._listed[name]) + "\n"))
                (self._folder / name).parent.mkdir(parents=True, exist_ok=True)
                draft.replace(self._folder / name)

    def _check_replaceable(self, name: Path, draft: Path) -> None:
        if not (self._folder / name).exists():
            return
        if name not in self._listed:
            raise self._not_ours(name)
        if not self._overwrite and (self._folder / name).read_bytes() != draft.read_bytes():
            raise self._in_the_way(name, "differs from this guard's map")

    def _existing(self, case: str) -> list[Path]:
        """This case's maps, of any kind that the folder held when it was opened."""
        names = (_name(kind, case, suffix) for kind in self._kinds for suffix in _SUFFIXES)
        return [name for name in names if (self._folder / name).exists() and _is_map(name, self._listed)]

    def _record(self, name: Path, source: str) -> _Record:
        return _Record(source, _digest_of(self._folder / name))

    def _remove(self, name: Path) -> None:
        """Remove a listed file, and the folders that this empties."""
        del self._listed[name]
        if not name.is_absolute() and (self._folder / name).resolve().is_relative_to(self._folder.resolve()):
            (self._folder / name).unlink(missing_ok=True)
            with suppress(OSError):
                for parent in name.parents[:-1]:
                    (self._folder / parent).rmdir()

    def _not_ours(self, name: Path) -> InputError:
        return InputError(
            f"{self._folder / name} exists, and surefoot did not write it. Give {self._flag} a new folder."
        )

    def _in_the_way(self, name: Path, reason: str) -> InputError:
        mend = f"Give {self._flag} a new folder, or add --overwrite to replace it."
        return InputError(f"{self._folder / name} exists, and {reason}. {mend}")

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            mend = f"Give {self._flag} another folder."
            raise InputError(f"{self._folder} cannot be written ({error.strerror}). {mend}") from error


def case_names(files: Sequence[str], stem: Callable[[str], str]) -> list[str]:
    """Name each file by its path below the folder that all share. Suffixes are kept only if names would clash."""
    paths = [Path(os.path.abspath(file)) for file in files]  # noqa: PTH100
    shared = os.path.commonpath([path.parent for path in paths])
    names = [path.relative_to(shared).as_posix() for path in paths]
    stems = [name if path.is_dir() else stem(name) for name, path in zip(names, paths, strict=True)]
    return stems if len(set(stems)) == len(set(names)) else names


def _name(kind: str, case: str, suffix: str) -> Path:
    *above, last = [part for part in re.split(r"[/\\:]", case) if part.strip(".")] or ["_"]
    return Path(kind, *above, last + suffix)


def _is_map(name: Path, listed: Mapping[Path, _Record]) -> bool:
    """Whether a file is a map. A user's own folder beside the maps, such as one of corrected masks, holds none."""
    return name in listed or name.parts[0].startswith(_KINDS)


def _line(name: Path, record: _Record) -> str:
    return "\t".join([str(name), *filter(None, record)])


def _digest_of(file: Path) -> str:
    """Hash a file's content, the files of a DICOM series, or the name of an image that lies inside another file."""
    if file.is_dir():
        return digest([_digest_of(file / name) for name in listing(file)[1]])
    return digest(file.read_bytes() if file.is_file() else str(file.absolute()))
