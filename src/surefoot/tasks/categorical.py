"""The base of the tasks whose answer is a distribution over classes, for an image or for each of its pixels."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from surefoot.core.columns import join
from surefoot.core.images import Batch
from surefoot.core.pipeline import Raw
from surefoot.core.predictions import Predictions
from surefoot.core.task import Task
from surefoot.predictors.mixture import mix


@dataclass(frozen=True)
class Categorical(Task):
    """A task that merges passes by averaging their probabilities."""

    takes_heads = True

    def merge(self, passes: Iterable[Raw], batch: Batch) -> Predictions:
        """Average the passes. Each is logits, or a dict of `logits` with `features` or the network's own `score`."""
        scores: list[Tensor] = []

        def logits() -> Iterator[Tensor]:
            for parts in map(named_parts, passes):
                scores.extend([parts["score"]] if "score" in parts else [])
                yield parts["logits"]

        output = self.mixed(logits(), batch)
        return replace(output, score=torch.cat(scores).float().mean(0)) if scores else output

    def mixed(self, passes: Iterable[Tensor], batch: Batch) -> Predictions:
        """Average the probabilities of these logits, which are (passes, N, classes, *spatial)."""
        return mix(passes, information=False)

    def merge_with_members(self, passes: Iterable[Raw], batch: Batch) -> Predictions:
        held = list(passes)
        parts = [named_parts(raw) for raw in held]
        names = parts[0].keys() & {"logits", "features"}
        apart = {name: join([each[name] for each in parts]).float().movedim(0, 1) for name in sorted(names)}
        output = replace(self.merge(held, batch), member_logits=apart["logits"], features=apart.get("features"))
        return replace(output, channel_stds=parts[0]["channel_stds"][0]) if "channel_stds" in parts[0] else output


def named_parts(raw: Raw) -> dict[str, Tensor]:
    """Return a pass as a dict, even if it is only logits."""
    return raw if isinstance(raw, dict) else {"logits": raw}
