"""From a TOML file, and overrides, to settings."""

import tomllib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from surefoot.core.errors import InputError, reading, some
from surefoot.data.documents import read_toml
from surefoot.engine.settings import OodSet, Settings

Tree = dict[str, Any]


def read_study(path: Path, data: Path | None, overrides: Mapping[str, Any], reduced: bool = False) -> Settings:
    """Data paths are relative to `data`, or else to the file, as the model's and the shifts' always are."""
    tree = read_toml(path)
    smaller = tree.pop("reduced", None)
    tree.setdefault("title", path.stem)
    if reduced:
        if not isinstance(smaller, dict):
            raise InputError(f"{path} has no [reduced] table. Run it without --reduced.")
        tree = merged(tree, {"title": f"{tree['title']} (reduced)"} | smaller)
    settings = Settings.parse(merged(tree, nested(overrides)), str(path))
    if data is not None and not data.is_dir():
        raise InputError(f"{data} is not a folder. --data names the folder that holds the study's sets.")
    with reading(path):
        return _located(settings, path.parent, data)


def parse_assignments(assignments: Iterable[str]) -> Tree:
    """`key=value` texts, each value read as TOML or else taken as text."""
    values = {}
    for assignment in assignments:
        key, equals, text = assignment.partition("=")
        if not equals:
            raise InputError(f"--set takes key=value, such as training.epochs=5, not '{assignment}'.")
        try:
            values[key.strip()] = tomllib.loads(f"value = {text}")["value"]
        except tomllib.TOMLDecodeError:
            values[key.strip()] = text
    return values


def nested(dotted: Mapping[str, Any]) -> Tree:
    """{"a.b": 1} as {"a": {"b": 1}}."""
    tree: Tree = {}
    for key, value in dotted.items():
        for part in reversed(key.split(".")):
            value = {part: value}
        tree = merged(tree, value)
    return tree


def merged(base: Tree, changes: Tree) -> Tree:
    """Tables merge key by key, and an empty one clears; any other value replaces."""
    both = {key for key, value in changes.items() if isinstance(value, dict) and isinstance(base.get(key), dict)}
    return base | {key: merged(base[key], value) if key in both and value else value for key, value in changes.items()}


def _located(settings: Settings, home: Path, given: Path | None) -> Settings:
    root = given or (_fetched(settings.data.download) if settings.data.download else home)

    def under_root(value: Any) -> Any:
        if isinstance(value, OodSet):
            try:
                path = _fetched(value.download) if value.download and not given else under_root(value.path)
            except InputError:
                if not value.optional:
                    raise
                path = root / value.path
            return value.model_copy(update={"path": str(path)})
        if isinstance(value, dict):
            return {name: under_root(entry) for name, entry in value.items()}
        return _find(root / Path(value).expanduser()) if isinstance(value, str) else value

    def at_home(name: Any) -> Any:
        """A name that starts with a file beside the study, such as net.py:build, gets that file's full path."""
        if isinstance(name, tuple):
            return tuple(map(at_home, name))
        return str(home / name) if isinstance(name, str) and (home / name.partition(":")[0]).is_file() else name

    data, model = settings.data, settings.model
    sets = {key: under_root(getattr(data, key)) for key in ("train", "validation", "test", "ood", "shifted")}
    files = {"name": at_home(model.name), "weights": at_home(model.weights)}
    if isinstance(model.classes, str):
        files["classes"] = at_home(model.classes)
    changes = {"data": data.model_copy(update=sets), "model": model.model_copy(update=files)}
    return settings.model_copy(update=changes | {"shifts": at_home(settings.shifts)})


def _fetched(name: str) -> Path:
    from surefoot.data.download import fetch

    return fetch(name)


def _find(path: Path) -> str:
    """A name with * in it stands for the one entry of its folder that fits."""
    if "*" not in path.name:
        return str(path)
    matches = sorted(path.parent.glob(path.name))
    if len(matches) != 1:
        found = some(match.name for match in matches) or "nothing"
        raise InputError(
            f"{path} matches {found}. Give --data the right folder, or name the set: --set data.test=PATH."
        )
    return str(matches[0])
