"""What a guard does and what it promises, as plain data and in words."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Literal

from surefoot.core.errors import some

GUARD = "guard"  # the method name that its own metrics go by
# The guard's evaluation also has `answered:0.9` and `answered_error:0.9` for each of these least confidences.
OTHER_THRESHOLDS = (0, 0.5, 0.7, 0.8, 0.9, 0.95, 0.99)


@dataclass(frozen=True)
class PromiseCondition:
    """One condition of --promise-on, and what could be certified under it."""

    kind: Literal["unknown set", "shifted set", "shift", "slice"]
    name: str  # of the set, the shift or the column
    value: str = ""  # of the column
    strength: float = 0  # of the shift, or the share of unknown images
    bound: float | None = None  # as in `Promise`
    cost: float = 0  # the share of clean answers that it alone takes away, beyond what the promise costs anyway
    within_reach: bool = False  # more images might be enough to certify it


def _joined(words: Sequence[str], conjunction: str) -> str:
    return f"{', '.join(words[:-1])} {conjunction} {words[-1]}" if len(words) > 1 else words[0]


@dataclass(frozen=True)
class Promise:
    """One bound that the user asked for, and what could be certified of it."""

    subject: str  # the class of a --max-miss; empty for the error among accepted answers
    asked: float
    bound: float | None  # what was certified: the level asked for, a higher one, or nothing
    expected: bool  # it bounds an expectation, rather than holding with 95% confidence
    groups: int  # the ones that tested it
    needed: int | None  # held-out images in all for the level asked; None where more would not seem to help
    wrong_images: str = ""  # for an error among whole images, what the wrong ones do, as in `ImageRule.wrong`
    conditions: tuple[PromiseCondition, ...] = ()  # under which it was also asked for
    wording: str = ""  # what follows the share in its sentence, where the task has words of its own
    may_be_out_of_reach: bool = False  # the images are too few to show that even the `needed` ones would be enough
    level_to_ask: float = 0  # for an error that was not certified: a higher level that these images do certify

    @property
    def kept(self) -> bool:
        """Whether all that was asked for is certified."""
        return self.kept_on_clean and not self.unmet

    @property
    def kept_on_clean(self) -> bool:
        return self.bound is not None and self.bound <= self.asked

    @property
    def weaker_level(self) -> float | None:
        """A round level to ask for in place of one that was not certified, or None if there is no useful one."""
        if self.kept_on_clean or self.bound is None:
            return None
        level = self.level_to_ask or math.ceil(self.bound * 100) / 100
        return level if level < 0.5 else None

    @property
    def has_planned_threshold(self) -> bool:
        """Whether a test on a reserve failed, and so left the threshold that the unreserved images had chosen."""
        return self.bound is None if self.expected else not self.kept_on_clean

    @property
    def met(self) -> tuple[PromiseCondition, ...]:
        """The conditions under which the level that was asked for is certified."""
        return tuple(each for each in self.conditions if each.bound is not None and each.bound <= self.asked)

    @property
    def unmet(self) -> tuple[PromiseCondition, ...]:
        met = self.met
        return tuple(each for each in self.conditions if each not in met)

    def in_words(self, conditions: Sequence[PromiseCondition], joint: str = "and") -> str:
        """Some of its conditions as one phrase, such as "under noise 0.05 or 0.1 and on images like “night”"."""
        phrases = []
        for (kind, name), group in groupby(conditions, lambda each: (each.kind, each.name)):
            parts = list(group)
            if kind == "unknown set":
                phrases.append(f"with {parts[0].strength * 100:g}% unknown images like “{name}”")
            elif kind == "shifted set":
                phrases.append(f"on images like “{name}”")
            elif kind == "shift":
                phrases.append(f"under {name} {_joined([f'{each.strength:g}' for each in parts], 'or')}")
            elif len(parts) == sum((each.kind, each.name) == (kind, name) for each in self.conditions):
                phrases.append(f"in each of the {len(parts)} slices by {name}")
            else:
                values = [f"“{each.value}”" for each in parts]
                phrases.append(f"where {name} is {_joined(values, 'or') if len(values) <= 6 else some(values, 5)}")
        return _joined(phrases, joint)

    @property
    def metric(self) -> str:
        if self.subject:
            return f"missed:{self.subject}"
        return "image_error" if self.wrong_images else "answered_error"

    def at_most(self, level: float) -> str:
        """A bound in words. It is rounded up, so that the words never promise more than the number."""
        share = f"at most {level * 100:g}%" if level == self.asked else f"at most {math.ceil(level * 1000) / 10:g}%"
        if self.wording:
            return f"{share} {self.wording}"
        if self.wrong_images:
            return f"{share} of accepted images {self.wrong_images}"
        if not self.subject:
            return f"{share} of accepted answers are wrong"
        if self.expected:
            return f"{share} of “{self.subject}” is missed in an image"
        return f"{share} of “{self.subject}” is accepted under another label"

    def __str__(self) -> str:
        """The certified bound as a sentence, which is empty if there is none."""
        how = "On average" if self.expected else "With 95% confidence"
        also = f", also {self.in_words(self.met)}" if self.met else ""
        return "" if self.bound is None else f"{how}, {self.at_most(self.bound)}{also}."


@dataclass(frozen=True)
class ImageRule:
    """How a guard decides on a whole image that has many answers."""

    expected: str  # the name of what it decides by, such as "expected Dice"
    least: float  # the least of that which it accepts
    wrong: str  # what the wrong images do, such as "have a Dice under 0.7"
    stated: bool  # the user said when an image is right
    unfamiliar: float  # the share of familiar images that it refers as unfamiliar; 0 without such a test


@dataclass(frozen=True)
class GuardInfo:
    """How a run's guard was made and decides, for the report."""

    method: str
    description: str
    units: str
    promises: tuple[Promise, ...]  # all that were asked for, kept or not
    held_out: int  # images that it was fitted on
    reserved: int  # images that only tested it
    grouped: bool  # images come in groups
    dense: bool  # an image has many answers
    confidence: float  # the least that it accepts
    unfamiliar: float  # the share of familiar inputs that its gate refers; 0 without one
    sets: str  # "lac", "aps" or none
    coverage: float
    per_class: bool
    always_in_sets: int  # classes that too few images could rule out of any set
    by_score: bool = True  # a promise's threshold is on the method's score, rather than on the confidence
    named: str = ""  # the method that the user asked for, in place of the recommended one
    whole_images: ImageRule | None = None
    margins: tuple[float, ...] | None = None  # for boxes: each class's, as a share of a box's sides; empty for too few
    pooled_margins: tuple[int, ...] = ()  # the classes that were in too few images for a margin of their own
    tested_on_all: bool = False  # no image was reserved, since the promises rest on nothing that was fitted

    @property
    def images(self) -> int:
        return self.held_out + self.reserved

    @property
    def promise(self) -> str:
        """All that was certified, in words."""
        certified = " ".join(filter(None, map(str, self.promises)))
        return f"{certified} That holds on data like the calibration data." if certified else "No guarantee."
