"""Reading text, JSON, YAML, TOML and XML files. A file that is damaged or past a limit raises an InputError."""

import gc
import tomllib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import chain, islice
from pathlib import Path
from typing import Any, NoReturn
from xml.etree.ElementTree import Element, TreeBuilder
from xml.parsers import expat

from pydantic_core import from_json

from surefoot.core.errors import InputError, reading
from surefoot.data.limits import MAX_NESTING, MAX_NODES

_TOO_DEEP = f"it nests more than {MAX_NESTING} levels deep"


def read_text(file: Path) -> str:
    try:
        with reading(file):
            return file.read_text(encoding="utf-8-sig")
    except UnicodeError as error:
        raise InputError(f"{file} is not UTF-8 text. Save it as that.") from error


def read_lines(file: Path) -> list[str]:
    """Return a file's lines that are not empty, stripped."""
    return [stripped for line in read_text(file).split("\n") if (stripped := line.strip())]


def read_json(file: Path) -> Any:
    with _parsing(file, "JSON"):
        return from_json(read_text(file))


@contextmanager
def gc_paused() -> Iterator[None]:
    """Pause the garbage collector, which would take half of the time spent on a large JSON file."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


def read_toml(file: Path) -> dict[str, Any]:
    with _parsing(file, "TOML"):
        return _bounded(tomllib.loads(read_text(file)))


def read_yaml(file: Path) -> dict[str, Any]:
    """Read a YAML map; anything else gives an empty dict. Every value is text, so a class called "no" stays one."""
    import yaml

    with _parsing(file, "YAML", yaml.YAMLError):
        content = _bounded(yaml.load(read_text(file), yaml.BaseLoader))
    return content if isinstance(content, dict) else {}


def read_xml(file: Path) -> Element:
    def refuse(*_: object) -> NoReturn:
        raise ValueError("it defines entities, which are never expanded")

    builder, parser = TreeBuilder(), expat.ParserCreate()
    parser.StartElementHandler, parser.EndElementHandler = builder.start, builder.end
    parser.CharacterDataHandler, parser.EntityDeclHandler = builder.data, refuse
    with reading(file), _parsing(file, "XML", expat.ExpatError, LookupError):  # the latter: an unknown encoding
        parser.Parse(file.read_bytes(), True)
        return _bounded(builder.close())


@contextmanager
def _parsing(file: Path, form: str, *faults: type[Exception]) -> Iterator[None]:
    faults += ValueError, RecursionError
    try:
        yield
    except InputError:
        raise
    except faults as error:
        cause = _TOO_DEEP if "recursion" in str(error)[:30] else " ".join(str(error).split())[:300]
        raise InputError(f"{file} is not valid {form} ({cause}). Mend it or save it again.") from error


def _bounded(root: Any) -> Any:
    """Check a parsed tree's depth and size a level at a time, so that YAML aliases cannot explode. Return it."""
    level, room = [root], MAX_NODES
    for _ in range(MAX_NESTING + 1):
        level = list(islice(chain.from_iterable(map(_children, level)), room + 1))
        if (room := room - len(level)) < 0:
            raise ValueError(f"it holds more than {MAX_NODES:,} values")
        if not level:
            return root
    raise ValueError(_TOO_DEEP)


def _children(node: Any) -> Iterable[Any]:
    return node.values() if isinstance(node, dict) else node if isinstance(node, list | Element) else ()
