"""What a score is."""

from abc import abstractmethod
from dataclasses import replace
from typing import ClassVar, Self

from torch import Tensor

from surefoot.core.estimator import Estimator, Inapplicable
from surefoot.core.predictions import LabelledPredictions, Predictions


class Score(Estimator):
    """A stage that sets `Predictions.score`, and leaves the probabilities as they are."""

    is_log_odds: ClassVar[bool] = False  # so that a threshold on it can be given as a probability

    def fitted_to(self, held_out: LabelledPredictions) -> Self:
        return self.with_state({})

    @abstractmethod
    def score(self, output: Predictions) -> Tensor:
        """(rows, *spatial)."""

    def apply(self, output: Predictions) -> Predictions:
        return replace(output, score=self.score(output))


def members(output: Predictions) -> tuple[Tensor, ...]:
    """Each member's (rows, classes, *spatial) logits. A lone pass need not have been kept apart."""
    if output.member_logits is not None:
        return output.member_logits.unbind(1)
    if output.top_label is not None:
        raise Inapplicable("it needs every class's output, and there is only a class and its confidence")
    return (output.logits,)
