"""Deciding how images are prepared. The user's settings come first, then their Dataset's own, then the model's."""

from dataclasses import replace

import torch
from torch import Tensor, nn

from surefoot.core.errors import InputError
from surefoot.core.images import Preprocess, in_network_order
from surefoot.models.loaded import LoadedModel
from surefoot.models.options import ModelOptions

ADVICE_FOR_PIXELS = (
    "State it for pixels in [0, 1], with the input size: for example --mean 0.485,0.456,0.406 "
    "--std 0.229,0.224,0.225 --size 224 (in Python or a study file: mean=, std= and size=). "
    "For no normalisation, give --mean 0 --std 1."
)


def choose_preprocess(
    loaded: LoadedModel,
    options: ModelOptions,
    from_data: Preprocess | None,
    *,
    trained: bool,
    advice: str = ADVICE_FOR_PIXELS,
    unbounded_files: bool = False,
) -> tuple[Preprocess, str]:
    """Return the preprocessing, and a phrase on where it comes from.

    Args:
        loaded: The model, with the preprocessing that its source publishes.
        options: The user's settings.
        from_data: What the user's Dataset does to its images itself, if it is one.
        trained: Whether the weights expect a particular normalisation. If so it is never guessed.
        advice: How to state the normalisation, for the error that asks for it.
        unbounded_files: The images are files of floats or signed integers. Their values are taken as they are if the
            user states a mean and std, or if the network is yet to be trained.
    """
    name, base = loaded.name, loaded.preprocess or Preprocess()
    origin = loaded.preprocess_origin or "none, since the network is trained here"
    if from_data and not from_data.normalises and base.normalises and trained and not (options.mean and options.std):
        raise InputError(
            f"The dataset yields pixels in [0, 1], but {name} was first trained on normalised ones. To normalise, "
            f"state mean={list(base.mean)}, std={list(base.std)}; if your weights expect none, state mean=0, std=1."
        )
    if from_data:
        base = replace(from_data, channels=from_data.channels or base.channels)
        origin = "the dataset's own"
    elif trained and not loaded.knows_normalisation and not (options.mean and options.std):
        raise InputError(
            f"{name} does not say how its images were normalised in training, and a guess would give wrong figures. "
            + advice
        )
    elif options.small_images:
        base = replace(base, resize=None, crop=None)

    stated = options.model_dump(include={"interpolation", "channels", "mean", "std", "bgr", "bands"}, exclude_none=True)
    if stated.get("bgr", base.bgr):  # the user states these in the network's order, and a Preprocess holds them as RGB
        stated |= {key: (*stated[key][2::-1], *stated[key][3:]) for key in ("mean", "std") if key in stated}
    if options.resize:
        crop = options.shape or input_size(base)
        if crop is None or options.resize < min(crop):
            raise InputError(f"{name}: --resize comes before a centre crop. Give a --size of at most {options.resize}.")
        stated |= {"resize": options.resize, "crop": crop}
    elif options.shape:
        stated |= {"resize": options.shape, "crop": None}
    if stated:
        complete = states_everything(options) or not (from_data or loaded.preprocess_origin)
        origin = "as you stated" if complete else f"as you stated, and otherwise {origin}"
    any_range = unbounded_files and (bool(options.mean and options.std) or not trained)
    return _checked(name, replace(base, any_range=any_range, **stated)), origin


def states_everything(options: ModelOptions) -> bool:
    """Whether the user stated the size, the mean and the std."""
    return bool(options.size and options.mean and options.std)


def input_size(preprocess: Preprocess) -> tuple[int, int] | None:
    """Return the (height, width) of the prepared images, or None if it varies from image to image."""
    return preprocess.crop or (preprocess.resize if isinstance(preprocess.resize, tuple) else None)


def _checked(name: str, preprocess: Preprocess) -> Preprocess:
    counts = {len(preprocess.mean), len(preprocess.std)} - {1}
    channels = preprocess.channels or max(counts, default=None)
    if counts - {channels}:
        raise InputError(
            f"{name}: images have {channels} channel(s), but the mean has {len(preprocess.mean)} value(s) and the std "
            f"{len(preprocess.std)}. Give --mean and --std one value each, or one for each channel."
        )
    if preprocess.bgr and (channels or 3) < 3:
        raise InputError(f"{name} takes {channels} channel(s), so it has no colours to reorder. Leave --bgr out.")
    if min(preprocess.mean) > 1 and min(preprocess.std) > 1 and not preprocess.any_range:
        raise InputError(
            f"{name}: the mean and std look meant for pixels in [0, 255]. Divide both by 255, "
            "or by 65,535 for images of 16 bits."
        )
    return replace(preprocess, channels=channels)


class Normalise(nn.Module):
    """Subtracts the mean, divides by the std, and puts the colours in the network's order."""

    scale: Tensor
    offset: Tensor

    def __init__(self, preprocess: Preprocess) -> None:
        super().__init__()
        mean, std = (torch.tensor(values).float().view(-1, 1, 1) for values in (preprocess.mean, preprocess.std))
        self.register_buffer("scale", 1 / std, persistent=False)
        self.register_buffer("offset", -mean / std, persistent=False)
        self.bgr = preprocess.bgr

    def forward(self, images: Tensor) -> Tensor:
        return in_network_order(images * self.scale + self.offset, self.bgr)


def normaliser(preprocess: Preprocess) -> nn.Module:
    """Return a module that normalises images. This step comes after any shift, so it belongs to the network."""
    return Normalise(preprocess) if preprocess.normalises or preprocess.bgr else nn.Identity()
