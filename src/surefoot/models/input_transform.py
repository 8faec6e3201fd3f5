"""Decide whether torchvision's GoogLeNet or Inception v3 was trained with `transform_input`.

That setting rescales the input inside the network. torchvision turns it on with its pretrained weights and leaves it
off otherwise, and a checkpoint does not record it.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from surefoot.models.examples import Accuracy, Examples, accuracy_of
from surefoot.models.logits import ScoreFormat


@torch.no_grad()
def choose_input_transform(members: Sequence[Any], scores: ScoreFormat, examples: Examples) -> tuple[bool, str]:
    """Set `transform_input` on the networks to what fits their weights. Returns the setting, and a note of why."""
    network, labels = members[0], examples.labels(scores.classes)
    batches = [examples.batches[number] for number in range(min(4, len(examples.batches)))]
    misfit: dict[bool, float] = {}
    accuracy: dict[bool, Accuracy] = {}
    for setting in (True, False):
        network.transform_input = setting
        misfit[setting] = _misfit_of_first_norm(network, batches)
        if labels is not None:
            accuracy[setting] = accuracy_of(network, scores, examples, batches, labels)
    chosen, reason = misfit[True] <= misfit[False], "the statistics in its first BatchNorm layer fit that better"
    if accuracy and accuracy[not chosen].beats(accuracy[chosen], standard_errors=2):
        chosen, reason = not chosen, "it is more accurate that way"
    for member in members:
        member.transform_input = chosen
    return chosen, (
        f"The model was run with transform_input={chosen}, because {reason}. "
        f"To overrule that, give --set model.arguments.transform_input={str(not chosen).lower()}."
    )


def _misfit_of_first_norm(network: nn.Module, batches: Sequence[Tensor]) -> float:
    """How far the inputs of the first BatchNorm layer lie from the mean and spread that it saw in training."""
    norm: Any = next(layer for layer in network.modules() if isinstance(layer, nn.BatchNorm2d))
    seen: list[Tensor] = []
    with norm.register_forward_pre_hook(lambda _, given: seen.append(given[0][..., ::4, ::4].movedim(1, 0).flatten(1))):
        for images in batches:
            network(images)
    variance, mean = torch.var_mean(torch.cat(seen, 1), 1)
    spread, learned = ((each + 1e-8).sqrt() for each in (variance, norm.running_var))
    return float(((spread / learned).log().abs() + (mean - norm.running_mean).abs() / learned).median())
