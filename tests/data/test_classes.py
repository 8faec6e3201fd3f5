import pytest
import torch

from surefoot.core.errors import InputError
from surefoot.core.images import ImageSet
from surefoot.data.classes import align, numbered, read_class_names


def labelled(targets, classes=None):
    return ImageSet("photos", numbered(len(targets)), None, torch.tensor(targets), [], classes)


def test_a_subset_is_joined_by_name():
    aligned = align(labelled([0, 1], ("bee", "cow")), ["ant", "bee", "cow"])
    assert (aligned.targets.tolist(), aligned.classes) == ([1, 2], ("ant", "bee", "cow"))


def test_an_unknown_class_is_named_unless_it_has_no_images():
    with pytest.raises(InputError, match=r"does not know: dog\."):
        align(labelled([0, 1, 2], ("bee", "cow", "dog")), ["ant", "bee", "cow"])
    assert align(labelled([1, 0], ("bee", "cow", "dog")), ["ant", "bee", "cow"]).targets.tolist() == [2, 1]


def test_spelling_synonyms_and_aliases():
    classes = ["tench, Tinca tinca", "golden retriever", "n02123045 tabby", "crane bird"]
    names = ("Golden_Retriever", "tinca-tinca", "n02123045", "n02012849")
    aligned = align(labelled([0, 1, 2, 3], names), classes, [(), (), (), ("n02012849",)])
    assert aligned.targets.tolist() == [1, 0, 2, 3]


def test_an_ambiguous_name_is_refused_but_a_whole_name_outranks_a_synonym():
    with pytest.raises(InputError, match=r"crane \(class 0, 2\)"):
        align(labelled([0], ("crane",)), ["crane", "ant", "crane"])
    assert align(labelled([0], ("Maillot",)), ["maillot, tank suit", "maillot"]).targets.tolist() == [1]


def test_bare_numbers_are_class_numbers():
    assert align(labelled([10, 2]), numbered(11)).targets.tolist() == [10, 2]
    with pytest.raises(InputError, match=r"label 3 .* out of range for 3 classes"):
        align(labelled([0, 3]), ["ant", "bee", "cow"])


def test_numbers_follow_a_model_whose_classes_are_named_by_numbers():
    assert align(labelled([10, 2]), sorted(numbered(11))).targets.tolist() == [2, 3]


def test_a_model_without_names_takes_the_data_s_only_if_the_counts_agree():
    aligned = align(labelled([1, 0], ("bee", "cow")), numbered(2))
    assert (aligned.targets.tolist(), aligned.classes) == ([1, 0], ("bee", "cow"))
    with pytest.raises(InputError, match="--classes"):
        align(labelled([1, 0], ("bee", "cow")), numbered(3))


@pytest.mark.parametrize(
    "text",
    [
        "\ufeffant\r\nbée \r\n\r\n",
        '["ant", "bée"]',
        '{"1": "bée", "0": "ant"}',
        '{"bée": 1, "ant": 0}',
        '{"id2label": {"0": "ant", "1": "bée"}, "width": 3}',
    ],
)
def test_class_name_files(tmp_path, text):
    (tmp_path / "names").write_bytes(text.encode())
    assert read_class_names(tmp_path / "names") == ("ant", "bée")


@pytest.mark.parametrize("text", ["", '{"1": "a", "2": "b"}', "{", "[" * 100_000, "7"], ids=range(5))
def test_bad_class_name_files(tmp_path, text):
    (tmp_path / "names.json").write_text(text)
    with pytest.raises(InputError, match=r"names\.json"):
        read_class_names(tmp_path / "names.json")
