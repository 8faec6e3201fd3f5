"""How well a segmenter's saved guard foresees the Dice of images that its run never saw.

    python benchmarks/whole_images.py OUTPUTS MASKS [--folds N] [--groups PATTERN] [--set KEY=VALUE ...]

OUTPUTS is a folder with an .npz file for each image. They are split into folds. A default run is made on all but one
fold, and its guard answers for that fold. With --groups, a regular expression finds each image's fold in its name,
such as its video. The interval of Spearman's correlation comes from resampling the images.
"""

import argparse
import csv
import re
import tempfile
from pathlib import Path

import numpy as np
from scipy import stats

import surefoot


def linked(files, folder):
    folder.mkdir()
    for file in files:
        (folder / file.name).symlink_to(file.resolve())
    return folder


def real_dice(outputs, masks, settings, scratch):
    """Each case's Dice, by its name. It is 1 where both masks are empty."""
    surefoot.score(outputs, masks, methods="vanilla", settings=settings, out=scratch / "all")
    with (scratch / "all/cases.csv").open() as file:
        return {row["case"]: float(row["dice"] or 1) for row in csv.DictReader(file)}


def answers_out_of_fold(files, folds, masks, settings, scratch):
    """The row that `predict` would give each file, by its case's name."""
    rows, mask_of = {}, {each.name.partition(".")[0]: each for each in masks.iterdir()}
    for number, fold in enumerate(np.unique(folds)):
        others, own = files[folds != fold], files[folds == fold]
        truth = linked([mask_of[file.stem] for file in others], scratch / f"masks-{number}")
        guard = surefoot.score(linked(others, scratch / f"outputs-{number}"), truth, settings=settings).guard
        rows |= {Path(row["file"]).stem: row for row in guard(list(own)).rows()}
    return rows


def show(real, rows):
    dice = np.array([real[name] for name in rows])
    expected, accepted, foreground = (
        np.array([row[column] for row in rows.values()]) for column in ("expected_dice", "accepted", "foreground_share")
    )
    draws = np.random.default_rng(0).integers(len(dice), size=(1000, len(dice)))
    low, high = np.nanpercentile([stats.spearmanr(expected[at], dice[at]).statistic for at in draws], [2.5, 97.5])
    print(f"{len(dice)} images; Spearman {stats.spearmanr(expected, dice).statistic:.2f} ({low:.2f} to {high:.2f})")
    print(f"Dice: expected {expected.mean():.3f}, real {dice.mean():.3f} with a standard deviation of {dice.std():.3f}")
    print(f"Mean absolute error: {np.abs(expected - dice).mean():.3f}")
    print(f"Accepted: {accepted.sum()}, of which {(accepted & (dice < 0.7)).sum()} have a Dice under 0.7")
    for kind, empty in (("Wrong", (foreground == 0) & (dice == 0)), ("Right", (foreground == 0) & (dice == 1))):
        if empty.any():
            share = f"{accepted[empty].sum()} of {empty.sum()} accepted"
            print(f"{kind} empty masks: {share}; they expect a Dice of at most {expected[empty].max():.2f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("outputs", type=Path)
    parser.add_argument("masks", type=Path)
    parser.add_argument("--folds", type=int, default=5)
    parser.add_argument("--groups", metavar="PATTERN")
    parser.add_argument("--set", nargs="*", default=[], metavar="KEY=VALUE")
    arguments = parser.parse_args()
    settings = {
        key: int(value) if value.isdigit() else value for key, value in (each.split("=") for each in arguments.set)
    }
    files = np.array(sorted(arguments.outputs.glob("*.npz")))
    folds = np.random.default_rng(0).permutation(len(files)) % arguments.folds
    if arguments.groups:
        folds = np.array([re.search(arguments.groups, file.stem).group() for file in files])
    with tempfile.TemporaryDirectory() as folder:
        real = real_dice(arguments.outputs, arguments.masks, settings, Path(folder))
        show(real, answers_out_of_fold(files, folds, arguments.masks, settings, Path(folder)))
