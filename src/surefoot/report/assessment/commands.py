"""The commands that the verdict tells a user to type."""

import json
import shlex
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import reduce
from pathlib import Path
from typing import Any

from surefoot.engine.findings import Findings
from surefoot.ood.second_opinion import SecondOpinion

ANY_RUN = Path("RUN")  # stands for a folder whose path is not to be shown


@dataclass(frozen=True)
class Change:
    """One option to give when the run is repeated."""

    flag: str
    value: str
    keyword: str  # the same, as an argument in Python
    level: float = 0  # the number in it
    further: tuple["Change", ...] = ()  # other flags to give with it, which `keyword` includes

    @classmethod
    def max_error(cls, level: float) -> "Change":
        return cls("--max-error", f"{level:g}", f"max_error={level:g}", level)

    @classmethod
    def max_miss(cls, findings: Findings, name: str, level: float) -> "Change":
        # A class whose name cannot be typed, or would be read as a flag, goes by its number.
        can_be_typed = name.isprintable() and name == name.strip() and not name.startswith("-")
        typed = name if can_be_typed or name not in findings.classes else findings.classes.index(name)
        return cls("--max-miss", f"{typed}={level:g}", f"max_miss={_asked_misses(findings) | {name: level}}", level)

    @classmethod
    def promises(cls, findings: Findings, levels: Mapping[str, float]) -> "Change":
        """Ask for several promises at once. The key is the class of a --max-miss, or "" for --max-error."""
        first, *further = (
            cls.max_miss(findings, name, level) if name else cls.max_error(level) for name, level in levels.items()
        )
        misses = {name: level for name, level in levels.items() if name}
        keywords = [cls.max_error(levels[""]).keyword] if "" in levels else []
        keywords += [f"max_miss={_asked_misses(findings) | misses}"] if misses else []
        return replace(first, keyword=", ".join(keywords), further=tuple(further))

    @classmethod
    def guard(cls, method: str) -> "Change":
        return cls("--guard", method, f"guard={method!r}")

    @classmethod
    def classes(cls, names: list[str]) -> "Change":
        return cls("--classes", ",".join(names), f"classes={names!r}")

    @classmethod
    def setting(cls, key: str, value: float) -> "Change":
        return cls("--set", f"{key}={value:g}", f"settings={{{key!r}: {value:g}}}", value)

    def spelt_for(self, findings: Findings) -> str:
        """Write it as a flag if the run came from the command line, and otherwise as a Python argument."""
        words = (word for each in (self, *self.further) for word in (each.flag, each.value))
        return shlex.join(words) if findings.command else self.keyword


def _asked_misses(findings: Findings) -> dict[str, float]:
    return {each.subject: each.asked for each in findings.guard.promises if each.subject} if findings.guard else {}


def stored_settings(findings: Findings) -> dict[str, Any]:
    """Give the run's settings as nested dicts."""
    return json.loads(findings.settings or "{}")


def takes_images(findings: Findings) -> bool:
    """Whether the guard holds the model. The guard of `score` takes the model's saved outputs instead."""
    return stored_settings(findings).get("data", {}).get("test") is not None


def _takes_images_too(findings: Findings) -> bool:
    """Whether the guard takes saved outputs, and their images for a second opinion."""
    return not takes_images(findings) and findings.guard is not None and SecondOpinion.name in findings.guard.method


def predict_command(findings: Findings, folder: Path | None) -> str:
    """Give the command that applies the guard, or the Python call if the run was not saved."""
    if folder is None and _takes_images_too(findings):
        return "answers = results.guard(outputs, with_images=images)"
    if folder is None:
        return f"answers = results.guard({'images' if takes_images(findings) else 'outputs'})"
    place = f"./{folder}" if str(folder).startswith("-") else str(folder)
    words = ["surefoot", "predict", place, "IMAGES" if takes_images(findings) else "OUTPUTS"]
    if _takes_images_too(findings):
        words += ["--images", "FOLDER"]
    if findings.guard_needs_model:
        words += ["--model", stored_settings(findings).get("model", {}).get("name") or "FILE.py:FACTORY"]
    if findings.guard_plugins:
        words += ["--plugin", *findings.guard_plugins]
    words += ["--csv", "answers.csv"]
    if findings.estimate("dice").defined:  # the answers are masks
        words += ["--maps", "predicted-masks"]
    return shlex.join(words)


def repeat_command(findings: Findings, change: Change | None = None) -> str:
    """Give the run's own command with the change. For a run from Python, give only the argument to add."""
    command = _with_another_folder(findings.command) if findings.recalibration else findings.command
    if change is None:
        return command
    if not command:
        return change.keyword
    return shlex.join(reduce(_with_change, (change, *change.further), shlex.split(command)))


def _with_change(command: list[str], change: Change) -> list[str]:
    """Put the change into the words of a command, in place of any earlier value of that option or that key."""
    key = change.value.rpartition("=")[0]
    words, flag = [], ""
    for word in command:
        for part in word.split("=", 1) if word.startswith(f"{change.flag}=") else [word]:
            flag = part if part.startswith("--") else flag
            if part == flag or flag != change.flag or part.rpartition("=")[0] != key:
                words.append(part)
            elif not key:  # such an option has one value, and what follows may be a path
                flag = ""
    if change.flag not in words:
        words.append(change.flag)
    words.insert(words.index(change.flag) + 1, change.value)
    return words


def _with_another_folder(command: str) -> str:
    """`recalibrate` replaces no guard, so its command can be repeated only with a new --out."""
    words = [part for word in shlex.split(command) for part in word.split("=", word.startswith("--out="))]
    if "--out" not in words:
        return command and f"{command} --out NEW"
    place = words.index("--out") + 1
    return shlex.join([*words[:place], f"{words[place].rstrip('/')}-2", *words[place + 1 :]])
