"""A temperature that rises with the signs of shift in one forward pass. The predicted class never changes.

T(x) = T × (1 + exp(w · signals(x) + b)), fitted on clean and shifted images so that the confidence is the chance of
being right. A penalty holds it to that on the clean images alone, where the mix would leave it too low.

Some signals compare an image with the mean image of the class that it was given. A class with few held-out images has
no such mean, and an answer that names it gets those signals' usual values, which say nothing either way.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Self

import torch
from torch import Tensor
from torch.nn import functional

from surefoot.calibration.calibrator import Calibrator
from surefoot.calibration.shift_signals import fit_prototypes, fit_texture, prototype_distances, texture_distance
from surefoot.calibration.temperature import best_temperature
from surefoot.core.estimator import Estimator, Inapplicable
from surefoot.core.predictions import LabelledPredictions, Predictions
from surefoot.core.storage import grouped, prefixed

Prototypes = Mapping[str, Mapping[str, Tensor]]  # by what they were fitted on: features, texture or _DOWNSAMPLED

_DOWNSAMPLED = "thumbnail"  # the name under which guards store the prototypes of the downsampled images
_FEWEST_IMAGES, _PARTS = 40, 4
_CLEAN_SHARE, _CLEAN_PENALTY, _DECAY = 0.5, 10.0, 0.3
_FLOOR = -100.0  # stands in for logits further below the top one, such as those of a probability of 0
_MOST_LOG_RISE = 6.0  # 400 times the temperature is as good as a guess


class ShiftAware(Calibrator):
    """A temperature for each image, which rises with the signs that the image is shifted.

    It is fitted by running the model on shifted copies of held-out images, so it has no use on arrays, and `fit` raises
    an InputError. Use it in a run, as the method `vanilla+shift-aware`.
    """

    name = "shift-aware"
    needs = frozenset({"features", "shifted copies"})

    def check(self, held_out: LabelledPredictions) -> None:
        if held_out.downsampled is None:
            raise Inapplicable(
                "it needs a classifier that can be run on shifted images "
                "(saved outputs, pixels and boxes take +temperature)"
            )
        if len(held_out) < _FEWEST_IMAGES or len(held_out.blocks.unique()) < 2:
            raise Inapplicable(f"it needs {_FEWEST_IMAGES} images, of two groups or more, besides those being judged")

    def fitted_to_logits(self, rows: LabelledPredictions) -> Estimator:
        return self.fitted_without(rows, ())[0]

    def fitted_without(self, held_out: LabelledPredictions, families: Sequence[int]) -> list[Estimator]:
        """Make all the fits together, since they share the prototypes and the starting temperature."""
        return list(self._fits(held_out, (None, *families)))

    def _fits(self, rows: LabelledPredictions, left_out: Sequence[int | None]) -> Iterator[Self]:
        if (families := rows.shift_family) is None:
            raise Inapplicable("it needs shifted images to fit on")
        clean = rows.select(families == 0)
        self.check(clean)
        covered = clean.well_covered
        shared: dict[str, Tensor] = {}
        for view, fitted in _prototypes(clean, covered).items():
            shared |= prefixed(view, fitted)
        start = best_temperature(clean.logits, clean.labels).temperature
        del clean
        signals, (gaps, sizes) = _held_out_signals(rows, families == 0, covered), _pooled_gaps(rows.logits)
        shared["missing/usual"] = signals[families == 0].nanmean(0).nan_to_num()
        signals = _filled(signals, shared["missing/usual"])
        right = (rows.logits.argmax(1) == rows.labels).float()
        for family in left_out:
            kept = families != (-1 if family is None else family)
            weight, bias, factor = _solve(signals[kept], gaps[:, kept] / start, sizes, right[kept], families[kept] == 0)
            own = {"weight": weight[None], "bias": bias[None], "temperature": start * factor}
            temperatures = _temperature(signals, **own)[:, 0]
            usual = temperatures[families == 0].median()
            high = temperatures[kept].quantile(0.99)
            yield self.with_state(
                shared | prefixed("scale", own), f"T = {usual:.3g} as a rule, up to {high:.3g} under shift"
            )

    @cached_property
    def _parts(self) -> Prototypes:
        return grouped(self.tensors)

    def apply(self, output: Predictions) -> Predictions:
        signals = _signals(output, self._parts)
        if "missing" in self._parts:
            signals = _filled(signals, self._parts["missing"]["usual"])
        return replace(output, logits=output.logits / _temperature(signals, **self._parts["scale"]))


def _filled(signals: Tensor, usual: Tensor) -> Tensor:
    return torch.where(signals.isnan(), usual, signals)


def _temperature(signals: Tensor, weight: Tensor, bias: Tensor, temperature: Tensor) -> Tensor:
    return (functional.linear(signals, weight, bias).clamp(max=_MOST_LOG_RISE).exp() + 1) * temperature


def _views(output: Predictions) -> dict[str, Tensor]:
    """Return the vectors in which images are compared with prototypes: the downsampled image, and any features."""
    assert output.downsampled is not None
    views = {_DOWNSAMPLED: output.downsampled - output.downsampled.mean(1, keepdim=True)}
    if (features := output.features) is None:
        return views
    return views | {"features": features[:, 0] if features.shape[1] == 1 else features.mean(1)}  # a mean copies


def _prototypes(clean: LabelledPredictions, covered: Tensor) -> Prototypes:
    """Fit the prototypes of the `covered` classes, and the texture of all clean images."""
    kept = covered[clean.labels]
    views = _views(clean).items()
    fitted = {name: fit_prototypes(vectors[kept], clean.labels[kept], len(covered)) for name, vectors in views}
    return fitted if clean.channel_stds is None else fitted | {"texture": fit_texture(clean.channel_stds)}


def _signals(output: Predictions, prototypes: Prototypes) -> Tensor:
    """Return (rows, signals) signs of shift. Unlike pixel statistics, each moves the same way under any shift."""
    top, places = output.logits.topk(min(3, output.logits.shape[1]))
    gaps = (output.logits - top[:, :1]).clamp(min=_FLOOR)
    answers = places[:, :1]
    views = _views(output)
    margins = torch.cat([gaps.gather(1, places[:, 1:]), gaps.mean(1, keepdim=True)], 1)
    signals = [(1 - margins).log(), prototype_distances(prototypes[_DOWNSAMPLED], views[_DOWNSAMPLED], answers)[1]]
    lengths = [gaps.std(1, keepdim=True)]
    if "features" in views:
        signals += prototype_distances(prototypes["features"], views["features"], answers)
        lengths.append(torch.linalg.vector_norm(views["features"], dim=1, keepdim=True))
    if output.channel_stds is not None:
        signals.append(texture_distance(prototypes["texture"], output.channel_stds))
    return torch.cat([*signals, (torch.cat(lengths, 1) + 1e-6).log()], 1)


def _held_out_signals(rows: LabelledPredictions, clean: Tensor, covered: Tensor) -> Tensor:
    """Measure each row's signals against prototypes that were fitted without its image, as a new image's will be."""
    blocks = rows.blocks[clean].unique()
    parts = torch.searchsorted(blocks, rows.blocks) % _PARTS
    members = [parts == part for part in parts.unique()]
    signals = [_signals(rows.select(each), _prototypes(rows.select(clean & ~each), covered)) for each in members]
    return torch.cat(signals)[parts.argsort(stable=True).argsort()]


def _pooled_gaps(logits: Tensor) -> tuple[Tensor, Tensor]:
    """Return how far the other logits lie below the top one, as (pools, rows), and the log of each pool's size.

    Classes of like rank are pooled, so that a step of the fit costs little more for 1,000 classes than for 10.
    """
    ranked = logits.sort(1, descending=True).values
    gaps = (ranked[:, 1:] - ranked[:, :1]).clamp(min=_FLOOR).T
    quarter_octaves = (torch.arange(1, len(gaps) + 1).log2() * 4).long()
    _, groups, sizes = quarter_octaves.unique(return_inverse=True, return_counts=True)
    pooled = gaps.new_zeros(len(sizes), gaps.shape[1]).index_add_(0, groups, gaps)
    return pooled / sizes[:, None], sizes[:, None].log()


@torch.inference_mode(False)
@torch.enable_grad()
def _solve(signals: Tensor, gaps: Tensor, sizes: Tensor, right: Tensor, clean: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Fit the signals' weights, the bias, and a factor on the temperature that the gaps were divided by."""
    centre, scale = signals.mean(0), signals.std(0).clamp(min=1e-3)
    standard, images = (signals - centre) / scale, clean.sum()
    among_clean = clean / images
    shares = _CLEAN_SHARE * among_clean + (1 - _CLEAN_SHARE) * ~clean / (~clean).sum().clamp(min=1)
    free = signals.new_zeros(signals.shape[1] + 2, requires_grad=True)  # the log of the factor, the bias, the weights
    optimiser = torch.optim.LBFGS([free], max_iter=30, tolerance_change=1e-6, line_search_fn="strong_wolfe")

    def objective() -> Tensor:
        optimiser.zero_grad()
        log_rise = (standard @ free[2:] + free[1] - 1).clamp(max=_MOST_LOG_RISE)
        log_temperature = functional.softplus(log_rise) + free[0].clamp(-5, 5)
        odds = -torch.addcmul(sizes, gaps, (-log_temperature).exp()).logsumexp(0)
        loss = functional.binary_cross_entropy_with_logits(odds, right, shares, reduction="sum")
        loss = loss + _CLEAN_PENALTY * ((odds.sigmoid() - right) @ among_clean).square()
        loss = loss + _DECAY / (2 * images) * free.square().sum()
        loss.backward()
        return loss.detach()

    optimiser.step(objective)
    found = free.detach()
    weight = found[2:] / scale
    return weight, found[1] - 1 - centre @ weight, found[0].clamp(-5, 5).exp()
