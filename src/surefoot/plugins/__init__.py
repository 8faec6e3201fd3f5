"""Plug-ins: the user's own scores and calibrators, and loading the files that register plug-ins of any kind."""

import os
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from surefoot.calibration.registry import CALIBRATORS
from surefoot.core.errors import InputError, reading
from surefoot.core.registry import Registry
from surefoot.core.storage import AnyPath
from surefoot.core.user_code import import_file
from surefoot.ood.registry import SCORES
from surefoot.plugins.stages import Plugin, PluginCalibrator, PluginScore
from surefoot.predictors.registry import METHODS

__all__ = ["load_plugins", "register_calibrator", "register_score"]

Code = TypeVar("Code")

_DECIDER = "decide"  # the stored name of a guard's last stage


def register_score(name: str) -> Callable[[Code], Code]:
    """Return a decorator that makes a function or class a score, so that `METHOD+name` can be compared and deployed.

    A function returns an (N,) score that is higher for surer answers. Its parameters name the tensors that it needs,
    with a row for each image, pixel or box:

    - `probs`: (N, classes) probabilities of the method, calibrated if it has a calibrator.
    - `logits`: (N, classes) raw logits.
    - `features`: (N, width) inputs of a classifier's last layer.
    - `members`: (N, members, classes) raw logits of every network and pass.

    A class has a method `score_samples` with such parameters, and may have `fit`, which can also take `labels`. What
    `fit` finds must be kept in attributes whose names end in an underscore. A subclass of `ood.Score`, or an instance
    such as `ood.KNN(k=10)`, can be registered too.

    Args:
        name: The suffix in method names. It takes small letters, digits, - and _.

    Example:
        >>> from surefoot.plugins import register_score
        >>> @register_score("margin")
        ... def margin(probs):
        ...     top = probs.topk(2, dim=1).values
        ...     return top[:, 0] - top[:, 1]
    """
    return _decorator(name, PluginScore, SCORES, CALIBRATORS)


def register_calibrator(name: str) -> Callable[[Code], Code]:
    """Return a decorator that makes a class a calibrator, so that `METHOD+name` can be compared and deployed.

    The class has `fit(logits, labels)` and `predict_proba(logits)`, on (N, classes) and (N,) tensors. What `fit`
    finds must be tensors, arrays or numbers, in attributes whose names end in an underscore. A subclass of
    `calibration.Calibrator` can be registered too, and so can an instance, to give the constructor arguments.

    Args:
        name: The suffix in method names. It takes small letters, digits, - and _.

    Example:
        >>> from surefoot.plugins import register_calibrator
        >>> @register_calibrator("prior")
        ... class Prior:
        ...     def fit(self, logits, labels):
        ...         counts = labels.bincount(minlength=logits.shape[1]) + 1
        ...         self.bias_ = (counts / (logits.softmax(1).sum(0) + 1)).log()
        ...         return self
        ...
        ...     def predict_proba(self, logits):
        ...         return (logits + self.bias_).softmax(1)
    """
    return _decorator(name, PluginCalibrator, CALIBRATORS, SCORES)


def _decorator(name: str, kind: type[Plugin], registry: Registry[Any], other: Registry[Any]) -> Callable[[Code], Code]:
    if not isinstance(name, str):
        raise InputError(f'Give the {registry.kind} a name, as in @register_{registry.kind}("mine").')
    if name in (*other, *METHODS, _DECIDER):
        holder = other.kind if name in other else "method"
        raise InputError(f"There is already a {holder} called '{name}'. Give your {registry.kind} another name.")

    def register(code: Code) -> Code:
        kind(name, code)  # so that code of the wrong form is refused at once
        registry.register(name, partial(kind, name, code))
        return code

    return register


def load_plugins(files: AnyPath | Iterable[AnyPath] | None) -> None:
    """Run Python files, so that the scores, calibrators, metrics and shifts which they register can be named.

    `--plugin FILE.py` and `plugins=` call this. Each file is run every time, so its entries replace any others of the
    same names that were registered before.

    Args:
        files: One file, several, or None.

    Example:
        >>> import pathlib, tempfile, surefoot
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     file = pathlib.Path(folder, "mine.py")
        ...     _ = file.write_text("print('A real plug-in would call surefoot.register_score here.')")
        ...     surefoot.load_plugins(file)
        A real plug-in would call surefoot.register_score here.
    """
    for file in [files] if isinstance(files, str | os.PathLike) else files or ():
        if not isinstance(file, str | os.PathLike):
            raise InputError(f"plugins= takes Python files, not {file!r}. What you registered here needs no plugins=.")
        path = Path(file).expanduser()
        if path.suffix != ".py" or not path.is_file():
            fault = "is not a Python file" if path.exists() else "does not exist"
            raise InputError(f"The plug-in {file} {fault}. Give a FILE.py that registers something with surefoot.")
        with reading(path):
            import_file(path.resolve(), run_again=True)
