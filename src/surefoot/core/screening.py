"""The terms of a screening task: the class that is looked for, how common it is in use, and what each outcome costs.

`surefoot --help` reads this module, so it must be importable without torch.
"""

from dataclasses import dataclass
from numbers import Integral, Real

from surefoot.core.errors import InputError


@dataclass(frozen=True)
class Costs:
    """What the outcomes of one image cost, in any one unit. A right answer costs nothing.

    Attributes:
        miss: A positive that is answered "no".
        alarm: A negative that is answered "yes".
        refer: An image that goes to a person, who is taken to decide rightly.
    """

    miss: float
    alarm: float
    refer: float

    @property
    def break_even(self) -> float:
        """The probability of being positive at which "no" and "yes" cost the same."""
        return self.alarm / (self.alarm + self.miss)

    @property
    def thresholds(self) -> tuple[float, float]:
        """The probabilities up to which "no" is cheapest, and from which "yes" is. Between them a referral is."""
        return min(self.refer / self.miss, self.break_even), max(1 - self.refer / self.alarm, self.break_even)

    def without_a_model(self, prevalence: float) -> float:
        """The mean cost of treating all images alike, in the cheapest way."""
        return min(self.miss * prevalence, self.alarm * (1 - prevalence), self.refer)


@dataclass(frozen=True)
class Screening:
    """Which class is the positive one. All the others together are the negatives.

    Attributes:
        positive: That class's number.
        prevalence: Its share of the images in use. None stands for its share of the labelled images.
        costs: What the guard's thresholds should minimise, if anything.
        only_limits_misses: Whether the guard's one promise is a limit on missing the positive class.
    """

    positive: int
    prevalence: float | None = None
    costs: Costs | None = None
    only_limits_misses: bool = False

    @property
    def adapts_guard(self) -> bool:
        """Whether the guard differs from an ordinary classifier's."""
        return self.prevalence is not None or self.costs is not None


def screening_for(
    classes: int, positive: int | None, prevalence: float | None, is_needed: bool = False
) -> Screening | None:
    """Check the arguments with which arrays are measured. Of two classes, the second is positive by default.

    The result is None where more classes have no positive one, unless that `is_needed`.
    """
    if prevalence is not None and not (isinstance(prevalence, Real) and 0 < prevalence < 1):
        raise InputError(f"The prevalence should lie between 0 and 1, such as 0.01, not {prevalence!r}.")
    if positive is None and classes > 2:
        if is_needed or prevalence is not None:
            raise InputError(f"There are {classes} classes. Give the number of the positive one, as in positive=1.")
        return None
    if positive is not None and not (isinstance(positive, Integral) and 0 <= positive < classes):
        raise InputError(f"positive should be a class number from 0 to {classes - 1}, not {positive!r}.")
    return Screening(1 if positive is None else int(positive), prevalence)
