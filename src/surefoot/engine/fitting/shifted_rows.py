"""The rows of shifted held-out images that `+shift-aware` is fitted on."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch

from surefoot.core.columns import join_on_host
from surefoot.core.devices import sent
from surefoot.core.images import Batch
from surefoot.core.pipeline import Pipeline, Rows
from surefoot.core.seeds import reseed
from surefoot.core.shift import Shift
from surefoot.core.task import Task
from surefoot.data.stream import Feed
from surefoot.engine.context import RunContext
from surefoot.posthoc.calibrators.shift_aware import images_to_shift
from surefoot.shifts.batches import shifted
from surefoot.shifts.catalogue import FAMILIES, SHIFTS


def with_shifted(context: RunContext, held_out: Feed, versions: Sequence[Pipeline], clean: Rows) -> Rows:
    """On the CPU: the clean rows, then those of some of their images under one shift of each family."""
    feed, pieces = held_out.random_part(images_to_shift(held_out.shape)), [_of_family(clean, 0)]
    # A part numbers its blocks anew, but a copy must be left out wherever its image is.
    block_of = dict(zip(held_out.images.ids, held_out.blocks.tolist(), strict=True))
    blocks = torch.tensor([block_of[name] for name in feed.images.ids])
    title = "Shifted held-out images, to calibrate on"
    with context.progress.step(title, len(feed) * len(FAMILIES)) as advance, torch.inference_mode():
        for fold, batch in feed.batches():
            copies = replace(batch, blocks=sent(blocks[batch.positions], batch.blocks.device))
            for family, number in FAMILIES.items():
                mixed = _under_family(context.task, copies, family, feed.seeds[batch.positions])
                pieces.append(_of_family(context.task.rows(versions[fold](mixed), mixed), number))
                advance(len(batch))
    rows = Rows(**join_on_host([vars(piece) for piece in pieces]))
    # A model that normalises each image has no answer for a blank one, which is no fault of the user's images.
    answered = rows.logits.amax(1).isfinite()
    return rows if answered.all() else rows.select(answered)


def _of_family(rows: Rows, family: int) -> Rows:
    features = None if rows.features is None else rows.features.mean(1, keepdim=True)
    class_blocks = torch.zeros_like(rows.labels) if family else rows.class_blocks  # only clean rows are counted
    families = torch.full((len(rows),), family)
    return replace(rows, member_logits=None, features=features, families=families, class_blocks=class_blocks)


def _under_family(task: Task, batch: Batch, family: str, seeds: torch.Tensor) -> Batch:
    """Each image under one of the family's shifts and strengths, drawn by its seed. No shift changes a label."""
    assert batch.images is not None
    choices, images = list(_choices(family)), torch.empty_like(batch.images)
    drawn = reseed(seeds, "fitting", family) % len(choices)
    for choice in drawn.unique().tolist():
        places = sent((drawn == choice).nonzero()[:, 0], images.device)
        some = replace(batch, images=batch.images[places], seeds=batch.seeds[places], targets=None)
        changed = shifted(task, some, *choices[choice]).images
        assert changed is not None
        images.index_copy_(0, places, changed)
    return replace(batch, images=images)


def _choices(family: str) -> Iterator[tuple[Shift, float]]:
    """The default strengths, and twice the harshest, under which answers come near to guesses."""
    for shift in SHIFTS.values():
        if shift.family == family:
            yield from ((shift, each) for each in (*shift.strengths, min(2 * shift.strengths[-1], shift.strongest)))
