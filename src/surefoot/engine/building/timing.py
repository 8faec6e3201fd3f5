"""Measures how long a predictor takes for one image."""

import time

import torch

from surefoot.core.devices import batch_scale
from surefoot.core.digest import digest
from surefoot.core.storage import Entry
from surefoot.data.loader import Loader
from surefoot.engine.context import RunContext
from surefoot.predictors.network import NetworkPredictor


def seconds_per_image(context: RunContext, predictor: NetworkPredictor, loader: Loader) -> float:
    """The time for one of the loader's images. Predictors with the same workload share one measurement."""
    key = digest("timing", *predictor.workload, loader.shape, str(context.device))
    if key not in context.timings:
        context.timings[key] = context.cache.get_or_make(key, lambda: Entry({}, _time(predictor, loader))).info
    return context.timings[key]


def seconds_to_embed(context: RunContext) -> float:
    """The time that the run's encoder takes for one image. That does not depend on the image, so blank ones serve."""
    encoder = context.embedder.encoder

    def measure() -> Entry:
        images, seconds = torch.zeros(4 * batch_scale(context.device), 3, *encoder.size, device=context.device), 0.0
        for _ in range(2):  # the first call sets the kernels up
            start = time.perf_counter()
            encoder.embed(images)
            if context.device.type != "cpu":
                torch.accelerator.synchronize(context.device)
            seconds = time.perf_counter() - start
        return Entry({}, seconds / len(images))

    if (key := digest("timing", encoder.key, str(context.device))) not in context.timings:
        context.timings[key] = context.cache.get_or_make(key, measure).info
    return context.timings[key]


def _time(predictor: NetworkPredictor, loader: Loader) -> float:
    """Time ever larger batches, until a call is long enough to measure."""
    most = min(len(loader), loader.batch_size(loader.shape))
    count, last, rates = 1, 0, []
    while True:
        batch = loader.load(torch.arange(count))[0]
        assert batch.images is not None
        predictor.set_up(batch.images)
        start = time.perf_counter()
        for _ in predictor(batch, {}):
            pass
        if loader.device.type != "cpu":
            torch.accelerator.synchronize(loader.device)
        seconds = time.perf_counter() - start
        rates.append(seconds / len(batch))
        # On a GPU the first call at any size may stall for seconds, so a slow first call counts only on a CPU.
        if (seconds > 1 and batch.images.is_cpu) or (count == last and (seconds > 0.05 or count == most)):
            return min(rates)
        count, last = (max(count, min(2, most)) if seconds > 0.05 else min(most, count * 4)), count
