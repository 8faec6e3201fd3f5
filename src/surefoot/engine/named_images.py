"""Which images a run's warnings and notes name, so that a report can be sent on without those names."""

import re
from collections.abc import Iterable

from surefoot.core.images import ImageSet

_MOST_WORDS = 8  # in one name
_ENCLOSING = "\"'“”()[]"
_ORDINARY_NUMBER = re.compile(r"[\d,.]{1,4}|\d{1,3}(,\d{3})+|0\.\d+")  # in a sentence, this is a count or a figure


def named_images(texts: Iterable[str], splits: Iterable[ImageSet]) -> tuple[str, ...]:
    """The ids, bare file names and group names of these sets that stand in any of the texts."""
    phrases = set()
    for words in (text.split(" ") for text in texts):
        for start in range(len(words)):
            for length in range(1, _MOST_WORDS + 1):
                phrase = " ".join(words[start : start + length]).rstrip(",.:;")
                phrases |= {phrase, phrase.strip(_ENCLOSING)}
    phrases = {phrase for phrase in phrases if phrase and not _ORDINARY_NUMBER.fullmatch(phrase)}
    found: set[str] = set()
    for images in splits if phrases else ():
        found |= phrases.intersection(images.groups or ())
        if len(images) and not (images.ids[0].isdigit() and images.ids[-1] == str(len(images) - 1)):  # not row numbers
            found |= phrases.intersection(name for image in images.ids for name in _spellings(image))
    return tuple(sorted(found))


def _spellings(image: str) -> tuple[str, str, str]:
    """An id in full, without its folders, and without its file extension too."""
    file = image.rpartition("/")[2]
    return image, file, file.partition(".")[0]
