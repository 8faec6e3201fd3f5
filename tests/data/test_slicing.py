"""How a column becomes slices, and how a table of file names is joined to a set."""

import numpy as np
import pytest

from surefoot.core.errors import InputError
from surefoot.core.images import ImageSet, Metadata
from surefoot.data.metadata import with_table_joined
from surefoot.data.slicing import Slicing
from surefoot.data.tables.table import NamedColumns


def described(ids=None, **columns):
    arrays = {name: np.asarray(values) for name, values in columns.items()}
    ids = ids or [str(row) for row in range(len(next(iter(arrays.values()))))]
    return ImageSet("set", ids, None, None, (), metadata=Metadata(arrays))


def named(slicing, images):
    return [slicing.names[number] if number >= 0 else None for number in slicing.assign(images).tolist()]


def test_values_are_matched_without_case_or_spaces_and_apply_to_another_set():
    test = described(Site=np.array(["site 10", "Site 2", "site 2 ", "Site 2", None, "site 10"], object))
    slicing = Slicing.of(test, "site")
    assert slicing.names == ("Site 2", "site 10", "(missing)")
    assert named(slicing, described(SITE=["SITE 10", "site 3", ""])) == ["site 10", None, "(missing)"]


@pytest.mark.parametrize("seed", range(20))
def test_quantiles_are_ordered_and_hold_what_their_names_say(seed):
    random = np.random.default_rng(seed)
    values = random.integers(0, 40, 300) * (random.random(300) < random.uniform(0.1, 1)) * random.choice([-1, 1])
    images = described(age=values)
    slicing = Slicing.of(images, "age")
    assert 2 <= len(slicing.names) <= 4
    for number, name in enumerate(slicing.names):
        own, ends = values[slicing.assign(images).numpy() == number], name.replace("−", "-").split(" to ")
        assert (own.min(), own.max()) == (float(ends[0]), float(ends[-1]))


def test_quartiles_take_new_values_and_missing_ones():
    slicing = Slicing.of(described(age=[*map(str, range(20, 60)), "NA"]), "age")
    assert slicing.names == ("20 to 29", "30 to 39", "40 to 49", "50 to 59", "(missing)")
    assert named(slicing, described(age=[1, 29.5, 99, np.nan])) == ["20 to 29", "30 to 39", "50 to 59", "(missing)"]


def test_dates_go_in_quartiles_and_codes_do_not():
    days = np.datetime64("2024-01-01") + np.arange(40)
    for column in (days, days.astype(str), days.astype("datetime64[ns]")):
        assert Slicing.of(described(day=column), "day").names[0] == "2024-01-01 to 2024-01-10"
    codes = np.arange(60) % 20
    assert len(Slicing.of(described(camera_id=codes), "camera id").names) == 20
    assert len(Slicing.of(described(grade=codes % 5 * 1.0), "grade").names) == 5


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ([f"note {row}" for row in range(30)], "a different value for every image"),
        (range(100, 130), "a different value for every image"),
        ([""] * 30, "no values"),
        ([f"kind {row // 2}" for row in range(500)], "250 different values"),
    ],
)
def test_a_column_that_makes_no_slices_is_refused(values, message):
    with pytest.raises(InputError, match=message):
        Slicing.of(described(remark=values), "remark")


@pytest.mark.parametrize(
    "files", [["dog/07.jpg", "cat/a.png"], ["7", "a"], ["data\\test\\dog\\07.png", "data\\test\\cat\\a.png"]]
)
def test_a_table_is_joined_however_it_spells_the_files(files):
    table = NamedColumns("table", {"site": np.array(["south", "north"]), "file": np.array(files)})
    joined = with_table_joined(described(["cat/a.png", "dog/07.png"]), table)
    assert joined.metadata.columns["site"].tolist() == ["north", "south"]


def test_a_join_is_never_guessed():
    images, sites = described(["cat/1.png", "dog/1.png"]), np.array(["north", "north"])
    with pytest.raises(InputError, match=r"could be any of cat/1\.png, dog/1\.png"):
        with_table_joined(images, NamedColumns("table", {"file": np.array(["1.png", "2.png"]), "site": sites}))
    with pytest.raises(InputError, match=r"no row for dog/1\.png"):
        with_table_joined(images, NamedColumns("table", {"file": np.array(["cat/1.png", "cow/1.png"]), "site": sites}))
    assert with_table_joined(images, NamedColumns("table", {"site": sites})) is None  # files have no order to go by
