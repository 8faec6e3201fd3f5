"""The contract by which a guard judges whole images, where an image has many answers: pixels or boxes."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import ClassVar

from torch import Tensor

from surefoot.core.images import Batch
from surefoot.core.predictions import Predictions

Tensors = Mapping[str, Tensor]
Tolerances = Mapping[str, float]


class ImageQuality(ABC):
    """How good all the answers for one image are, from 0 to 1, and what can be expected of that without labels.

    An image is right if its quality is within the user's tolerances. A guard's decider holds those, and whatever `fit`
    returns, among its tensors.

    Attributes:
        tolerances: The guard's options that say when an image is right, each with its default.
        expected_name: What the report calls the expected quality.
        metric: The name of the real quality among the guard's metrics, or "" if it only says right or wrong.
    """

    tolerances: ClassVar[Tolerances]
    expected_name: ClassVar[str]
    metric: ClassVar[str] = ""

    @abstractmethod
    def summarise(self, output: Predictions, batch: Batch) -> tuple[Tensor, Tensor | None]:
        """Return two tensors with a row for each image: a summary of its predictions, and one of how right they are.

        The first owes nothing to the labels. The second is None if the batch has none.
        """

    @abstractmethod
    def fit(self, summary: Tensor, truth: Tensor, tensors: Tensors) -> dict[str, Tensor]:
        """Calibrate the expected quality on held-out images, of which there may be none."""

    @abstractmethod
    def expected(self, summary: Tensor, tensors: Tensors) -> Tensor:
        """Return each image's expected quality. An export traces this, so it is plain torch."""

    @abstractmethod
    def real(self, truth: Tensor, tensors: Tensors) -> tuple[Tensor, Tensor]:
        """Return each image's real quality, which is NaN if nothing in it is labelled, and whether it is wrong."""

    @abstractmethod
    def usual_threshold(self, tolerances: Tolerances, has_promise: bool) -> float:
        """Return the least expected quality that a guard accepts by default. A promise may raise it."""

    @abstractmethod
    def wrong_in_words(self, tolerances: Tolerances) -> str:
        """Complete the sentence "Of the images, 10% ..." for the wrong ones."""
