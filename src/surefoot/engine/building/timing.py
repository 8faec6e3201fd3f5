"""How long a network takes for one image."""

import time
from dataclasses import replace

import torch

from surefoot.core.digest import digest
from surefoot.core.storage import Entry
from surefoot.data.loader import Loader
from surefoot.engine.context import RunContext
from surefoot.predictors.network import NetworkPredictor


def seconds_per_image(context: RunContext, predictor: NetworkPredictor, loader: Loader) -> float:
    """Timed on ever more images, until a call is long enough to tell. Networks of one design share the figure."""
    dropout = predictor.network.dropout if predictor.passes > 1 else None
    design = replace(predictor.network, dropout=dropout and dropout._replace(p=0.1)).design
    key = digest("timing", design, predictor.passes, loader.shape, str(context.device))
    if key not in context.timings:
        context.timings[key] = context.cache.get_or_make(key, lambda: Entry({}, _time(predictor, loader))).info
    return context.timings[key]


def _time(predictor: NetworkPredictor, loader: Loader) -> float:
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
        # The first call of any size may stall, on a GPU for seconds: only a CPU's slow one is believed.
        if (seconds > 1 and batch.images.is_cpu) or (count == last and (seconds > 0.05 or count == most)):
            return min(rates)
        count, last = (max(count, min(2, most)) if seconds > 0.05 else min(most, count * 4)), count
