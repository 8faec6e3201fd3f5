import pickle

import pytest
import timm
import torch
from PIL import Image

from surefoot.core.errors import InputError
from surefoot.data.decode import prepare
from surefoot.models.lenet import LeNet5
from surefoot.models.options import ModelOptions
from surefoot.models.preprocess import normaliser
from surefoot.models.sources.huggingface import from_huggingface
from surefoot.tasks.classification.opening import open_classifier


@pytest.fixture(scope="module")
def photos(real_data):
    files = sorted((real_data("imagenet-sample.tar.xz") / "imagenet-sample" / "images").glob("*/*"))
    return [Image.open(files[207]).convert("RGB"), Image.open(files[281]).convert("RGB").resize((333, 250))]


def need_hub(repository):
    from huggingface_hub import hf_hub_download

    try:
        hf_hub_download(repository, "model.safetensors")
    except Exception as error:
        pytest.skip(f"cannot download {repository}: {error}")


@torch.no_grad()
def logits(model, photos):
    pixels = torch.stack([prepare(photo, model.preprocess) for photo in photos])
    return model.wrap(model.trained[0])(pixels / 255 if pixels.dtype == torch.uint8 else pixels)


def test_timm_gives_the_logits_of_its_own_transform(photos):
    need_hub("timm/resnet18.a1_in1k")
    model = open_classifier(ModelOptions(name="timm:resnet18.a1_in1k"))
    theirs = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_data_config(model=theirs))
    expected = theirs(torch.stack([transform(photo) for photo in photos]))
    torch.testing.assert_close(logits(model, photos), expected, atol=1e-3, rtol=0)
    assert model.classes[207] == "golden retriever" and "n02099601" in model.aliases[207]
    assert len(set(model.classes)) == 1000 and not model.assumed
    assert open_classifier(ModelOptions(), theirs).preprocess == model.preprocess


def test_hugging_face_gives_the_logits_of_its_own_processor(photos):
    transformers, name = pytest.importorskip("transformers"), "google/vit-base-patch16-224"
    need_hub(name)
    model = open_classifier(ModelOptions(name=f"hf:{name}"))
    inputs = transformers.AutoImageProcessor.from_pretrained(name)(photos, return_tensors="pt")
    with torch.no_grad():
        expected = transformers.AutoModelForImageClassification.from_pretrained(name)(**inputs).logits
    # Its processor resizes with torch, whose 8-bit rounding differs from Pillow's.
    torch.testing.assert_close(logits(model, photos), expected, atol=0.03, rtol=0)
    assert model.classes[207] == "golden retriever" and "n02099601" in model.aliases[207]


def test_a_hugging_face_folder_brings_its_crop_and_takes_its_own_saved_weights(tmp_path, photos):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
    config = transformers.ViTConfig(image_size=32, id2label={0: "cat", 1: "dog"}, **sizes)
    transformers.ViTForImageClassification(config).save_pretrained(tmp_path)
    transformers.ConvNextImageProcessor(size={"shortest_edge": 32}, crop_pct=0.8).save_pretrained(tmp_path)
    model = open_classifier(ModelOptions(name=f"hf:{tmp_path}"))
    assert (model.preprocess.resize, model.preprocess.crop, model.classes) == (40, (32, 32), ("cat", "dog"))
    reloaded = open_classifier(ModelOptions(name=f"hf:{tmp_path}", weights=tmp_path / "model.safetensors"))
    assert torch.equal(logits(reloaded, photos), logits(model, photos))


def test_finetuned_weights_drop_the_base_models_names_and_assume_its_preprocessing(tmp_path):
    import torchvision

    torch.save(torchvision.models.squeezenet1_1(num_classes=3).state_dict(), tmp_path / "mine.pt")
    model = open_classifier(ModelOptions(name="torchvision:squeezenet1_1", weights=tmp_path / "mine.pt"))
    assert model.classes == ("0", "1", "2") and model.assumed
    assert (model.preprocess.resize, model.preprocess.crop) == (256, (224, 224))


@pytest.mark.parametrize("name", ["resnet18", "mobilenetv2_050"])
def test_small_images_end_as_four_by_four(name):
    options = ModelOptions(name=f"timm:{name}", pretrained=False, small_images=True)
    model = open_classifier(options, train_classes=("a", "b"))
    assert model.fresh().forward_features(torch.rand(2, 3, 32, 32)).shape[2:] == (4, 4)
    assert model.preprocess.resize is None


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("batch", [1, 4, None])
def test_an_onnx_export_agrees_whatever_its_batch_size(tmp_path, batch):
    pytest.importorskip("onnxruntime")
    network, images, file = LeNet5().eval(), torch.rand(6, 1, 28, 28), tmp_path / "net.onnx"
    axes = {} if batch else {"images": {0: "batch"}}
    torch.onnx.export(network, (images[: batch or 2],), file, input_names=["images"], dynamic_axes=axes, dynamo=False)
    model = open_classifier(ModelOptions(name=file, mean=0, std=1))
    torch.testing.assert_close(pickle.loads(pickle.dumps(model.wrap(model.trained[0])))(images), network(images))
    assert model.opaque and model.preprocess.resize == (28, 28)
    with pytest.raises(InputError, match="--mean"):
        open_classifier(ModelOptions(name=file))


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("Segformer", {"size": {"height": 32, "width": 64}}),
        ("ConvNext", {"size": {"shortest_edge": 32}}),
        ("PoolFormer", {"size": {"shortest_edge": 32}, "crop_size": {"height": 32, "width": 32}}),
        ("MobileNetV2", {"size": {"shortest_edge": 40}, "crop_size": {"height": 32, "width": 32}}),
        ("EfficientNet", {"size": {"height": 32, "width": 32}, "resample": 2}),
        ("MobileViT", {"size": {"shortest_edge": 39}, "crop_size": {"height": 32, "width": 32}}),
        ("ViT", {"do_resize": False}),
    ],
)
def test_each_kind_of_processor_is_followed(tmp_path, kind, settings):
    transformers = pytest.importorskip("transformers")
    processor = getattr(transformers, f"{kind}ImageProcessor")(**settings)
    processor.save_pretrained(tmp_path)
    config = transformers.ViTConfig(name_or_path=str(tmp_path))
    preprocess = from_huggingface(torch.nn.Identity(), config).preprocess
    ramp = Image.linear_gradient("L")
    photo = Image.merge("RGB", [ramp, ramp.rotate(90), ramp.rotate(180)]).resize((90, 135))
    ours = normaliser(preprocess)(prepare(photo, preprocess) / 255)
    rounding = 1.1 / 255 / min(preprocess.std)
    torch.testing.assert_close(ours, processor(photo, return_tensors="pt").pixel_values[0], atol=rounding, rtol=0)


def test_timm_names_given_as_a_map_and_a_padding_that_is_not_followed():
    module = timm.create_model("test_resnet", num_classes=3)
    module.pretrained_cfg |= {"num_classes": 3, "label_names": {"2": "emu", "0": "cat"}}
    assert open_classifier(ModelOptions(), module).classes == ("cat", "1", "emu")
    padded = {"pretrained_cfg_overlay": {"crop_mode": "border"}}
    with pytest.raises(InputError, match=r"padding.*--size 160,160"):
        open_classifier(ModelOptions(name="timm:test_resnet", pretrained=False, arguments=padded))


def test_a_processor_that_crops_first_and_a_regression_model_are_refused(tmp_path):
    transformers = pytest.importorskip("transformers")
    transformers.PerceiverImageProcessor().save_pretrained(tmp_path)
    with pytest.raises(InputError, match="way of its own"):
        from_huggingface(torch.nn.Identity(), transformers.ViTConfig(name_or_path=str(tmp_path)))
    transformers.ViTConfig(problem_type="regression", num_labels=3).save_pretrained(tmp_path)
    with pytest.raises(InputError, match="trained for regression"):
        open_classifier(ModelOptions(name=f"hf:{tmp_path}"))


def test_copies_of_a_factory_each_load_the_weights_beside_them(tmp_path):
    code = """import pathlib, torch
def build():
    net = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(4, 2))
    net[1].bias.data.fill_(float(pathlib.Path(__file__).with_name("bias.txt").read_text()))
    return net
"""
    for bias in (1, 2):
        (folder := tmp_path / str(bias)).mkdir()
        (folder / "net.py").write_text(code)
        (folder / "bias.txt").write_text(str(bias))
        model = open_classifier(ModelOptions(name=f"{folder}/net.py:build", size=2, channels=1, mean=0, std=1))
        assert model.trained[0][1].bias.tolist() == [bias, bias]
