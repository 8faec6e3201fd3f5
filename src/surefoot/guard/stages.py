"""Converts fitted estimators to tensors and JSON, and back. Guards and the cache both store them in this form."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from surefoot.calibration.prevalence import PositiveCalibrator
from surefoot.calibration.registry import CALIBRATORS
from surefoot.core.errors import InputError
from surefoot.core.estimator import Estimator
from surefoot.core.storage import Entry
from surefoot.ood.patches import PatchNovelty
from surefoot.ood.registry import SCORES
from surefoot.tasks.deciders import DECIDERS
from surefoot.tasks.registry import TASK_STAGES, WRAPPERS
from surefoot.tasks.screening_decider import ScreeningDecider

# The stages that are no suffix of a method, and so are found only in guards.
_OF_GUARDS: dict[str, type[Estimator]] = {
    **DECIDERS,
    PatchNovelty.name: PatchNovelty,
    PositiveCalibrator.name: PositiveCalibrator,
    ScreeningDecider.name: ScreeningDecider,
    **{kind.name: kind for kind in TASK_STAGES},
}
_RENAMED = {"suspicion": "class_score", "watched": "constrained"}  # guard format 1 used these names for tensors


def is_known(name: str) -> bool:
    """Say whether a stage of this name can be rebuilt."""
    return _unwrapped(name) in {*CALIBRATORS, *SCORES, *_OF_GUARDS}


def stages_entry(stages: Sequence[Estimator]) -> Entry:
    """Convert stages for storing. A tensor that several share, such as a bank of features, is stored once."""
    distinct: dict[int, Tensor] = {id(tensor): tensor for stage in stages for tensor in stage.tensors.values()}
    keys = {identity: str(number) for number, identity in enumerate(distinct)}
    info = [
        {
            "name": stage.name,
            "params": stage.get_params(),
            "tensors": {name: keys[id(tensor)] for name, tensor in stage.tensors.items()},
            "summary": stage.summary,
            "warning": stage.warning,
            **({"plugin": stage.plugin_kind} if stage.plugin_kind else {}),
        }
        for stage in stages
    ]
    return Entry({keys[identity]: tensor for identity, tensor in distinct.items()}, info)


def stages_from(entry: Entry, device: torch.device | str = "cpu") -> list[Estimator]:
    """Rebuild stored stages on a device. Those that shared a tensor still share it."""
    tensors = {key: tensor.to(device) for key, tensor in entry.tensors.items()}
    return [
        _unfitted(each["name"], each.get("params", {})).with_state(
            {_RENAMED.get(name, name): tensors[key] for name, key in each["tensors"].items()},
            each["summary"],
            each["warning"],
        )
        for each in entry.info
    ]


def guard_stages(entry: Entry, device: torch.device, guard: str, written_by: str) -> list[Estimator]:
    """Rebuild a guard's stages, after checking that each is known, and that each plug-in still gives the same results.

    Args:
        entry: The stored stages.
        device: Where their tensors go.
        guard: What messages call the guard.
        written_by: The version of surefoot that stored it.
    """
    for each in entry.info:
        name, kind = _unwrapped(each["name"]), each.get("plugin")
        if kind and not (is_known(name) and _unfitted(name, {}).plugin_kind == kind):
            raise InputError(
                f"{guard} needs the plug-in {kind} '{name}', and a guard holds no code. Give the file that registers "
                "it, as --plugin FILE.py or plugins=[FILE], or register it before loading the guard."
            )
        if not is_known(name):
            raise InputError(f"{guard} uses '{each['name']}', from surefoot {written_by}. Upgrade to open it.")
    stages = stages_from(entry, device)
    for stage in stages:
        stage.check_unchanged()
    return stages


def _unwrapped(name: str) -> str:
    """Return the name of the stage inside a wrapper, or the name itself."""
    return next((name.removeprefix(each.PREFIX) for each in WRAPPERS if name.startswith(each.PREFIX)), name)


def _unfitted(name: str, params: Mapping[str, Any]) -> Estimator:
    for wrapper in WRAPPERS:
        if name.startswith(wrapper.PREFIX):
            return wrapper(_unfitted(name.removeprefix(wrapper.PREFIX), params))
    kinds: dict[str, Callable[..., Estimator]] = {**CALIBRATORS, **SCORES, **_OF_GUARDS}
    return kinds[name](**params)
