"""Graphs as other exporters write them. Each multiplies a pixel's colour by WEIGHTS."""

import numpy as np
import pytest
import torch

from surefoot import InputError
from surefoot.core.images import ImageSet
from surefoot.models.options import ModelOptions
from surefoot.models.registry import load_model
from surefoot.tasks.classification.opening import open_classifier
from surefoot.tasks.segmentation.models.opening import open_segmenter
from surefoot.tasks.segmentation.options import SegmentationOptions

onnx = pytest.importorskip("onnx")
pytest.importorskip("onnxruntime")
node, KINDS = onnx.helper.make_node, onnx.TensorProto

WEIGHTS = torch.linspace(-3, 4, 15).view(3, 5)
IMAGES = torch.randint(256, (3, 3, 8, 8), generator=torch.Generator().manual_seed(0)) / 255
CLASSIFY = [node("ReduceMean", ["pixels"], ["logits"], axes=[1, 2], keepdims=0)]


def graph(file, shape, nodes=CLASSIFY, outputs=("logits",), kind=KINDS.FLOAT, weights=WEIGHTS, **saving):
    order = range(len(shape)) if shape[-1] == 3 else [0, *range(2, len(shape)), 1]
    start = [node("Cast", ["x"], ["floats"], to=KINDS.FLOAT), node("Transpose", ["floats"], ["last"], perm=order)]
    made = onnx.helper.make_graph(
        [*start, node("MatMul", ["last", "w"], ["pixels"]), *nodes],
        "net",
        [onnx.helper.make_tensor_value_info("x", kind, shape)],
        [onnx.ValueInfoProto(name=name) for name in outputs],
        [onnx.numpy_helper.from_array(weights.numpy(), "w")],
    )
    model = onnx.helper.make_model(made, opset_imports=[onnx.helper.make_opsetid("", 13)], ir_version=8)
    onnx.save(model, file, **saving)
    return file


@pytest.mark.parametrize(
    ("shape", "kind", "stated", "scale"),
    [
        ([2, 8, 8, 3], KINDS.FLOAT, {"mean": 0, "std": 1 / 255}, 255),
        (["n", "h", "w", 3], KINDS.FLOAT16, {"mean": 0, "std": 1}, 1),
        ([1, 3, 8, 8], KINDS.UINT8, {}, 255),
    ],
)
def test_any_layout_and_type_of_input_and_outputs_beside_the_scores(tmp_path, shape, kind, stated, scale):
    others = [node("ReduceMax", ["pixels"], ["most"], keepdims=0), node("SplitToSequence", ["pixels"], ["parts"])]
    file = graph(tmp_path / "net.onnx", shape, CLASSIFY + others, ("most", "parts", "logits"), kind, WEIGHTS / scale)
    model = open_classifier(ModelOptions(name=file, **stated))
    torch.testing.assert_close(model.wrap(model.trained[0])(IMAGES), IMAGES.mean((2, 3)) @ WEIGHTS, atol=2e-3, rtol=0)


def test_unclear_graphs_are_refused(tmp_path):
    nodes = [*CLASSIFY, node("Identity", ["logits"], ["a"])]
    nodes += [node("Neg", ["logits"], ["b"])]
    with pytest.raises(InputError, match=r"several outputs.*a \(shape.*b \(shape"):
        open_classifier(ModelOptions(name=graph(tmp_path / "a.onnx", [1, 3, 8, 8], nodes, ("a", "b")), mean=0, std=1))
    with pytest.raises(InputError, match="Leave out --mean"):
        load_model(
            ModelOptions(name=str(graph(tmp_path / "b.onnx", [1, 3, 8, 8], kind=KINDS.UINT8)), mean=0.5, std=0.2)
        )
    model = onnx.load(tmp_path / "b.onnx")
    onnx.helper.set_model_props(model, {"task": "pose", "names": "{0: 'a'}", "imgsz": "[8, 8]"})
    onnx.save(model, tmp_path / "b.onnx")
    with pytest.raises(InputError, match="is a YOLO pose model"):
        load_model(ModelOptions(name=str(tmp_path / "b.onnx")))


def test_weights_in_a_file_of_any_name_are_hashed_and_copied(tmp_path):
    sources = []
    for sign in (1, -1):
        (tmp_path / str(sign)).mkdir()
        apart = {"save_as_external_data": True, "location": "weights.bin", "size_threshold": 0}
        file = graph(tmp_path / f"{sign}/net.onnx", [1, 3, 8, 8], weights=sign * WEIGHTS, **apart)
        sources.append(load_model(ModelOptions(name=str(file))))
    assert sources[0].digest != sources[1].digest
    (stored,) = onnx.load_from_string(sources[0].module.self_contained()).graph.initializer
    assert np.array_equal(onnx.numpy_helper.to_array(stored), WEIGHTS)


def segmenter(file, images):
    data = ImageSet("set", ["a"], images[:1], None, ())
    model = open_segmenter(ModelOptions(name=file, mean=0, std=1), None, SegmentationOptions(), data, None)
    return model.wrap(model.trained[0])


@pytest.mark.parametrize("shape", [["n", 8, 8, 3], ["n", "h", "w", 3], [1, 3, "x", "y", "z"]])
def test_segmenters_of_volumes_or_with_the_classes_last(tmp_path, shape):
    images = IMAGES if len(shape) == 4 else IMAGES.view(3, 3, 2, 4, 8)
    found = segmenter(graph(tmp_path / "net.onnx", shape, [], ["pixels"]), images)(images)
    torch.testing.assert_close(found, (images.movedim(1, -1) @ WEIGHTS).movedim(-1, 1))


def test_smaller_scores_with_the_classes_last_are_refused(tmp_path):
    halve = [node("Transpose", ["pixels"], ["first"], perm=[0, 3, 1, 2])]
    halve += [node("MaxPool", ["first"], ["small"], kernel_shape=[2, 2], strides=[2, 2])]
    halve += [node("Transpose", ["small"], ["out"], perm=[0, 2, 3, 1])]
    with pytest.raises(InputError, match="classes first"):
        segmenter(graph(tmp_path / "net.onnx", ["n", 64, 64, 3], halve, ["out"]), IMAGES)
