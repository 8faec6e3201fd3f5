"""Running out of memory, and the precision of arithmetic. The errors are injected, so no GPU is needed."""

import pytest
import torch
from pixel_toys import audit
from synthetic import colour_net, write_folders
from torch import nn

import surefoot
from surefoot.predictors.training import TrainingOptions


class Memory(nn.Module):
    """Has room for so many images in evaluation, and in training."""

    refused = 0

    def __init__(self, evaluation=1000, training=1000):
        super().__init__()
        self.room = {False: evaluation, True: training}

    def forward(self, images):
        if len(images) > self.room[self.training]:
            Memory.refused += 1
            raise torch.OutOfMemoryError("CUDA out of memory")
        return images


def assert_same_figures(ours, theirs):
    assert [row["value"] for row in ours.rows()] == pytest.approx(
        [row["value"] for row in theirs.rows()], abs=1e-4, nan_ok=True
    )


@pytest.fixture(autouse=True)
def nothing_refused():
    Memory.refused = 0


def test_evaluation_goes_on_in_smaller_batches(photos):
    options = {"methods": "vanilla+temperature,dropout-inference", "shifts": "noise=0.1", "dropout": 0.1, "passes": 2}
    tight, roomy = (
        audit(nn.Sequential(Memory(room), *colour_net()), photos, dropout_at="activations", **options)
        for room in (7, 1000)
    )
    assert Memory.refused
    assert_same_figures(tight, roomy)


def finetuned(memory, photos, tmp_path):
    layers = [layer for layer in colour_net() if not isinstance(layer, nn.BatchNorm2d | nn.Dropout)]
    steps = {"epochs": 0, "finetune_epochs": 2, "batch_size": 10, "optimizer": "sgd", "finetune_learning_rate": 0.05}
    options = {
        "train": write_folders(tmp_path / f"train {memory.room[True]}", 8, seed=1),
        "methods": "vanilla,evidential",
    }
    settings = {"training": steps | {"mixed_precision": False}}
    return audit(nn.Sequential(memory, *layers), photos, settings=settings, **options)


def test_training_accumulates_the_same_gradients_from_pieces(photos, tmp_path):
    tight, roomy = (finetuned(memory, photos, tmp_path) for memory in (Memory(training=3), Memory()))
    assert Memory.refused == 2  # 10, then 5; after which it stays at pieces of 2 and 3
    assert_same_figures(tight, roomy)


def test_no_room_for_one_image_is_an_input_error(photos, tmp_path):
    with pytest.raises(surefoot.InputError, match="out of memory in training, even on one image"):
        finetuned(Memory(training=0), photos, tmp_path)

    def greedy(images, strength, seeds):
        raise torch.OutOfMemoryError

    with pytest.raises(surefoot.InputError, match="out of memory, even on one image"):
        audit(colour_net(), photos, shifts=greedy, limit=5)


def test_a_callers_reduced_precision_moves_no_figure_and_is_restored(photos):
    seen = set()

    def look(images, strength, seeds):
        backends = torch.backends
        seen.update(each.fp32_precision for each in (backends.cuda.matmul, backends.cudnn.conv, backends.mkldnn.matmul))
        return images

    expected = audit(colour_net(), photos, shifts={look: 1}).rows()
    torch.set_float32_matmul_precision("medium")
    try:
        with torch.autocast("cpu", torch.bfloat16):
            assert audit(colour_net(), photos, shifts={look: 1}).rows() == expected
        assert torch.get_float32_matmul_precision() == "medium" and torch.backends.cudnn.allow_tf32
    finally:
        torch.set_float32_matmul_precision("highest")
    assert seen and seen <= {"ieee", "none"}


@pytest.mark.parametrize(
    ("stated", "on_cpu", "on_gpu"), [(None, False, True), (False, False, False), (True, True, True)]
)
def test_training_mixes_precision_on_a_gpu_unless_told(stated, on_cpu, on_gpu):
    options = TrainingOptions(mixed_precision=stated)
    assert [options.mixes_precision(torch.device(name)) for name in ("cpu", "cuda")] == [on_cpu, on_gpu]


@pytest.mark.parametrize("tf32", [False, True])
def test_tf32_convolutions_are_used_only_when_asked_for(photos, tf32):
    seen = set()

    def look(images, strength):
        seen.add(torch.backends.cudnn.conv.fp32_precision == "tf32")
        return images

    audit(colour_net(), photos, shifts={look: 1}, settings={"tf32": tf32})
    assert seen == {tf32}
