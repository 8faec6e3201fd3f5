"""A user's own function as a shift."""

import inspect
import random
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from surefoot.core.errors import InputError
from surefoot.core.foreign_errors import as_input_error
from surefoot.core.shift import Shift
from surefoot.core.user_code import UserFunction

_GLOBAL_GENERATORS = threading.Lock()


def custom_shift(function: Callable[..., Tensor]) -> Shift:
    """From `function(images, strength)`, or `function(images, strength, seeds)` to be handed whole batches."""
    loaded = function.load() if isinstance(function, UserFunction) else function
    name = getattr(getattr(loaded, "func", loaded), "__name__", type(loaded).__name__).strip("<>")
    with as_input_error(f"The shift {name} should be a function of (images, strength)"):
        takes_seeds = "seeds" in inspect.signature(getattr(loaded, "forward", loaded)).parameters
    return Shift(name, "custom", "strength", (0.25, 0.5, 1.0), Custom(name, function, takes_seeds))


@dataclass(frozen=True)
class Custom:
    name: str
    function: Callable[..., Tensor]
    takes_seeds: bool

    def __call__(self, images: Tensor, strength: float, seeds: Tensor) -> tuple[Tensor, None]:
        function = self.function.load() if isinstance(self.function, UserFunction) else self.function
        images = images.clone(memory_format=torch.contiguous_format)  # the function may work in place
        with as_input_error(f"The shift {self.name} failed at strength {strength:g}"):
            if self.takes_seeds:
                images = self._checked(function(images, strength, seeds=seeds), images)
            else:
                with _borrowed_generators(images.device) as seed_all:
                    for image, seed in zip(images.split(1), seeds.tolist(), strict=True):
                        seed_all(seed)
                        image.copy_(self._checked(function(image, strength), image))
        if images.isnan().any():
            raise InputError(f"The shift {self.name} returned NaN. It should return floats in [0, 1].")
        return images, None

    def _checked(self, result: object, images: Tensor) -> Tensor:
        if not isinstance(result, Tensor) or result.shape != images.shape or not result.is_floating_point():
            found = f"{result.dtype} {list(result.shape)}" if isinstance(result, Tensor) else type(result).__name__
            raise InputError(f"The shift {self.name} returned {found}, not floats in [0, 1] of {list(images.shape)}.")
        return result.to(images, copy=True)


@contextmanager
def _borrowed_generators(device: torch.device) -> Iterator[Callable[[int], None]]:
    """Yields a function that seeds Python's, NumPy's and torch's global generators, and restores them afterwards."""
    on_cpu = device.type == "cpu"

    def seed_all(seed: int) -> None:
        random.seed(seed)
        np.random.seed(seed % 2**32)
        (torch.default_generator.manual_seed if on_cpu else torch.manual_seed)(seed)

    with _GLOBAL_GENERATORS, torch.random.fork_rng([] if on_cpu else [device], device_type=device.type):
        python_state, numpy_state = random.getstate(), np.random.get_state()
        try:
            yield seed_all
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)
