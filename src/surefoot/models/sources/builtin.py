"""The networks that surefoot defines itself."""

from functools import partial

from surefoot.core.images import Preprocess
from surefoot.models.lenet import LeNet5
from surefoot.models.options import ModelOptions
from surefoot.models.sources.source import Card, Source
from surefoot.models.unet import UNet


def open_lenet5(name: str, options: ModelOptions) -> Source:
    arguments = {"channels": options.channels or 1, **options.arguments}
    build = partial(LeNet5, **arguments)
    preprocess = Preprocess(resize=(28, 28), channels=arguments["channels"])
    return Source(build(), Card("LeNet-5's own", preprocess, knows_normalisation=True), trained=False, build=build)


def open_unet(name: str, options: ModelOptions) -> Source:
    dimensions = 3 if name.lower().endswith("3d") else 2
    build = partial(UNet, **{"channels": options.channels or 3, "dimensions": dimensions, **options.arguments})
    return Source(build(), Card(), trained=False, build=build)
