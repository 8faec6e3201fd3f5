"""For features.py: each feature's job, done with the nearest peer on the same files.

    python benchmarks/feature_peers.py FEATURE PEER

None of them writes a report or saves a guard. Where a peer has intervals, it is timed without them and with them.
`prepare` fits what a peer would have stored from an earlier run, and is not timed.
"""

import importlib
import os
import pickle
import sys
from functools import partial
from pathlib import Path

import numpy as np

os.environ["NML_DISABLE_USAGE_LOGGING"] = os.environ["NML_DISABLE_USER_ANALYTICS"] = "1"  # or NannyML reports each call
DRAWS = 10  # ours are 1,000, which would take fairlearn an hour


def read(file):
    from scipy.special import softmax

    with np.load(file) as saved:
        return softmax(saved["logits"], 1), saved["labels"]


def by_slice(draws):
    """Accuracy, ECE, NLL and right-vs-wrong AUROC, for each site and for each quarter of the ages."""
    import pandas as pd
    from fairlearn.metrics import MetricFrame
    from scipy.special import log_softmax
    from sklearn.metrics import roc_auc_score

    def ece(right, confidence):
        return np.abs(np.bincount(np.ceil(15 * confidence).astype(int), right - confidence)).sum() / len(right)

    table = pd.read_csv("visits.csv")
    log_probs, labels = log_softmax(table.filter(like="logit_").to_numpy(), 1), table["label"].to_numpy()
    metrics = {"accuracy": lambda right, _: right.mean(), "ece": ece, "auroc": roc_auc_score}
    frame = partial(
        MetricFrame,
        metrics=metrics | {"nll": lambda *_, losses: losses.mean()},
        y_true=(log_probs.argmax(1) == labels).astype(int),
        y_pred=np.exp(log_probs.max(1)),
        sample_params={"nll": {"losses": -log_probs[np.arange(len(labels)), labels]}},
        **({"n_boot": draws, "ci_quantiles": [0.025, 0.975]} if draws else {}),
    )
    return [frame(sensitive_features=each).by_group for each in (table["site"], pd.qcut(table["age"], 4, labels=False))]


def multi_label():
    """Platt scaling for each label, fitted on half of the rows; and seven metrics and ECE, with it and without."""
    import torch
    from peer_torchmetrics import OF_LABELS, collection
    from sklearn.linear_model import LogisticRegression
    from torchmetrics.functional.classification import binary_calibration_error

    with np.load("tags.npz") as saved:
        logits, labels = saved["logits"], saved["labels"]
    pairs = zip(logits.T[..., None], labels.T, strict=True)
    scaled = [LogisticRegression().fit(own[::2], truth[::2]).decision_function(own) for own, truth in pairs]
    truth, found = torch.from_numpy(labels).long(), []
    for log_odds in (logits, np.stack(scaled, 1, dtype=np.float32)):
        probs, metrics = torch.from_numpy(log_odds).sigmoid(), collection(OF_LABELS, labels.shape[1])
        metrics.update(probs, truth)
        found += [metrics.compute(), binary_calibration_error(probs, truth, validate_args=False)]
    return found


def second_opinion():
    """No library does this. It is a script that embeds the images, and fits a probe and a neighbour search on them."""
    import pandas as pd
    import torch
    from PIL import Image
    from sklearn.linear_model import LogisticRegression
    from sklearn.neighbors import NearestNeighbors
    from transformers import AutoImageProcessor, AutoModel

    table, name = pd.read_csv("photos.csv"), "facebook/dinov2-small"
    processor, encoder, vectors = AutoImageProcessor.from_pretrained(name), AutoModel.from_pretrained(name), []
    with torch.inference_mode():
        for start in range(0, len(table), 8):
            images = [Image.open(file) for file in table["file"][start : start + 8]]
            vectors.append(encoder(**processor(images, return_tensors="pt")).pooler_output)
    vectors = torch.cat(vectors).numpy()
    probe = LogisticRegression().fit(vectors, table["label"])
    return probe.predict_proba(vectors), NearestNeighbors(n_neighbors=1).fit(vectors).kneighbors()


def as_frame(file):
    import pandas as pd

    probs, labels = read(file)
    frame = pd.DataFrame(probs, columns=[f"p{number}" for number in range(probs.shape[1])])
    return frame.assign(truth=labels, predicted=probs.argmax(1), confidence=probs.max(1))


def fit_monitors():
    import nannyml

    reference, chunks = as_frame("old.npz"), {"chunk_number": 10}
    columns = {"y_pred_proba": {number: f"p{number}" for number in range(10)}, "y_pred": "predicted", "y_true": "truth"}
    accuracy = {"metrics": ["accuracy"], "problem_type": "classification_multiclass", **columns, **chunks}
    monitors = (
        nannyml.PerformanceCalculator(**accuracy),
        nannyml.CBPE(**accuracy),
        nannyml.UnivariateDriftCalculator(
            ["confidence", "predicted"],
            treat_as_categorical="predicted",
            continuous_methods="kolmogorov_smirnov",
            **chunks,
        ),
    )
    Path("monitors").write_bytes(pickle.dumps([each.fit(reference) for each in monitors]))


def check():
    """The measured and the estimated accuracy, and drift in the confidence and in the mix of classes."""
    new, (measured, estimated, drift) = as_frame("new.npz"), pickle.loads(Path("monitors").read_bytes())
    return measured.calculate(new), estimated.estimate(new), drift.calculate(new)


def recalibrate():
    """A temperature from half of the rows, a certified threshold from the others, and metrics with it and without."""
    import torch
    from mapie.risk_control import BinaryClassificationController
    from peer_torchmetrics import with_torchmetrics
    from probmetrics.calibrators import get_calibrator

    probs, labels = read("new.npz")
    scaled = get_calibrator("temp-scaling").fit(probs[::2], labels[::2]).predict_proba(probs)
    control = BinaryClassificationController(lambda each: np.column_stack([1 - each, each]), "precision", 0.9, 0.95)
    control.calibrate(scaled[1::2].max(1), (scaled.argmax(1) == labels)[1::2].astype(int))
    truth = torch.from_numpy(labels)
    return [with_torchmetrics(torch.from_numpy(each).log(), truth, classwise=True) for each in (probs, scaled)]


_SLICING = "pandas", "fairlearn.metrics", "sklearn.metrics"
# By the feature's name: each peer's name, its work, and the modules that are imported before a call is timed.
PEERS = {
    "slices": {
        "fairlearn": (partial(by_slice, 0), _SLICING),
        f"fairlearn, {DRAWS} draws": (partial(by_slice, DRAWS), _SLICING),
    },
    "multi-label": {"torchmetrics, scikit-learn": (multi_label, ("peer_torchmetrics", "sklearn.linear_model"))},
    "second-opinion": {"transformers": (second_opinion, ("torch", "pandas", "sklearn.neighbors"))},
    "check": {"NannyML": (check, ("nannyml",))},
    "recalibrate": {
        "probmetrics, MAPIE, torchmetrics": (
            recalibrate,
            ("peer_torchmetrics", "mapie.risk_control", "probmetrics.calibrators"),
        )
    },
}


def prepare(feature):
    if feature == "check":
        fit_monitors()


def imported(feature, peer):
    """The peer's work, after its imports."""
    work, modules = PEERS[feature][peer]
    for module in modules:
        importlib.import_module(module)
    return work


if __name__ == "__main__":
    PEERS[sys.argv[1]][sys.argv[2]][0]()
