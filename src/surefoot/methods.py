"""A method's name taken apart into its base method, calibrator and score; and which methods a run compares."""

from collections.abc import Sequence
from dataclasses import dataclass

from surefoot.calibration.registry import CALIBRATORS
from surefoot.core.errors import InputError, unknown_name
from surefoot.core.estimator import Estimator, Inapplicable, Need
from surefoot.core.exhibits import Profile
from surefoot.core.metric import Evaluation
from surefoot.core.task import Task
from surefoot.ood.registry import SCORES
from surefoot.predictors.method import BaseMethod
from surefoot.predictors.registry import METHODS as METHODS

BASELINE = "vanilla"  # the model as it is
GUARD_SCORE = "gate"  # the score by which a guard detects unfamiliar inputs, unless the user names another


@dataclass(frozen=True)
class MethodSpec:
    """A method, written `BASE[+CALIBRATOR][+SCORE]`.

    Example:
        >>> spec = MethodSpec.parse("ensemble+energy+temperature")
        >>> spec.name, spec.base, spec.calibrator, spec.score
        ('ensemble+temperature+energy', 'ensemble', 'temperature', 'energy')
    """

    name: str
    description: str
    calibrator: str = ""
    score: str = ""  # what orders the answers, in place of their confidence

    @classmethod
    def parse(cls, name: str) -> "MethodSpec":
        """Read a method's name. Suffixes may come in either order, and without a base they follow the baseline."""
        known = (*CALIBRATORS, *SCORES)
        base, *suffixes = (part.strip() for part in name.lower().strip().removeprefix("+").split("+"))
        if base in known:
            base, suffixes = BASELINE, [base, *suffixes]
        plain = cls(base, METHODS[base].description)
        for suffix in suffixes:
            if suffix not in known:
                raise unknown_name("calibrator or score", suffix, known)
        calibrator, score = ([suffix for suffix in suffixes if suffix in kind] for kind in (CALIBRATORS, SCORES))
        if len(calibrator) > 1 or len(score) > 1:
            raise InputError(f"The method {name} has two suffixes of one kind. Write METHOD+CALIBRATOR+SCORE.")
        return plain.with_stages("".join(calibrator), "".join(score))

    def with_stages(self, calibrator: str, score: str = "") -> "MethodSpec":
        """The same base method, with this calibrator and score in place of any that it had."""
        base = self.method
        steps = [base.description, calibrator and f"then calibrated ({calibrator})", score and f"ranked by {score}"]
        name = "+".join(filter(None, [base.name, calibrator, score]))
        description = ", ".join(filter(None, steps))
        return MethodSpec(name, description, calibrator, score)

    @property
    def base(self) -> str:
        """The name of its base method."""
        return self.name.partition("+")[0]

    @property
    def method(self) -> BaseMethod:
        """Its base method, which makes its predictors."""
        return METHODS[self.base]

    @property
    def sampled(self) -> bool:
        """Whether dropout stays on at test time."""
        return self.method.sampled

    @property
    def ensemble(self) -> bool:
        """Whether it averages several passes without dropout, by several networks or on several views."""
        return self.method.ensemble

    @property
    def has_stages(self) -> bool:
        """Whether it has a calibrator or a score."""
        return bool(self.calibrator or self.score)

    @property
    def estimators(self) -> list[Estimator]:
        """Its calibrator and then its score, not yet fitted."""
        named = (CALIBRATORS, self.calibrator), (SCORES, self.score)
        return [registry[name]() for registry, name in named if name]

    @property
    def needs(self) -> frozenset[Need]:
        """Everything that its calibrator and score ask for."""
        return frozenset(need for estimator in self.estimators for need in estimator.needs)

    def why_unsuited(self, task: Task) -> str:
        """Why its calibrator or score cannot serve this task, as the end of a sentence. Empty if they can."""
        try:
            list(map(task.adapted, self.estimators))
        except Inapplicable as reason:
            return str(reason)
        return ""

    @property
    def ranks_by_log_odds(self) -> bool:
        """Whether a threshold on what orders its answers can be read as a probability."""
        return not self.score or SCORES[self.score]().is_log_odds


def method_warnings(spec: MethodSpec, clean: Evaluation) -> Sequence[str]:
    """What a base method has to say about how it ranked the clean test images. A score replaces that ranking."""
    return () if spec.score else spec.method.warnings(spec.name, clean)


def default_calibrator(task: Task) -> str:
    """The calibrator that a guard gets if its method has none."""
    return next(iter(task.profile.calibrators), "temperature")


def free_calibrators(profile: Profile) -> Sequence[str]:
    """The calibrators that change no answer, simplest first. They are advised even without a measurable gain."""
    return (*profile.calibrators, "temperature", "shift-aware")


def default_methods(task: Task, *, has_model: bool, members: int, has_training: bool, has_unknowns: bool) -> list[str]:
    """The methods that a run compares unless it is given a list.

    Args:
        task: The run's task. One with calibrators of its own gets those in place of `+auto`.
        has_model: False for saved outputs.
        members: How many networks, or files of outputs, there are for an ensemble.
        has_training: Whether there are training images.
        has_unknowns: Whether there is an out-of-distribution set.
    """
    calibrators = ["temperature", *(task.profile.calibrators or ["auto"] * has_model)]
    calibrators += ["shift-aware"] * (has_model and task.classifies_images)
    names = [BASELINE, *(f"{BASELINE}+{each}" for each in calibrators)]
    names += ["dropout-inference", "mc-dropout"] * has_model
    names += ["ensemble"] * (has_model or members > 1)  # with one network, the plan says what it would take
    names += [f"ensemble+{default_calibrator(task)}"] * (members > 1)
    names += ["finetuned", "finetuned-mcd"] * has_training
    return names + [f"{BASELINE}+{score}" for score in ("energy", "knn", GUARD_SCORE)] * has_unknowns
