"""How often a planted weak slice is found, and how often one is reported where there is none.

    python benchmarks/weak_slices.py [CIFAR10_TEST.parquet] [--trials N]

Each trial has 2,000 images. In the planted ones, 100 have three times the error of the others. Errors are drawn at
random, so that the truth is known. Without the file, features are simulated. With it, they are those of an ImageNet
ResNet-18 on CIFAR-10 at 128 pixels, and the planted images are changed in one visible way or are all of one class.
A slice counts as found if at least half of a reported slice is planted, and it holds at least half of the planted.
"""

import argparse
import io

import numpy as np
import timm
import torch
from PIL import Image
from pyarrow import parquet
from torchvision.transforms.v2 import functional

from surefoot.metrics.disparity import Rates, critical_score
from surefoot.metrics.weak_slices import candidates, class_candidates, colour_and_sharpness, narrowed, weak_slices

IMAGES, PLANTED, POOL, CHANGED = 2000, 100, 3000, 200
ERRORS = (0.05, 0.1, 0.2)


def stamped(images):
    images = images.clone()
    images[..., :10, :10] = (torch.arange(10)[:, None] // 2 + torch.arange(10) // 2) % 2
    return images


CHANGES = {
    "dark": lambda images: images * 0.3,
    "blurred": lambda images: functional.gaussian_blur(images, 7, 1.2),
    "tinted": lambda images: images * torch.tensor([0.5, 1, 0.5]).view(3, 1, 1),
    "stamped": stamped,
}


def simulated_pools():
    """Ten classes of Gaussian features. A planted image has an offset as long as a class's, or is dark."""
    centres = 6 * torch.eye(64)

    def pool(count, offset=0, brightness=0.5):
        properties = torch.column_stack(
            [brightness + 0.1 * torch.randn(count, 1) + 0.03 * torch.randn(count, 3), torch.randn(count)]
        )
        labels = torch.randint(10, (count,))
        return torch.column_stack([properties, centres[labels] + torch.randn(count, 64) + offset, labels])

    return pool(POOL), {"dark": pool(CHANGED, brightness=0.1), "offset": pool(CHANGED, centres[10])}


@torch.inference_mode()
def real_pools(file):
    table = parquet.read_table(file).slice(0, POOL + CHANGED)
    decoded = (Image.open(io.BytesIO(cell["bytes"])) for cell in table["img"].to_pylist())
    images = torch.stack([functional.pil_to_tensor(each) for each in decoded]) / 255
    network = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=0).eval()
    mean, std = network.pretrained_cfg["mean"], network.pretrained_cfg["std"]

    def pool(pixels, labels):
        features = [
            network(functional.normalize(functional.resize(each, [128, 128]), mean, std)) for each in pixels.split(100)
        ]
        return torch.column_stack([colour_and_sharpness(pixels), torch.cat(features), labels])

    labels = torch.tensor(table["label"].to_pylist())
    clean, is_truck = pool(images[:POOL], labels[:POOL]), labels[:POOL] == 9
    changed = {name: pool(change(images[POOL:]), labels[POOL:]) for name, change in CHANGES.items()}
    return clean[~is_truck], changed | {"trucks": clean[is_truck]}


def candidates_of(rows, seed):
    """A row holds an image's colour and sharpness, its features, and its label."""
    classes = class_candidates(rows[:, -1].long().numpy(), list("0123456789"))
    return candidates(rows[:, :4], torch.ones(len(rows)), narrowed(rows[:, 4:-1]), seed) + classes


def search(tried, chances, random, groups=None):
    groups = random.permutation(IMAGES) if groups is None else groups
    errors = Rates((random.random(IMAGES) < chances).astype(float), np.ones(IMAGES), groups)
    return weak_slices(errors, tried, groups % 2 == 0)


def measure(title, clean, planted_pools, trials):
    random, planted = np.random.default_rng(1), np.arange(IMAGES) < PLANTED
    print(
        f"\n{title}: {trials} trials of each; the other images' error is {', '.join(f'{each:.0%}' for each in ERRORS)}"
    )

    def drawn(pool, count):
        return pool[random.choice(len(pool), count, replace=False)]

    for name, pool in planted_pools.items():
        found = np.zeros(len(ERRORS))
        for trial in range(trials):
            tried = candidates_of(torch.cat([drawn(pool, PLANTED), drawn(clean, IMAGES - PLANTED)]), trial)
            for place, error in enumerate(ERRORS):
                reported = search(tried, error * (1 + 2 * planted), random)
                shared = [(each.inside[planted].sum(), each.inside.sum()) for each in reported]
                found[place] += any(2 * count >= max(size, PLANTED) for count, size in shared)
        print(f"  found, {name:<34}", *(f"{each / trials:6.1%}" for each in found))
    false = np.zeros((2, len(ERRORS)))
    for trial in range(trials):
        rows = drawn(clean, IMAGES)
        rows = rows[rows[:, 0].argsort()]  # so that the images of a group are alike
        tried, groups = candidates_of(rows, trial), random.permutation(IMAGES // 20).repeat(20)
        for place, error in enumerate(ERRORS):
            of_group = random.beta(1, 1 / error - 1, IMAGES // 20)
            false[:, place] += bool(search(tried, error, random)), bool(search(tried, of_group[groups], random, groups))
    for name, counts in zip(("independent images", "100 groups that differ"), false, strict=True):
        print(f"  false report, {name:<27}", *(f"{each / trials:6.1%}" for each in counts))


def false_verdicts(trials):
    """The test behind --by, where no slice differs. The verdict gives it a risk of 3%."""
    random = np.random.default_rng(0)
    worlds = {
        "2,000 images, 10% wrong": lambda: (random.random(2000) < 0.1, 1, np.arange(2000)),
        "200 images, 2% wrong": lambda: (random.random(200) < 0.02, 1, np.arange(200)),
        "60 patients of 20 images": lambda: (
            random.random(1200) < random.beta(0.5, 4, 60).repeat(20),
            1,
            np.arange(60).repeat(20),
        ),
        "100 masks, long-tailed errors": lambda: (1e4 * random.lognormal(-3, 1, 100).clip(max=1), 1e4, np.arange(100)),
    }
    print(f"\nAny of 10 slices is called worse where none is: {trials} trials")
    for name, draw in worlds.items():
        count = 0
        for _ in range(trials):
            wrong, size, groups = draw()
            rates, slices = (
                Rates(wrong * 1.0, np.full(len(wrong), size), groups),
                random.integers(10, size=len(wrong))[groups],
            )
            count += any(rates.excess(slices == each) > critical_score(0.03, 10) for each in range(10))
        print(f"  {name:<41} {count / trials:6.1%}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cifar", nargs="?", help="CIFAR-10's test set, as Hugging Face stores it")
    parser.add_argument("--trials", type=int, default=200)
    arguments = parser.parse_args()
    torch.manual_seed(0)
    false_verdicts(5 * arguments.trials)
    measure("Simulated features", *simulated_pools(), arguments.trials)
    if arguments.cifar:
        measure("Real features", *real_pools(arguments.cifar), arguments.trials)
