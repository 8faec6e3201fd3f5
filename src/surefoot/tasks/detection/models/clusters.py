"""Merging the finished boxes of several passes or members."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from surefoot.tasks.detection.boxes import Found, overlap


def clustered(passes: Sequence[Found], least_iou: float, votes: int) -> Found:
    """Boxes of one class that overlap, at most one from each pass, become one box (Miller et al. 2018).

    Its score is the mean over all the passes, those that missed it counting 0. A box seen once has no spread.
    """
    table = torch.cat([found.table for found in passes])
    voters = np.repeat(np.arange(len(passes)), [len(found.table) for found in passes])
    corners = table[:, :4].numpy()
    labels = table[:, 4].numpy()
    groups = np.full(len(table), -1)
    for leader in table[:, 5].argsort(descending=True, stable=True).tolist():
        if groups[leader] < 0:
            free = np.flatnonzero((groups < 0) & (labels == labels[leader]) & (voters != voters[leader]))
            ious = overlap(corners[free], corners[leader])
            near = free[np.argsort(-ious, kind="stable")[: np.count_nonzero(ious >= least_iou)]]
            groups[leader] = groups[near[np.unique(voters[near], return_index=True)[1]]] = leader
    leaders, group, sizes = torch.from_numpy(groups).unique(return_inverse=True, return_counts=True)

    def summed(values: Tensor) -> Tensor:
        return values.new_zeros(len(sizes), values.shape[1]).index_add_(0, group, values)

    means = summed(table[:, :4]) / sizes[:, None]
    spread = (summed((table[:, :4] - means[group]).square()) / sizes[:, None]).sqrt()
    spread[sizes == 1] = torch.nan
    merged = torch.column_stack([means, table[leaders, 4], summed(table[:, 5:]) / len(passes)])
    kept = sizes >= min(votes, len(passes))

    def averaged(name: str, count: Tensor | int) -> Tensor | None:
        columns = [getattr(found, name) for found in passes]
        return None if columns[0] is None else (summed(torch.cat(columns)) / count)[kept]

    return Found(merged[kept], spread[kept], averaged("probs", len(passes)), averaged("logits", sizes[:, None]))
