"""Backbones that have no head for the user's classes, with a linear one put on them.

The head of a model of images and text, such as CLIP or SigLIP, can be made from the class names. Any other is a linear
probe, which `engine/probe.py` fits.
"""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from surefoot.core.errors import InputError
from surefoot.core.foreign_errors import as_input_error
from surefoot.models.loaded import LoadedModel
from surefoot.models.preprocess import input_size
from surefoot.models.sources.huggingface import from_huggingface, quiet_transformers, without_unsafe_keys
from surefoot.models.surgery import resize_layer

_TEXTS_AT_ONCE = 64


class WithHead(nn.Module):
    """A backbone whose output is an image's features, followed by a linear head. Maps and tokens are averaged."""

    def __init__(self, backbone: nn.Module, width: int) -> None:
        super().__init__()
        self.backbone, self.head = backbone, nn.Linear(width, 2)
        self.training = backbone.training

    def features(self, images: Tensor) -> Tensor:
        return pooled(self.backbone(images))

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.features(images))


class HubBackbone(WithHead):
    """The same for a model of transformers. Of one for images and text, only the image tower is kept."""

    backbone: Any

    def __init__(self, backbone: Any) -> None:
        super().__init__(backbone, backbone.config.feature_width)
        self.config = backbone.config
        for name in [name for name, _ in backbone.named_children() if name.startswith("text")]:
            delattr(backbone, name)

    def features(self, images: Tensor) -> Tensor:
        return _image_features(self.backbone, images)


def pooled(output: Any) -> Tensor:
    """Reduce a backbone's output to (N, width). Of several outputs, the pooled one is taken, or else the first."""
    if isinstance(output, Mapping):
        return pooled(output["pooler_output"] if "pooler_output" in output else next(iter(output.values())))
    if isinstance(output, tuple | list):
        return pooled(output[0])
    return output.mean((2, 3)) if output.dim() == 4 else output.mean(1) if output.dim() == 3 else output


def _image_features(model: Any, images: Tensor) -> Tensor:
    if reads_text(model.config):
        return normalize(pooled(model.get_image_features(pixel_values=images)), dim=1)
    return pooled(model(pixel_values=images))


def reads_text(config: Any) -> bool:
    """Whether a configuration is that of a model with an image tower and a text tower."""
    return hasattr(config, "vision_config") and hasattr(config, "text_config")


def is_bare(config: Any) -> bool:
    """Whether a model needs a `HubBackbone`: it reads text, or transformers has no classifier of its kind."""
    if (config.architectures or [""])[0].endswith(("Classification", "Segmentation", "Detection")):
        return False
    with quiet_transformers() as transformers:
        return reads_text(config) or type(config) not in transformers.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING


def load_backbone(name: str, config: Any, classes: Sequence[str] = (), prompts: Sequence[str] = ()) -> LoadedModel:
    """Load a model of transformers as a `HubBackbone`.

    Args:
        name: Its name on the hub, or its folder.
        config: Its configuration.
        classes: The names from which a head is made. Without any, the head is untrained.
        prompts: Sentences with {} for a name. A class's embedding is the mean over them.
    """
    if hasattr(config, "mask_ratio"):  # a masked autoencoder would hide most of each image
        config.mask_ratio = 0.0
    with quiet_transformers() as transformers:
        model, report = transformers.AutoModel.from_pretrained(
            name, config=config, dtype=torch.float32, output_loading_info=True, trust_remote_code=False
        )
    if reads_text(config) and not all(hasattr(model, part) for part in ("get_image_features", "get_text_features")):
        raise InputError(f"{name} does not embed images and text in one space, as CLIP and SigLIP do.")
    if not reads_text(config) and model.main_input_name != "pixel_values":
        raise InputError(f"{name} is a model of type {config.model_type}, which takes no images.")
    if report["missing_keys"]:  # transformers has filled them in with random numbers
        raise InputError(f"{name} lacks some of its weights, such as {min(report['missing_keys'])}.")
    loaded = from_huggingface(model, config)
    side = getattr(getattr(config, "vision_config", config), "image_size", 224)
    size = (loaded.preprocess and input_size(loaded.preprocess)) or (side, side)
    with torch.no_grad():
        model.config.feature_width = _image_features(model, torch.zeros(1, 3, *size)).shape[1]
        weight = _text_head(name, model, classes, prompts) if classes else None
    module = HubBackbone(model)
    if weight is not None:
        set_head(module.head, weight, torch.zeros(len(weight)))
    return replace(loaded, module=module, trained=True, classes=(), untrained_head=weight is None)


def _text_head(name: str, model: Any, classes: Sequence[str], prompts: Sequence[str]) -> Tensor:
    """Return the (classes, width) text embeddings, times the model's own scale for their cosines with an image's."""
    with as_input_error("Its tokenizer cannot be opened"), quiet_transformers() as transformers:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    if len(tokenizer) <= len(tokenizer.all_special_ids):  # transformers makes an empty one where its files are missing
        raise InputError(f"{name} has no tokenizer. Save that in the same folder, or give --train for a linear probe.")
    texts = [prompt.replace("{}", each) for each in classes for prompt in prompts]
    settings = {"truncation": True, "max_length": model.config.text_config.max_position_embeddings, "padding": True}
    if model.config.model_type.startswith("siglip"):  # it reads the last token, and was trained so
        texts = [text.lower() for text in texts]
        settings |= {"padding": "max_length", "return_attention_mask": False}
    parts = (texts[start : start + _TEXTS_AT_ONCE] for start in range(0, len(texts), _TEXTS_AT_ONCE))
    found = [pooled(model.get_text_features(**tokenizer(part, return_tensors="pt", **settings))) for part in parts]
    embeddings = normalize(torch.cat(found), dim=1).view(len(classes), len(prompts), -1).mean(1)
    scale = model.logit_scale.exp() if hasattr(model, "logit_scale") else 1 / model.temperature
    return normalize(embeddings, dim=1) * scale


@torch.no_grad()
def set_head(layer: Any, weight: Tensor, bias: Tensor) -> None:
    """Give a last layer these (classes, width) weights and (classes,) biases, in place."""
    resize_layer(layer, len(weight))
    layer.weight.copy_(weight.view_as(layer.weight))
    if layer.bias is not None:
        layer.bias.copy_(bias)


def from_stored_config(settings: dict[str, Any]) -> nn.Module:
    """Build an untrained `HubBackbone` from the configuration that a guard stored."""
    settings = copy.deepcopy(without_unsafe_keys(settings))
    if "num_hidden_layers" in settings.get("text_config", {}):  # the text tower is dropped, so a small one will do
        settings["text_config"]["num_hidden_layers"] = 1
    with quiet_transformers() as transformers:
        config = transformers.CONFIG_MAPPING[settings["model_type"]].from_dict(settings)
        return HubBackbone(transformers.AutoModel.from_config(config, dtype=torch.float32, trust_remote_code=False))
