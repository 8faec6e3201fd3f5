"""Registers a user's own metric for every task."""

import inspect
from collections.abc import Callable
from typing import Any, Literal, TypeVar

import surefoot.tasks.registry  # noqa: F401  (each task registers its own metrics, whose names are then taken)
from surefoot.core.errors import InputError
from surefoot.core.metric import MetricInfo
from surefoot.metrics.custom import PARAMETERS, UserMetric
from surefoot.metrics.registry import METRICS

Function = TypeVar("Function", bound=Callable[..., Any])


def register_metric(
    name: str, *, label: str | None = None, better: Literal["higher", "lower"] | None = None, interval: bool = True
) -> Callable[[Function], Function]:
    """Make a decorator that adds a function to the metrics of every later run and `Scorer`.

    The function's parameters name the tensors that it needs. A row is an image, a labelled pixel or a box.

    - `probs`, `logits`: (N, classes), after the method's calibration. Boxes and top-1 files have neither.
    - `labels`, `predicted`: (N,) true and predicted class numbers. Boxes have no `labels`.
    - `confidence`: (N,) the probability of the predicted class.
    - `correct`: (N,) booleans.

    If it returns a value for each row, it is called on each batch, and the metric is the mean. If it returns one
    number, it is called on the whole set, on the CPU; of masks it gets a uniform sample of at most 131,072 pixels.
    The first paragraph of its docstring explains the metric in the report.

    Args:
        name: Its name in metrics.csv, `results[...]`, `fail_if` and `Scorer`. It replaces an earlier one of yours.
        label: Its heading in the report. The default is the name.
        better: Whether "higher" or "lower" values are better, if either is.
        interval: Whether to give it a 95% interval. For a function of the whole set, that takes 100 more calls.

    Returns:
        A decorator that returns the function unchanged.

    Example:
        >>> import surefoot
        >>> @surefoot.register_metric("sure_mistakes", better="lower")
        ... def sure_mistakes(confidence, correct):
        ...     return (confidence > 0.9) & ~correct
        >>> scorer = surefoot.Scorer(metrics=["sure_mistakes"])
        >>> scorer.update(probs=[[0.95, 0.05], [0.6, 0.4]], labels=[1, 1])
        >>> scorer.compute()
        {'sure_mistakes': 0.5}
    """
    if not isinstance(name, str):
        raise InputError('Give your metric a name, as in @surefoot.register_metric("top2").')
    if better not in ("higher", "lower", None):
        raise InputError(f"better= is 'higher', 'lower' or None, not {better!r}.")

    def register(function: Function) -> Function:
        accumulator = UserMetric(name, function, _parameters(name, function), interval)
        docstring = inspect.getdoc(function) if inspect.isroutine(function) else None
        meaning = " ".join((docstring or "").partition("\n\n")[0].split())
        METRICS.register(name, MetricInfo(name, label or name, better or "", "decimal", meaning, "", accumulator))
        return function

    return register


def _parameters(name: str, function: Callable[..., Any]) -> tuple[str, ...]:
    """List the parameters to fill in. Any other must have a default."""
    if not callable(function):
        raise InputError(f"Your metric '{name}' should be a function, not {type(function).__name__}.")
    choices, wanted = ", ".join(PARAMETERS), []
    for parameter in inspect.signature(function).parameters.values():
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            continue
        if parameter.name in PARAMETERS and parameter.kind is not parameter.POSITIONAL_ONLY:
            wanted.append(parameter.name)
        elif parameter.default is parameter.empty:
            raise InputError(
                f"Your metric '{name}' has the parameter '{parameter.name}', which cannot be filled in. "
                f"It can take these by name: {choices}."
            )
    if not wanted:
        raise InputError(f"Your metric '{name}' asks for no input. Name its parameters from: {choices}.")
    return tuple(wanted)
