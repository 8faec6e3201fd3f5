"""What a score is."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from typing import Self

from torch import Tensor

from surefoot.core.pipeline import Inapplicable, Output, Reference, Rows, Stage


class Score(Stage):
    """A stage that sets `Output.score`, and leaves the probabilities as they are."""

    reads_features = False
    reads_members = False  # each pass's own logits
    keeps_features = False  # of single images, among its tensors

    @classmethod
    def fit(cls, rows: Rows, references: Sequence[Reference] = ()) -> Self:
        """`references` has one for each network, if the score `reads_features` and the model has any."""
        return cls({})

    @abstractmethod
    def score(self, output: Output) -> Tensor:
        """(rows, *spatial)."""

    def apply(self, output: Output) -> Output:
        return replace(output, score=self.score(output))


def members(output: Output) -> tuple[Tensor, ...]:
    """Each member's (rows, classes, *spatial) logits. A lone pass need not have been kept apart."""
    if output.member_logits is not None:
        return output.member_logits.unbind(1)
    if output.claimed is not None:
        raise Inapplicable("it needs every class's output, and there is only a class and its confidence")
    return (output.logits,)
