"""The settings of a detection run: the [task] table of a study file."""

from typing import Literal

from pydantic import Field

from surefoot.core.options import Options


class DetectionOptions(Options):
    threshold: float = Field(0.3, ge=0, le=1)  # the raw score from which a box is counted and calibrated
    floor: float = Field(0.001, ge=0, le=1)  # a network's boxes under this score are dropped, for AP too
    cap: int = Field(100, ge=1, le=10_000)  # boxes of one class in one image that COCO's AP looks at
    nms: float | None = Field(None, gt=0, le=1)  # the IoU from which boxes suppress each other; None: the model's
    merge: Literal["auto", "heads", "clusters"] = "auto"  # auto: heads where they are anchors
    cluster_iou: float = Field(0.6, gt=0, le=1)
    votes: int = Field(1, ge=1)  # the fewest passes that a cluster needs
    precision: float | None = Field(None, gt=0, le=1)  # the aim of recommended thresholds; None: the best LRP
    names: str = ""  # a file of the class names behind the numbers in saved boxes
    boxes_only: bool = False  # judge by upright boxes a model that gives masks, or labels that are oriented boxes
    ood_images: int | None = Field(None, ge=1)  # how many unknown images a file of saved boxes covers
    # A file for the recommended method's boxes. It changes no result, so it stays out of the cache's keys.
    save: str = Field("", repr=False)

    @property
    def most_boxes(self) -> int:
        """The most boxes that are kept of a network's output for one image."""
        return max(self.cap, 300)
