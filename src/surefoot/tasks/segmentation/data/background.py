"""Which class is the background, which Dice and the other foreground figures leave out."""

import re

from surefoot.core.errors import InputError, unknown_name
from surefoot.data.classes import name_key
from surefoot.tasks.synonyms import BACKGROUND_NAMES

# What a first class is called that has no name of its own: a number, a word for the rest, or "no road" and its like.
_NAMELESS = re.compile(
    r"(?:(?:class|label|category)[\s_-]*)?\d+|unlabell?ed|none|nothing|others?|clear label|(?:no|non|not)[\s_-].+",
    re.IGNORECASE,
)


def background_of(classes: tuple[str, ...]) -> int | None:
    """The class that is called background, or else the first if it has no name of its own. Otherwise there is none."""
    for number, name in enumerate(classes):
        if name_key(name) in BACKGROUND_NAMES:
            return number
    return 0 if _NAMELESS.fullmatch(classes[0].strip(" _")) else None


def class_number(stated: int | str | None, classes: tuple[str, ...]) -> int | None:
    """The class that `task.background` gives by its number or its name."""
    if isinstance(stated, str):
        numbers = {str(number): number for number in range(len(classes))}
        numbers |= {name_key(name): number for number, name in enumerate(classes)}
        if name_key(stated) not in numbers:
            raise unknown_name("class for task.background", stated, classes)
        return numbers[name_key(stated)]
    if stated is not None and stated >= len(classes):
        raise InputError(f"task.background is {stated}, but the classes run from 0 to {len(classes) - 1}.")
    return stated


def background_note(classes: tuple[str, ...], background: int | None) -> str:
    """What the report says about it."""
    if background is None:
        return (
            "No class was taken as the background, so Dice and the foreground figures are over every class. "
            f"To leave one out, such as “{classes[0]}”, name it in task.background."
        )
    return (
        f"The class “{classes[background]}” was taken as the background, so Dice and the foreground figures leave it "
        "out. To count it, give --set task.background=none."
    )
