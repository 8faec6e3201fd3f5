"""Shared by the benchmarks: time ours and a peer in turn, and print the ratio."""

import time
from collections.abc import Callable


def best_seconds(*contenders: Callable[[], object], repeats: int = 3, warm_up: bool = True) -> list[float]:
    """The best time of each. They take turns, so that a slow spell of the machine hits all alike."""
    for contender in contenders if warm_up else ():
        contender()
    times = [[_seconds(contender) for contender in contenders] for _ in range(repeats)]
    return [min(column) for column in zip(*times, strict=True)]


def _seconds(contender: Callable[[], object]) -> float:
    start = time.perf_counter()
    contender()
    return time.perf_counter() - start


def show(case: str, ours: float, peer: str, theirs: float) -> None:
    print(f"{case:<58} ours {ours:8.4f} s   {peer:<20} {theirs:8.4f} s   {theirs / ours:5.1f}x", flush=True)
