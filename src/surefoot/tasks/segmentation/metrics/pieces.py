"""Cuts a batch of maps into pieces, and reduces each piece's pixels to a few tables for each image.

A piece is some whole images of one size, or a part of one image. It fits a CPU's cache, and is far larger on a GPU,
where each operator's launch costs more than its work. Nothing here reads a value back from a GPU.
"""

import math
import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial, wraps
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from surefoot.core.cores import across_cores
from surefoot.core.devices import to_device
from surefoot.core.images import Batch
from surefoot.core.metric import Outcomes, few_places_above
from surefoot.core.predictions import Predictions
from surefoot.metrics.calibration import bin_edges, bin_of
from surefoot.metrics.categorical import Softmax
from surefoot.metrics.means import capped_log_odds
from surefoot.metrics.metric_set import UPDATING
from surefoot.metrics.ranking import HistogramRanking
from surefoot.tasks.segmentation.pixels import Span, batch_spans, has_void

Result = TypeVar("Result")

_NARROWEST_RUN, _WIDEST_RUN = 64, 1000  # pixels
_LANES = 64  # a GPU adds to this many copies of a table, since its adds to one cell take turns


def _once(method: Callable[..., Result]) -> Callable[..., Result]:
    """Keep a method's results in its piece. In Python 3.11, `cached_property` would make all threads take turns."""

    @wraps(method)
    def kept(piece: "Piece", *arguments: object) -> Result:
        if (key := (method.__name__, *arguments)) not in piece._known:
            piece._known[key] = method(piece, *arguments)
        return cast(Result, piece._known[key])

    return kept


@dataclass(eq=False)
class Piece:
    """The pixels that are reduced in one step. The outcomes of its last image carry it as `extras["piece"]`.

    Each table has a row for each image, and sums its labelled pixels. It is computed once for all the accumulators.
    """

    outcomes: Outcomes  # each tensor is (images, pixels), but the positions and blocks are (images, 1)
    softmax: Softmax  # each image is one or several of its runs
    foreground: Tensor  # (classes,) booleans: all but the background class
    agreement: Tensor | None  # for each image, the Dice between the passes or members
    starts: bool  # whether it holds the first pixels of its images
    ends: bool
    _known: dict[tuple[Any, ...], Any] = field(default_factory=dict)

    def table(self, name: str, bins: int) -> Tensor:
        """Return the table that the method of this name computes."""
        return cast(Tensor, getattr(self, name)(bins))

    @property
    def known_bins(self) -> int:
        """The bins of the tables that have been made already, for a reader to whom their number does not matter."""
        return next((key[1] for key in self._known if key[0] == "pixels"), 1)

    @_once
    def pixels(self, bins: int) -> Tensor:
        """(images, predicted class, bin, wrong or right): the number of pixels."""
        return self._histogram(self._cells(bins), self.weights(), bins, 2)

    @_once
    def confidence(self, bins: int) -> Tensor:
        """The sum of those pixels' confidences, in the same shape."""
        confidence, weights = self.outcomes.confidence, self.outcomes.weights
        values = exact(confidence if weights is None else confidence * weights)
        return self._histogram(self._cells(bins), values, bins, 2)

    @_once
    def true(self, bins: int) -> Tensor:
        """(images, true class, bin): the number of pixels, by the probability that they gave to their true class."""
        truth, probability = self.softmax.truth, self.softmax.true_probability
        assert truth is not None and probability is not None
        return self._histogram(bin_of(probability, bins).add_(truth, alpha=bins), self.weights(), bins)

    @_once
    def losses(self, bins: int) -> Tensor:
        """(images, 3): the sums of the NLL, the Brier score and the capped size of the log-odds."""
        softmax = self.softmax
        assert softmax.nll is not None
        columns = torch.cat([softmax.nll, softmax.brier_without_others(), capped_log_odds(softmax.rank)], 1)
        sums = (columns if softmax.weights is None else columns.mul_(softmax.weights)).sum(2)
        sums[:, 1].add_(torch.linalg.vector_norm(softmax.others, dim=2).square_().sum(1))
        return self._by_image(sums)

    @_once
    def others(self, bins: int) -> Tensor:
        """(images, class, bin): the sum of a class's probabilities where it is not the predicted one."""
        probs = self.softmax.others
        if probs.is_cpu:
            return self._by_image(_sums_by_bin(probs, bins))
        cells = torch.bucketize(probs, bin_edges(bins, probs), out_int32=True)
        sums = _histograms(cells.flatten(0, 1), bins, probs.flatten(0, 1), lanes=16 * _LANES)
        return self._by_image(sums.view(len(probs), -1, bins))

    @_once
    def peak(self, bins: int) -> Tensor:
        """(images, class): a class's highest probability where it is not the predicted one."""
        by_run, images = self.softmax.others.amax(2), len(self.outcomes.rank)
        return by_run if len(by_run) == images else by_run.unflatten(0, (images, -1)).amax(1)

    @_once
    def rank_cells(self) -> dict[str, tuple[Tensor, Tensor]]:
        """The pixels' cells in a `HistogramRanking`, for each of its orders."""
        orders = {"rank": self.outcomes.rank} | ({} if self.outcomes.score is None else {"score": self.outcomes.score})
        return {name: HistogramRanking.cells_of(values, self.outcomes) for name, values in orders.items()}

    @_once
    def weights(self) -> Tensor:
        """(images, pixels) in float64: 0 for a void pixel, and 1 for the others."""
        rank, weights = self.outcomes.rank, self.outcomes.weights
        return exact(rank.new_ones(())).expand(rank.shape) if weights is None else exact(weights)

    @_once
    def _cells(self, bins: int) -> Tensor:
        cells = bin_of(self.outcomes.confidence, bins).add_(self.outcomes.predicted, alpha=bins)
        return torch.add(self.outcomes.correct, cells, alpha=2, out=cells)

    def _histogram(self, cells: Tensor, values: Tensor, *shape: int) -> Tensor:
        classes, cells = self.softmax.others.shape[1], cells.view(values.shape).to(values.device)
        return _histograms(cells, classes * math.prod(shape), values, _LANES).view(len(values), classes, *shape)

    def _by_image(self, by_run: Tensor) -> Tensor:
        images = len(self.outcomes.rank)
        return exact(by_run) if len(by_run) == images else exact(by_run).unflatten(0, (images, -1)).sum(1)


def exact(values: Tensor) -> Tensor:
    """Convert to float64, in which counts are exact. MPS has no such type, so its values move to the CPU."""
    return (values.cpu() if values.is_mps else values).double()


def _histograms(cells: Tensor, size: int, values: Tensor, lanes: int) -> Tensor:
    """Sum each row of values by their cells, as (rows, size).

    Each row's table has several copies: on a CPU one for each thread, and on a GPU up to `lanes` for neighbours.
    """
    rows, length = cells.shape
    if cells.is_cpu:
        shape: tuple[int, ...] = rows * _divisor(length, -(-torch.get_num_threads() // rows)), -1
        copies = values.new_zeros(shape[0], size).scatter_add_(1, cells.view(shape), values.view(shape))
        return copies.view(rows, -1, size).sum(1)
    shape = rows, -1, _divisor(length, min(lanes, length // size))
    return values.new_zeros(rows, size, shape[2]).scatter_add_(1, cells.view(shape), values.view(shape)).sum(2)


def _sums_by_bin(probs: Tensor, bins: int) -> Tensor:
    """Sum contiguous (runs, classes, pixels) probabilities by their bins, as (runs, classes, bins), on a CPU.

    Nearly all lie in the first bin, so only the others are picked out.
    """
    places = few_places_above(probs.view(-1), 1 / bins)
    large, rows = probs.view(-1).index_select(0, places), torch.from_numpy(places.numpy() // probs.shape[2])
    sums = torch.zeros(*probs.shape[:2], bins, dtype=torch.float64)
    sums.view(-1).scatter_add_(0, bin_of(large, bins).add_(rows, alpha=bins), large.double())
    sums[..., 0] += probs.sum(2) - sums.sum(2)
    return sums


@lru_cache(maxsize=64)
def _divisor(number: int, most: int) -> int:
    """Return the largest divisor of a number that is at most `most`, or 1."""
    return next((each for each in range(min(number, most), 1, -1) if number % each == 0), 1)


def pixel_outcomes(output: Predictions, batch: Batch, foreground: Tensor) -> Iterator[Outcomes]:
    """Yield the outcomes of each image's pixels at its mask's resolution, a piece at a time."""
    for by_image in across_cores(operator.call, piece_makers(output, batch, foreground), output.logits.device):
        yield from by_image


def piece_makers(output: Predictions, batch: Batch, foreground: Tensor) -> list[Callable[[], list[Outcomes]]]:
    """Return a function for each piece of the batch, in order, which makes the outcomes of the piece's images."""
    device, agreement, metric_set = output.logits.device, output.extras.get("agreement"), UPDATING.get()
    positions, blocks = (column[:, None] for column in batch.places)

    def reduced(span: Span) -> list[Outcomes]:
        images, logits = span.images, span.of(output.logits)
        truth = None if batch.targets is None else to_device(span.masks(batch), device)
        softmax = _softmax(logits, truth, output.divisor)
        scores = None if output.score is None else span.of(output.score[:, None])[:, 0]
        outcomes = _outcomes(softmax, positions[images], blocks[images], scores)
        agreed = None if agreement is None else agreement[images]
        piece = Piece(outcomes, softmax, foreground, agreed, span.run.start == 0, span.run.stop == span.size.numel())
        by_image = list(_image_by_image(piece, logits if output.divisor == 1 else None))
        if metric_set is not None:
            metric_set.prepare(by_image[-1])
            piece.softmax = softmax._replace(others=logits.new_empty(0, logits.shape[1], 0))  # that memory is free now
        return by_image

    return [partial(reduced, span) for span in batch_spans(output, batch)]


def _softmax(logits: Tensor, truth: Tensor | None, divisor: float) -> Softmax:
    """On a CPU, a single image is cut into runs, so that the values of a pixel lie close together in their copy."""
    if logits.is_cpu and len(logits) == 1 and (width := _divisor(logits.shape[2], _WIDEST_RUN)) >= _NARROWEST_RUN:
        logits = logits[0].unflatten(1, (-1, width)).transpose(0, 1)
    if truth is None:
        return Softmax.of(logits, None, divisor=divisor)
    return Softmax.of(logits, truth.long().reshape(len(logits), 1, -1), has_void(truth), divisor)


def _outcomes(softmax: Softmax, positions: Tensor, blocks: Tensor, scores: Tensor | None) -> Outcomes:
    shape = len(positions), -1
    confidence, rank, predicted = (each.view(shape) for each in (softmax.confidence, softmax.rank, softmax.predicted))
    if softmax.truth is None or softmax.nll is None:
        correct = torch.zeros_like(rank, dtype=torch.bool)
        return Outcomes(confidence, rank, correct, predicted, positions, blocks, score=scores)
    truth, losses = softmax.truth.view(shape), {"nll": softmax.nll.view(shape)}
    weights = None if softmax.weights is None else softmax.weights.view(shape)
    correct = predicted == truth
    return Outcomes(
        confidence, rank, correct, predicted, positions, blocks, truth, losses, score=scores, weights=weights
    )


def _image_by_image(piece: Piece, logits: Tensor | None) -> Iterator[Outcomes]:
    """Yield flat views of a piece's outcomes, for the accumulators that take any task's."""
    whole = piece.outcomes
    columns = {name: each.expand_as(whole.rank).unbind() for name, each in vars(whole).items() if torch.is_tensor(each)}
    if whole.truth is not None and logits is not None:
        columns["logits"] = logits.mT.unbind()
    for index in range(len(whole.rank)):
        losses = {name: each[index] for name, each in whole.losses.items()}
        extras = {"piece": piece} if index == len(whole.rank) - 1 else {}
        own: dict[str, Any] = {name: rows[index] for name, rows in columns.items()}
        yield replace(whole, **own, losses=losses, extras=extras)
