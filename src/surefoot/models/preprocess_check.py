"""When a model does poorly, try the few usual ways of preparing its images, and name one that is much better."""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import nn

from surefoot.core.images import Preprocess, in_network_order
from surefoot.models.examples import Accuracy, Examples, accuracy_of
from surefoot.models.logits import ScoreFormat
from surefoot.models.preprocess import normaliser

WRONG_PREPROCESSING = "The preprocessing seems to be wrong."  # how the warning begins

_IMAGENET_MEAN, _IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
_GOOD_ENOUGH = 0.9  # from this balanced accuracy on, no alternative is tried
_MUCH_BETTER, _STANDARD_ERRORS = 0.1, 3
_FIRST_BATCHES = 3  # every alternative is tried on so many batches, and only the two best on the rest


@torch.no_grad()
def check_preprocessing(
    module: nn.Module, scores: ScoreFormat, examples: Examples, preprocess: Preprocess, *, only_near_chance: bool
) -> tuple[str, ...]:
    """A warning for the verdict, if another usual preprocessing makes the model much more accurate.

    Args:
        module: The bare, trained network.
        scores: How its output is read.
        examples: Real images with labels, normalised as `preprocess` says.
        preprocess: What the run uses. It is never changed, since the user may mean to test just that.
        only_near_chance: Try alternatives only if the model does little better than guessing.
    """
    labels, count = examples.labels(scores.classes), len(examples.batches)
    if labels is None:
        return ()

    def accuracy(tried: Preprocess, batches: int) -> Accuracy:
        normalise = normaliser(tried)
        given = (examples.batches[number] for number in range(min(batches, count)))
        inputs = (normalise(preprocess.unnormalised(in_network_order(each, preprocess.bgr))) for each in given)
        return accuracy_of(module, scores, examples, inputs, labels)

    first = accuracy(preprocess, _FIRST_BATCHES)
    if first.value >= (first.clear_of_chance if only_near_chance else _GOOD_ENOUGH):
        return ()
    alternatives = dict(_alternatives(preprocess, channels=examples.batches[0].shape[1]))
    tried = {words: accuracy(each, _FIRST_BATCHES).value for words, each in alternatives.items()}
    promising = sorted(tried, key=lambda words: -tried[words])[:2]
    confirmed = {words: accuracy(alternatives[words], count) for words in promising if tried[words] > first.value}
    if not confirmed:
        return ()
    words, own = max(confirmed, key=lambda words: round(confirmed[words].value, 6)), accuracy(preprocess, count)
    best = confirmed[words]
    if best.value < max(own.value + _MUCH_BETTER, best.clear_of_chance) or not best.beats(own, _STANDARD_ERRORS):
        return ()
    return (
        f"{WRONG_PREPROCESSING} With {words}, the model's balanced accuracy on {len(own.by_image)} "
        f"images is {best.value:.0%}, against {own.value:.0%} in this run. "
        f"If it was trained that way, repeat the run with {_flags(alternatives[words], preprocess)}.",
    )


def _alternatives(own: Preprocess, channels: int) -> Iterator[tuple[str, Preprocess]]:
    """Yield each usual preprocessing with its description. The smallest change comes first, and so wins a tie."""
    colour = channels == 3
    mean, std = (_IMAGENET_MEAN, _IMAGENET_STD) if colour else ((0.449,), (0.226,))
    usual = {
        "pixels from 0 to 1": ((0.0,), (1.0,)),
        "ImageNet's mean and std": (mean, std),
        "pixels from -1 to 1": ((0.5,), (0.5,)),
        "pixels from 0 to 255": ((0.0,), (1 / 255,)),
        "pixels from 0 to 255, less ImageNet's mean": (mean, (1 / 255,)),
    }
    order = f"the colours in {'RGB' if own.bgr else 'BGR'} order"
    if colour:
        yield order, replace(own, bgr=not own.bgr)
    others = {words: pair for words, pair in usual.items() if pair != (own.mean, own.std)}
    yield from ((words, replace(own, mean=pair[0], std=pair[1])) for words, pair in others.items())
    for words, pair in others.items() if colour else ():
        yield f"{order} and {words}", replace(own, mean=pair[0], std=pair[1], bgr=not own.bgr)


def _flags(wanted: Preprocess, own: Preprocess) -> str:
    """Return the command-line flags that turn the run's own preprocessing into the wanted one."""
    step = -1 if wanted.bgr else 1  # they are stated in the network's order
    mean, std = (",".join(f"{value:.6g}" for value in values[::step]) for values in (wanted.mean, wanted.std))
    order = " --bgr" if wanted.bgr else " --no-bgr" if own.bgr else ""
    return f"--mean {mean} --std {std}{order}"
