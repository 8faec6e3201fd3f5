"""What stages are fitted on: rows of held-out outputs, and each network's features on training images."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from surefoot.core.digest import digest
from surefoot.core.pipeline import Pipeline, Predictor, Reference, Rows, Stage
from surefoot.data.stream import Feed
from surefoot.engine.context import RunContext
from surefoot.engine.fitting.batch_outputs import BatchOutputs
from surefoot.methods.network import Network, NetworkPredictor
from surefoot.methods.recipes import Recipe
from surefoot.models.features import head_weights
from surefoot.posthoc.calibrators.shift_aware import ShiftAware
from surefoot.posthoc.row_sample import RowSample, most_rows
from surefoot.posthoc.scores.privacy import reveals_images
from surefoot.shifts.catalogue import FAMILIES

Samplings = tuple[tuple[str, ...], ...]  # one for each version of a method

_REFERENCE_IMAGES = 10_000


@dataclass
class FitData:
    """Each part is made once, for all the methods that want it."""

    context: RunContext
    held_out: Feed
    training: Feed | None = None
    families: Sequence[str] = ()  # of the shifts that methods will be measured under
    apart: set[tuple[str, ...]] = field(default_factory=set)  # the networks whose passes are kept apart
    _rows: dict[tuple[Samplings, bool], Rows] = field(default_factory=dict)
    calibrators: dict[object, list[list[Stage]]] = field(default_factory=dict)  # by version; shared between scores
    _references: dict[str, Reference] = field(default_factory=dict)

    def unseen_families(self, recipe: Recipe) -> list[str]:
        """Of shift: the method is measured under each with a calibrator that was fitted without it."""
        return [family for family in FAMILIES if family in self.families and recipe.calibrator == ShiftAware.name]

    def collect(self, wanted: Sequence[Sequence[Pipeline]]) -> None:
        """One pass over the held-out images, for methods with these versions."""
        missing = {
            _samplings(versions): versions for versions in wanted if (_samplings(versions), False) not in self._rows
        }
        if not missing:
            return
        context, feed = self.context, self.held_out
        # Members take room, and a calibrator's rows must not depend on whether a score wants them.
        samples: dict[tuple[Samplings, bool], RowSample] = defaultdict(RowSample)
        with context.progress.step("Held-out images, to calibrate on", len(feed)) as advance, torch.inference_mode():
            for fold, batch in feed.batches(self._worth_reading(next(iter(missing.values()))[0])):
                outputs = BatchOutputs(context, feed, batch)
                for samplings, versions in missing.items():
                    output = feed.watch.checked(outputs.uncalibrated(versions[fold]), batch)
                    merged = replace(output, member_logits=None, features=None, spreads=None)
                    for apart in {False, output.member_logits is not None}:
                        sample = samples[samplings, apart]
                        sample.add(context.task.rows_up_to(sample.highest, output if apart else merged, batch))
                outputs.spool()
                advance(len(batch))
        for key, sample in samples.items():
            rows = sample.rows()
            by_image = context.task.one_row_per_image
            self._rows[key] = replace(rows, class_blocks=rows.blocks_by_class[rows.labels]) if by_image else rows

    def _worth_reading(self, pipeline: Pipeline) -> Tensor | None:
        """Of saved outputs whose rows are their images, those that can get into a sample. None stands for all."""
        feed, task = self.held_out, self.context.task
        if feed.images.images is not None or not task.one_row_per_image:
            return None
        most = most_rows(pipeline.uncalibrated(feed.first(), {}).logits.shape[1])
        return feed.seeds <= feed.seeds.kthvalue(min(most, len(feed))).values

    def rows(self, versions: Sequence[Pipeline], apart: bool = False) -> Rows:
        self.collect([versions])
        return self._rows.get((_samplings(versions), apart), self._rows[_samplings(versions), False])

    def references(self, predictors: Sequence[Predictor], rows: Rows, places: Tensor | None) -> list[Reference]:
        """One for each network: from the training images or, without any, from these rows, or those at these places."""
        networks = [each.network for each in predictors if isinstance(each, NetworkPredictor)]
        if rows.features is None:
            return []
        if self.training is not None:
            return [self._on_training_images(network) for network in networks]
        which = digest(rows.seeds)  # an ensemble's sample of rows may be smaller than its first member's
        keys = [digest(each.key, which) for each in predictors]
        for key, network, passes in zip(keys, networks, rows.features.chunk(len(networks), 1), strict=True):
            if key not in self._references:
                self._references[key] = self._reference(network, passes.mean(1), rows, held_out=True)
        whole = [self._references[key] for key in keys]
        return whole if places is None else [each.select(places) for each in whole]

    def _on_training_images(self, network: Network) -> Reference:
        network = replace(network, dropout=None)
        if network.key not in self._references:
            assert self.training is not None
            task = self.context.task
            feed = self.training.random_part(_REFERENCE_IMAGES)
            sample = RowSample()
            pipeline = Pipeline((NetworkPredictor(network),), task.merge_apart)
            with self.context.progress.step("Training images, for their features", len(feed)) as advance:
                for _, batch in feed.batches():
                    sample.add(task.rows(pipeline(batch), batch))
                    advance(len(batch))
            rows = sample.rows()
            assert rows.features is not None
            self._references[network.key] = self._reference(network, rows.features[:, 0], rows, held_out=False)
        return self._references[network.key]

    def _reference(self, network: Network, features: Tensor, rows: Rows, held_out: bool) -> Reference:
        weight, bias = (each.to(features.device) for each in head_weights(network.last_layer))
        revealing = reveals_images(features, rows.thumbnails, math.prod(self.held_out.shape))
        return Reference(features.contiguous(), rows.labels, weight, bias, held_out, revealing)


def _samplings(versions: Sequence[Pipeline]) -> Samplings:
    return tuple(each.sampling for each in versions)
