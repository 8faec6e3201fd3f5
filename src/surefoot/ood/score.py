"""The base class of scores, which gives each of them `fit` and `score_samples` on arrays."""

import warnings
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Self

import torch
from torch import Tensor

from surefoot.core.arrays import Void
from surefoot.core.errors import InputError
from surefoot.core.estimator import Estimator, Inapplicable
from surefoot.core.estimator_arrays import (
    ArrayStyle,
    GivenOutputs,
    check_order,
    column_names,
    labelled_rows,
    read_labels,
)
from surefoot.core.predictions import LabelledPredictions, Predictions
from surefoot.ood.arrays import centred_logits, read_features, read_members

NO_FEATURES = (
    "it needs an image's features, which only a PyTorch classifier with a linear last layer has "
    "(saved outputs, ONNX and TorchScript files, pixels and boxes have none)"
)

Inputs = dict[str, Any]  # the arrays that were passed, by the name of their argument

_CHUNK = 1 << 17  # logits for each thread


class Score(Estimator):
    """Gives each answer a number that is higher the more familiar its input is. It changes no answer.

    The methods take NumPy arrays, lists or tensors. They return tensors, on the same device, for tensors, and otherwise
    NumPy arrays. A score ignores the inputs that it does not read, so all scores can be called alike. A subclass
    implements `score`, and `fitted_to` if it has anything to fit.

    Attributes:
        stage_: The fitted step, as a run or a guard would hold it. Its `summary` says what was fitted.

    Example:
        >>> from surefoot import ood
        >>> ood.MaxLogit().score_samples(logits=[[6.0, 0.0], [1.0, 0.0]])
        array([6., 1.])
    """

    is_log_odds = False  # whether a threshold on it can be given as a probability
    sets_confidence = False  # whether it also corrects the probabilities, as a calibrator does
    main_input = "logits"  # what an array that is passed without a name is taken for
    needs_fit = False  # whether `score_samples` needs `fit` first
    needs_raw_logits = False  # whether it reads what softmax discards
    column_names_: Mapping[str, tuple[str, ...]] = {}  # of the data frames that it was fitted on, by their argument

    @property
    def needs_labels(self) -> bool:
        """Whether `fit` needs labels."""
        return False

    @property
    def reads_features(self) -> bool:
        """Whether this fitted stage needs the features of the images that it scores."""
        return False

    def fit(
        self,
        values: Any = None,
        /,
        labels: Any = None,
        *,
        logits: Any = None,
        probs: Any = None,
        members: Any = None,
        features: Any = None,
        last_layer: Any = None,
        groups: Any = None,
        void: Void = None,
    ) -> Self:
        """Fit on familiar images, and return the score. No example of an unknown is needed.

        Args:
            values: The score's main input, if it is passed without a name: features for a score of features, members
                for `MutualInformation`, and otherwise logits.
            labels: (N,) or (N, *spatial) class numbers. `Mahalanobis`, `PNorm` and `Gate` need them.
            logits: (N, classes), or (N, classes, *spatial) for a segmenter. One sigmoid logit is (N,) or (N, 1).
            probs: Probabilities in place of `logits`. `Energy` and `MaxLogit` do not take them.
            members: (N, members, classes, *spatial) logits of several networks or passes, in place of `logits`.
            features: (N, width) inputs of the classifier's last layer.
            last_layer: For `ViM` and `FDBD`, that layer, as a module or as a (weight, bias) pair.
            groups: (N,) names or numbers, such as patients. `Gate` never compares an image with its own group.
            void: The label, or labels, of unlabelled pixels. By default it is 255, unless that is a class.
        """
        self.check_params()
        inputs = self._named(values, logits=logits, probs=probs, members=members, features=features)
        if labels is None and self.needs_labels:
            raise InputError(f"{type(self).__name__}.fit needs labels=: the true class of each row.")
        rows = self._held_out(inputs, labels, last_layer, groups, void)
        stage = self._fit_stage(rows)
        assert isinstance(stage, Score)
        if rows.features is not None and not stage.reads_features:
            message = f"{type(self).__name__} does not use these features, which are too few or too much alike."
            warnings.warn(message, stacklevel=2)
        self.stage_, self.widths_ = stage, self._widths(rows, stage)
        self.column_names_ = {name: column_names(each) for name, each in inputs.items()}
        return self

    def score_samples(
        self,
        values: Any = None,
        /,
        *,
        logits: Any = None,
        probs: Any = None,
        members: Any = None,
        features: Any = None,
    ) -> Any:
        """Return a score for each row or pixel, as (N, *spatial). Higher is more familiar.

        Args:
            values: The score's main input, if it is passed without a name.
            logits: (N, classes, *spatial), as in `fit`.
            probs: Probabilities in place of `logits`.
            members: (N, members, classes, *spatial) logits in place of `logits`.
            features: (N, width) inputs of the classifier's last layer.
        """
        self.check_params()
        if self.needs_fit:
            self._check_fitted()
        stage: Score = getattr(self, "stage_", self)
        inputs = self._named(values, logits=logits, probs=probs, members=members, features=features)
        if stage.reads_features and "features" not in inputs:
            raise InputError(f"This {type(self).__name__} was fitted on features, so it needs features= here too.")
        output, style = self._predictions(inputs)
        for name, width in self._widths(output, stage).items() if self.needs_fit else ():
            if width != self.widths_[name]:
                raise InputError(f"These {name} have {width} columns, but it was fitted on {self.widths_[name]}.")
        for name in inputs.keys() & self.column_names_.keys():
            check_order(column_names(inputs[name]), self.column_names_[name])
        with torch.no_grad():
            return style.convert(_in_chunks(stage, output) if len(output.logits) else output.logits.sum(1))

    def _named(self, values: Any, **named: Any) -> Inputs:
        inputs = {name: each for name, each in named.items() if each is not None}
        if values is not None and inputs.setdefault(self.main_input, values) is not values:
            raise InputError(f"{type(self).__name__} was given its {self.main_input} twice. Name each argument.")
        return inputs

    def _widths(self, output: Predictions, stage: "Score") -> dict[str, int]:
        """Return the number of columns of each input that the stage reads."""
        widths = {} if self.main_input == "features" else {"outputs": output.logits.shape[1]}
        return widths | (
            {"features": output.features.shape[2]} if stage.reads_features and output.features is not None else {}
        )

    def _predictions(self, inputs: Inputs, labels: Any = None) -> tuple[Predictions, ArrayStyle]:
        """Check the inputs, and return them as predictions, with the kind of array that results should have."""
        name = type(self).__name__
        if "members" in inputs:
            given, output = read_members(inputs["members"])
            style = ArrayStyle.of(inputs["members"])
        elif self.main_input != "members" and inputs.keys() & {"logits", "probs"}:
            given = GivenOutputs.read(inputs.get("logits"), inputs.get("probs"), labels)
            logits, style = centred_logits(given), given.style
            output = Predictions(logits, member_logits=logits[:, None] if logits.dim() == 2 else None)
        else:
            raise InputError(f"{name} needs {self.main_input}=.")
        if self.main_input == "members" and len(members(output)) < 2:
            raise InputError(f"{name} compares members, and there is only one. They are axis 1 of members=.")
        if self.needs_raw_logits and (given.are_probabilities or _are_log_probabilities(given.logits)):
            raise InputError(f"{name} reads the size of raw logits, which softmax discards. Pass the model's logits.")
        if "features" in inputs and "features" in self.needs:
            if output.logits.dim() > 2:
                raise InputError(f"{name} reads features only for whole images. For pixels, leave features= out.")
            features = read_features(inputs["features"], len(output.logits)).to(output.logits.device)
            output = replace(output, features=features[:, None])
        return output, style

    def _held_out(self, inputs: Inputs, labels: Any, last_layer: Any, groups: Any, void: Void) -> LabelledPredictions:
        """Check the arguments of `fit`, and return the rows to fit on."""
        output, _ = self._predictions(inputs, labels)
        labels = output.logits.argmax(1) if labels is None else labels
        return labelled_rows(output, read_labels(labels, output.logits, void), groups)

    # The rest is what a run calls, and what `fit` and `score_samples` are built on.

    def fitted_to(self, held_out: LabelledPredictions) -> "Score":
        """Return the fitted stage. By default there is nothing to fit."""
        return self.with_state({})

    def score(self, output: Predictions) -> Tensor:
        """Return the (rows, *spatial) scores of a fitted stage."""
        raise NotImplementedError(f"{type(self).__name__} needs score, or score_samples")

    def apply(self, output: Predictions) -> Predictions:
        """Return the predictions with their `score` set."""
        return replace(output, score=self.score(output))


def _in_chunks(stage: Score, output: Predictions) -> Tensor:
    """Score the rows. On a CPU, logits are taken a few rows at a time, so that each step finds them in the cache."""
    rows = len(output.logits)
    if output.logits.is_cpu and output.features is None and not stage.is_slow and not stage.plugin_kind:
        widest = max(each[0].numel() for each in output.columns.values())
        rows = max(1, _CHUNK * torch.get_num_threads() // widest)
    scores = []
    for start in range(0, len(output.logits), rows):
        part: dict[str, Any] = {name: each[start : start + rows] for name, each in output.columns.items()}
        score = stage(replace(output, **part)).score
        assert score is not None
        scores.append(score)
    return torch.cat(scores)


def members(output: Predictions) -> tuple[Tensor, ...]:
    """Return each member's (rows, classes, *spatial) logits. Without `member_logits`, the one member is `logits`."""
    if output.member_logits is not None:
        return output.member_logits.unbind(1)
    if output.top_label is not None:
        raise Inapplicable("it needs every class's output, and there is only a class and its confidence")
    return (output.logits,)


def _are_log_probabilities(logits: Tensor) -> bool:
    """Say whether the first rows, of which there must be several, all sum to 1 when they are exponentiated."""
    sums = logits[:64].logsumexp(1)
    return sums.numel() > 1 and bool(sums.abs().max() < 1e-3)
