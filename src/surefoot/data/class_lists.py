"""Files that name classes in their order."""

from pathlib import Path
from typing import Any

from surefoot.core.errors import InputError
from surefoot.data.documents import read_json, read_lines, read_yaml
from surefoot.data.limits import MAX_CLASSES

YAML = (".yaml", ".yml")


def read_class_names(path: str | Path) -> tuple[str, ...]:
    """One name a line; or JSON or YAML: a list, a map between numbers and names, or either as `id2label` or `names`."""
    file = Path(path).expanduser()
    lines = read_lines(file)
    if file.suffix.lower() in YAML:
        return listed_names(read_yaml(file), file)
    is_json = file.suffix.lower() == ".json" or "".join(lines[:2]).startswith(("{", '["'))
    return listed_names(read_json(file) if is_json else lines, file)


def listed_names(entries: Any, source: Path) -> tuple[str, ...]:
    if isinstance(entries, dict):
        inner = (entries[key] for key in ("id2label", "names") if isinstance(entries.get(key), dict | list))
        entries = next(inner, entries)
    if isinstance(entries, dict):
        entries = _in_order(entries)
    if not isinstance(entries, list) or any(isinstance(entry, dict) for entry in entries):
        raise InputError(
            f"{source} cannot be read as class names. Give a list of them, or a map that has them numbered from 0 "
            "without gaps; in YAML, as `names`."
        )
    if not 0 < len(entries) <= MAX_CLASSES:
        raise InputError(f"{source} holds {len(entries):,} class names. Give from 1 to {MAX_CLASSES:,}, one a line.")
    return tuple((", ".join(map(str, entry)) if isinstance(entry, list) else str(entry)).strip() for entry in entries)


def _in_order(entries: dict[str, Any]) -> list[Any] | None:
    numbers = [str(number) for number in range(len(entries))]
    for names in (entries, {str(number).removesuffix(".0"): name for name, number in entries.items()}):
        if names.keys() == set(numbers):
            return [names[number] for number in numbers]
    return None
