"""The user's own Python, named as file.py:function: loading it, and hashing it."""

import importlib.util
import inspect
import site
import sys
import sysconfig
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any, Self

from surefoot.core.digest import digest
from surefoot.core.errors import InputError, unknown_name
from surefoot.core.foreign_errors import as_input_error

FUNCTION_ADDRESS = r".+\.py(?::\w*)?"  # also without the function, so that an error can ask for it

_PREFIX = "surefoot_user_"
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


def import_file(path: Path) -> ModuleType:
    source = path.read_bytes()
    name = f"{_PREFIX}{digest(str(path), source)}"  # an edited file is a new module, and so is a copy elsewhere
    if name not in sys.modules:
        if str(path.parent) not in sys.path:
            sys.path.append(str(path.parent))  # it may import its neighbours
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
    """Another process must import these before it can unpickle what they define."""
    modules = [module for name, module in list(sys.modules.items()) if name.startswith(_PREFIX)]
    return tuple(dict.fromkeys(Path(str(module.__file__)) for module in modules))


def forget_if_edited(since: float) -> None:
    """For a process that outlives a run: if any of the user's modules has changed, all are imported anew."""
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
    """A hash of a function, class or other callable that changes when its file or its captured values do."""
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


def _imported_code(module: ModuleType | None) -> list[bytes]:
    """The user's own files that a module draws on, at any depth. Installed libraries are not followed."""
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
