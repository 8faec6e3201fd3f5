"""Loads the user's own Python files, and hashes the user's functions and classes for cache keys."""

import importlib.util
import inspect
import pickle
import site
import sys
import sysconfig
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any, Self

import numpy as np
from torch import Tensor

from surefoot.core.digest import digest
from surefoot.core.errors import InputError, unknown_name
from surefoot.core.foreign_errors import as_input_error
from surefoot.core.process import add_to_path

FUNCTION_ADDRESS = r".+\.py(?::\w*)?"  # also without the function, so that an error can ask for it

_PREFIX = "surefoot_user_"
_HEAP_TYPE = 1 << 9  # the flag of a class that was made at run time
_BOOKKEEPING = ("__", "_abc_")  # prefixes of what Python itself keeps in a class
_INSTALLED = (
    sysconfig.get_path("stdlib"),
    *site.getsitepackages(),
    site.getusersitepackages(),
    str(Path(__file__).parents[1]),
)


@dataclass(frozen=True)
class UserFunction:
    """A function or class in a file. It pickles as its address, so another process can load it too."""

    path: Path
    name: str

    @classmethod
    def named(cls, address: str) -> Self:
        """Parse "file.py:name", and check that the file exists."""
        file, _, name = address.rpartition(":")
        if not file or not name.isidentifier():
            raise InputError(f"Name the function in the file too, as in {address.rstrip(':')}:NAME.")
        if not (path := Path(file).expanduser()).is_file():
            raise InputError(f"{file}: no such file.")
        return cls(path.resolve(), name)

    def load(self) -> Callable[..., Any]:
        found = {name: value for name, value in vars(import_file(self.path)).items() if callable(value)}
        if self.name not in found:
            raise unknown_name(f"function of {self.path.name}", self.name, found or ["(it defines none)"])
        return found[self.name]

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        return self.load()(*arguments, **keywords)

    def __str__(self) -> str:
        return f"{self.path.name}:{self.name}"


def import_file(path: Path, run_again: bool = False) -> ModuleType:
    """Import a Python file. An unchanged file is run only once, unless `run_again` is set."""
    source = path.read_bytes()
    name = f"{_PREFIX}{digest(str(path), source)}"  # an edited file is a new module, and so is a copy elsewhere
    add_to_path(path.parent)  # the file may import its neighbours
    if run_again or name not in sys.modules:
        spec = importlib.util.spec_from_loader(name, loader=None)
        assert spec
        module = sys.modules[name] = importlib.util.module_from_spec(spec)
        module.__file__ = str(path)
        try:
            with as_input_error(f"Cannot import {path}"):
                exec(compile(source, path, "exec", dont_inherit=True), vars(module))
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


def imported_files() -> tuple[Path, ...]:
    """List the files that `import_file` has run. Another process must import them to unpickle what they define."""
    modules = [module for name, module in list(sys.modules.items()) if name.startswith(_PREFIX)]
    return tuple(dict.fromkeys(Path(str(module.__file__)) for module in modules))


def forget_if_edited(since: float) -> None:
    """Unload all the user's modules if any was edited after this time, so that a worker imports them anew."""
    files = {name: getattr(module, "__dict__", {}).get("__file__") or "" for name, module in list(sys.modules.items())}
    own = {
        name: Path(file)
        for name, file in files.items()
        if file.endswith(".py")
        and not file.startswith(_INSTALLED)
        and not name.startswith("_")
        and Path(file).is_absolute()
    }
    if any(path.is_file() and path.stat().st_mtime > since for path in own.values()):
        for name in own:
            del sys.modules[name]


def code_digest(code: Any) -> str:
    """Hash a function, class or other callable, with its file and the values that it captures.

    Trained weights are stored under this hash, so it must stay the same from one release to the next.
    """
    if isinstance(code, UserFunction):
        return digest(code.name, code.path.read_bytes(), _imported_code(import_file(code.path)))
    if isinstance(code, partial):
        return digest(code_digest(code.func), code.args, code.keywords)
    if inspect.ismethod(code):
        return digest(code_digest(code.__func__), code_digest(code.__self__))
    if not inspect.isfunction(code) and not inspect.isclass(code):
        return digest(code_digest(type(code)), getattr(code, "__dict__", repr(code)))
    parts: list[Any] = [code.__qualname__]
    with suppress(TypeError, OSError):  # code typed into a notebook has no file
        parts.append(Path(inspect.getfile(code)).read_bytes())
    parts.append(_imported_code(inspect.getmodule(code)))
    if inspect.isclass(code):
        return digest(parts, [_bytecode(part.__code__) for part in vars(code).values() if inspect.isfunction(part)])
    captured = inspect.getclosurevars(code)
    return digest(parts, _bytecode(code.__code__), code.__defaults__, captured.nonlocals, captured.globals)


def plugin_digest(code: Any) -> str:
    """Hash a registered function, class or object, for the keys under which its results are cached.

    The hash covers the user's files that it comes from, and also its bytecode and every helper, global, default and
    captured value that it can reach. So it changes with an edit in a notebook too, where there is no file. Call it when
    a key is needed and not at registration, since a global may be changed in between.
    """
    if isinstance(code, UserFunction):
        code = code.load()
    return digest(_imported_code(inspect.getmodule(code)), _reachable(code, {}))


def _reachable(value: Any, seen: dict[int, Any]) -> Any:
    """Describe a value and all that it refers to, in a form that `digest` takes and that holds no memory address."""
    if value is None or isinstance(value, str | bytes | int | float | Tensor | np.ndarray):
        return value
    if id(value) in seen:
        return "seen before"
    seen[id(value)] = value  # keeps it alive, so that no other value gets its id
    if isinstance(value, ModuleType):
        return value.__name__
    if isinstance(value, set | frozenset):
        return sorted(map(repr, value))
    if isinstance(value, list | tuple):
        return [_reachable(each, seen) for each in value]
    if isinstance(value, Mapping):
        return _reachable(list(value.items()), seen)
    return _reachable(_parts(value), seen)


def _parts(value: Any) -> Any:
    """List what decides the behaviour of a function, class or object. Installed code is known by its name alone."""
    if isinstance(value, partial):
        return [value.func, value.args, value.keywords]
    if inspect.ismethod(value):
        return [value.__func__, value.__self__]
    if isinstance(value, property | cached_property):
        return [value.fget if isinstance(value, property) else value.func]
    if inspect.isfunction(value) and is_users_file(value.__code__.co_filename):
        captured = [value.__defaults__, value.__kwdefaults__, *_captured(value)]
        return [_bytecode(value.__code__), captured]
    if inspect.isclass(value) and not _is_installed(value):
        own = {name: each for name, each in vars(value).items() if callable(each) or not name.startswith(_BOOKKEEPING)}
        return [value.__bases__, own]
    if inspect.isclass(value) or inspect.isroutine(value):  # a library's decorator may wrap the user's function
        return [getattr(value, "__qualname__", ""), getattr(value, "__wrapped__", None)]
    if hasattr(value, "__dict__") and (callable(value) or not _is_installed(type(value))):
        return [type(value), vars(value)]
    try:
        return pickle.dumps(value)
    except Exception:  # an open file or a lock, for example
        return repr(value)


def _captured(function: FunctionType) -> Iterator[Any]:
    """Yield the closure's values, the globals that the function names, and those attributes of the user's modules."""
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # the cell is empty
            yield cell.cell_contents
    names = list(_names(function.__code__))
    for value in (function.__globals__[name] for name in names if name in function.__globals__):
        yield value
        if isinstance(value, ModuleType) and not _is_installed(value):
            yield [vars(value).get(name) for name in names]


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in (each for each in code.co_consts if isinstance(each, CodeType)):
        yield from _names(inner)


def is_users_file(file: str) -> bool:
    """Say whether code from this file, or notebook cell, is neither a library's nor surefoot's."""
    return not file.startswith((*_INSTALLED, "<frozen"))


def _is_installed(code: type | ModuleType) -> bool:
    """Say whether a class or module is a library's. A class made by `exec` may claim to be built in, and is not."""
    if inspect.isclass(code) and code.__module__ == "builtins":
        return not code.__flags__ & _HEAP_TYPE
    module = inspect.getmodule(code)
    if module is not None and module.__name__.partition(".")[0] in sys.stdlib_module_names:
        return True
    return str(getattr(module, "__file__", "")).startswith(_INSTALLED)


def _imported_code(module: ModuleType | None) -> list[bytes]:
    """Read the user's own files that a module draws on, at any depth. Installed libraries are not followed."""
    files: dict[str, bytes] = {}
    waiting = [module]
    while waiting:
        path = getattr(current := waiting.pop(), "__file__", None)
        if current is None or not isinstance(path, str) or path in files or path.startswith(_INSTALLED):
            continue
        with suppress(OSError):
            files[path] = Path(path).read_bytes()
            used = [each for each in vars(current).values() if isinstance(each, ModuleType | FunctionType | type)]
            waiting += map(inspect.getmodule, used)
    return sorted(files.values())


def _bytecode(code: CodeType) -> list[Any]:
    constants = [_bytecode(value) if isinstance(value, CodeType) else value for value in code.co_consts]
    return [code.co_code, code.co_names, [sorted(map(repr, c)) if isinstance(c, frozenset) else c for c in constants]]
