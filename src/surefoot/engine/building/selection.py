"""Which methods a run compares."""

from collections.abc import Sequence

from surefoot.core.errors import InputError
from surefoot.engine.building.builder import MethodBuilder
from surefoot.engine.context import RunContext
from surefoot.methods.recipes import Recipe, parse_recipe
from surefoot.posthoc.calibrators.catalogue import CALIBRATORS
from surefoot.posthoc.scores.catalogue import SCORES

FEWEST_GROUPS = 5  # to calibrate on unasked
_FOR_UNKNOWNS = ("vanilla+energy", "vanilla+knn", "vanilla+gate")


def recipe_named(name: str) -> Recipe:
    return parse_recipe(name, CALIBRATORS, SCORES)


def select_recipes(
    context: RunContext, builder: MethodBuilder, groups: int, unknowns: bool
) -> tuple[list[Recipe], dict[str, str]]:
    """The recipes, the baseline first, and why others are left out. `groups` are those held out to fit on."""
    asked = context.settings.methods
    names = asked or [*_usual_methods(context, builder), *(_FOR_UNKNOWNS if unknowns else ())]
    recipes: list[Recipe] = []
    skipped: dict[str, str] = {}
    for recipe in sorted(dict.fromkeys(map(recipe_named, names)), key=lambda recipe: recipe.name != "vanilla"):
        reason = builder.why_unavailable(recipe)
        if recipe.has_stages and groups < (2 if asked else FEWEST_GROUPS):
            reason = reason or "there are too few images, or groups of them, to fit on some and judge on others"
        if reason:
            check_may_skip(context, recipe.name, reason)
            skipped[recipe.name] = reason
        else:
            recipes.append(recipe)
    return recipes, skipped


def check_may_skip(context: RunContext, name: str, reason: str) -> None:
    """A usual method that cannot be had is left out with the reason; one asked for by name is an error."""
    if context.settings.methods:
        raise InputError(f"The method {name} cannot be used: {reason.rstrip('.')}.")


def _usual_methods(context: RunContext, builder: MethodBuilder) -> Sequence[str]:
    """A task's own calibrators follow vanilla+temperature, and stand in for +auto and for later +temperature."""
    if not (own := context.task.profile.calibrators):
        return builder.usual_methods
    usual = [name for name in builder.usual_methods if name != "vanilla+auto"]
    return [*usual[:2], *own, *(name.replace("+temperature", f"+{own[0]}") for name in usual[2:])]
