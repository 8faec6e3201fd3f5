"""Time and peak memory of features on a small input and on one ten times as large, against their peers.

    python benchmarks/features.py [NAME ...] [--yolo DATA.yaml] [--scale 0.5]

A feature runs as a command, start-up included, and as a call in Python after the imports, each in a process of its own.
Its inputs are generated. `yolo` needs a data set with `best.pt` beside its file, and `second-opinion` downloads DINOv2.
The peers in feature_peers.py run in the same two ways. mask_metrics.py and yolo_audit.py have those of the detectors.

`estimators` fits each public estimator on NumPy arrays and applies it to as many new rows. Only the quickest peer is
shown. A peer does the same job, but its objective or bound may differ from ours. ood_scores.py has the feature scores.

Times are CPU seconds, so set OMP_NUM_THREADS=1 to keep out the time that threads spend waiting for each other.
"""

import argparse
import multiprocessing
import os
import resource
import subprocess
import sys
import tempfile
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from contextlib import chdir
from functools import partial
from pathlib import Path

import feature_peers
import generated
import numpy as np

# A process starts with its parent's peak of memory. So this one imports no torch, and leaves all work to others.
WORKERS = multiprocessing.get_context("forkserver")
WORKERS.set_forkserver_preload(["surefoot.api.running"])
PER_MB = 1 << 20 if sys.platform == "darwin" else 1 << 10


def outputs(rows, classes, seed=0):
    """Overconfident logits, and labels."""
    random = np.random.default_rng(seed)
    honest = 4 * random.standard_normal((rows, classes), np.float32)
    return 1.5 * honest, (honest + random.gumbel(size=honest.shape)).argmax(1)


def saved(name, rows, seed=0):
    logits, labels = outputs(rows, 10, seed)
    np.savez(name, logits=logits, labels=labels)
    return name


def scored(name, file):
    import surefoot

    surefoot.score(file, max_error=0.1, out=name)
    return name


# Each of these writes its inputs here, and returns a verb, its arguments and its options.


def slices(rows):
    logits, labels = outputs(rows, 10)
    header = ",".join(["label", "site", "age", *(f"logit_{number}" for number in range(10))])
    columns = labels, np.arange(rows) % 20, np.arange(rows) % 71, logits
    np.savetxt("visits.csv", np.column_stack(columns), "%g", ",", header=header, comments="")
    return "score", ["visits.csv"], {"by": ["site", "age"]}


def multi_label(rows):
    random = np.random.default_rng(0)
    honest = random.normal(-4, 2.5, (rows, 80)).astype(np.float32)
    np.savez("tags.npz", logits=1.5 * honest, labels=honest > random.logistic(size=honest.shape))
    return "score", ["tags.npz"], {}


def instance_masks(images):
    from mask_metrics import write_scenes

    found, truth = write_scenes(images, Path())[0]
    return "score", [str(found)], {"truth": str(truth)}


def second_opinion(images):
    files = [f"photos/{number}.jpg" for number in range(images)]
    for number, file in enumerate(files):
        generated.save(Path(file), np.random.default_rng(number).integers(256, size=(8, 8, 3)), 224)
    logits, labels = outputs(images, 2)
    rows = (f"{file},{label},{row[0]},{row[1]}" for file, label, row in zip(files, labels, logits, strict=True))
    Path("photos.csv").write_text("\n".join(["file,label,logit_0,logit_1", *rows]))
    return "score", ["photos.csv"], {"second_opinion": "facebook/dinov2-small"}


def yolo(images, data):
    options = {"limit": images, "methods": "vanilla,vanilla+temperature", "shifts": "none"}
    return "audit", [str(data.with_name("best.pt")), str(data)], options


def check(rows):
    return "check", [scored("old", saved("old.npz", 5000)), saved("new.npz", rows, seed=1)], {}


def recalibrate(rows):
    return "recalibrate", check(rows)[1], {}


def compare(rows):
    logits, labels = outputs(rows, 10)
    np.savez("new.npz", logits=logits + outputs(rows, 10, seed=1)[0] / 20, labels=labels)
    return "compare", [scored("old", saved("old.npz", rows)), scored("new", "new.npz")], {}


FEATURES = {
    "slices": (slices, 10_000),
    "multi-label": (multi_label, 10_000),
    "instance-masks": (instance_masks, 100),
    "second-opinion": (second_opinion, 20),
    "yolo": (yolo, 7),
    "check": (check, 20_000),
    "recalibrate": (recalibrate, 20_000),
    "compare": (compare, 20_000),
}


def in_a_process(function, *arguments):
    with ProcessPoolExecutor(1, WORKERS) as process:
        return process.submit(function, *arguments).result()


def call(verb, arguments, options):
    """Seconds, and the peak in MB."""
    import surefoot

    arguments, options = ([arguments], options) if verb == "compare" else (arguments, options | {"progress": False})
    start = time.process_time()
    getattr(surefoot, verb)(*arguments, **options)
    return time.process_time() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / PER_MB


def command(verb, arguments, options):
    """Seconds, and the peak in MB."""
    words = [sys.executable, "-m", "surefoot", verb, *arguments]
    for name, value in options.items():
        words += [f"--{name.replace('_', '-')}", *(value if isinstance(value, list) else [str(value)])]
    return in_a_program(words)


def in_a_program(words):
    with Path("printed").open("w") as printed:
        _, status, used = os.wait4(subprocess.Popen(words, stdout=printed, stderr=printed).pid, 0)
    if status:
        sys.exit(Path("printed").read_text())
    return used.ru_utime + used.ru_stime, used.ru_maxrss / PER_MB


def peer_call(feature, peer):
    warnings.simplefilter("ignore")
    work, start = feature_peers.imported(feature, peer), time.process_time()
    work()
    return time.process_time() - start


def measure(name, write, count):
    """Our seconds and peak as a command and as a call, and by each peer's name its seconds in those two ways."""
    with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
        verb, arguments, options = in_a_process(write, count)
        place = "history" if verb == "check" else "out"  # so that neither finds the other's results
        by_command = command(verb, arguments, options | {place: "first"})
        by_call = in_a_process(call, verb, arguments, options | {place: "second"})
        in_a_process(feature_peers.prepare, name)
        script = [sys.executable, feature_peers.__file__, name]
        peers = feature_peers.PEERS.get(name, ())
        theirs = {peer: (in_a_program([*script, peer])[0], in_a_process(peer_call, name, peer)) for peer in peers}
        return (by_command, by_call), theirs


def contenders(rows):
    """By the job's name: our way to do it, and each peer's."""
    import pixel_metrics
    import torch
    from mapie.classification import SplitConformalClassifier
    from mapie.risk_control import BinaryClassificationController
    from netcal.scaling import LogisticCalibration, TemperatureScaling
    from probmetrics.calibrators import get_calibrator
    from pytorch_ood import detector
    from scipy.special import expit, softmax
    from sklearn.base import BaseEstimator, ClassifierMixin
    from sklearn.calibration import CalibratedClassifierCV
    from sklearn.frozen import FrozenEstimator
    from sklearn.isotonic import IsotonicRegression
    from sklearn.linear_model import LogisticRegression
    from torchmetrics.functional.classification import multiclass_calibration_error

    from surefoot import calibration, conformal, metrics, ood

    (logits, labels), new = outputs(rows, 10), outputs(rows, 10, seed=1)[0]
    pair, is_second = outputs(rows, 2)
    odds, new_odds = pair[:, 1] - pair[:, 0], new[:, 1] - new[:, 0]
    probs, new_probs, chance, new_chance = softmax(logits, 1), softmax(new, 1), expit(odds), expit(new_odds)
    wide = outputs(rows, 100)[0]

    class Saved(ClassifierMixin, BaseEstimator):
        """A model whose inputs are its probabilities."""

        classes_ = np.arange(10)

        def fit(self, values, labels):
            return self

        def predict_proba(self, values):
            return values

        def predict(self, values):
            return values.argmax(1)

        def __sklearn_is_fitted__(self):
            return True

    def fitted(model, given=logits, truth=labels, later=new, method="predict_proba"):
        return lambda: getattr(model.fit(given, truth), method)(later)

    def mapie_sets(method):
        sets = SplitConformalClassifier(Saved(), 0.95, method).conformalize(probs, labels)
        return sets.predict_set(new_probs)

    def mapie_control(risk):
        control = BinaryClassificationController(lambda each: np.column_stack([1 - each, each]), risk, 0.95, 0.95)
        return control.calibrate(chance, is_second).predict(new_chance)

    on_probs = partial(fitted, given=probs, later=new_probs)
    on_doubles = partial(fitted, given=probs.astype(float), method="transform")  # on float32, netcal's fit does nothing
    on_doubles = partial(on_doubles, later=new_probs.astype(float))
    on_odds = partial(fitted, given=odds[:, None], truth=is_second, later=new_odds[:, None])
    on_chance = partial(fitted, given=chance, truth=is_second, later=new_chance, method="predict")
    jobs = {
        "Temperature": {
            "ours": fitted(calibration.Temperature()),
            "scikit-learn": on_probs(CalibratedClassifierCV(FrozenEstimator(Saved()), method="temperature")),
            "netcal": on_doubles(TemperatureScaling()),
            "probmetrics": on_probs(get_calibrator("temp-scaling")),
        },
        "Vector": {
            "ours": fitted(calibration.Vector()),
            "netcal": on_doubles(LogisticCalibration()),
        },
        "Matrix": {"ours": fitted(calibration.Matrix()), "scikit-learn": fitted(LogisticRegression())},
        "Platt": {"ours": on_odds(calibration.Platt()), "scikit-learn": on_odds(LogisticRegression())},
        "Isotonic": {
            "ours": on_odds(calibration.Isotonic()),
            "scikit-learn": on_chance(IsotonicRegression(out_of_bounds="clip")),
        },
        "MissControl": {"ours": on_chance(conformal.MissControl()), "MAPIE": partial(mapie_control, "recall")},
        "ErrorControl": {"ours": on_chance(conformal.ErrorControl()), "MAPIE": partial(mapie_control, "precision")},
    }
    batches = list(zip(torch.from_numpy(logits).split(32), torch.from_numpy(labels).split(32), strict=True))
    jobs["Scorer, batches of 32"] = {
        "ours": partial(pixel_metrics.ours, batches),
        "torchmetrics": partial(pixel_metrics.with_torchmetrics_tuned, batches),
    }
    wide_probs, wide_labels = torch.from_numpy(softmax(wide, 1)), torch.from_numpy(outputs(rows, 100)[1])
    jobs["metrics.ece, 100 classes"] = {
        "ours": partial(metrics.ece, wide_probs, wide_labels),
        "torchmetrics": partial(multiclass_calibration_error, wide_probs, wide_labels, 100, validate_args=False),
    }
    for method in ("lac", "aps"):
        ours = on_probs(conformal.PredictionSets(method=method), method="predict")
        jobs[f"PredictionSets, {method}"] = {"ours": ours, "MAPIE": partial(mapie_sets, method)}
    for name in ("MaxSoftmax", "Energy", "Entropy", "GEN"):
        theirs = "EnergyBased" if name == "Energy" else name
        jobs[f"{name}, 100 classes"] = {
            "ours": partial(getattr(ood, name)().score_samples, logits=wide),
            "pytorch-ood": partial(getattr(detector, theirs)(None).predict_logits, torch.from_numpy(wide)),
        }
    return jobs


def estimators(rows):
    def seconds(work):
        start = time.process_time()
        work()
        return time.process_time() - start

    warnings.simplefilter("ignore")
    small, large = contenders(rows), contenders(10 * rows)
    for name in small:
        cells = []
        for ways in (small[name], large[name]):
            times = {way: seconds(work) for way, work in ways.items()}
            for _ in range(4):  # the best of five runs counts, for all that are quick
                times = {way: min(took, seconds(ways[way])) if took < 0.5 else took for way, took in times.items()}
            ours, peer = times.pop("ours"), min(times, key=times.get)
            cells.append(f"{ours:7.4f} s, {times[peer] / ours:5.1f}x {peer:<12}")
        print(f"{name:<26}{rows:,} and {10 * rows:,} rows   {'   '.join(cells)}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"only some of {', '.join(FEATURES)}, estimators")
    parser.add_argument("--yolo", type=lambda name: Path(name).resolve(), help="a YOLO data set's file")
    parser.add_argument("--scale", type=float, default=1, help="of the inputs")
    given = parser.parse_args()
    for name in given.names or [*(each for each in FEATURES if each != "yolo" or given.yolo), "estimators"]:
        if name == "estimators":
            in_a_process(estimators, round(10_000 * given.scale))
            continue
        write, count = FEATURES[name][0], round(FEATURES[name][1] * given.scale)
        write = partial(write, data=given.yolo) if name == "yolo" else write
        (small, few), (large, many) = (measure(name, write, each) for each in (count, 10 * count))
        ways = list(zip(("command", "call"), small, large, strict=True))
        cells = (f"{way} {a[0]:.1f} and {b[0]:.1f} s, {a[1]:.0f} and {b[1]:.0f} MB" for way, a, b in ways)
        print(f"{name:<16}{count:,} and {10 * count:,}: {'; '.join(cells)}", flush=True)
        for peer in few:
            pairs = zip(ways, few[peer], many[peer], strict=True)
            cells = (f"{way} {c:.1f} and {d:.1f} s, {c / a[0]:.2f}x and {d / b[0]:.2f}x" for (way, a, b), c, d in pairs)
            print(f"    {peer}: {'; '.join(cells)}", flush=True)
