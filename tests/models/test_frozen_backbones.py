"""Zero-shot classifiers and linear probes, on tiny random networks."""

import json
import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from sklearn.linear_model import LogisticRegression
from synthetic import CLASSES, write_folders
from torch import nn

import surefoot
from surefoot import Guard, InputError
from surefoot.predictors.probe import fit_probe

transformers = pytest.importorskip("transformers")

SIZES = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
VISION = SIZES | {"image_size": 12, "patch_size": 6}
WORDS = ["<pad>", "<unk>", "<end>", "a", "photo", "sketch", "of", ".", *CLASSES]


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    return write_folders(tmp_path_factory.mktemp("photos"), per_class=12)


@pytest.fixture(scope="module")
def train(tmp_path_factory):
    return write_folders(tmp_path_factory.mktemp("train"), per_class=40, seed=1)


def save(kind, folder):
    """Save a model with its image processor and, if it reads text, a tokenizer of whole words."""
    from tokenizers import Tokenizer, models, pre_tokenizers, processors

    torch.manual_seed(0)
    if kind in ("clip", "siglip"):
        text = SIZES | {"vocab_size": len(WORDS), "max_position_embeddings": 10, "bos_token_id": 0, "eos_token_id": 2}
        config = transformers.AutoConfig.for_model(kind, text_config=text | {"pad_token_id": 0}, vision_config=VISION)
        words = Tokenizer(models.WordLevel({word: number for number, word in enumerate(WORDS)}, "<unk>"))
        words.pre_tokenizer = pre_tokenizers.Whitespace()
        words.post_processor = processors.TemplateProcessing(single="$A <end>", special_tokens=[("<end>", 2)])
        transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>").save_pretrained(folder)
    else:
        config = transformers.AutoConfig.for_model(kind, **VISION)
    transformers.AutoModel.from_config(config).save_pretrained(folder)
    transformers.ViTImageProcessor(size={"height": 12, "width": 12}).save_pretrained(folder)
    return folder


def audit(model, photos, **options):
    return surefoot.audit(model, photos, **{"methods": "vanilla", "shifts": "none", "progress": False} | options)


def labels_of(files):
    return torch.tensor([sorted(CLASSES).index(file.parent.name) for file in files])


@pytest.mark.parametrize("kind", ["clip", "siglip"])
def test_zero_shot_gives_the_librarys_own_logits(kind, photos, tmp_path):
    folder, files = save(kind, tmp_path / "model"), sorted(photos.rglob("*.png"))
    texts = [f"a sketch of a {name}" for name in sorted(CLASSES)]
    padding = {"padding": "max_length", "max_length": 10, "return_attention_mask": False} if kind == "siglip" else {}
    tokens = transformers.AutoTokenizer.from_pretrained(folder)(texts, return_tensors="pt", **padding)
    pixels = transformers.AutoImageProcessor.from_pretrained(folder)(list(map(Image.open, files)), return_tensors="pt")
    with torch.no_grad():
        expected = transformers.AutoModel.from_pretrained(folder)(**tokens, **pixels).logits_per_image
    methods = "vanilla,dropout-inference,vanilla+knn"
    results = audit(
        f"hf:{folder}", photos, prompt="a sketch of a {}", methods=methods, dropout=0.1, out=tmp_path / "run"
    )
    assert results["nll"] == pytest.approx(nn.functional.cross_entropy(expected, labels_of(files)).item(), abs=1e-4)
    assert results.estimate("nll", "dropout-inference").value != results["nll"] and not results.failed
    assert "a sketch of a" in str(results.verdict)
    shutil.rmtree(folder)  # the guard needs neither the model's files nor its text tower
    guard = Guard.load(tmp_path / "run")
    assert torch.allclose(guard(files).probs, results.guard(files).probs, atol=1e-5)
    assert not [key for key in guard.pipeline.predictors[0].network.module.state_dict() if "text" in key]


def test_a_zero_shot_guard_exports(photos, tmp_path):
    pytest.importorskip("onnxscript")
    guard = audit(f"hf:{save('siglip', tmp_path)}", photos, prompt=["a {}", "a photo of a {}."]).guard
    assert "agrees with the guard" in guard.export(tmp_path / "guard.onnx", check=photos)


@pytest.mark.parametrize("kind", ["dinov2", "vit_mae", "clip"])
def test_a_backbone_gets_a_linear_probe(kind, photos, train, tmp_path):
    folder = save(kind, tmp_path / "model")
    results = audit(f"hf:{folder}", photos, train=train, out=tmp_path / "run")
    assert results["accuracy"] > 0.7 and "linear probe, fitted on 120" in str(results.verdict) and not results.failed
    shutil.rmtree(folder)
    assert torch.allclose(Guard.load(tmp_path / "run")(photos).probs, results.guard(photos).probs, atol=1e-4)


def test_your_own_backbone_stays_frozen_and_its_guard_exports(photos, train, tmp_path):
    pytest.importorskip("onnxscript")
    torch.manual_seed(0)
    backbone = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Conv2d(8, 8, 3), nn.ReLU())
    results = audit(backbone, photos, train=train, probe=True, mean=0, std=1, methods=None, out=tmp_path / "run")
    assert results["accuracy"] > 0.7 and "dropout-inference" in results.methods and "finetuned" not in results.methods
    guard = Guard.load(tmp_path / "run", model=backbone)
    assert torch.equal(guard.pipeline.predictors[0].network.module.backbone[0].weight, backbone[0].weight)
    assert json.loads((tmp_path / "run" / "verdict.json").read_text())["guard"]["method"].endswith("+gate")
    plain = audit(backbone, photos, train=train, probe=True, mean=0, std=1).guard
    assert "agrees with the guard" in plain.export(tmp_path / "guard.onnx", check=photos)


def test_the_probe_is_a_logistic_regression():
    generator = torch.Generator().manual_seed(0)
    labels = torch.arange(30) % 3
    features = 5 + 7 * (torch.randn(30, 4, generator=generator) + torch.eye(3, 4)[labels])
    weight, bias = fit_probe(features, labels, torch.arange(30), 3)  # so few images get the usual penalty
    scale = features.var(0, correction=0).sum()
    expected = LogisticRegression(C=100 / scale.item(), tol=1e-8, max_iter=5000).fit(features.double(), labels)
    assert np.allclose((features @ weight.T + bias).softmax(1), expected.predict_proba(features), atol=0.01)


def test_bad_input_names_the_mend(photos, train, tmp_path):
    clip, dino = (f"hf:{save(kind, tmp_path / kind)}" for kind in ("clip", "dinov2"))
    numbered = write_folders(tmp_path / "numbered", per_class=2, classes=("0", "1"))
    for model, data, options, cause in [
        (clip, photos, {"prompt": "a photo"}, "has no {}"),
        (clip, numbered, {}, "Give --classes"),
        (clip, photos, {"probe": True}, "--train FOLDER"),
        (dino, photos, {}, "Give --train FOLDER"),
        (dino, photos, {"prompt": "a {}"}, "model of images and text"),
        (dino, photos, {"train": train, "classes": [*CLASSES, "grey"]}, "has none of grey"),
    ]:
        with pytest.raises(InputError, match=cause):
            audit(model, data, **options)
