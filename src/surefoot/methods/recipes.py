"""Every method, as a row of a table: which networks, how they are sampled, and which calibrator follows."""

from dataclasses import dataclass, replace
from typing import Literal

from surefoot.core.errors import unknown_name

# How a network got its weights: as usual; with dropout from the start; or as usual, then some epochs with dropout.
Lineage = Literal["plain", "dropout", "finetuned"]


@dataclass(frozen=True)
class Recipe:
    name: str
    description: str
    lineage: Lineage = "plain"
    ensemble: bool = False
    sampled: bool = False  # dropout stays on at test time
    calibrator: str = ""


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
    )
}


def parse_recipe(name: str, calibrators: tuple[str, ...]) -> Recipe:
    """`METHOD` or `METHOD+CALIBRATOR`."""
    base, plus, calibrator = (part.strip() for part in name.lower().partition("+"))
    if base in calibrators and not plus:
        base, plus, calibrator = "vanilla", "+", base
    if base not in RECIPES:
        raise unknown_name("method", base, RECIPES)
    recipe = RECIPES[base]
    if not plus:
        return recipe
    if calibrator not in calibrators:
        raise unknown_name("calibrator", calibrator, calibrators)
    description = f"{recipe.description}, then calibrated ({calibrator})"
    return replace(recipe, name=f"{base}+{calibrator}", description=description, calibrator=calibrator)
