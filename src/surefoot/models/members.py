"""The check that an ensemble's members differ, whether they are networks, files of weights or saved outputs."""

from collections.abc import Sequence

from surefoot.core.errors import InputError


def check_distinct(digests: Sequence[str], source: str) -> None:
    for later, digest in enumerate(digests):
        if (first := digests.index(digest)) < later:
            raise InputError(
                f"{source}: members {first + 1} and {later + 1} are identical, and their agreement would read as "
                "certainty. Drop one."
            )
