"""Forward passes, as fast as they can be had: one with dropout off, or many with it on."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map

from surefoot.core.copying import copy_module
from surefoot.core.devices import batch_scale, round_size
from surefoot.core.errors import InputError
from surefoot.core.pipeline import Raw
from surefoot.core.seeds import content_seeds
from surefoot.predictors.sampling.agreement import agree
from surefoot.predictors.sampling.folding import Folding, thaw_norms
from surefoot.predictors.sampling.interception import PLAIN, Interception
from surefoot.predictors.sampling.replay import Replay, split
from surefoot.predictors.sampling.tape import Step, Tape
from surefoot.predictors.sampling.waking import wake_dropout

# The size of the largest tensor in one call: what a CPU's cache holds, and what keeps an accelerator busy.
_CPU_VALUES = 7 << 20
_ACCELERATOR_VALUES = 1 << 27
_YIELDED_VALUES = 1 << 24
_LARGEST_TRIED = 1 << 25  # values of an image. Trying shortcuts on it takes several times the memory of one pass.


@dataclass(frozen=True)
class Shortcuts:
    """The ways to save time that were found to leave a network's results unchanged."""

    folded: bool  # BatchNorm folded, channels-last, quicker operators
    batched: bool  # several images in a call
    replayed: bool  # the prefix once and the rest for several passes in a call, whenever the tape allows


class Sampler:
    """Runs a private copy of a network: once with all dropout off, or `passes` times with all dropout on.

    BatchNorm keeps its running statistics and stochastic depth stays off either way.
    """

    def __init__(self, network: nn.Module, passes: int = 1) -> None:
        if passes < 1:
            raise InputError(f"The number of passes must be at least 1, not {passes}.")
        self.passes = passes
        self.shortcuts = Shortcuts(folded=False, batched=False, replayed=False)
        self._network = copy_module(network).eval()
        self._device: torch.device | None = None

    @torch.inference_mode()
    def __call__(self, images: Tensor, seeds: Tensor | None = None, plain_first: bool = False) -> Iterator[Raw]:
        """The passes, a few at a time: each tensor is (passes, N, ...). An image's masks depend on its seed alone.

        `plain_first` puts one with dropout off before them, which shares their prefix.
        """
        if not len(images):
            raise InputError("The batch holds no images.")
        self.set_up(images)
        if seeds is None and self.passes > 1:
            seeds = content_seeds(0, images)
        passes = range(PLAIN if plain_first else 0, self.passes)
        yield from self._sample(images, None if self.passes == 1 else seeds, passes, self.shortcuts)

    @torch.inference_mode()
    def set_up(self, images: Tensor) -> None:
        """Finds the shortcuts, once for each device."""
        if images.device == self._device:
            return
        with torch.inference_mode(False):
            self._network.to(images.device)
        thaw_norms(self._network)
        if self.passes == 1 and images[0].numel() > _LARGEST_TRIED:
            return  # it runs without shortcuts until a smaller image comes
        pair = torch.stack([images[-1].flip(-1), images[0]])
        if self.passes > 1 and not wake_dropout(self._network, pair[1:]):
            raise InputError(
                "This network has no dropout with a rate above 0, so its passes would be identical, "
                "and that would read as certainty. Insert dropout first, with surefoot.add_dropout."
            )
        tape = Tape()
        tape.follow(probe := pair[1:].clone(), Step(torch.clone, ()))
        with Interception(tape=tape):
            self._network(probe)
        self._folding = Folding(tape.steps)
        self._growth = max([probe.numel(), *(step.size for step in tape.steps)]) / probe.numel()
        self.shortcuts = self._safe_shortcuts(pair)
        self._device = images.device

    def _safe_shortcuts(self, pair: Tensor) -> Shortcuts:
        """The most shortcuts under which the second of two images gets what the plain network gives it alone."""
        seeds = torch.tensor([1, 2], device=pair.device) if self.passes > 1 else None
        passes = min(self.passes, 3)
        expected = self._forward(pair[1:], None if seeds is None else seeds[1:], passes - 1, folded=False)
        replayed = [False] if seeds is None else [True, False]
        *choices, plain = itertools.product([True, False], [True, False], replayed)
        for shortcuts in itertools.starmap(Shortcuts, choices):
            with suppress(Exception):  # a shortcut may upset a network in any way; the plain run above did not
                *_, last = self._sample(pair, seeds, range(passes), shortcuts, together=2)
                if agree(
                    tree_map(lambda tensor: tensor[-1, 1:], last), _repeated(expected) if passes > 1 else expected
                ):
                    return shortcuts
        return Shortcuts(*plain)

    def _sample(
        self, images: Tensor, seeds: Tensor | None, passes: range, shortcuts: Shortcuts, together: int = 0
    ) -> Iterator[Raw]:
        room = _CPU_VALUES if images.is_cpu else _ACCELERATOR_VALUES
        step = (together or round_size(room / (self._growth * images[0].numel()))) if shortcuts.batched else 1
        parts = [
            (images[start : start + step], None if seeds is None else seeds[start : start + step].to(images.device))
            for start in range(0, len(images), step)
        ]
        firsts, samplers = zip(*(self._first_pass(*part, passes[0], shortcuts, room) for part in parts), strict=True)
        first = _join(firsts, 1)
        yield first
        size = sum(tensor.numel() for tensor in tree_leaves(first))
        for chunk in split(passes[1:], _YIELDED_VALUES * batch_scale(images.device) // size):
            yield _join([sample(chunk) for sample in samplers], 1)

    def _first_pass(
        self, images: Tensor, seeds: Tensor | None, first: int, shortcuts: Shortcuts, room: int
    ) -> tuple[Raw, Callable[[range], Raw]]:
        """One pass for a few images, and a function that gives any of their other passes."""
        forward = partial(self._forward, images, seeds, folded=shortcuts.folded)
        tape = Tape() if shortcuts.replayed else None
        output = forward(first, tape=tape)
        if tape and tape.replayable:
            return _lift(output), Replay(tape, _repeated(output), room // 4)  # it holds more tensors at once
        return _lift(output), lambda chunk: _join([_lift(_repeated(forward(index))) for index in chunk], 0)

    def _forward(self, images: Tensor, seeds: Tensor | None, index: int, folded: bool, tape: Tape | None = None) -> Raw:
        own = images.clone()  # a network may normalise in place
        with Interception(seeds, index, self.passes, self._folding if folded else None, tape) as seen:
            output = self._network(own)
        # On another branch than the one seen at set-up, a folded convolution may come without its BatchNorm.
        return self._forward(images, seeds, index, False, tape) if seen.owed_norms else output


def count_dropouts(network: nn.Module, example: Tensor) -> int:
    """How often a forward pass meets dropout with p > 0. `example` is a batch, of which one image is used."""
    private = copy_module(network).eval().to(example.device)
    with torch.inference_mode():
        return wake_dropout(private, example[:1])


def _repeated(output: Raw) -> Raw:
    """All but early layers' spreads, which only the first pass gives: keeping them would slow a replay down."""
    if isinstance(output, dict) and "channel_stds" in output:
        return {name: each for name, each in output.items() if name != "channel_stds"}
    return output


def _lift(output: Raw) -> Raw:
    return tree_map(lambda tensor: tensor[None], output)


def _join(outputs: Sequence[Raw], axis: int) -> Raw:
    return outputs[0] if len(outputs) == 1 else tree_map(lambda *tensors: torch.cat(tensors, axis), *outputs)
