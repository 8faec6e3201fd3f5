"""Which folders of saved outputs are an ensemble's members, and which are folds that pool."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import combinations
from pathlib import Path

from surefoot.core.errors import InputError, some
from surefoot.data.files import listing
from surefoot.tasks.segmentation.data.cases import stem


def folds_in(folder: Path) -> list[Path]:
    """nnU-Net's folder of a trained model stands for the validation outputs of its folds."""
    if not folder.is_dir():
        raise InputError(
            f"{folder} is not a folder. Give each member's outputs as a folder with an .npz for each image."
        )
    if arrays_in(folder):
        return [folder]
    places = ("fold_[0-9]*/validation", "fold_all/validation", "validation")
    folds: list[Path] = next(filter(None, (sorted(folder.glob(place)) for place in places)), [])
    if not folds or not all(map(arrays_in, folds)):
        raise InputError(
            f"{folder} holds no .npz, .npy or NIfTI files itself. Give the folder that does; nnU-Net needs --npz."
        )
    return folds


def arrays_in(folder: Path) -> dict[str, Path]:
    """Files of the first kind that it has, since nnU-Net keeps its masks beside the .npz files."""
    names = listing(folder)[1]
    kinds = ([name for name in names if name.lower().endswith(end)] for end in (".npz", ".npy", (".nii", ".nii.gz")))
    return {stem(name): folder / name for name in next(filter(None, kinds), list[str]())}


def files_by_case(folders: Sequence[Path]) -> dict[str, list[Path]]:
    """Each member's file. Folders hold either the same cases, as members do, or none in common, as folds do."""
    held = [(folder, arrays_in(folder)) for folder in folders]
    for (first, ours), (second, theirs) in combinations(held, 2):
        if ours.keys() & theirs.keys() and (odd := ours.keys() ^ theirs.keys()):
            raise InputError(
                f"{first} and {second} share some cases, but only one of them has {some(sorted(odd))}. "
                "An ensemble's members hold the same cases, and folds hold none in common."
            )
    files = defaultdict(list)
    for _, arrays in held:
        for case, path in arrays.items():
            files[case].append(path)
    if len(set(map(len, files.values()))) > 1:
        raise InputError(f"Some cases are in more of {some(folders)} than others. Give each fold as many members.")
    return dict(sorted(files.items()))
