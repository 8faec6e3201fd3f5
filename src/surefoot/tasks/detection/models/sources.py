from typing import Any  # MOVED: delete this file with its last importer

from surefoot.models.loaded import LoadedModel
from surefoot.models.options import ModelOptions
from surefoot.models.registry import load_detector


def open_detector_source(name: str, options: ModelOptions, model: Any = None) -> LoadedModel:
    return load_detector(options, model)
