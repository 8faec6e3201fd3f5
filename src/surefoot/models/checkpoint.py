"""Read the tensors and class names of a file of weights, running none of the code that a pickle may hold."""

import zipfile
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor

from surefoot.core.errors import InputError
from surefoot.data.class_lists import listed_names
from surefoot.models.structure import is_plain

State = dict[str, Tensor]

_DEEPEST = 4  # state dicts sit a level or two down, and a pickle may hold a dict that contains itself
_CLASS_KEYS = ("class_to_idx", "idx_to_class", "id2label", "class_names", "classes")
_MEND = "Save the tensors alone, with torch.save(model.state_dict(), FILE)."


def read_states(path: Path) -> dict[str, State]:
    """Every dict of tensors in the file, by where it is: '' for the top, or a prefix such as 'state_dict.'."""
    if not (states := dict(_states(_read(path)))):
        raise InputError(f"{path} holds no state dict; a whole pickled model is code, which is never run. {_MEND}")
    return states


def read_classes(path: Path) -> tuple[str, ...]:
    """The class names that were saved beside the tensors, if any, in the model's order."""
    content = _read(path)
    for key in _CLASS_KEYS:
        listed = content.get(key)
        if not is_plain([*listed.items()] if isinstance(listed, Mapping) else listed):
            continue  # NumPy's strings, for one, were not unpickled
        if isinstance(listed, Mapping):
            listed = {str(name): each for name, each in listed.items()}
        with suppress(InputError):  # under such a key there may as well be a count
            return listed_names(list(listed) if isinstance(listed, tuple) else listed, path)
    return ()


def _read(path: Path) -> Any:
    if not path.is_file():
        raise InputError(f"{path}: no such file of weights.")
    try:
        return load_file(path) if path.suffix.lower() == ".safetensors" else _unpickle(path)
    except Exception as error:  # a damaged file can make either reader raise nearly anything
        raise InputError(f"{path} is damaged, or is no checkpoint that can be read safely. {_MEND}") from error


def _unpickle(path: Path) -> Any:
    """Classes and functions that the file names, such as Lightning's hyper-parameters, get inert stand-ins."""
    named = torch.serialization.get_unsafe_globals_in_checkpoint(path) if zipfile.is_zipfile(path) else []
    # torch fills only genuine dicts with items.
    stand_ins: list[Any] = [(_PlainDict if name.lower().endswith("dict") else _Inert, name) for name in named]
    with torch.serialization.safe_globals(stand_ins):
        return torch.load(path, map_location="cpu", weights_only=True)


class _Inert:
    def __init__(self, *_: object) -> None:
        pass

    def __setstate__(self, _: object) -> None:
        pass


class _PlainDict:
    def __new__(cls, *_: object) -> Any:
        return OrderedDict()


def _states(content: Any, where: str = "", depth: int = 0) -> Iterator[tuple[str, State]]:
    if not isinstance(content, Mapping) or depth > _DEEPEST:
        return
    if tensors := {str(key): value for key, value in content.items() if isinstance(value, Tensor)}:
        yield where, tensors
    for key, value in content.items():
        yield from _states(value, f"{where}{key}.", depth + 1)
