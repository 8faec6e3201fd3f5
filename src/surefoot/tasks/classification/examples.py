"""A random few of a classifier's images, on which the model is tried out as it is opened."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import groupby

import torch
from torch import Tensor

from surefoot.core.errors import InputError
from surefoot.core.images import ImageSet, Lazy, Preprocess
from surefoot.data.classes import align
from surefoot.data.decode import as_floats, prepare
from surefoot.data.formats.dataset import is_dataset, prepared_like
from surefoot.data.splits import shuffled_ranks
from surefoot.models.names import with_aliases
from surefoot.models.preprocess import normaliser

_IMAGES, _BATCH = 96, 8
_MOST_VALUES, _BATCH_VALUES = 1 << 26, 1 << 22  # large images are taken in smaller numbers


class SampledImages:
    """Prepared for the network, short of normalising them, in batches of one size."""

    def __init__(self, data: ImageSet, preprocess: Preprocess) -> None:
        if data.preprocess is not None and is_dataset(data):
            data = prepared_like(data, data, preprocess)
        self._data = data.select(_every_class_in_turn(data)[:_IMAGES].tolist())
        assert self._data.images is not None
        pixels: list[Tensor] = []
        while len(pixels) < len(self._data) and sum(each.numel() for each in pixels) < _MOST_VALUES:
            pixels.append(prepare(self._data.images[len(pixels)], preprocess).cpu())
        runs = (torch.stack(list(run)) for _, run in groupby(pixels, key=lambda image: (image.shape, image.dtype)))
        self._batches = [part for run in runs for part in run.split(min(_BATCH, 1 + _BATCH_VALUES // run[0].numel()))]

    def inputs(self, preprocess: Preprocess) -> Lazy:
        """The batches as the bare network takes them, under this preprocessing's normalisation."""
        normalise = normaliser(preprocess)
        return Lazy(lambda batch: normalise(as_floats(batch)), self._batches)

    def labels(self, class_names: Callable[[int], tuple[str, ...]], classes: int) -> Sequence[Tensor] | None:
        """In the numbering of a model with so many classes, or None if they cannot be joined to those."""
        with suppress(InputError):
            targets = align(self._data, *with_aliases(class_names(classes))).targets
            assert isinstance(targets, Tensor)
            return targets.unbind()
        return None


def _every_class_in_turn(data: ImageSet) -> Tensor:
    """A random order in which each class gives one image before any gives a second, so that rare ones come early."""
    assert isinstance(data.targets, Tensor)
    order = shuffled_ranks(data.ids, 0, "examples").argsort(stable=True)
    classes, by_class = data.targets[order].sort(stable=True)
    turn = torch.empty_like(order)
    turn[by_class] = torch.arange(len(order)) - torch.searchsorted(classes, classes)
    return order[turn.argsort(stable=True)]
