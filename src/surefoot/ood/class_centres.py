"""A linear discriminant analysis of embeddings: which class an image looks like to the encoder, and how clearly."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from surefoot.core.predictions import FEWEST_OF_A_CLASS, FOLDS, LabelledPredictions, Predictions
from surefoot.ood.features import Tensors, principal_axes, unit

_SHRINKAGE = 0.6  # of the covariance within classes, towards a sphere
_PARTS = 10  # the held-out images are split into so many, each compared with centres that were fitted on the others
_TINY = 1e-12


class Likeness(NamedTuple):
    """How some embeddings lie among the classes' centres. Each tensor has an entry for each row."""

    judged: Tensor  # booleans: the model's answer is a class that has a centre
    label: Tensor  # the class whose centre is nearest
    agreement: Tensor  # the cosine with the centre of the model's answer, less the highest with any other
    distance: Tensor  # log(the distance to the nearest centre / the mean distance to all), with both squared
    angle: Tensor  # minus the highest cosine with a centre
    like_unknowns: Tensor  # the cosine with the centre of the examples of unknowns, or NaN if there is none


def fit_centres(rows: LabelledPredictions, kept: Tensor | None = None, kept_unknowns: Tensor | None = None) -> Tensors:
    """Fit the centre of each class that has enough images, one covariance, and the centre of any unknowns.

    Which classes have enough is decided on all the held-out images, so that no fit can learn from what it leaves out.

    Args:
        rows: The held-out rows, with their embeddings and any of training images and of unknowns.
        kept: Booleans that mark the rows to fit on. By default, all are taken.
        kept_unknowns: The same for the unknowns.

    Returns:
        The fitted tensors, of which there are none if under two classes have enough images.
    """
    assert rows.embedding is not None
    classes, covered = rows.logits.shape[1], rows.well_covered
    embeddings, labels = (each if kept is None else each[kept] for each in (rows.embedding, rows.labels))
    if (training := rows.training_embeddings) is not None:
        covered = covered | (training.labels.bincount(minlength=classes) >= FEWEST_OF_A_CLASS)
        embeddings, labels = torch.cat([embeddings, training.features]), torch.cat([labels, training.labels])
    points, labels = unit(embeddings[covered[labels]]), labels[covered[labels]]
    counts = labels.bincount(minlength=classes)
    if (counts > 0).sum() < 2:
        return {}
    means = points.new_zeros(classes, points.shape[1]).index_add_(0, labels, points) / counts.clamp(min=1)[:, None]
    origin, whitening = points.mean(0), _whitening(points - means[labels])
    fitted = {"origin": origin, "whitening": whitening, "centres": (means - origin) @ whitening, "present": counts > 0}
    if rows.unknowns is not None and (unknowns := rows.unknowns.embedding) is not None:
        unknowns = unknowns if kept_unknowns is None else unknowns[kept_unknowns]
        if len(unknowns) >= FEWEST_OF_A_CLASS:
            fitted["unknowns"] = unit((unit(unknowns).mean(0) - origin) @ whitening)
    return fitted


def likeness(fitted: Tensors, output: Predictions) -> Likeness:
    """Compare each row's embedding with the centres, and with the model's answer. Without centres, none is judged."""
    assert output.embedding is not None
    answers, nothing = output.logits.argmax(1, keepdim=True), torch.full_like(output.logits[:, 0], torch.nan)
    if not fitted:
        return Likeness(answers[:, 0] < 0, answers[:, 0], nothing, nothing, nothing, nothing)
    centres, present = fitted["centres"], fitted["present"]
    points = (unit(output.embedding) - fitted["origin"]) @ fitted["whitening"]
    products, own_squares, centre_squares = points @ centres.T, points.square().sum(1), centres.square().sum(1)
    cosines = torch.where(present, products * (own_squares[:, None] * centre_squares + _TINY).rsqrt(), -1)
    distances = (own_squares[:, None] - 2 * products + centre_squares).clamp(min=_TINY)
    nearest, label = torch.where(present, distances, torch.inf).min(1)
    return Likeness(
        judged=present[answers[:, 0]],
        label=label,
        agreement=cosines.gather(1, answers)[:, 0] - cosines.scatter(1, answers, -1).amax(1),
        distance=(nearest * present.sum() / (distances * present).sum(1)).log(),
        angle=-cosines.amax(1),
        like_unknowns=unit(points) @ fitted["unknowns"] if "unknowns" in fitted else nothing,
    )


def held_out_likeness(rows: LabelledPredictions, sample: LabelledPredictions) -> Likeness:
    """Compare a sample of the rows with centres that were fitted without their groups, as a new image's will be."""
    blocks = rows.blocks.unique()
    of_rows, of_sample = (torch.searchsorted(blocks, each.blocks) % _PARTS for each in (rows, sample))
    parts = of_sample.unique()
    found = [likeness(fit_centres(rows, of_rows != part), sample.select(of_sample == part)) for part in parts]
    return _in_order(found, of_sample)


def likeness_of_unknowns(rows: LabelledPredictions, unknowns: LabelledPredictions) -> Likeness:
    """Compare each example of an unknown with the classes, and with the other folds' examples.

    A run keeps each class of unknowns in one fold, so a likeness counts only as far as it carries to other classes.
    """
    folds = unknowns.blocks % FOLDS
    found = [
        likeness(fit_centres(rows, None, folds != fold), unknowns.select(folds == fold)) for fold in folds.unique()
    ]
    return _in_order(found, folds)


def _in_order(found: Sequence[Likeness], parts: Tensor) -> Likeness:
    """Join what was found for each part, from the lowest on, in the order of the rows."""
    order = parts.argsort(stable=True).argsort()
    return Likeness(*(torch.cat(column)[order] for column in zip(*found, strict=True)))


def _whitening(deviations: Tensor) -> Tensor:
    """Return the shrunk covariance of some (rows, width) deviations, to the power −1/2."""
    (count, width), (squares, axes) = deviations.shape, principal_axes(deviations)
    floor = _SHRINKAGE * squares.sum() / (count * width) + _TINY
    scales = ((1 - _SHRINKAGE) * squares / count + floor).rsqrt() - floor.rsqrt()
    return (axes * scales) @ axes.T + floor.rsqrt() * torch.eye(width, device=deviations.device)
