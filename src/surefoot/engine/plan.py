"""Which methods a run compares."""

from surefoot.core.errors import InputError
from surefoot.engine.building.builder import MethodBuilder
from surefoot.engine.context import RunContext
from surefoot.methods import BASELINE, MethodSpec, default_methods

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
    specs: list[MethodSpec] = []
    skipped: dict[str, str] = {}
    for spec in sorted(dict.fromkeys(map(MethodSpec.parse, names)), key=lambda spec: spec.name != BASELINE):
        reason = builder.why_unavailable(spec)
        if spec.has_stages and groups < (2 if asked else FEWEST_GROUPS):
            reason = reason or "there are too few images, or groups of them, to fit on some and judge on others"
        if reason:
            check_may_skip(context, spec.name, reason)
            skipped[spec.name] = reason
        else:
            specs.append(spec)
    return specs, skipped


def check_may_skip(context: RunContext, name: str, reason: str) -> None:
    """Raise an InputError if the user named the methods. Only a default method may be left out with a reason."""
    if context.settings.methods:
        raise InputError(f"The method {name} cannot be used: {reason.rstrip('.')}.")
