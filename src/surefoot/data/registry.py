"""The table of data formats, and the one function that decides which of them a path is in.

A format is a module with a `locate` and a `read` function, and one `FORMATS.register` line. The lines for class labels
are in `data/sources.py`. A task whose targets are of another kind, such as masks, has its lines in its own package.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

from surefoot.core.errors import InputError
from surefoot.core.images import ImageSet
from surefoot.core.registry import Registry
from surefoot.data.files import Split


@dataclass(frozen=True)
class Request:
    """What a format is asked to read."""

    path: Path
    split: Split = "test"  # chooses where the path holds several
    labelled: bool = True  # if not, the targets need not be read
    options: Mapping[str, Any] = field(default_factory=dict)  # those of the task's settings that bear on reading
    outer: Path | None = None  # the path that the user gave, if `path` is a folder inside it

    @property
    def label_separator(self) -> str | None:
        """None if an image has one class. Otherwise what separates its labels in a text, or "" to infer that."""
        return self.options.get("label_separator")

    @property
    def given(self) -> Path:
        """The path that the user gave."""
        return self.outer or self.path


@dataclass(frozen=True)
class TargetKind:
    """What a set's images are annotated with: class labels, masks or boxes."""

    # Completes "PATH ..." in the error for data in no known format.
    missing: Callable[[Request], str]
    # Says whether a torch Dataset yields targets of this kind.
    in_dataset: Callable[[Any], bool]
    # Names the subfolder to try when no format fits a folder, given how many levels have been descended already.
    inner_folder: Callable[[Request, int], Path | None] = lambda request, depth: None


@dataclass(frozen=True)
class Format:
    """One way in which a set of images and their targets is stored."""

    kind: TargetKind
    advice: str  # completes "Give ..." in the error for data in no known format; empty for one not worth naming
    locate: Callable[[Request], Any]  # returns where the data lies, or None if the path is not in this format
    read: Callable[[Request, Any], ImageSet]  # takes what `locate` returned
    # Reads the targets without their images, to judge saved outputs. The result's type is the task's own.
    read_targets: Callable[..., Any] | None = None
    # Says whether the located data really has this kind of target, for a format that several tasks share.
    has_targets: Callable[[Any], bool] = lambda location: True


class Located(NamedTuple):
    """Data whose format is known."""

    format: Format
    request: Request  # its path is an inner folder's, if the data was found there
    location: Any

    def read(self) -> ImageSet:
        return self.format.read(self.request, self.location)

    def read_targets(self, *arguments: Any) -> Any:
        if self.format.read_targets is None:
            raise InputError(f"{self.request.path} is in a format that score cannot read. Give the truth in another.")
        return self.format.read_targets(self.request, self.location, *arguments)


# The formats of one kind are tried in the order in which they were registered.
FORMATS: Registry[Format] = Registry("data format", {})


def find_format(kind: TargetKind, request: Request, depth: int = 0) -> Located | None:
    """Return the first format of this kind that the path, or a folder that it merely wraps, is in."""
    for candidate in FORMATS.values():
        if candidate.kind is kind and (location := candidate.locate(request)) is not None:
            return Located(candidate, request, location)
    inner = kind.inner_folder(request, depth) if request.path.is_dir() else None
    return None if inner is None else find_format(kind, replace(request, path=inner, outer=request.given), depth + 1)


def require_format(kind: TargetKind, request: Request) -> Located:
    """Like `find_format`, but data in no known format is an error."""
    if (located := find_format(kind, request)) is None:
        raise unknown_format(kind, request)
    return located


def unknown_format(kind: TargetKind, request: Request) -> InputError:
    """Make the error for data in no known format. It lists the formats of this kind."""
    *others, last = (each.advice for each in FORMATS.values() if each.kind is kind and each.advice)
    choices = f"{', '.join(others)}, or {last}" if others else last
    return InputError(f"{request.path} {kind.missing(request)}. Give {choices}.")


def holds(kind: TargetKind, source: Any) -> bool:
    """Say whether a path or a Dataset has targets of this kind, without reading all of it."""
    if not isinstance(source, str | PathLike):
        return kind.in_dataset(source)
    try:
        located = find_format(kind, Request(Path(source).expanduser()))
    except InputError:  # it holds several sets of this kind, and the user will be asked which is meant
        return True
    return located is not None and located.format.has_targets(located.location)
