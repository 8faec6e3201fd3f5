"""Every head, by the name of its method."""

from collections.abc import Mapping
from typing import Any

from surefoot.predictors.heads.confidence import LearnedConfidence
from surefoot.predictors.heads.evidential import Evidential
from surefoot.predictors.heads.head import Head

HEADS: dict[str, type[Head]] = {head.name: head for head in (Evidential, LearnedConfidence)}


def head_from(description: Mapping[str, Any]) -> Head:
    """From `Head.description`, ready for its `load_state_dict`."""
    kind = HEADS[description["name"]]
    return kind(kind.Settings.parse(description["options"]), description["layer"], description["width"]).eval()
