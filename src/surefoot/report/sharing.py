"""Removes test images, their names and absolute paths from findings, so that a report can be sent to someone."""

import json
import re
import shlex
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path, PureWindowsPath
from typing import Any

from surefoot.core.exhibits import CLASS_TABLE, Picture
from surefoot.data.files import IMAGE_SUFFIXES, VOLUME_SUFFIXES
from surefoot.engine.findings import Findings
from surefoot.report.assessment.commands import ANY_RUN, stored_settings

WITHHELD = "[name withheld]"

_SUFFIX = "|".join(re.escape(suffix) for suffix in (*IMAGE_SUFFIXES, *VOLUME_SUFFIXES))
_NAME = r"""[^\s,;"“”()<>]"""  # a character of a path that stands in a sentence
_ROOT = r"(?:~?/(?!/)|[A-Za-z]:[\\/]|\\\\)"
_IMAGE_FILE = re.compile(rf"(?:(?<=such as )[^,;]*?|(?<!{_NAME}){_NAME}*[\w\]])(?:{_SUFFIX})\b", re.IGNORECASE)
_PATH_IN_TEXT = re.compile(rf"""(?<![^\s"'“(=:,\[]){_ROOT}\w?{_NAME}*[\w-]""")
_PATH_AS_VALUE = re.compile(rf"""((?:.*?[=:,]["']?)??)({_ROOT}.+)""", re.DOTALL)  # also after hf: or --out=


def shareable(findings: Findings) -> Findings:
    """Copy the findings without whatever shows or names a test image. An absolute path keeps only its last part."""
    clean = _cleaner(findings)

    def remark(text: str) -> str:
        text = clean(text)
        for name in sorted(set(findings.named_images) - set(findings.classes), key=len, reverse=True):
            text = re.sub(rf"(?<![\w-]){re.escape(name)}(?![\w-])", WITHHELD, text)
        return text

    return replace(
        findings,
        title=clean(findings.title),
        methods=tuple(replace(method, fitted=clean(method.fitted)) for method in findings.methods),
        skipped={name: clean(reason) for name, reason in findings.skipped.items()},
        sweeps=tuple(replace(sweep, samples=()) for sweep in findings.sweeps),
        unknown_classes={name: _numbered(kinds) for name, kinds in findings.unknown_classes.items()},
        fooled={},
        tables=tuple(table for table in findings.tables if table.shareable or table.name == CLASS_TABLE),
        galleries=tuple(gallery for gallery in findings.galleries if gallery.shareable),
        seen=findings.seen and Picture("", clean(findings.seen.caption)),
        warnings=tuple(map(remark, findings.warnings)),
        notes=tuple(map(remark, findings.notes)),
        input_notes=tuple(map(remark, findings.input_notes)),
        routine_notes=tuple(map(remark, findings.routine_notes)),
        guard_plugins=tuple(map(_clean_value, findings.guard_plugins)),
        named_images=(),
        slices=tuple(
            replace(each, name=f"number {number}" if each.is_private else _clean_value(each.name))
            for number, each in enumerate(findings.slices, 1)
        ),
        weak_slices=tuple(replace(each, ids=(), pictures=()) for each in findings.weak_slices),
        command=shlex.join(map(_clean_value, shlex.split(findings.command))),
        settings=findings.settings
        and json.dumps(_clean_settings(stored_settings(findings)), indent=1, ensure_ascii=False),
    )


def _numbered(kinds: tuple[str, ...]) -> tuple[str, ...]:
    """Replace the names of an unknown set's classes. They are its folders' names, which may be those of patients."""
    return tuple(f"class {number}" for number in range(1, len(kinds) + 1))


def shareable_folder(folder: Path) -> Path:
    """Replace an absolute path of a run's folder by a placeholder."""
    return ANY_RUN if folder.is_absolute() else folder


def shareable_label(label: str) -> str:
    return _clean_text(label)


def _cleaner(findings: Findings) -> Callable[[str], str]:
    """Make a function that removes paths and images' names from a sentence.

    A path with spaces has no visible end in a sentence, so the paths that the run was given are looked for first.
    """
    given = (*shlex.split(findings.command), *_strings(stored_settings(findings)), *findings.paths)
    paths = [PureWindowsPath(found[2]) for value in given if (found := _PATH_AS_VALUE.fullmatch(value))]
    folders = {folder for path in paths for folder in (path, *path.parents) if " " in str(folder)}
    known = sorted({spelt for folder in folders for spelt in (str(folder), folder.as_posix())}, key=len, reverse=True)

    def clean(text: str) -> str:
        for folder in known:
            text = text.replace(folder, f"/{PureWindowsPath(folder).name.replace(' ', '_')}")
        return _clean_text(text)

    return clean


def _clean_text(text: str) -> str:
    return _PATH_IN_TEXT.sub(lambda path: _last_part(path[0]), _IMAGE_FILE.sub(WITHHELD, text))


def _clean_value(value: str) -> str:
    """Remove the path or the image's name from one word of a command, or from one setting."""
    if found := _PATH_AS_VALUE.fullmatch(value):
        value = found[1] + _last_part(found[2])
    return "IMAGE" if _IMAGE_FILE.search(value) else value


def _last_part(path: str) -> str:
    return f".../{PureWindowsPath(path).name}"  # it splits at either kind of slash


def _clean_settings(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _clean_settings(each) for key, each in value.items()}
    if isinstance(value, list):
        return list(map(_clean_settings, value))
    return _clean_value(value) if isinstance(value, str) else value


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, dict | list):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _strings(each)
    elif isinstance(value, str):
        yield value
