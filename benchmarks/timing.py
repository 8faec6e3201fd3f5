"""Shared by the benchmarks: time ours and a peer in turn, and print the ratio."""

import time
from collections.abc import Callable

import torch

ON_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda:0" if ON_GPU else "cpu")


def best_seconds(*contenders: Callable[[], object], repeats: int = 3, warm_up: bool = True) -> list[float]:
    """The best time of each. They take turns, so that a slow spell of the machine hits all alike."""
    for contender in contenders if warm_up else ():
        contender()
    times = [[_seconds(contender) for contender in contenders] for _ in range(repeats)]
    return [min(column) for column in zip(*times, strict=True)]


def _seconds(contender: Callable[[], object]) -> float:
    start = now()
    contender()
    return now() - start


def now() -> float:
    """Once the GPU has done what it was given."""
    if ON_GPU:
        torch.cuda.synchronize()
    return time.perf_counter()


def show(case: str, ours: float, peer: str, theirs: float) -> None:
    print(f"{case:<58} ours {ours:8.4f} s   {peer:<20} {theirs:8.4f} s   {theirs / ours:5.1f}x", flush=True)
