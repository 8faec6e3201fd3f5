"""A Hugging Face detector is shown the very pixels that its processor makes."""

import numpy as np
import pytest
import torch
from detection.scenes import truth_of, written
from PIL import Image

import surefoot

SQUARE, EDGES = {"height": 64, "width": 64}, {"shortest_edge": 48, "longest_edge": 80}


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("RfDetr", {"size": SQUARE}),
        ("RfDetr", {"size": EDGES, "resample": 3}),
        ("RTDetr", {"size": SQUARE}),
        ("RTDetr", {"size": SQUARE, "resample": 0}),
        ("Detr", {"size": EDGES, "resample": 3}),
        ("DeformableDetr", {"size": EDGES, "resample": 1}),
        ("PPDocLayoutV3", {"size": SQUARE}),
    ],
)
def test_the_network_gets_the_processors_pixels(tmp_path, monkeypatch, family, settings):
    transformers = pytest.importorskip("transformers")
    config = transformers.ConditionalDetrConfig(
        id2label={0: "a"},
        backbone_config=transformers.ResNetConfig(
            embedding_size=8, hidden_sizes=[8], depths=[1], out_features=["stage1"]
        ),
        d_model=16,
        num_queries=5,
        encoder_layers=1,
        decoder_layers=1,
    )
    kind, seen = transformers.ConditionalDetrForObjectDetection, []
    processor = getattr(transformers, f"{family}ImageProcessor")(**settings)
    for part in (kind(config), processor):
        part.save_pretrained(tmp_path / "model")
    forward = kind.forward
    monkeypatch.setattr(
        kind, "forward", lambda net, pixel_values: seen.append(pixel_values) or forward(net, pixel_values)
    )
    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (110, 150, 3), dtype=np.uint8))
    image.save(tmp_path / "0.png")
    data = written(tmp_path / "truth.json", truth_of([(0, 1, [5, 5, 30, 30])], size=image.size))
    quick = {"methods": "vanilla", "shifts": "none", "progress": False}
    surefoot.audit(f"hf:{tmp_path}/model", data, out=tmp_path / "run", **quick)
    surefoot.Guard.load(tmp_path / "run")(image)
    expected = processor(image, return_tensors="pt").pixel_values
    same = [each.shape == expected.shape and torch.allclose(each, expected, atol=1e-4) for each in seen]
    assert any(same[:-1]) and same[-1]
