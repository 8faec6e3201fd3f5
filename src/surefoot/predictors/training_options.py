"""What a user can state about training: the [training] table of a study file."""

from typing import Literal

import torch
from pydantic import Field, field_validator

from surefoot.core.errors import unknown_name
from surefoot.core.options import Options
from surefoot.shifts.augment import AUGMENTATIONS


class TrainingOptions(Options):
    epochs: int = Field(20, ge=0)  # 0 takes the model's weights as they are
    finetune_epochs: int = Field(10, ge=1)
    batch_size: int = Field(128, ge=1)
    optimizer: Literal["adam", "adamw", "sgd"] = "adamw"
    learning_rate: float = Field(1e-3, gt=0)
    finetune_learning_rate: float | None = Field(None, gt=0)  # a tenth of `learning_rate` unless given
    weight_decay: float = Field(0.0, ge=0)
    schedule: Literal["cosine", "constant"] = "cosine"
    augment: dict[str, float] = Field(default_factory=dict)
    size: tuple[int, int] | None = None  # for sets of mixed sizes
    freeze: tuple[str, ...] = ()  # module names or patterns
    mixed_precision: bool | None = None  # bfloat16, where the hardware has it; unless given, on a GPU only

    @field_validator("augment")
    @classmethod
    def _known_augmentations(cls, amounts: dict[str, float]) -> dict[str, float]:
        for name in amounts.keys() - set(AUGMENTATIONS):
            raise unknown_name("augmentation", name, AUGMENTATIONS)
        return amounts

    def mixes_precision(self, device: torch.device) -> bool:
        return device.type == "cuda" if self.mixed_precision is None else self.mixed_precision

    def for_finetuning(self) -> "TrainingOptions":
        rate = self.finetune_learning_rate or self.learning_rate / 10
        return self.model_copy(update={"epochs": self.finetune_epochs, "learning_rate": rate})
