"""Forward passes of a network: one with dropout off, or many with it on.

The plain reference is `Sampler._forward`. A single pass is an ordinary call of the module, and each of several passes
is such a call under `DropoutMode`. The fast paths change which module is called, or replay the later passes.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map

from surefoot.core.copying import copy_module
from surefoot.core.devices import batch_scale, round_size
from surefoot.core.errors import InputError
from surefoot.core.fast_paths import is_on, log_fallback, switched_off
from surefoot.core.pipeline import Raw
from surefoot.core.seeds import content_seeds
from surefoot.predictors.sampling.agreement import agree
from surefoot.predictors.sampling.dropout_mode import NO_DROPOUT, DropoutMode, enable_dropout
from surefoot.predictors.sampling.fast.folding import Pairs, finding_pairs, for_inference
from surefoot.predictors.sampling.fast.replay import Replay, split
from surefoot.predictors.sampling.fast.tape import Tape

# The most values in one tensor: about what a CPU's cache holds, and what keeps an accelerator busy.
_CPU_VALUES = 7 << 20
_ACCELERATOR_VALUES = 1 << 27
_YIELDED_VALUES = 1 << 24  # in one chunk of passes
_LARGEST_CHECKED = 1 << 25  # values of an image. Checking the fast paths takes several times the memory of one pass.
_SCRIPTED_GROWTH = 8  # assumed for TorchScript, whose layers take no hooks


@dataclass(frozen=True)
class Optimisations:
    """The ways of saving time that leave a network's results unchanged. The default is the plain reference."""

    batched: bool = False  # several images go into one call
    folded: bool = False  # BatchNorm is folded into the convolutions
    channels_last: bool = False
    replayed: bool = False  # what comes before the first dropout runs once, and the rest for several passes at a time


# Each optimisation's name in the log and for the switch. Batching is ordinary, and cannot be switched off.
_NAMES = {"batched": "batching", "folded": "folding", "channels_last": "channels-last", "replayed": "replay"}


@dataclass(frozen=True)
class _Plan:
    """How a network is run on one device."""

    network: nn.Module  # the plain network, or its folded or channels-last copy
    optimisations: Optimisations = Optimisations()
    growth: float = 1  # the size of the largest tensor in a pass, over that of the input


class Sampler:
    """Runs a private copy of a network, either once with all dropout off or several times with all dropout on.

    Either way, BatchNorm uses its running statistics and stochastic depth is off.

    Args:
        network: Maps (N, ...) images to a tensor, or to tensors in dicts, lists and tuples. It is not changed.
        passes: The number of forward passes. With 1, dropout is off.

    Example:
        >>> sampler = Sampler(nn.Sequential(nn.Dropout(0.5), nn.Linear(4, 3)), passes=10)
        >>> torch.cat(list(sampler(torch.rand(2, 4)))).shape
        torch.Size([10, 2, 3])
    """

    def __init__(self, network: nn.Module, passes: int = 1) -> None:
        if passes < 1:
            raise InputError(f"The number of passes must be at least 1, not {passes}.")
        self.passes = passes
        self._network = copy_module(network).eval()
        self._plan = _Plan(self._network)
        self._planned_for: tuple[torch.device, frozenset[str]] | None = None
        self._logged: set[str] = set()

    @property
    def optimisations(self) -> Optimisations:
        """Those that the latest call used."""
        return self._plan.optimisations

    @torch.inference_mode()
    def __call__(self, images: Tensor, seeds: Tensor | None = None, plain_first: bool = False) -> Iterator[Raw]:
        """Yield the network's outputs for a few passes at a time. Each tensor is (passes, N, ...).

        Args:
            images: An (N, ...) batch.
            seeds: (N,) integers. An image's masks depend only on its seed, which by default comes from its pixels.
            plain_first: Yield a pass with dropout off before the others. With replay, it costs almost nothing.
        """
        if not len(images):
            raise InputError("The batch holds no images.")
        self.set_up(images)
        if self.passes > 1:
            seeds = (content_seeds(0, images) if seeds is None else seeds).to(images.device)
        passes = range(NO_DROPOUT if plain_first else 0, self.passes)
        yield from self._sample(self._plan, images, None if self.passes == 1 else seeds, passes)

    @torch.inference_mode()
    def set_up(self, images: Tensor) -> None:
        """Move the network to the images' device, and check the fast paths on them. The first call does this itself."""
        wanted = images.device, switched_off()
        if wanted == self._planned_for:
            return
        with torch.inference_mode(False):
            self._network.to(images.device)
        if self.passes == 1 and images[0].numel() > _LARGEST_CHECKED:
            self._plan, self._planned_for = _Plan(self._network), None  # a smaller image may come later
            self._log_once("folding", "the image is too large to check any fast path on")
            return
        pair = torch.stack([images[-1].flip(-1), images[0]])
        if self.passes > 1 and not enable_dropout(self._network, pair[1:]):
            raise InputError(
                "This network has no dropout with a rate above 0, so its passes would be identical, "
                "and that would read as certainty. Insert dropout first, with surefoot.add_dropout."
            )
        self._plan, self._planned_for = self._choose_plan(pair), wanted

    def _choose_plan(self, pair: Tensor) -> _Plan:
        """Keep each optimisation under which the second of two images gets what the plain network gives it alone."""
        seeds = torch.tensor([1, 2], device=pair.device) if self.passes > 1 else None
        passes = range(min(self.passes, 3))
        expected, growth, pairs = self._reference(pair[1:], None if seeds is None else seeds[1:], passes[-1])

        def checked(options: Optimisations) -> _Plan | Exception | str:
            """Return the plan if it gives the expected output, and otherwise the reason why not."""
            try:
                network = for_inference(self._network, pairs if options.folded else [], options.channels_last)
                # With no growth, both images go into one call however large they are.
                *_, last = self._sample(_Plan(network, options, growth=0), pair, seeds, passes, fall_back=False)
                same = agree(tree_map(lambda tensor: tensor[-1, 1:], last), expected)
            except Exception as error:  # an optimisation may break a network in any way, but the plain one ran
                return error
            return _Plan(network, options, growth) if same else "it changes the network's output"

        allowed = [field for field, name in _NAMES.items() if is_on(name) and (field != "replayed" or self.passes > 1)]
        if isinstance(found := checked(Optimisations(**dict.fromkeys(allowed, True))), _Plan):
            return found
        plan = _Plan(self._network, growth=growth)
        for field in allowed:
            if isinstance(found := checked(replace(plan.optimisations, **{field: True})), _Plan):
                plan = found
            else:
                log_fallback(_NAMES[field], found)
        return plan

    def _reference(self, image: Tensor, seed: Tensor | None, index: int) -> tuple[Raw, float, Pairs]:
        """Run one plain pass. Return its output, how much its tensors grow, and the BatchNorms that can be folded."""
        mode = self._mode(seed, index)
        with finding_pairs(self._network) as pairs, _output_sizes(self._network, image) as sizes:
            output = self._forward(self._network, image, mode)
        if mode is None:
            return output, max(sizes) / image.numel(), pairs
        return _for_later_passes(output), max(*sizes, mode.largest) / image.numel(), pairs

    def _sample(
        self, plan: _Plan, images: Tensor, seeds: Tensor | None, passes: range, fall_back: bool = True
    ) -> Iterator[Raw]:
        """Split the batch into parts that suit the device. Yield the first pass, and then the others in chunks."""
        step = len(images)
        if not plan.optimisations.batched:
            step = 1
        elif plan.growth:
            step = round_size(_most_values(images) / (plan.growth * images[0].numel()))
        started = [
            self._start(plan, images[part], None if seeds is None else seeds[part], passes[0], fall_back)
            for part in (slice(start, start + step) for start in range(0, len(images), step))
        ]
        first = _join([output for output, _ in started], 1)
        yield first
        size = sum(tensor.numel() for tensor in tree_leaves(first))
        most = _YIELDED_VALUES * batch_scale(images.device) // size
        # Outputs so large that a replay makes only a few at a time, such as maps, are not copied to join more of them.
        for chunk in split(passes[1:], min(most, len(started) * _replayed_values(images) // size)):
            yield _join([later(chunk) for _, later in started], 1)

    def _start(
        self, plan: _Plan, images: Tensor, seeds: Tensor | None, first: int, fall_back: bool
    ) -> tuple[Raw, Callable[[range], Raw]]:
        """Run the first pass for a few images. Return its output, and a function that gives any of the later passes."""

        def run(make_mode: Callable[[], DropoutMode | None]) -> tuple[Raw, DropoutMode | None]:
            try:
                return self._forward(plan.network, images, mode := make_mode()), mode
            except Exception as error:  # this input may take a branch that the check did not
                if not fall_back or plan.network is self._network or isinstance(error, torch.OutOfMemoryError):
                    raise
                reason = error.with_traceback(None)
            output = self._forward(self._network, images, mode := make_mode())
            self._log_once("folding" if plan.optimisations.folded else "channels-last", reason)
            return output, mode

        def one_by_one(chunk: range) -> Raw:
            outputs = (run(partial(self._mode, seeds, index))[0] for index in chunk)
            return _join([_with_pass_axis(_for_later_passes(output)) for output in outputs], 0)

        replayed = plan.optimisations.replayed
        output, mode = run(partial(Tape, seeds, first, self.passes) if replayed else partial(self._mode, seeds, first))
        if isinstance(mode, Tape):
            if not mode.obstacle:
                return _with_pass_axis(output), Replay(mode, _for_later_passes(output), _replayed_values(images))
            self._log_once("replay", mode.obstacle)
        return _with_pass_axis(output), one_by_one

    def _mode(self, seeds: Tensor | None, index: int) -> DropoutMode | None:
        return None if seeds is None else DropoutMode(seeds, index, self.passes)

    @staticmethod
    def _forward(network: nn.Module, images: Tensor, mode: DropoutMode | None) -> Raw:
        images = images.clone()  # a network may normalise its input in place
        if mode is None:
            return network(images)
        with mode:
            return network(images)

    def _log_once(self, name: str, reason: str | Exception) -> None:
        if str(reason) not in self._logged:
            self._logged.add(str(reason))
            log_fallback(name, reason)


def count_dropouts(network: nn.Module, example: Tensor, enough: float = math.inf) -> int:
    """Return how many dropout calls with p > 0 a forward pass makes.

    Args:
        network: The network, which is not changed.
        example: An (N, ...) batch, of which the first image is used.
        enough: Once so many are found, no further ones are looked for.
    """
    private = copy_module(network).eval().to(example.device)
    with torch.inference_mode():
        return enable_dropout(private, example[:1], enough)


@contextmanager
def _output_sizes(network: nn.Module, image: Tensor) -> Iterator[list[int]]:
    """Collect the number of values in the input and in each module's output."""
    sizes = [image.numel()]

    def note(module: nn.Module, inputs: Any, output: Any) -> None:
        sizes.extend(leaf.numel() for leaf in tree_leaves(output) if isinstance(leaf, Tensor))

    with ExitStack() as hooks:
        for module in network.modules():
            if isinstance(module, torch.jit.ScriptModule):
                sizes.append(_SCRIPTED_GROWTH * image.numel())
            else:
                hooks.enter_context(module.register_forward_hook(note))
        yield sizes


def _most_values(images: Tensor) -> int:
    return _CPU_VALUES if images.is_cpu else _ACCELERATOR_VALUES


def _replayed_values(images: Tensor) -> int:
    """A replay holds more tensors at once than a pass does, so they must be smaller."""
    return _most_values(images) // 4


def _for_later_passes(output: Raw) -> Raw:
    """Leave out `channel_stds`. Only the first pass has to give them, and keeping them would slow a replay down."""
    if isinstance(output, dict) and "channel_stds" in output:
        return {name: each for name, each in output.items() if name != "channel_stds"}
    return output


def _with_pass_axis(output: Raw) -> Raw:
    return tree_map(lambda tensor: tensor[None], output)


def _join(outputs: Sequence[Raw], axis: int) -> Raw:
    return outputs[0] if len(outputs) == 1 else tree_map(lambda *tensors: torch.cat(tensors, axis), *outputs)
