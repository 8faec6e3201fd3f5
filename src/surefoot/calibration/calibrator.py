"""What all calibrators share."""

from abc import abstractmethod

from surefoot.calibration.boxes import BoxCalibrator
from surefoot.core.estimator import Estimator
from surefoot.core.predictions import LabelledPredictions


class Calibrator(Estimator):
    """An estimator that changes the logits, so that the probabilities match how often the answers are right."""

    def fitted_to(self, held_out: LabelledPredictions) -> Estimator:
        """Boxes are calibrated class by class, and for their overlap as well as for being right."""
        if held_out.iou_targets is None:
            return self.fitted_to_logits(held_out)
        return BoxCalibrator(self.for_boxes()).fitted_to(held_out)

    @abstractmethod
    def fitted_to_logits(self, rows: LabelledPredictions) -> Estimator:
        """The fit itself, to (rows, classes) logits and their labels."""

    def for_boxes(self) -> Estimator:
        """The calibrator that boxes get in its place. It must keep the order of their scores."""
        return self
