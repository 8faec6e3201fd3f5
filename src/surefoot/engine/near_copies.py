"""Leaving out the held-out images that nearly copy a training image, and listing them for the report."""

import torch

from surefoot.core.digest import digest
from surefoot.core.exhibits import Gallery, Picture, RoutineNote, Table
from surefoot.core.images import ImageSet
from surefoot.core.storage import Entry
from surefoot.data.near_copies import NearCopy, fingerprints, has_pictures, near_copies, pixels_at
from surefoot.data.splits import sample, subset
from surefoot.engine.context import RunContext
from surefoot.engine.progress import Progress
from surefoot.engine.splits import Splits
from surefoot.tasks.pictures import picture

_MOST_TRAINING_IMAGES = 200_000
_HARMLESS_SHARE = 0.01  # so many copies lower the error by at most a hundredth of itself
_WORTH_A_STEP = 2000  # fewer images are searched too quickly to show in the progress
_PAIRS_SHOWN = 8


def leave_out_near_copies(context: RunContext, splits: Splits) -> tuple[tuple[Table, ...], tuple[Gallery, ...]]:
    """Drop them from the test and validation sets, as identical images were, and return what shows the pairs."""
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
            setattr(splits, role, _without(images, role, copies, splits))
    if not rows:
        return (), ()
    title, columns = "Near-copies of training images", ("set", "id", "training_id", "similarity")
    explanation = "Held-out images that are a training image again, but for small changes. The closest come first."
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


def _without(images: ImageSet, role: str, copies: list[NearCopy], splits: Splits) -> ImageSet:
    """Drop the copies, and say so. They stay if they are very few, as in most standard test sets, or are all."""
    are = "is a near-copy of a training image" if len(copies) == 1 else "are near-copies of training images"
    said = f"{len(copies):,} of {len(images):,} {role} images {are}"
    if len(copies) < _HARMLESS_SHARE * len(images):
        splits.notes.append(RoutineNote(f"{said}, too few to flatter a figure. near_copies.csv lists the pairs."))
        return images
    if len(copies) == len(images):
        splits.warnings.append(f"{said}, so the figures flatter the model. Test on images that it has not seen.")
        return images
    splits.warnings.append(
        f"{said}, and {'was' if len(copies) == 1 else 'were'} left out. near_copies.csv lists the pairs."
    )
    keep = torch.ones(len(images), dtype=torch.bool)
    keep[[each.position for each in copies]] = False
    return subset(images, keep)
