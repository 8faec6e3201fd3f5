"""The gate: one score against both mistakes and unknowns, fitted with no example of an unknown.

P(right and familiar) = confidence × (1 − P(unfamiliar)), where the second factor falls as the features leave those of
familiar images. Without features it is the confidence alone.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Self

import torch
from torch import Tensor
from torch.nn import functional

from surefoot.core.pipeline import Output, Reference, Rows
from surefoot.posthoc.scores.score import Score

_BANK, _FEWEST_ROWS = 2048, 20
_SLOPE, _OFFSET = 2.0, -5.0


class Gate(Score):
    name = "gate"
    reads_features = True

    @classmethod
    def fit(cls, rows: Rows, references: Sequence[Reference] = ()) -> Self:
        if not references or rows.features is None or len(rows) < _FEWEST_ROWS or len(rows.blocks.unique()) < 2:
            return cls({}, "confidence alone")
        kept = slice(None, None, -(-len(references[0].features) // _BANK))
        bank = torch.stack([functional.normalize(each.features[kept]).T for each in references])
        similarities = _similarities(rows.features, bank)
        if references[0].held_out:
            similarities.masked_fill_(rows.blocks[:, None] == rows.blocks[kept], -1)
        nearness = similarities.amax(2).mean(0)
        slope = -_SLOPE / nearness.std().clamp(min=1e-4)
        return cls(
            {"bank": bank, "slope": slope, "offset": _OFFSET - slope * nearness.mean()}, "confidence and novelty"
        )

    def score(self, output: Output) -> Tensor:
        score = self.apply(output).score
        assert score is not None
        return score

    def apply(self, output: Output) -> Output:
        right = _log_odds(output)
        if not self.tensors or output.features is None:
            return replace(output, score=right)
        nearness = _similarities(output.features, self.tensors["bank"]).amax(2).mean(0)
        novelty = nearness * self.tensors["slope"] + self.tensors["offset"]
        against = torch.stack([-right, novelty, novelty - right]).logsumexp(0)
        return replace(output, score=-against, novelty=novelty)


def _similarities(features: Tensor, bank: Tensor) -> Tensor:
    """(networks, rows, bank). A network's passes are averaged first."""
    return functional.normalize(features.unflatten(1, (len(bank), -1)).mean(2), dim=2).transpose(0, 1) @ bank


def _log_odds(output: Output) -> Tensor:
    """Of the answer's being right. Unlike the confidence, it does not saturate."""
    logits = output.logits.clamp(min=-1e4)
    if output.claimed is not None:
        return logits[:, 1] - logits[:, 0]
    top, label = logits.max(1, keepdim=True)
    return top[:, 0] - logits.scatter(1, label, -2e4).logsumexp(1)
