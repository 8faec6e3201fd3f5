"""A user's own scores and calibrators, through the public API."""

import numpy as np
import pixel_toys
import pytest
import torch
from detection.scenes import random_scene, scored, squares, values
from detection.test_models import small_ssd
from sklearn.metrics import roc_auc_score
from synthetic import colour_net, logits_and_labels, read_metrics, write_folders

import surefoot
from surefoot import Guard, InputError, calibration, ood
from surefoot.calibration.registry import CALIBRATORS
from surefoot.cli import main
from surefoot.core.predictions import LabelledPredictions
from surefoot.core.user_code import plugin_digest
from surefoot.guard.stages import guard_stages, stages_entry
from surefoot.ood.registry import SCORES

LOGITS, LABELS = logits_and_labels(400, 4, sharpness=2)
NUMBERS, AS_MEMBER = torch.arange(400), LOGITS[:, None]
ROWS = LabelledPredictions(
    LOGITS, labels=LABELS, blocks=NUMBERS, seeds=NUMBERS, member_logits=AS_MEMBER, features=AS_MEMBER
)
PLAIN = {"mean": 0, "std": 1, "shifts": "none", "progress": False}
FILE = """
import surefoot

@surefoot.register_score("margin")
def margin(probs):
    top = probs.topk(2, dim=1).values
    return top[:, 0] - top[:, 1]
"""


@pytest.fixture(autouse=True)
def unregistered():
    yield
    forget_plugins()


def forget_plugins():
    for registry in (SCORES, CALIBRATORS):
        for name in registry.keys() - registry.built_in:
            del registry[name]


def margin(probs):
    top = probs.topk(2, dim=1).values
    return top[:, 0] - top[:, 1]


class Cooled:
    """Temperature scaling by an optimiser, as a user might write it."""

    def fit(self, logits, labels):
        log_temperature = torch.zeros((), requires_grad=True)
        optimiser = torch.optim.LBFGS([log_temperature], line_search_fn="strong_wolfe")

        def loss():
            optimiser.zero_grad()
            (value := torch.nn.functional.cross_entropy(logits / log_temperature.exp(), labels)).backward()
            return value

        optimiser.step(loss)
        self.temperature_ = log_temperature.exp().item()
        return self

    def predict_proba(self, logits):
        return logits.div_(self.temperature_).softmax(1)


class Centroid:
    def fit(self, features, labels):
        self.centres_ = torch.stack([features[labels == each].mean(0) for each in labels.unique()])

    def score_samples(self, features):
        return -(features[:, None] - self.centres_).square().sum(2).amin(1)


def metrics_of(run, metric):
    return {key[0]: found[0] for key, found in read_metrics(run).items() if key[4] == metric and key[1] == "test"}


def through_a_guard(registry, name):
    """The stage, fitted and then stored and loaded as a guard's are."""
    (stage,) = guard_stages(stages_entry([registry[name]().fitted_to(ROWS)]), torch.device("cpu"), "It", "0")
    return stage(ROWS)


def test_a_score_and_a_calibrator_are_compared(tmp_path):
    assert surefoot.register_score("margin")(margin) is margin
    surefoot.register_calibrator("cooled")(Cooled)
    surefoot.score(LOGITS, LABELS, methods="vanilla,margin,cooled,temperature", out=tmp_path)
    expected = roc_auc_score(LOGITS.argmax(1) == LABELS, margin(LOGITS.softmax(1)))
    assert metrics_of(tmp_path, "auroc")["vanilla+margin"] == pytest.approx(expected, abs=1e-4)
    nll = metrics_of(tmp_path, "nll")
    assert nll["vanilla+cooled"] == pytest.approx(nll["vanilla+temperature"], abs=1e-3)


def test_results_are_cached_until_a_notebook_edits_a_helper(tmp_path):
    cells = {}
    exec("def helper(probs): return probs.amax(1)\ndef sure(probs): return helper(probs)", cells)
    surefoot.register_score("sure")(cells["sure"])

    def run():
        surefoot.score(LOGITS, LABELS, methods="vanilla,sure", out=tmp_path)
        return metrics_of(tmp_path, "auroc")["vanilla+sure"], len(list(tmp_path.rglob("*.safetensors")))

    first = run()
    assert run() == first
    exec("def helper(probs): return -probs.amax(1)", cells)
    assert run()[0] == pytest.approx(1 - first[0], abs=1e-4)


@pytest.mark.parametrize(
    "source",
    [
        "SCALE = {}\ndef code(x): return [SCALE * each for each in x]",
        "def make(scale): return lambda x: scale * x\ncode = make({})",
        "def code(x, *, scale={}): return scale * x",
        "import torch\nW = torch.full((5000,), 1.0)\nW[2500] = {}\ndef code(x): return x @ W",
        "import torch\n@torch.no_grad()\ndef code(x): return {} * x",
        "def helper(): return {}\nclass Base:\n @staticmethod\n def f(): return helper()\nclass code(Base): pass",
        "class Kind:\n def __init__(self, scale): self.scale = scale\ncode = Kind({})",
    ],
)
def test_the_key_follows_all_that_the_code_reaches(source):
    spaces = [{} for _ in range(3)]
    for space, value in zip(spaces, (2, 2, 3), strict=True):
        exec(source.format(value), space)
    first, same, other = (plugin_digest(space["code"]) for space in spaces)
    assert first == same != other


def test_a_guard_needs_the_same_plugin_and_its_run_does_not(tmp_path):
    (file := tmp_path / "mine.py").write_text(FILE)
    np.savez(saved := tmp_path / "outputs.npz", logits=LOGITS, labels=LABELS)
    options = ["--plugin", str(file), "--methods", "vanilla,margin", "--guard", "vanilla+temperature+margin"]
    run = tmp_path / "run"
    assert main(["score", str(saved), *options, "--out", str(run)]) == 0
    expected = Guard.load(run)(LOGITS).accepted
    forget_plugins()
    results = surefoot.Results.load(run)
    results.save(tmp_path / "copy")
    assert "margin" in str(results) and "margin" in (tmp_path / "copy" / "report.html").read_text("utf-8")
    with pytest.raises(InputError, match=r"plug-in score 'margin'.*--plugin FILE\.py"):
        Guard.load(run)
    (other := tmp_path / "other.py").write_text(FILE.replace("- top[:, 1]", "- 0.9 * top[:, 1]"))
    with pytest.raises(InputError, match="'margin' gives other results"):
        Guard.load(run, plugins=other)
    file.write_text(FILE.replace("top[:, 0] -", "probs.amax(1) -"))  # other code, with the same results
    assert torch.equal(Guard.load(run, plugins=[file])(LOGITS).accepted, expected)


def test_pixels_are_passed_as_rows(tmp_path):
    surefoot.register_score("lse")(lambda logits: logits.logsumexp(-1))
    surefoot.register_calibrator("cooled")(Cooled)
    pixel_toys.write_set(tmp_path, sizes=((16, 24),) * 12)
    methods = "vanilla,temperature+energy,cooled+lse"
    pixel_toys.audit(pixel_toys.Threshold(stride=2), tmp_path, methods=methods, out=tmp_path / "run")
    for metric in ("auroc", "nll"):
        found = metrics_of(tmp_path / "run", metric)
        assert found["vanilla+cooled+lse"] == pytest.approx(found["vanilla+temperature+energy"], abs=2e-3)


def test_boxes_are_calibrated(tmp_path):
    surefoot.register_calibrator("cooled")(Cooled)
    surefoot.register_score("margin")(margin)
    scene = random_scene(0, images=60)
    findings = scored(tmp_path, *scene, methods="vanilla,temperature,cooled")
    ours, theirs = (values(findings, f"vanilla+{name}") for name in ("cooled", "temperature"))
    assert ours["ece"] == pytest.approx(theirs["ece"], abs=5e-3)
    with pytest.raises(InputError, match="only a class and its confidence"):
        scored(tmp_path, *scene, methods="margin")


def test_boxes_are_scored_by_their_class_logits(tmp_path):
    surefoot.register_score("lse")(lambda logits: logits.logsumexp(1))
    data, others = squares(tmp_path / "known"), write_folders(tmp_path / "others", 2)
    options = {"ood": others, "shifts": "none", "progress": False, "settings": {"task.threshold": 0.01}}
    surefoot.audit(small_ssd(), data, methods="vanilla,energy,lse", out=tmp_path / "run", **options)
    found = {key[0]: each[0] for key, each in read_metrics(tmp_path / "run").items() if key[4] == "ood_auroc"}
    assert found["vanilla"] != found["vanilla+energy"] == pytest.approx(found["vanilla+lse"], abs=1e-3)


def test_a_guard_of_fitted_plugins_exports(tmp_path):
    runtime, _ = pytest.importorskip("onnxruntime"), pytest.importorskip("onnxscript")
    surefoot.register_score("centroid")(Centroid)
    surefoot.register_calibrator("cooled")(Cooled)
    photos = write_folders(tmp_path / "photos")
    guard = surefoot.audit(colour_net(), photos, methods="vanilla", guard="cooled+centroid", **PLAIN).guard
    assert guard.method == "vanilla+cooled+centroid"
    guard.export(tmp_path / "guard.onnx")
    images = torch.rand(5, 3, 12, 12)
    (found,) = runtime.InferenceSession(tmp_path / "guard.onnx").run(["probs"], {"images": images.numpy()})
    np.testing.assert_allclose(found, guard(images).probs, atol=1e-4)


class InNumpy:
    def fit(self, logits: np.ndarray, labels):
        self.bias_, self.parts_ = logits.mean(axis=0), {"sizes": [len(labels), np.float32(2)]}

    def predict_proba(self, logits: np.ndarray):
        odds = np.exp((logits - self.bias_) / self.parts_["sizes"][1])
        return odds / odds.sum(axis=1, keepdims=True)


class Smoothed(calibration.Temperature):
    def predict_proba(self, logits):
        return 0.9 * super().predict_proba(logits) + 0.025


class Flipped(ood.KNN):
    def score_features(self, fitted, features):
        return -super().score_features(fitted, features)


class Length(ood.Score):
    def score_samples(self, features):
        return features.norm(dim=1)


def test_a_stage_travels_to_a_worker_that_has_not_registered_it():
    cloudpickle, scale = pytest.importorskip("cloudpickle"), 3
    surefoot.register_score("scaled")(lambda logits: scale * logits[:, 0])
    packed = cloudpickle.dumps(SCORES["scaled"]().fitted_to(ROWS))
    forget_plugins()
    assert torch.equal(cloudpickle.loads(packed)(ROWS).score, 3 * LOGITS[:, 0])


def test_other_forms_of_plugin():
    surefoot.register_calibrator("numpy")(InNumpy)
    surefoot.register_calibrator("smoothed")(Smoothed)
    surefoot.register_score("flipped")(Flipped(k=3))
    surefoot.register_score("length")(Length)
    surefoot.register_score("range")(lambda members: members.amax((1, 2)) - members.amin((1, 2)))
    pairs = [
        (through_a_guard(CALIBRATORS, "numpy").logits.softmax(1), ((LOGITS - LOGITS.mean(0)) / 2).softmax(1)),
        (
            through_a_guard(CALIBRATORS, "smoothed").logits.softmax(1),
            Smoothed().fit(LOGITS, LABELS).predict_proba(LOGITS),
        ),
        (through_a_guard(SCORES, "flipped").score, -ood.KNN(k=3).fit(LOGITS).score_samples(LOGITS)),
        (through_a_guard(SCORES, "length").score, LOGITS.norm(dim=1)),
        (through_a_guard(SCORES, "range").score, LOGITS.amax(1) - LOGITS.amin(1)),
    ]
    for found, expected in pairs:
        torch.testing.assert_close(found, expected)


class Forgetful(Cooled):
    scale = 1

    def fit(self, logits, labels):
        self.scale = 2

    def predict_proba(self, logits):
        return (logits * self.scale).softmax(1)


class Hoarding(Cooled):
    def fit(self, logits, labels):
        self.model_ = torch.nn.Identity()


class Raw(Cooled):
    def predict_proba(self, logits):
        return logits


@pytest.mark.parametrize(
    ("code", "message"),
    [
        (lambda probs: probs[:, 9], r"failed at test_plugins\.py:\d+ \(IndexError"),
        (lambda probs: probs, "returned the shape"),
        (lambda probs: None, "returned NoneType"),
        (lambda probs: (probs[:, 0] - 0.5).log(), "returned NaN"),
        (lambda probs: probs[:, 0] / probs[:, 0].sum(), "same input different results"),
        (lambda probs: torch.rand(len(probs)), "same input different results"),
        (lambda x: x, "has the parameter 'x'"),
        (Forgetful, "after it is stored and loaded.*underscore"),
        (Hoarding, "keeps a Identity in model_"),
        (Raw, "Return probabilities"),
    ],
)
def test_a_faulty_plugin_is_named(code, message):
    is_class = isinstance(code, type)
    with pytest.raises(InputError, match=f"'mine' .*{message}"):
        (surefoot.register_calibrator if is_class else surefoot.register_score)("mine")(code)
        through_a_guard(CALIBRATORS if is_class else SCORES, "mine")


@pytest.mark.parametrize("name", ["energy", "temperature", "ensemble", "a+b", margin])
def test_a_name_that_would_be_ambiguous_is_refused(name):
    with pytest.raises(InputError, match=r"name|cannot be called"):
        surefoot.register_score(name)(margin)
