"""Reading and writing a guard's folder.

Each file is named after its checksum, and guard.json, which lists them, is written last. A guard is therefore replaced
in one step, and a damaged file is always noticed.
"""

import hashlib
import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import pydantic

from surefoot.core.errors import InputError, is_out_of_memory, some
from surefoot.core.foreign_errors import summarise
from surefoot.core.storage import is_partial, write_whole
from surefoot.data.files import listing
from surefoot.guard.manifest import FORMAT, Manifest

IN_A_RUN, MANIFEST = "guard", "guard.json"
REPLACED = "replaced"  # the folder in which a run keeps the reports and guards that it has replaced

Commit = Callable[[Path, bytes], None]  # writes guard.json. A run writes its report in the same step.

_PART = re.compile(r"[a-z]+(-\d+)?-(?P<digest>[0-9a-f]{16})\.(safetensors|onnx)")
_MEND = "Copy it again, or repeat the run that made it."


class DamagedGuard(InputError):
    """The guard itself is at fault, and not the input that it was given."""


def write_folder(
    folder: Path, manifest: Manifest, parts: Iterable[tuple[str, bytes]], commit: Commit, spare: Sequence[Path] = ()
) -> None:
    """Write a guard, and then delete the files of any guard that it replaces.

    Args:
        folder: A folder that is new, empty or holds a guard.
        manifest: The content of guard.json. Its list of files is filled in here.
        parts: Each file's plain name, such as "stages.safetensors", and its content.
        commit: Writes guard.json.
        spare: Folders of other guards. A file that one of them already holds is hard-linked, not copied.
    """
    try:
        folder.mkdir(parents=True, exist_ok=True)
        others = [
            name for names in listing(folder) for name in names if not (_PART.fullmatch(name) or is_partial(name))
        ]
        if others and not _holds_guard(folder):
            raise InputError(f"{folder} holds {some(others, 3)}, and is not a guard. Move them, or give a new folder.")
        files = {}
        for part, content in parts:
            files[part] = part.replace(".", f"-{hashlib.sha256(content).hexdigest()[:16]}.")
            _write_part(folder / files[part], content, spare)
        commit(folder / MANIFEST, manifest.model_copy(update={"files": files}).model_dump_json(indent=1).encode())
        for file in folder.iterdir():
            if is_partial(file.name) or (_PART.fullmatch(file.name) and file.name not in files.values()):
                file.unlink()
    except OSError as error:
        raise InputError(f"{folder} cannot be written ({error.strerror}). Give another folder.") from error


def _write_part(path: Path, content: bytes, spare: Sequence[Path]) -> None:
    for folder in (path.parent, *spare):
        with suppress(InputError, OSError):  # it lacks the file, or the file system has no hard links
            if (whole := _checked(folder, path.name)) != path:
                path.hardlink_to(whole)
            return
    write_whole(path, content)


def is_part(name: str) -> bool:
    """Whether a file's name has the form of those that guard.json lists."""
    return _PART.fullmatch(name) is not None


def copy_folder(source: Path, folder: Path, commit: Commit, spare: Sequence[Path] = ()) -> None:
    """Copy a guard without building its networks, which might need the user's architecture."""
    _, manifest, files = read_folder(source)
    write_folder(folder, manifest, ((part, file.read_bytes()) for part, file in files.items()), commit, spare)


def _holds_guard(folder: Path) -> bool:
    """Whether the folder holds a guard. One with a damaged guard.json counts, so that a repeated run can mend it."""
    if not (folder / MANIFEST).is_file():
        return False
    return b'"surefoot_guard"' in (folder / MANIFEST).read_bytes() or any(map(_PART.fullmatch, listing(folder)[1]))


def read_folder(path: Path) -> tuple[Path, Manifest, dict[str, Path]]:
    """Return the folder, the manifest and the files of the guard at this path, or of the run at this path.

    The files are keyed by their plain names, and each has been checked against its checksum.
    """
    folder = next((each for each in (path / IN_A_RUN, path) if (each / MANIFEST).is_file()), None)
    if folder is None:
        if (path / "run.json").is_file():
            kept = f" The guards that it held before are in {path / REPLACED}." if (path / REPLACED).is_dir() else ""
            raise InputError(f"{path} holds no guard. Repeat the run's command, which resumes it.{kept}")
        fault = "is neither a surefoot run nor its guard" if path.exists() else "does not exist"
        raise InputError(f"{path} {fault}. Give the folder that --out named.")
    with errors_as_damage(folder / MANIFEST):
        content = json.loads((folder / MANIFEST).read_bytes())
        if content["surefoot_guard"] > FORMAT:
            raise InputError(
                f"{folder} is in format {content['surefoot_guard']}, and this surefoot reads up to {FORMAT}. "
                "Upgrade to open it."
            )
        manifest = Manifest.model_validate(content)
    return folder, manifest, {part: _checked(folder, name) for part, name in manifest.files.items()}


def _checked(folder: Path, name: str) -> Path:
    if not (match := _PART.fullmatch(name)):
        raise InputError(f"{folder / MANIFEST} is damaged: '{name}' is no file of a guard. {_MEND}")
    try:
        with (folder / name).open("rb") as file:
            whole = hashlib.file_digest(file, "sha256").hexdigest().startswith(match["digest"])
    except OSError as error:
        raise InputError(f"{folder / name} cannot be read ({error.strerror}). {_MEND}") from error
    if not whole:
        raise InputError(f"{folder / name} is damaged: its content does not match its checksum. {_MEND}")
    return folder / name


@contextmanager
def errors_as_damage(path: Path | str) -> Iterator[None]:
    """Report any unexpected error inside the block as damage to the guard's file or stage of this name."""
    try:
        yield
    except InputError:
        raise
    except pydantic.ValidationError as error:
        fault = error.errors()[0]
        place = ".".join(map(str, fault["loc"]))
        raise DamagedGuard(f"{path} is damaged ({place}: {fault['msg']}). {_MEND}") from None
    except Exception as error:
        if is_out_of_memory(error):
            raise
        raise DamagedGuard(f"{path} is damaged ({summarise(error)}). {_MEND}") from error
