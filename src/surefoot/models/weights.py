"""Put a file's weights into a module: all of them, or an error."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path

from torch import nn

from surefoot.core.copying import copy_module
from surefoot.core.digest import digest
from surefoot.core.errors import InputError, some
from surefoot.models.checkpoint import State, read_classes, read_states
from surefoot.models.members import check_distinct
from surefoot.models.surgery import LAYERS, resize_layer

_SHELLS = re.compile(r"(?<![^.])(module|_orig_mod)\.")  # DataParallel and torch.compile add these, at any depth
_TRAINING_AIDS = re.compile(r"loss|criterion|metric|n_averaged|aux_classifier|(?<![^.])aux[12]\.", re.IGNORECASE)
# These change no output, so a file may have or lack them: BatchNorm's step count, Inception's auxiliary head, and the
# counters that profilers such as thop and ptflops leave in each layer.
_OPTIONAL = re.compile(r"(?<![^.])(AuxLogits\.|(num_batches_tracked|total_(ops|params|macs|flops)|__\w+__)$)")


def load_members(
    module: nn.Module, files: Sequence[str], old_keys: Mapping[str, str] | None = None
) -> tuple[nn.Module, ...]:
    """A copy of the module for each file, its head resized to the file's class count.

    `old_keys` maps keys that a file may have to those that the module has now.
    """
    members = tuple(_load(copy_module(module), file, old_keys or {}) for file in files)
    if len(members) > 1:
        check_distinct([digest(member.state_dict()) for member in members], ", ".join(files))
    return members


def saved_classes(files: Sequence[str]) -> tuple[str, ...]:
    """The class names in those of the files that hold any."""
    lists = {names: file for file in files if (names := read_classes(Path(_path_and_choice(file)[0]).expanduser()))}
    if len(lists) > 1:
        raise InputError(f"{some(lists.values())} list different classes, or in another order. Members must agree.")
    return next(iter(lists), ())


def _path_and_choice(file: str) -> tuple[str, str]:
    return (file, "") if Path(file).is_file() else file.partition("#")[::2]


def _load(module: nn.Module, file: str, old_keys: Mapping[str, str]) -> nn.Module:
    return load_state(module, _find_network(file, module.state_dict(), old_keys), file)


def load_state(module: nn.Module, state: State, file: str) -> nn.Module:
    """In place, from tensors under the module's own keys. A head is resized to fit."""
    own = module.state_dict()
    for key, tensor in state.items():
        name, _, kind = key.rpartition(".")
        only_width_differs = tensor.shape != own[key].shape and tensor.shape[1:] == own[key].shape[1:]
        if only_width_differs and kind == "weight" and isinstance(module.get_submodule(name), LAYERS):
            resize_layer(module.get_submodule(name), len(tensor))
    own = module.state_dict()
    if wrong := [key for key, tensor in state.items() if tensor.shape != own[key].shape]:
        shapes = some((f"{key} is {list(state[key].shape)}, not {list(own[key].shape)}" for key in wrong), 3)
        raise InputError(f"{file} does not fit the model: {shapes}. Name the architecture that it was trained as.")
    module.load_state_dict(own | state)
    return module


def _find_network(file: str, own: State, old_keys: Mapping[str, str]) -> State:
    """The file's tensors under the module's own keys. FILE#PREFIX picks one of several networks in a file."""
    path, choice = _path_and_choice(file)
    states = {where: _plain(state, old_keys) for where, state in read_states(Path(path).expanduser()).items()}
    keys = _short_keys(own)
    required = {key for key in keys if not _OPTIONAL.search(key)}
    found = Counter(
        (where, prefix)
        for where, state in states.items()
        for key in state
        for prefix in _prefixes(key)
        if key.removeprefix(prefix) in required and choice in ("", (where + prefix).rstrip("."))
    )
    complete = [place for place, count in found.items() if count == len(required)]
    where, prefix = max(found, key=found.__getitem__, default=(next(iter(states)), ""))
    state = states[where]
    if not complete:
        missing = [keys[key] for key in keys if key in required and prefix + key not in state] or [choice]
        raise InputError(
            f"{file} lacks tensors that the model needs: {some(missing, 3)}. It has {some(state, 3)}. "
            "Name the architecture that it was trained as, or build it with file.py:factory."
        )
    if len(complete) > 1:
        names = [f"{path}#{(where + prefix).rstrip('.')}" for where, prefix in complete]
        raise InputError(f"{file} holds several networks. Choose one: {some(names)}.")
    # Beside a chosen network lie the others; otherwise, whatever lies beside it may be a part of it.
    spare = [key for key in state if key.removeprefix(prefix) not in keys and (key.startswith(prefix) or not choice)]
    if spare := [key for key in spare if not _TRAINING_AIDS.search(key) and not _OPTIONAL.search(key)]:
        raise InputError(
            f"{file} has tensors that the model has no place for: {some(spare, 3)}. "
            "Name the architecture that it was trained as, or build it with file.py:factory."
        )
    return {full: state[prefix + key] for key, full in keys.items() if prefix + key in state}


def _plain(state: State, old_keys: Mapping[str, str]) -> State:
    """With keys as they are spelt now, and without shells."""

    def respell(key: str) -> str:
        start = next((len(prefix) for prefix in _prefixes(key) if key[len(prefix) :] in old_keys), 0)
        return key[:start] + old_keys.get(key[start:], key[start:])

    return {respell(_SHELLS.sub("", key)): tensor for key, tensor in state.items()}


def _short_keys(keys: State) -> dict[str, str]:
    """Each key without shells or the prefix that all share (a child called `model`, say) -> the key itself."""
    plain = {_SHELLS.sub("", key): key for key in keys}
    shared = max(map(len, set.intersection(*(set(_prefixes(key)) for key in plain or [""]))))
    return {short[shared:]: key for short, key in plain.items()}


def _prefixes(key: str) -> list[str]:
    return ["", *(key[: dot.end()] for dot in re.finditer(r"\.", key))]
