"""Turns the options of the Python verbs into flags."""

import inspect
import re
from collections.abc import Mapping
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from cyclopts import Group, Parameter

from surefoot.api.options import Option
from surefoot.core import flags

Several = Annotated[list[str] | None, Parameter(consume_multiple=True)]

_GROUPS = {title: Group.create_ordered(title) for title in get_args(flags.Group)}


def flag_name(option: Option) -> str:
    return option.flag.flag or "--" + option.name.replace("_", "-")


def as_flag(option: Option, others: Mapping[str, Option]) -> inspect.Parameter:
    """Describe an option to cyclopts. One that has no default is a positional argument.

    Args:
        option: The option.
        others: All the options of its verb, by name. Where the help mentions one, it is spelt as its flag.
    """
    text = re.sub(r"`(\w+)`", lambda name: flag_name(others[name[1]]), option.flag.help)
    takes, parameter = _type_of_words(option), option.parameter
    if parameter.default is parameter.empty:
        return parameter.replace(kind=parameter.POSITIONAL_ONLY, annotation=Annotated[takes, Parameter(help=text)])
    name = flag_name(option)
    described = Parameter(
        name=name,
        help=text,
        group=_GROUPS[option.flag.group],
        consume_multiple=option.flag.words != "one",
        negative=f"--no-{name[2:]}" if takes is bool and parameter.default is None else (),
    )
    takes = takes | None if parameter.default is None else takes
    return parameter.replace(kind=parameter.KEYWORD_ONLY, annotation=Annotated[takes, described])


def _type_of_words(option: Option) -> Any:
    """The command line parses only numbers, switches and choices. The settings parse and check all other words."""
    if option.flag.words != "one":
        return list[str]
    annotation = option.parameter.annotation
    members = get_args(annotation) if get_origin(annotation) in (Union, UnionType) else (annotation,)
    first, *others = (member for member in members if member is not NoneType)
    is_simple = not others and (first in (int, float, bool) or get_origin(first) is Literal)
    return first if is_simple else str


def numbers(texts: list[str] | None) -> Any:
    """Split words such as "0.5 0.5", "0.5,0.5" or "224x160". The settings check that the parts are numbers."""
    parts = [part for text in texts or () for part in re.split(r"[,x×\s]+", text) if part]
    return (parts if len(parts) > 1 else _number(parts[0])) if parts else None


def _number(text: str) -> float | str:
    try:
        return float(text)
    except ValueError:
        return text
