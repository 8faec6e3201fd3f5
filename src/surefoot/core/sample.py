"""Answers in flat rows, on which a guard's thresholds are set and tested."""

from dataclasses import dataclass

from torch import Tensor

from surefoot.core.pipeline import Output


@dataclass(frozen=True)
class Sample:
    """A row for an image, a box or a randomly drawn pixel."""

    output: Output  # with no spatial axes
    truth: Tensor | None  # the true class; -1 where nothing is there, and None on unlabelled images
    images: Tensor  # each row's place in the batch
    # False for a row that only fills a place: leaving it out would mean waiting for the device to count them.
    counted: Tensor | bool = True
    stands_for: Tensor | float = 1.0  # how many of its image's answers each row represents, where rows were drawn

    @property
    def weights(self) -> Tensor:
        """With these, a sum over the rows estimates the sum over all the answers."""
        return self.output.logits.new_ones(len(self.images)) * self.counted * self.stands_for

    def by_image(self, values: Tensor, images: int) -> Tensor:
        return self.output.logits.new_zeros(images).index_add_(0, self.images, values.float() * self.counted)

    def select(self, rows: Tensor) -> "Sample":
        """Of a sample in which every row counts, and counts once."""
        output = self.output
        claimed, score, novelty, truth = (
            None if each is None else each[rows] for each in (output.claimed, output.score, output.novelty, self.truth)
        )
        extras = {name: each[rows] for name, each in output.extras.items() if isinstance(each, Tensor)}
        picked = Output(output.logits[rows], claimed, extras=extras, score=score, novelty=novelty)
        return Sample(picked, truth, self.images[rows])
