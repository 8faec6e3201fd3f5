"""Reads a study file, applies overrides to it, and resolves the paths in it."""

import tomllib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from surefoot.core.errors import InputError, reading, some
from surefoot.data.documents import read_toml
from surefoot.engine.options import OodSet, as_paths
from surefoot.engine.settings import Settings

Tree = dict[str, Any]


def read_study(path: Path, data: Path | None, overrides: Mapping[str, Any], reduced: bool = False) -> Settings:
    """Read a study's settings, and download its data if it asks for that.

    Args:
        path: The study file. The model's and the shifts' files are looked for beside it.
        data: The folder to which the paths of its sets are relative. By default, the file's folder.
        overrides: Values for dotted keys, such as {"training.epochs": 5}.
        reduced: Apply the file's [reduced] table first.
    """
    settings = Settings.parse(merged(_read_tree(path, reduced), nested(overrides)), str(path))
    if data is not None and not data.is_dir():
        raise InputError(f"{data} is not a folder. --data names the folder that holds the study's sets.")
    with reading(path):
        return _resolve_paths(settings, path.parent, data)


def study_plugins(path: Path, reduced: bool = False) -> list[str]:
    """The plug-in files that a study lists, whose paths are relative to it."""
    files = as_paths(_read_tree(path, reduced).get("plugins", []))
    if not (isinstance(files, list) and all(isinstance(file, str) for file in files)):
        raise InputError(f'{path}: plugins should be a list of files, such as plugins = ["margin.py"].')
    return [str(path.parent / Path(file).expanduser()) for file in files]


def _read_tree(path: Path, reduced: bool) -> Tree:
    tree = read_toml(path)
    smaller = tree.pop("reduced", None)
    tree.setdefault("title", path.stem)
    if reduced:
        if not isinstance(smaller, dict):
            raise InputError(f"{path} has no [reduced] table. Run it without --reduced.")
        tree = merged(tree, {"title": f"{tree['title']} (reduced)"} | smaller)
    return tree


def parse_assignments(assignments: Iterable[str]) -> Tree:
    """Parse the words of --set. Each value is read as TOML, or else taken as text."""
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
    """Turn dotted keys into tables, so that {"a.b": 1} becomes {"a": {"b": 1}}."""
    tree: Tree = {}
    for key, value in dotted.items():
        for part in reversed(key.split(".")):
            value = {part: value}
        tree = merged(tree, value)
    return tree


def merged(base: Tree, changes: Tree) -> Tree:
    """Apply changes. Tables are merged key by key, an empty table clears one, and any other value replaces."""
    both = {key for key, value in changes.items() if isinstance(value, dict) and isinstance(base.get(key), dict)}
    return base | {key: merged(base[key], value) if key in both and value else value for key, value in changes.items()}


def _resolve_paths(settings: Settings, home: Path, given: Path | None) -> Settings:
    root = given or (_download(settings.data.download) if settings.data.download else home)

    def under_root(value: Any) -> Any:
        if isinstance(value, OodSet):
            try:
                path = _download(value.download) if value.download and not given else under_root(value.path)
            except InputError:
                if not value.optional:
                    raise
                path = root / value.path
            return value.model_copy(update={"path": str(path)})
        if isinstance(value, dict):
            return {name: under_root(entry) for name, entry in value.items()}
        return _find(root / Path(value).expanduser()) if isinstance(value, str) else value

    def beside_study(name: Any) -> Any:
        """A name that starts with a file beside the study, such as net.py:build, gets that file's full path."""
        if isinstance(name, tuple):
            return tuple(map(beside_study, name))
        return str(home / name) if isinstance(name, str) and (home / name.partition(":")[0]).is_file() else name

    data, model = settings.data, settings.model
    sets = {key: under_root(getattr(data, key)) for key in ("train", "validation", "test", "ood", "shifted")}
    files = {"name": beside_study(model.name), "weights": beside_study(model.weights)}
    if isinstance(model.classes, str):
        files["classes"] = beside_study(model.classes)
    encoder = home / settings.second_opinion  # a file or a folder, unless it is a name
    if settings.second_opinion and encoder.exists():
        settings = settings.model_copy(update={"second_opinion": str(encoder)})
    changes = {"data": data.model_copy(update=sets), "model": model.model_copy(update=files)}
    tables = tuple(each if _is_file(each) else under_root(each) for each in settings.metadata)
    return settings.model_copy(update=changes | {"shifts": beside_study(settings.shifts), "metadata": tables})


def _is_file(source: Any) -> bool:
    return isinstance(source, str) and Path(source).expanduser().is_file()


def _download(name: str) -> Path:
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
