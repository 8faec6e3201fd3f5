"""lenet5, unet and unet3d: the untrained networks that surefoot defines itself, for a study to train."""

from functools import partial

from torch import nn

from surefoot.core.images import Preprocess
from surefoot.models.lenet import LeNet5
from surefoot.models.loaded import LoadedModel, ModelSource, StoredArchitecture
from surefoot.models.options import ModelOptions
from surefoot.models.unet import UNet


def _load_lenet(name: str, options: ModelOptions) -> LoadedModel:
    arguments = {"channels": options.channels or 1, **options.arguments}
    build = partial(LeNet5, **arguments)
    return LoadedModel(
        build(),
        build=build,
        preprocess=Preprocess(resize=(28, 28), channels=arguments["channels"]),
        preprocess_origin="LeNet-5's own",
        knows_normalisation=True,
    )


def _load_unet(name: str, options: ModelOptions) -> LoadedModel:
    dimensions = 3 if name.lower().endswith("3d") else 2
    build = partial(UNet, **{"channels": options.channels or 3, "dimensions": dimensions, **options.arguments})
    return LoadedModel(build(), build=build)


def _stored_unet(name: str, options: ModelOptions, module: nn.Module) -> StoredArchitecture:
    """Add the number of input channels, which may have come from the data and not from the options."""
    channels = next(layer.in_channels for layer in module.modules() if isinstance(layer, nn.Conv2d | nn.Conv3d))
    return StoredArchitecture(options.model_copy(update={"channels": channels}))


LENET = ModelSource("lenet5", r"(lenet-?5)", _load_lenet, family=lambda name: "classifier", storable=r"lenet-?5")
UNET = ModelSource(
    "unet", r"(unet(?:3d)?)", _load_unet, family=lambda name: "segmenter", storable=r"unet(3d)?", to_stored=_stored_unet
)
