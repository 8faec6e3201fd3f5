import json

import numpy as np
import pytest

from surefoot import InputError
from surefoot.tasks.segmentation.data.coco import read_masks

SIZE = 23, 31


def drawn(folder, shapes):
    content = {
        "images": [{"id": f"i{at}", "height": SIZE[0], "width": SIZE[1]} for at in range(len(shapes))],
        "categories": [{"id": 0, "name": "cell"}],
        "annotations": [{"image_id": f"i{at}", "category_id": 0, "segmentation": s} for at, s in enumerate(shapes)],
    }
    (folder / "masks.json").write_text(json.dumps(content))
    masks = read_masks(folder / "masks.json")[0]
    return [masks[f"i{at}"].values() for at in range(len(shapes))]


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_polygons_and_both_run_length_codes_are_drawn_as_by_pycocotools(tmp_path):
    codes, random = pytest.importorskip("pycocotools.mask"), np.random.default_rng(0)
    for corners in range(3, 12):
        polygons = random.uniform(-15, 45, (2, 2 * corners)).round(corners % 3).tolist()
        code = codes.merge(codes.frPyObjects(polygons, *SIZE))
        expected = codes.decode(code)
        edges = np.flatnonzero(np.diff(expected.ravel("F"), prepend=0, append=2))
        counts = code["counts"].decode(), np.diff(edges, prepend=0).tolist()
        shapes = [[*polygons, [1, 1, 9, 9]], *({"size": SIZE, "counts": each} for each in counts)]
        assert all(np.array_equal(mask, expected) for mask in drawn(tmp_path, shapes))


@pytest.mark.parametrize("shape", [[1, 1, 8, 1, 8, 8], [[[1, 1], [8, 1], [8, 8]]], [[1, 1], [8, 1], [8, 8]]])
def test_polygons_that_are_nested_otherwise_are_refused(tmp_path, shape):
    with pytest.raises(InputError, match=r"\[\[x1, y1, x2"):
        drawn(tmp_path, [shape])
