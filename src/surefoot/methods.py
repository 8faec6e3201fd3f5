"""Every method as a specification: which networks, how they are sampled, and which estimators follow."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

from surefoot.calibration.registry import CALIBRATORS
from surefoot.core.errors import InputError, unknown_name
from surefoot.core.estimator import Estimator, Need
from surefoot.core.exhibits import Profile
from surefoot.core.task import Task
from surefoot.ood.registry import SCORES

# How a network got its weights: as usual; with dropout from the start; as usual, then some epochs with dropout; or
# with the head of that name.
Lineage = Literal["plain", "dropout", "finetuned", "evidential", "learned-confidence"]

BASELINE = "vanilla"  # the model as it is
GUARD_SCORE = "gate"  # what a guard tells unfamiliar inputs by, unless the user names a score


@dataclass(frozen=True)
class MethodSpec:
    """A method, written `BASE[+CALIBRATOR][+SCORE]`."""

    name: str
    description: str
    lineage: Lineage = "plain"
    ensemble: bool = False
    sampled: bool = False  # dropout stays on at test time
    calibrator: str = ""
    score: str = ""  # what orders the answers, in place of their confidence

    @classmethod
    def parse(cls, name: str) -> "MethodSpec":
        """The method of this name. Suffixes alone belong to the baseline."""
        known = (*CALIBRATORS, *SCORES)
        base, *suffixes = (part.strip() for part in name.lower().strip().removeprefix("+").split("+"))
        if base in known:
            base, suffixes = BASELINE, [base, *suffixes]
        if base not in METHODS:
            raise unknown_name("method", base, METHODS)
        for suffix in suffixes:
            if suffix not in known:
                raise unknown_name("calibrator or score", suffix, known)
        calibrator, score = ([suffix for suffix in suffixes if suffix in kind] for kind in (CALIBRATORS, SCORES))
        if len(calibrator) > 1 or len(score) > 1:
            raise InputError(f"The method {name} has two suffixes of one kind. Write METHOD+CALIBRATOR+SCORE.")
        return METHODS[base].with_stages("".join(calibrator), "".join(score))

    def with_stages(self, calibrator: str, score: str = "") -> "MethodSpec":
        """The same networks, with this calibrator and score in place of any that it had."""
        base = METHODS[self.base]
        steps = [base.description, calibrator and f"then calibrated ({calibrator})", score and f"ranked by {score}"]
        name = "+".join(filter(None, [base.name, calibrator, score]))
        description = ", ".join(filter(None, steps))
        return replace(base, name=name, description=description, calibrator=calibrator, score=score)

    @property
    def base(self) -> str:
        """The name of its row in `METHODS`."""
        return self.name.partition("+")[0]

    @property
    def has_stages(self) -> bool:
        return bool(self.calibrator or self.score)

    @property
    def estimators(self) -> list[Estimator]:
        """Its calibrator and then its score, not yet fitted."""
        named = (CALIBRATORS, self.calibrator), (SCORES, self.score)
        return [registry[name]() for registry, name in named if name]

    @property
    def needs(self) -> frozenset[Need]:
        """All that its estimators ask for."""
        return frozenset(need for estimator in self.estimators for need in estimator.needs)

    @property
    def ranks_by_log_odds(self) -> bool:
        """Whether a threshold on what orders its answers can be read as a probability."""
        return not self.score or SCORES[self.score]().is_log_odds


METHODS = {
    spec.name: spec
    for spec in (
        MethodSpec(BASELINE, "the network as it is"),
        MethodSpec("dropout-inference", "dropout inserted after training, and left on", sampled=True),
        MethodSpec("dropout-training", "trained with dropout, which is then off", "dropout"),
        MethodSpec("mc-dropout", "trained with dropout, which is left on", "dropout", sampled=True),
        MethodSpec("finetuned", "trained further with dropout, which is then off", "finetuned"),
        MethodSpec("finetuned-mcd", "trained further with dropout, which is left on", "finetuned", sampled=True),
        MethodSpec("ensemble", "the mean of several networks", ensemble=True),
        MethodSpec("dropout-ensemble", "the mean of several networks trained with dropout", "dropout", ensemble=True),
        MethodSpec("evidential", "trained to give evidence for each class", "evidential"),
        MethodSpec("learned-confidence", "trained with a confidence output of its own", "learned-confidence"),
    )
}


def default_calibrator(task: Task) -> str:
    """The one that a guard gets if its method has none."""
    return next(iter(task.profile.calibrators), "temperature")


def free_calibrators(profile: Profile) -> Sequence[str]:
    """Those that change no answer and are advised even where they cannot be told from none, the simplest first."""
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
