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
        refer: An image that goes to a person, who is taken to decide rightly. None if no image is referred as unsure.
    """

    miss: float
    alarm: float
    refer: float | None = None

    @property
    def break_even(self) -> float:
        """The probability of being positive at which "no" and "yes" cost the same."""
        return self.alarm / (self.alarm + self.miss)

    @property
    def referral_pays(self) -> bool:
        """Whether there is a probability at which a referral is cheaper than either answer."""
        return self.refer is not None and self.refer < self.miss * self.break_even

    def __str__(self) -> str:
        return ",".join(f"{name}={cost:g}" for name, cost in vars(self).items() if cost is not None)


@dataclass(frozen=True)
class Screening:
    """Which class is the positive one. All the others together are the negatives.

    Attributes:
        positive: That class's number.
        prevalence: Its share of the images in use. None stands for its share of the labelled images.
        costs: What the guard's thresholds should minimise, if anything.
    """

    positive: int
    prevalence: float | None = None
    costs: Costs | None = None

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
