"""The [task] table of a multi-label run."""

from typing import Annotated

from pydantic import BeforeValidator, Field

from surefoot.core.options import Options
from surefoot.data.saved.logits import Kind
from surefoot.predictors.options import split_at_commas

TAG_THRESHOLD = 0.5


class MultiLabelOptions(Options):
    kind: Kind | None = None  # of saved outputs
    tag_threshold: float = Field(TAG_THRESHOLD, gt=0, lt=1)  # the model as it is gives a label above this probability
    labels: Annotated[tuple[str, ...], BeforeValidator(split_at_commas)] = ()  # only these are judged
    separator: str = ""  # between the labels in one cell of a table; by default it is inferred
