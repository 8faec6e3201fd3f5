"""What every job of one run shares."""

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TypeVar

import torch

from surefoot.core.devices import batch_scale
from surefoot.core.digest import digest
from surefoot.core.errors import InputError
from surefoot.core.images import ImageSet, Lazy, Preprocess
from surefoot.core.predictions import FeatureSet
from surefoot.core.task import Task
from surefoot.core.version import __version__
from surefoot.data.loader import Loader
from surefoot.data.spool import Spool
from surefoot.engine.cache import Cache
from surefoot.engine.jobs import Runner
from surefoot.engine.progress import Progress
from surefoot.engine.settings import Settings
from surefoot.engine.store import PredictionStore
from surefoot.models.encoders import DEFAULT_ENCODER, TaskEmbedder, open_encoder

Result = TypeVar("Result")


@dataclass
class RunContext:
    """The task, settings and device of a run, and the places where it keeps results."""

    task: Task
    settings: Settings
    device: torch.device
    cache: Cache = field(default_factory=lambda: Cache(None))
    progress: Progress = field(default_factory=Progress)
    runner: Runner = field(default_factory=Runner)

    def __post_init__(self) -> None:
        self.spool = Spool(self.cache.folder)
        self.store = PredictionStore(self.task, self.spool)
        self.training_features: dict[str, FeatureSet] = {}  # by the key of the network
        self.timings: dict[str, float] = {}
        self._most_images, self._largest_batch = sys.maxsize, 1

    @cached_property
    def key(self) -> str:
        """A part of every result's cache key. Trained weights leave it out, so they stay valid after an upgrade."""
        return digest(__version__, type(self.task).__name__, self.task, self.settings.tf32)

    @cached_property
    def embedder(self) -> TaskEmbedder:
        """The run's frozen general encoder, which is opened when it is first asked for."""
        encoder = open_encoder(self.settings.second_opinion or DEFAULT_ENCODER, self.settings.encoder)
        return TaskEmbedder(encoder, self.task)

    def loader(self, images: ImageSet, preprocess: Preprocess) -> Loader:
        """Return a loader that batches these images for this run's device."""
        if any(isinstance(column, Lazy) for column in images.outputs):
            images = replace(images, outputs=tuple(map(self.spool.keeping, images.outputs)))
        return Loader(images, preprocess, self.settings.seed, self.device, self.batch_size, self.spool)

    def batch_size(self, image_shape: Sequence[int]) -> int:
        """Return how many images of this shape go into a batch."""
        size = min(
            self.task.batch_size(image_shape) * (batch_scale(self.device) if image_shape else 1), self._most_images
        )
        self._largest_batch = max(self._largest_batch, size)
        return size

    def within_memory(self, work: Callable[[], Result]) -> Result:
        """Run the work. Whenever the device runs out of memory, start it again with batches of half the size."""
        while True:
            try:
                return work()
            except torch.OutOfMemoryError:
                if self._largest_batch == 1:
                    raise InputError(
                        f"{self.device} runs out of memory, even on one image at a time. "
                        "Lower --size, ask for fewer --methods, or give --device cpu."
                    ) from None
            self._most_images = self._largest_batch = self._largest_batch // 2
