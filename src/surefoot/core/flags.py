"""The mark that turns a setting into a flag of the command line and a keyword argument of the Python verbs.

Modules that use it must be importable without torch, since `surefoot --help` reads them.
"""

from dataclasses import dataclass
from typing import Any, Literal

# The panels of --help, in their order.
Group = Literal["The model", "More data", "What to compare", "The guard", "Screening", "The run"]

AUDIT = ("audit",)
AUDIT_AND_SCORE = ("audit", "score")
EVERY_VERB = ("audit", "score", "study", "demo")


@dataclass(frozen=True, eq=False)
class Flag:
    """Annotate a field of a settings table with this, as in `bins: Annotated[int, Flag("...")] = 15`.

    The field gives the option's name, type, default and settings key.

    Attributes:
        help: For --help and for the docstrings. The name of another option, in backticks, is spelt as its flag there.
        group: The panel of --help that lists it.
        verbs: The verbs that take it.
        name: The keyword argument, if that is not the field's name.
        flag: The flag, if that is not the keyword argument with dashes.
        key: The key of the settings that it sets, if that is not the field's own.
        accepts: The type of the keyword argument, if validators let it be wider than the field's.
        words: What follows the flag: one word, several, several numbers, an "optional" word without which it is True,
            or "none" if only Python has the option.
        in_python: A further sentence for the docstrings alone.
    """

    help: str
    group: Group = "The run"
    verbs: tuple[str, ...] = AUDIT
    name: str = ""
    flag: str = ""
    key: str = ""
    accepts: Any = None
    words: Literal["one", "several", "numbers", "optional", "none"] = "one"
    in_python: str = ""
