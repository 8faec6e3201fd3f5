"""What the engine says while it works."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass


@dataclass(frozen=True)
class Plan:
    title: str
    images: Mapping[str, int]
    preprocess: str  # empty where the images go in as they are
    methods: tuple[str, ...]
    skipped: Mapping[str, str]
    shifts: Mapping[str, tuple[float, ...]]
    shifted_images: int
    device: str
    seconds: tuple[float, float] | None  # if nothing is cached: with the cheapest dropout, and with the dearest
    other_sets: tuple[str, ...] = ()  # the names of the out-of-distribution sets and of the really shifted ones
    constraints: tuple[str, ...] = ()  # the class, or group of classes, of each --max-miss


class Progress:
    """Silent; a subclass shows things."""

    def plan(self, plan: Plan) -> None:
        pass

    @contextmanager
    def step(self, title: str, images: int) -> Iterator[Callable[[int], None]]:
        """Yields a function to call with each number of images done."""
        yield lambda count: None
