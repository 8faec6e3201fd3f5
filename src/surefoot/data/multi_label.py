"""Signs that a set's images have several labels each, which surefoot refuses by name."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Sequence

from torch import Tensor

from surefoot.core.errors import InputError, some
from surefoot.core.images import ImageSet

_FEWEST_FILED_TWICE, _SHARE_FILED_TWICE = 5, 0.2  # fewer are more likely to be slips in the labelling


def multi_label_error(evidence: str) -> InputError:
    """The refusal. `evidence` is a sentence without its full stop."""
    return InputError(
        f"{evidence}. That is multi-label data, and surefoot judges one class an image. "
        "Judge one label at a time: its own output, against labels of 0 and 1."
    )


def check_names(names: Sequence[str], source: str, suspects: Sequence[str] | None = None) -> None:
    """Refuse labels such as "cat;dog", which list several others. `suspects` are those that the model does not know."""
    for name in names if suspects is None else suspects:
        parts = re.split(r"[\s,+]+", name)
        is_list = re.search(r"\w\s*[;|]\s*\w|^\[.+,.+\]$", name)
        if is_list or (len(parts) > 1 and set(parts) <= set(names)):
            raise multi_label_error(f"{source} has the label '{name}', which lists several classes")


def check_filed_once(images: ImageSet) -> None:
    """Refuse class folders in which many files lie in several classes at once."""
    if not isinstance(images.targets, Tensor) or not images.digests:
        return
    classes: dict[tuple[str, bytes], set[int]] = defaultdict(set)
    for name, content, label in zip(images.ids, images.digests, images.targets.tolist(), strict=True):
        classes[posixpath.basename(name), content].add(label)
    twice = {content: name for (name, content), labels in classes.items() if len(labels) > 1}
    if len(twice) >= max(_FEWEST_FILED_TWICE, _SHARE_FILED_TWICE * len(set(images.digests))):
        raise multi_label_error(
            f"{images.name}: {len(twice):,} images, such as {some(twice.values(), 3)}, are in several classes at once"
        )
