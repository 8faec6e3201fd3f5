"""The methods that run only when named give a GPU the CPU's figures. Without one, only the simulated GPU runs."""

from synthetic import colour_net, write_folders
from test_cuda import assert_same_figures, pytestmark, training  # noqa: F401


def test_named_methods(gpu, tmp_path):
    photos, train = write_folders(tmp_path / "photos", 2), write_folders(tmp_path / "train", 4, seed=1)
    settings = training() | {"swag.samples": 2, "guard.method": "laplace"}
    methods = "tta,laplace,swag,label-smoothing,focal-loss"
    assert_same_figures(gpu, colour_net(), photos, train=train, methods=methods, settings=settings)
