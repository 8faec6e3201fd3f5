"""Read the tensors and class names of a file of weights, running none of the code that a pickle may hold."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from torch import Tensor

from surefoot.core.errors import InputError
from surefoot.data.class_lists import listed_names
from surefoot.data.torch_files import read_torch_file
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
    for key in _CLASS_KEYS if isinstance(content, Mapping) else ():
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
        return read_torch_file(path)
    except Exception as error:  # a damaged file can make the reader raise nearly anything
        raise InputError(f"{path} is damaged, or is no checkpoint that can be read safely. {_MEND}") from error


def _states(content: Any, where: str = "", depth: int = 0) -> Iterator[tuple[str, State]]:
    if isinstance(content, tuple | list) and not depth:  # as in torch.save((model.state_dict(), epoch), FILE)
        content = dict(enumerate(content))
    if not isinstance(content, Mapping) or depth > _DEEPEST:
        return
    if tensors := {str(key): value for key, value in content.items() if isinstance(value, Tensor)}:
        yield where, tensors
    for key, value in content.items():
        yield from _states(value, f"{where}{key}.", depth + 1)
