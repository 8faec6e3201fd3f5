"""Fitted stages as tensors and JSON, and back."""

from collections.abc import Sequence

import torch
from torch import Tensor

from surefoot.core.pipeline import Stage
from surefoot.core.storage import Entry
from surefoot.posthoc.calibrators.catalogue import CALIBRATION_STAGES
from surefoot.posthoc.deciding.decider import DECIDERS
from surefoot.posthoc.scores.catalogue import SCORES

STAGES: dict[str, type[Stage]] = {**CALIBRATION_STAGES, **SCORES, **DECIDERS}


def stages_entry(stages: Sequence[Stage]) -> Entry:
    """A tensor that several stages share, such as a bank of features, is stored once."""
    distinct: dict[int, Tensor] = {id(tensor): tensor for stage in stages for tensor in stage.tensors.values()}
    keys = {identity: str(number) for number, identity in enumerate(distinct)}
    info = [
        {
            "name": stage.name,
            "tensors": {name: keys[id(tensor)] for name, tensor in stage.tensors.items()},
            "summary": stage.summary,
            "warning": stage.warning,
        }
        for stage in stages
    ]
    return Entry({keys[identity]: tensor for identity, tensor in distinct.items()}, info)


def stages_from(entry: Entry, device: torch.device | str = "cpu") -> list[Stage]:
    """Stages that shared a tensor share it on the device too."""
    tensors = {key: tensor.to(device) for key, tensor in entry.tensors.items()}
    return [
        STAGES[each["name"]](
            {name: tensors[key] for name, key in each["tensors"].items()}, each["summary"], each["warning"]
        )
        for each in entry.info
    ]
