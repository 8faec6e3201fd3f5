"""The lines of saved boxes in a text file an image: a class, by its number or its name, and five more numbers."""

from contextlib import suppress
from pathlib import Path

from surefoot.core.errors import InputError
from surefoot.data.documents import read_lines
from surefoot.tasks.detection.data.yolo import words_of
from surefoot.tasks.detection.unsupported import BOXES_ONLY, masks_error, oriented_error

Line = tuple[str, tuple[float, ...]]

_FROM_JSON = f"To judge the boxes alone, save COCO results (in Ultralytics, save_json=True) and add {BOXES_ONLY}."


def read_box_lines(file: Path) -> list[Line]:
    """Each box's class as it is written, and its five numbers."""
    lines = [_split(line) for line in read_lines(file)]
    for _, numbers in lines:
        if len(numbers) != 5:
            raise _wrong_length(file, {len(each) for _, each in lines})
    # Ultralytics appends to an earlier run's file. Only whole pixels could be the same by chance.
    return lines if any(max(numbers) > 2 for _, numbers in lines) else list(dict.fromkeys(lines))


def is_number(word: str) -> bool:
    try:
        float(word)
    except ValueError:
        return False
    return True


def _split(line: str) -> Line:
    """A name may be of several words, and the last may be a number, as in "class 1"."""
    words = words_of(line)
    if len(words) < 6 and line.count(",") >= 5:  # commas separate the values, and the name has a space
        words = line.split(",")
    with suppress(ValueError):
        numbers = tuple(map(float, words[1:]))
        if len(numbers) != 6 or is_number(words[0]):
            return words[0], numbers
    start = max(at for at, word in enumerate(words) if not is_number(word)) + 1
    start += len(words) - start == 6
    return " ".join(words[:start]), tuple(map(float, words[start:]))


def _wrong_length(file: Path, counts: set[int]) -> InputError:
    """`counts` are those of the numbers that follow the class, in the file's lines."""
    if counts <= {8, 9}:
        return oriented_error(f"{file} has four corners a line, so it holds")
    if len(counts) > 1 and min(counts) >= 6:
        return masks_error(f"{file} has an outline a line, so it holds", _FROM_JSON)
    if min(counts) > 6:
        return masks_error(f"{file} has a list of points a line, so it holds keypoints or", _FROM_JSON)
    return InputError(
        f"{file}: a line should be a class and five numbers, as in 'class x y width height score'. "
        "Save them with scores (in Ultralytics, save_conf=True)."
    )
