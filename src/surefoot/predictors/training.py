"""The one training loop: seeded, resumable after any epoch, and keeping the weights that validate best."""

import math
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import partial

import torch
from torch import Tensor, nn

from surefoot.core.columns import join_fields
from surefoot.core.devices import batch_scale
from surefoot.core.errors import InputError, unknown_name
from surefoot.core.foreign_errors import as_input_error
from surefoot.core.images import Batch
from surefoot.core.seeds import derive, reseed
from surefoot.core.task import Task
from surefoot.data.loader import Loader
from surefoot.predictors.accumulation import Accumulator
from surefoot.predictors.cuda_graph import Backward, GraphedBackward
from surefoot.predictors.heads.head import Head
from surefoot.predictors.training_options import TrainingOptions
from surefoot.predictors.training_state import State, best_of, first_state, new_best, restore, snapshot, with_head
from surefoot.shifts.augment import augment

# A large state is stored no more often than this rate allows: on a GPU, storing it can take longer than an epoch.
_SMALL_STATE_BYTES, _STATE_BYTES_A_SECOND = 16e6, 5e6


@dataclass(frozen=True)
class Trainer:
    task: Task
    options: TrainingOptions
    train: Loader
    validation: Loader
    on_images: Callable[[int], None] = lambda count: None
    head: Head | None = None  # which is trained too, and by its loss

    def epochs(self, module: nn.Module, network: nn.Module, seed: int, resume: State | None = None) -> Iterator[State]:
        """Train `module`, which `network` wraps. After an epoch, yields a state to pass back as `resume`."""
        frozen = _frozen(module, self.options.freeze)
        module = with_head(module, self.head)
        network.to(self.train.device)
        for parameter in network.parameters():
            if parameter.dim() == 4:
                parameter.data = parameter.data.contiguous(memory_format=torch.channels_last)
        optimiser = self._optimiser([parameter for parameter in network.parameters() if parameter.requires_grad])
        state = resume or first_state()
        if resume:
            restore(module, optimiser, resume)
        best = best_of(state)
        done = torch.zeros((), device=self.train.device)  # the share of the training, where a graph can read it
        backward: Backward = Accumulator(partial(self._loss, network, done=done), optimiser)
        if done.is_cuda:
            backward = GraphedBackward(backward, network, done.device)
        last_stored = time.monotonic()
        for epoch in range(int(state["epochs"]), self.options.epochs):
            network.train()
            for part in frozen:
                _hold_statistics(part)
            with torch.random.fork_rng([self.train.device] if self.train.device.type == "cuda" else []):
                torch.manual_seed(derive(seed, epoch))
                self._epoch(backward, optimiser, done, epoch, seed)
            loss = self._validation_loss(network.eval())
            if loss < best["loss"]:
                best = new_best(module, loss)
            elif best["loss"].isinf():
                raise InputError(f"Training diverged: the validation loss is {loss}. Lower training.learning_rate.")
            state = {"epochs": torch.tensor(epoch + 1), **best, **snapshot(module, optimiser)}
            allowed = _SMALL_STATE_BYTES + (time.monotonic() - last_stored) * _STATE_BYTES_A_SECOND
            if epoch + 1 == self.options.epochs or sum(each.nbytes for each in state.values()) <= allowed:
                yield {name: each.to("cpu", copy=True) for name, each in state.items()}
                last_stored = time.monotonic()

    def _optimiser(self, parameters: list[nn.Parameter]) -> torch.optim.Optimizer:
        if not parameters:
            raise InputError("There is nothing to train: every weight is frozen. Shorten training.freeze.")
        rate, decay = self.options.learning_rate, self.options.weight_decay
        if self.options.optimizer == "sgd":
            return torch.optim.SGD(parameters, rate, momentum=0.9, weight_decay=decay, fused=True)
        kind = torch.optim.AdamW if self.options.optimizer == "adamw" else torch.optim.Adam
        return kind(parameters, rate, weight_decay=decay, fused=True)

    def _epoch(self, backward: Backward, optimiser: torch.optim.Optimizer, done: Tensor, epoch: int, seed: int) -> None:
        steps = max(1, len(self.train) // self.options.batch_size)
        for step, batch in enumerate(self._batches(steps, epoch, seed)):
            done.fill_(share := (epoch * steps + step + 0.5) / (self.options.epochs * steps))
            optimiser.param_groups[0]["lr"] = self.options.learning_rate * self._schedule(share)
            backward(batch)
            optimiser.step()
            self.on_images(len(batch))

    def _schedule(self, done: float) -> float:
        if self.options.schedule == "constant":
            return 1.0
        return min(done / 0.05, (1 + math.cos(math.pi * done)) / 2)

    def _batches(self, steps: int, epoch: int, seed: int) -> Iterator[Batch]:
        """Of equal size. Several steps' images are gathered and augmented at once, to spread the overhead."""
        size = min(self.options.batch_size, len(self.train))
        order = reseed(self.train.seeds, seed, epoch, "order").argsort()[: steps * size]
        values = batch_scale(self.train.device) << 20
        for positions in order.split(size * max(1, values // (size * math.prod(self.train.shape)))):
            pieces = [self._augmented(batch, self.options.augment, seed, epoch) for batch in self.train.load(positions)]
            if size == 1:  # the images need not share a size
                yield from (piece[start : start + 1] for piece in pieces for start in range(len(piece)))
                continue
            whole = join_fields(pieces)
            if not isinstance(whole.images, Tensor):
                raise InputError(
                    f"{self.train.images.name}: the images differ in size. Set model.size or training.size, "
                    "or training.batch_size = 1."
                )
            yield from (whole[start : start + size] for start in range(0, len(whole), size))

    def _augmented(self, batch: Batch, amounts: Mapping[str, float], *purpose: int) -> Batch:
        assert batch.images is not None
        images, warp = augment(batch.images, amounts, reseed(batch.seeds, *purpose), self.options.size)
        return replace(batch, images=images, targets=self.task.warp(batch.targets, warp) if warp else batch.targets)

    def _loss(self, network: nn.Module, batch: Batch, done: Tensor | float = 1.0) -> Tensor:
        device = self.train.device
        mixed = self.options.mixes_precision(device) and _has_bfloat16(device)
        with torch.autocast(device.type, torch.bfloat16) if mixed else nullcontext():
            with as_input_error(f"The network fails in training on a batch of {len(batch)} image(s)"):
                raw = network(batch.images)
            if self.head:
                return self.task.head_loss(raw, batch, partial(self.head.loss, done=done))
            return self.task.loss(raw, batch)

    @torch.no_grad()
    def _validation_loss(self, network: nn.Module) -> float:
        batches = (self._augmented(batch, {}) for _, batch in self.validation.batches())
        return float(sum(self._loss(network, batch) * len(batch) for batch in batches)) / len(self.validation)


def _frozen(module: nn.Module, patterns: tuple[str, ...]) -> list[nn.Module]:
    module.requires_grad_(True)
    named, frozen = dict(module.named_modules()), []
    for pattern in patterns:
        matches = [part.requires_grad_(False) for name, part in named.items() if fnmatchcase(name, pattern)]
        if not matches:
            raise unknown_name("module to freeze", pattern, named)
        frozen += matches
    return frozen


def _hold_statistics(module: nn.Module) -> None:
    """A frozen part keeps its normalisation statistics too; its dropout stays on."""
    for part in module.modules():
        if getattr(part, "track_running_stats", False):
            part.training = False


def _has_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()
