"""A table of things by name, to which a user's plug-ins can add."""

import re
from collections.abc import Mapping
from typing import TypeVar

from surefoot.core.errors import InputError, unknown_name

Item = TypeVar("Item")


class Registry(dict[str, Item]):
    """Looking up a name that it lacks raises an InputError that lists those it has.

    Args:
        kind: What an entry is called in messages, such as "score".
        built_in: The entries that ship with surefoot.
    """

    def __init__(self, kind: str, built_in: Mapping[str, Item]) -> None:
        super().__init__(built_in)
        self.kind, self.built_in = kind, frozenset(built_in)

    def __missing__(self, name: str) -> Item:
        raise unknown_name(self.kind, name, self)

    def register(self, name: str, entry: Item) -> None:
        """Add a user's entry. It replaces an earlier one of theirs, as when a notebook's cell is run again."""
        if not isinstance(name, str) or not re.fullmatch(r"[a-z][a-z0-9_-]*", name):
            raise InputError(f"A {self.kind} cannot be called {name!r}. Use small letters, digits, - and _.")
        if name in self.built_in:
            raise InputError(f"surefoot already has a {self.kind} called '{name}'. Give yours another name.")
        self[name] = entry
