"""Which methods a run compares."""

from collections.abc import Sequence

from surefoot.core.errors import InputError
from surefoot.data.loader import Loader
from surefoot.engine.building.builder import MethodBuilder
from surefoot.engine.building.timing import seconds_to_embed
from surefoot.engine.context import RunContext
from surefoot.engine.settings import Settings
from surefoot.methods import BASELINE, MethodSpec, default_methods
from surefoot.models.encoders import check_embeddable, is_embeddable

FEWEST_GROUPS = 5  # of held-out images, for a calibrator that the user did not name


def select_methods(
    context: RunContext, builder: MethodBuilder, groups: int, unknowns: bool
) -> tuple[list[MethodSpec], dict[str, str]]:
    """The methods to compare, with the baseline first; and, by name, the reason why each other one is left out.

    Args:
        context: The run, whose settings may name the methods.
        builder: Knows which methods the model or the saved outputs allow.
        groups: How many independent groups of images are held out to fit on.
        unknowns: Whether there is an out-of-distribution set.
    """
    asked = context.settings.methods
    names = asked or default_methods(
        context.task,
        has_model=builder.has_model,
        members=builder.members,
        has_training=builder.has_training,
        has_unknowns=unknowns,
    )
    if score := second_opinion(context):
        # It is added to each base method that was named. Of the usual ones, it is added to those that run as they are.
        bases = (each for each in map(MethodSpec.parse, names) if asked or each.name == BASELINE or each.ensemble)
        names = [*names, *(each.with_stages("", score).name for each in bases if not builder.why_unavailable(each))]
    specs: list[MethodSpec] = []
    skipped: dict[str, str] = {}
    for spec in sorted(dict.fromkeys(map(MethodSpec.parse, names)), key=lambda spec: spec.name != BASELINE):
        reason = builder.why_unavailable(spec) or spec.why_unsuited(context.task)
        if spec.has_stages and groups < (2 if asked else FEWEST_GROUPS):
            reason = reason or "there are too few images, or groups of them, to fit on some and judge on others"
        if reason:
            check_may_skip(context, spec.name, reason)
            skipped[spec.name] = reason
        else:
            specs.append(spec)
    return specs, skipped


def second_opinion(context: RunContext) -> str:
    """The name of the score that `--second-opinion` adds, or "" if the run does not ask for one."""
    if context.settings.second_opinion and not context.task.second_opinion:
        raise InputError(f"There is no second opinion for {context.task.profile.task}. Leave --second-opinion out.")
    return context.task.second_opinion if context.settings.second_opinion else ""


def offers_second_opinion(context: RunContext, test: Loader) -> bool:
    """Whether a run without a second opinion could be repeated with one."""
    if wants_embedding(context.settings) or not context.task.second_opinion:
        return False
    if test.images.images is None:
        return context.task.one_row_per_image
    return is_embeddable(test.shape) and not test.preprocess.any_range


def wants_embedding(settings: Settings) -> bool:
    """Whether the settings ask for a second opinion, by that option or by the name of a method."""
    names = filter(None, [*(settings.methods or ()), settings.guard.method])
    return bool(settings.second_opinion) or any("embedding" in MethodSpec.parse(name).needs for name in names)


def check_embedding(context: RunContext, specs: Sequence[MethodSpec], held_out: Loader) -> None:
    """If any of these methods needs the images' embeddings, make sure before any long work that they can be had."""
    if not (needing := [spec for spec in specs if "embedding" in spec.needs]):
        return
    if needing[0].score != context.task.second_opinion:
        raise InputError(f"The method {needing[0].name} cannot be used for {context.task.profile.task}.")
    check_embeddable(held_out.shape)
    if held_out.preprocess.any_range:
        raise InputError("A general image encoder takes pixels between black and white, but these files hold floats.")
    seconds_to_embed(context)  # This opens the encoder, and runs it.


def check_may_learn(context: RunContext, has_unknowns: bool) -> None:
    """Refuse --learn-unknowns where nothing would learn, or where there is nothing to learn from."""
    if not (wants_embedding(context.settings) and has_unknowns and context.task.classifies_images):
        raise InputError("--learn-unknowns is for a classifier, and needs --second-opinion and --ood.")


def check_may_skip(context: RunContext, name: str, reason: str) -> None:
    """Raise an InputError if the user named the methods. Only a default method may be left out with a reason."""
    if context.settings.methods:
        raise InputError(f"The method {name} cannot be used: {reason.rstrip('.')}.")
