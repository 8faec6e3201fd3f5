"""Fitted estimators as tensors and JSON, and back. A guard's folder and a run's cache both hold them so."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from surefoot.calibration.boxes import BoxCalibrator
from surefoot.calibration.registry import CALIBRATORS
from surefoot.core.estimator import Estimator
from surefoot.core.storage import Entry
from surefoot.ood.registry import SCORES
from surefoot.tasks.deciders import DECIDERS

_RENAMED = {"suspicion": "class_score", "watched": "constrained"}  # tensors of a decider in guard format 1


def is_known(name: str) -> bool:
    """Whether a stage of this name can be rebuilt."""
    return name.removeprefix(BoxCalibrator.PREFIX) in {*CALIBRATORS, *SCORES, *DECIDERS}


def stages_entry(stages: Sequence[Estimator]) -> Entry:
    """A tensor that several stages share, such as a bank of features, is stored once."""
    distinct: dict[int, Tensor] = {id(tensor): tensor for stage in stages for tensor in stage.tensors.values()}
    keys = {identity: str(number) for number, identity in enumerate(distinct)}
    info = [
        {
            "name": stage.name,
            "params": stage.params,
            "tensors": {name: keys[id(tensor)] for name, tensor in stage.tensors.items()},
            "summary": stage.summary,
            "warning": stage.warning,
        }
        for stage in stages
    ]
    return Entry({keys[identity]: tensor for identity, tensor in distinct.items()}, info)


def stages_from(entry: Entry, device: torch.device | str = "cpu") -> list[Estimator]:
    """Stages that shared a tensor share it on the device too."""
    tensors = {key: tensor.to(device) for key, tensor in entry.tensors.items()}
    return [
        _unfitted(each["name"], each.get("params", {})).with_state(
            {_RENAMED.get(name, name): tensors[key] for name, key in each["tensors"].items()},
            each["summary"],
            each["warning"],
        )
        for each in entry.info
    ]


def _unfitted(name: str, params: Mapping[str, Any]) -> Estimator:
    if name.startswith(BoxCalibrator.PREFIX):
        return BoxCalibrator(_unfitted(name.removeprefix(BoxCalibrator.PREFIX), params))
    return {**CALIBRATORS, **SCORES, **DECIDERS}[name](**params)
