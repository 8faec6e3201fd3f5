"""What stages are fitted on: rows of held-out outputs, and each network's features on training images."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from surefoot.core.digest import digest
from surefoot.core.images import Batch
from surefoot.core.pipeline import Pipeline, Predictor, Reference, Rows, Stage
from surefoot.data.stream import Feed
from surefoot.engine.workbench import Workbench
from surefoot.methods.network import Network, NetworkPredictor
from surefoot.models.features import head_weights
from surefoot.posthoc.row_sample import RowSample

Source = tuple[tuple[str, ...], ...]  # the sampling of each version of a method

_REFERENCE_IMAGES = 10_000


@dataclass
class Material:
    """Each part is made once, for all the methods that want it."""

    bench: Workbench
    held_out: Feed
    training: Feed | None = None
    families: Sequence[str] = ()  # of the shifts that methods will be measured under
    apart: set[tuple[str, ...]] = field(default_factory=set)  # the networks whose passes are kept apart
    _rows: dict[tuple[Source, bool], Rows] = field(default_factory=dict)
    calibrators: dict[object, list[list[Stage]]] = field(default_factory=dict)  # by version; shared between scores
    _references: dict[str, Reference] = field(default_factory=dict)

    def collect(self, wanted: Sequence[Sequence[Pipeline]]) -> None:
        """One pass over the held-out images, for methods with these versions."""
        missing = {_source(versions): versions for versions in wanted if (_source(versions), False) not in self._rows}
        if not missing:
            return
        bench, feed = self.bench, self.held_out
        # Members take room, and a calibrator's rows must not depend on whether a score wants them.
        samples = {(source, apart): RowSample() for source in missing for apart in (False, True)}
        with bench.progress.step("Held-out images, to calibrate on", len(feed)) as advance, torch.inference_mode():
            for fold, batch in feed.batches():
                shared = earlier_work(bench, feed, batch, [versions[fold] for versions in missing.values()])
                for source, versions in missing.items():
                    output = bench.checked(versions[fold].uncalibrated(batch, shared), batch, feed)
                    rows = bench.task.rows(replace(output, member_logits=None, features=None), batch)
                    samples[source, False].add(rows)
                    samples[source, True].add(rows if output.member_logits is None else bench.task.rows(output, batch))
                keep_work(bench, feed, batch, [versions[fold] for versions in missing.values()], shared)
                advance(len(batch))
        self._rows |= {key: sample.rows() for key, sample in samples.items()}

    def rows(self, versions: Sequence[Pipeline], apart: bool = False) -> Rows:
        self.collect([versions])
        return self._rows[_source(versions), apart]

    def references(self, predictors: Sequence[Predictor], rows: Rows) -> list[Reference]:
        """One for each network: from the training images or, without any, from these rows."""
        networks = [each.network for each in predictors if isinstance(each, NetworkPredictor)]
        if rows.features is None:
            return []
        if self.training is not None:
            return [self._on_training_images(network) for network in networks]
        first_passes = rows.features.unflatten(1, (len(networks), -1))[:, :, 0].unbind(1)
        which = digest(rows.seeds)  # so that all the scores of one fold share one fit
        return [
            self._references.setdefault(digest(each.key, which), _reference(network, features, rows, True))
            for each, network, features in zip(predictors, networks, first_passes, strict=True)
        ]

    def _on_training_images(self, network: Network) -> Reference:
        network = replace(network, dropout=None)
        if network.key not in self._references:
            assert self.training is not None
            task, feed, sample = self.bench.task, self.training.part(_REFERENCE_IMAGES), RowSample()
            pipeline = Pipeline((NetworkPredictor(network),), task.merge_apart)
            with self.bench.progress.step("Training images, for their features", len(feed)) as advance:
                for _, batch in feed.batches():
                    sample.add(task.rows(pipeline(batch), batch))
                    advance(len(batch))
            rows = sample.rows()
            assert rows.features is not None
            self._references[network.key] = _reference(network, rows.features[:, 0], rows, False)
        return self._references[network.key]


def earlier_work(bench: Workbench, feed: Feed, batch: Batch, pipelines: Sequence[Pipeline]) -> dict[Any, Any]:
    """The outputs that fitting computed for this clean batch, for pipelines to share."""
    keys = {each.sampling: _spool_key(feed, batch, each) for each in pipelines}
    found = {sampling: bench.spool.get(key) for sampling, key in keys.items()}
    return {sampling: output for sampling, output in found.items() if output is not None}


def keep_work(bench: Workbench, feed: Feed, batch: Batch, pipelines: Sequence[Pipeline], done: dict[Any, Any]) -> None:
    """For `earlier_work` to find."""
    for pipeline in pipelines if batch.images is not None else ():
        bench.spool.put(_spool_key(feed, batch, pipeline), done[pipeline.sampling])


def _reference(network: Network, features: torch.Tensor, rows: Rows, held_out: bool) -> Reference:
    weight, bias = head_weights(network.last_layer)
    return Reference(features.contiguous(), rows.labels, weight.to(features.device), bias.to(features.device), held_out)


def _source(versions: Sequence[Pipeline]) -> Source:
    return tuple(each.sampling for each in versions)


def _spool_key(feed: Feed, batch: Batch, pipeline: Pipeline) -> tuple[Any, ...]:
    return feed.whole or feed.key, tuple(feed.seeds[batch.positions].tolist()), pipeline.sampling
