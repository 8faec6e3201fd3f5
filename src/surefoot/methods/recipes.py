"""Every method, as a row of a table: which networks, how they are sampled, and which stages follow."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Literal

from surefoot.core.errors import InputError, unknown_name

# How a network got its weights: as usual; with dropout from the start; as usual, then some epochs with dropout; or
# with the head of that name.
Lineage = Literal["plain", "dropout", "finetuned", "evidential", "learned-confidence"]


@dataclass(frozen=True)
class Recipe:
    name: str
    description: str
    lineage: Lineage = "plain"
    ensemble: bool = False
    sampled: bool = False  # dropout stays on at test time
    calibrator: str = ""
    score: str = ""  # what orders the answers, in place of their confidence

    @property
    def has_stages(self) -> bool:
        return bool(self.calibrator or self.score)

    @property
    def base(self) -> str:
        """The name of its row in `RECIPES`."""
        return self.name.partition("+")[0]


RECIPES = {
    recipe.name: recipe
    for recipe in (
        Recipe("vanilla", "the network as it is"),
        Recipe("dropout-inference", "dropout inserted after training, and left on", sampled=True),
        Recipe("dropout-training", "trained with dropout, which is then off", "dropout"),
        Recipe("mc-dropout", "trained with dropout, which is left on", "dropout", sampled=True),
        Recipe("finetuned", "trained further with dropout, which is then off", "finetuned"),
        Recipe("finetuned-mcd", "trained further with dropout, which is left on", "finetuned", sampled=True),
        Recipe("ensemble", "the mean of several networks", ensemble=True),
        Recipe("dropout-ensemble", "the mean of several networks trained with dropout", "dropout", ensemble=True),
        Recipe("evidential", "trained to give evidence for each class", "evidential"),
        Recipe("learned-confidence", "trained with a confidence output of its own", "learned-confidence"),
    )
}


def parse_recipe(name: str, calibrators: Collection[str], scores: Collection[str] = ()) -> Recipe:
    """`METHOD[+CALIBRATOR][+SCORE]`. Suffixes alone are vanilla's."""
    base, *suffixes = (part.strip() for part in name.lower().strip().removeprefix("+").split("+"))
    if base in (*calibrators, *scores):
        base, suffixes = "vanilla", [base, *suffixes]
    if base not in RECIPES:
        raise unknown_name("method", base, RECIPES)
    for suffix in suffixes:
        if suffix not in (*calibrators, *scores):
            raise unknown_name("calibrator or score", suffix, (*calibrators, *scores))
    calibrator, score = ([suffix for suffix in suffixes if suffix in kind] for kind in (calibrators, scores))
    if len(calibrator) > 1 or len(score) > 1:
        raise InputError(f"The method {name} has two suffixes of one kind. Write METHOD+CALIBRATOR+SCORE.")
    return with_stages(RECIPES[base], "".join(calibrator), "".join(score))


def with_stages(recipe: Recipe, calibrator: str, score: str) -> Recipe:
    """The recipe's networks, with these stages in place of any that it had."""
    base = RECIPES[recipe.base]
    steps = [base.description, calibrator and f"then calibrated ({calibrator})", score and f"ranked by {score}"]
    name = "+".join(filter(None, [base.name, calibrator, score]))
    description = ", ".join(filter(None, steps))
    return replace(base, name=name, description=description, calibrator=calibrator, score=score)
