"""Listing the held-out images that nearly copy a training image.

They stay in their sets. Two photographs of a part on one fixture may differ only by a small defect, which no likeness
of pixels tells from the noise of encoding an image again. To drop such images could drop the very ones that matter.
"""

from collections.abc import Sequence

from torch import Tensor

from surefoot.core.digest import digest
from surefoot.core.exhibits import Gallery, Picture, RoutineNote, Table
from surefoot.core.images import ImageSet
from surefoot.core.storage import Entry
from surefoot.data.near_copies import NearCopy, fingerprints, has_pictures, near_copies, pixels_at
from surefoot.data.splits import sample
from surefoot.engine.context import RunContext
from surefoot.engine.progress import Progress
from surefoot.engine.splits import Splits
from surefoot.tasks.pictures import picture

_MOST_TRAINING_IMAGES = 200_000
_HARMLESS_SHARE = 0.01  # so many copies lower the error by at most a hundredth of itself
_NOTABLE_IN_A_CLASS = 0.05
_WORTH_A_STEP = 2000  # fewer images are searched too quickly to show in the progress
_PAIRS_SHOWN = 8


def list_near_copies(context: RunContext, splits: Splits) -> tuple[tuple[Table, ...], tuple[Gallery, ...]]:
    """Say how many the test and validation sets have, and return what shows the pairs."""
    if splits.train is None or not has_pictures(splits.train):
        return (), ()
    train = sample(splits.train, _MOST_TRAINING_IMAGES, context.settings.seed)
    if len(train) < len(splits.train):
        splits.notes.append(f"Near-copies were sought among a random {len(train):,} of the training images.")
    held_out = {role: images for role in ("test", "validation") if (images := getattr(splits, role))}
    rows: list[tuple[str, str, str, float]] = []
    pictures: list[Picture] = []
    for role, copies in _find(context, held_out, train).items():
        images = held_out[role]
        rows += [(role, images.ids[at], train.ids[original], similarity) for at, original, similarity in copies]
        for at, original, _ in copies[: _PAIRS_SHOWN - len(pictures) // 2]:
            pictures.append(picture(pixels_at(images, at), f"{role}\n{images.ids[at]}"))
            pictures.append(picture(pixels_at(train, original), f"training\n{train.ids[original]}"))
        if copies:
            _report(images, role, copies, context.task.classes, splits)
    if not rows:
        return (), ()
    title, columns = "Near-copies of training images", ("set", "id", "training_id", "similarity")
    explanation = (
        "Held-out images that look like a training image again, but for small changes. The closest come first."
    )
    table = Table("near_copies", title, explanation, columns, tuple(rows))
    return (table,), (Gallery(title, "Each is followed by its training image.", tuple(pictures)),)


def _find(context: RunContext, held_out: dict[str, ImageSet], train: ImageSet) -> dict[str, list[NearCopy]]:
    key = digest("near-copies", context.key, train.key, {role: images.key for role, images in held_out.items()})
    if (entry := context.cache.get(key)) is None:
        count = len(train) + sum(map(len, held_out.values()))
        progress = context.progress if count >= _WORTH_A_STEP else Progress()
        with progress.step("Looking for near-copies of training images", count) as advance:
            prints = fingerprints(train, advance)
            found = {
                role: near_copies(images, fingerprints(images, advance), train, prints)
                for role, images in held_out.items()
            }
        context.cache.put(key, entry := Entry({}, found))
    return {role: [NearCopy(*each) for each in copies] for role, copies in entry.info.items()}


def _report(images: ImageSet, role: str, copies: list[NearCopy], classes: Sequence[str], splits: Splits) -> None:
    """Warn if the copies are a notable part of the set or of one class. Most standard test sets have a few."""
    positions = [each.position for each in copies]
    are = "looks like a near-copy" if len(copies) == 1 else "look like near-copies"
    said = f"{len(copies):,} of {len(images):,} {role} images {are} of training images"
    if crowded := _crowded_class(images, positions, classes):
        said += f", among them {crowded}"
    elif len(copies) < _HARMLESS_SHARE * len(images):
        splits.notes.append(RoutineNote(f"{said}, too few to flatter a figure. near_copies.csv lists the pairs."))
        return
    splits.warnings.append(
        f"{said}. They were kept, since different photographs can look as alike. If the pairs in near_copies.csv are "
        "copies, the figures flatter the model: remove them, and run again."
    )


def _crowded_class(images: ImageSet, positions: list[int], classes: Sequence[str]) -> str:
    """Name a class that has far more than its part of the copies, as a rare one has if it was oversampled."""
    labels = images.targets
    if not isinstance(labels, Tensor) or labels.dim() != 1:
        return ""
    sizes, copies = (each.bincount(minlength=len(classes)) for each in (labels, labels[positions]))
    shares = (copies - 1) / sizes.clamp(min=1)  # one copy in a tiny class says nothing
    if shares[worst := int(shares.argmax())] < max(_NOTABLE_IN_A_CLASS, 2 * len(positions) / len(images)):
        return ""
    return f"{int(copies[worst]):,} of the {int(sizes[worst]):,} “{classes[worst]}” images"
