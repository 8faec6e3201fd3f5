"""What a guard does and what it promises, as plain data and in words."""

import math
from dataclasses import dataclass

GUARD = "guard"  # the method name that its own metrics go by
# The guard's evaluation also has `answered:0.9` and `answered_error:0.9` for each of these least confidences.
OTHER_THRESHOLDS = (0, 0.5, 0.7, 0.8, 0.9, 0.95, 0.99)


@dataclass(frozen=True)
class Promise:
    """One bound that the user asked for, and what could be certified of it."""

    subject: str  # the class of a --max-miss; empty for the error among accepted answers
    asked: float
    bound: float | None  # what was certified: the level asked for, a higher one, or nothing
    expected: bool  # it bounds an expectation, rather than holding with 95% confidence
    groups: int  # the reserved ones that bear on it
    needed: int | None  # held-out images in all for the level asked; None where more would not seem to help
    wrong_images: str = ""  # for an error among whole images, what the wrong ones do, as in `ImageRule.wrong`

    @property
    def kept(self) -> bool:
        return self.bound is not None and self.bound <= self.asked

    @property
    def metric(self) -> str:
        if self.subject:
            return f"missed:{self.subject}"
        return "image_error" if self.wrong_images else "answered_error"

    def at_most(self, level: float) -> str:
        """A bound in words. It is rounded up, so that the words never promise more than the number."""
        share = f"at most {level * 100:g}%" if level == self.asked else f"at most {math.ceil(level * 1000) / 10:g}%"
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
        return "" if self.bound is None else f"{how}, {self.at_most(self.bound)}."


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

    @property
    def images(self) -> int:
        return self.held_out + self.reserved

    @property
    def promise(self) -> str:
        """All that was certified, in words."""
        certified = " ".join(filter(None, map(str, self.promises)))
        return f"{certified} That holds on data like the calibration data." if certified else "No guarantee."
