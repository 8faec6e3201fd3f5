"""What a score is."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from typing import Self

from torch import Tensor

from surefoot.core.pipeline import Output, Reference, Rows, Stage


class Score(Stage):
    """A stage that sets `Output.score`, and leaves the probabilities as they are."""

    reads_features = False

    @classmethod
    def fit(cls, rows: Rows, references: Sequence[Reference] = ()) -> Self:
        """`references` has one for each network, if the score `reads_features` and the model has any."""
        return cls({})

    @abstractmethod
    def score(self, output: Output) -> Tensor:
        """(rows, *spatial)."""

    def apply(self, output: Output) -> Output:
        return replace(output, score=self.score(output))
