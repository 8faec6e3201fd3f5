"""The jobs that train a network and time it."""

import time
from collections.abc import Callable
from copy import deepcopy
from dataclasses import replace

import torch

from surefoot.core.copying import copy_module
from surefoot.core.digest import digest
from surefoot.core.storage import Entry
from surefoot.data.stream import Feed
from surefoot.engine.workbench import Workbench
from surefoot.methods.network import Network, NetworkPredictor
from surefoot.methods.training import Trainer, TrainingOptions, load_best


def train(
    bench: Workbench,
    start: Network,
    options: TrainingOptions,
    data: Callable[[], tuple[Feed, Feed]],
    data_key: str,
    seed: int,
    title: str,
) -> tuple[Network, float]:
    """The trained network and its validation loss. `data` is called only if there are epochs left to run."""
    recipe = options.model_dump(exclude={"finetune_epochs", "finetune_learning_rate"})  # applied already, if at all
    task = type(bench.task).__name__, bench.task.training_settings
    key = digest("train", start.key, recipe, data_key, seed, *task)
    entry = bench.cache.get(key)
    state = entry.tensors if entry else None
    if entry is None or entry.info != "finished":
        feed, validation = data()
        own = replace(start, module=copy_module(start.assembled()), head=deepcopy(start.head))
        left = options.epochs - (int(state["epochs"]) if state else 0)
        with bench.progress.step(title, left * len(feed)) as advance:
            trainer = Trainer(bench.task, options, feed, validation, advance, own.head)
            for state in trainer.epochs(own.module, own.wrap(own.module), seed, state):  # noqa: B020
                bench.cache.put(key, Entry(state))
        assert state is not None
        state = {name: tensor for name, tensor in state.items() if name.startswith(("best.", "loss"))}
        bench.cache.put(key, Entry(state, "finished"))
    assert state is not None
    trained = replace(start, module=copy_module(start.module).eval(), head=deepcopy(start.head))
    load_best(trained.module, state, trained.head)
    return trained, float(state["loss"])


def seconds_per_image(bench: Workbench, predictor: NetworkPredictor, feed: Feed) -> float:
    """Timed on ever more images, until a call is long enough to tell. Networks of one design share the figure."""
    dropout = predictor.network.dropout if predictor.passes > 1 else None
    design = replace(predictor.network, dropout=dropout and dropout._replace(p=0.1)).design
    key = digest("timing", design, predictor.passes, feed.shape, str(bench.device))
    if key not in bench.timings:
        entry = bench.cache.get(key) or Entry({}, _time(predictor, feed))
        bench.cache.put(key, entry)
        bench.timings[key] = entry.info
    return bench.timings[key]


def _time(predictor: NetworkPredictor, feed: Feed) -> float:
    most = min(len(feed), feed.batch_size(feed.shape))
    count, last, rates = 1, 0, []
    while True:
        batch = feed.load(torch.arange(count))[0]
        start = time.perf_counter()
        for _ in predictor(batch):
            pass
        if feed.device.type != "cpu":
            torch.accelerator.synchronize(feed.device)
        seconds = time.perf_counter() - start
        rates.append(seconds / len(batch))
        # The first call also sets the sampler up, and the first of any size may stall: only a slow one is believed.
        if len(rates) > 1 and (seconds > 1 or (count == last and (seconds > 0.05 or count == most))):
            return min(rates)
        count, last = (max(count, min(2, most)) if seconds > 0.05 else min(most, count * 4)), count
