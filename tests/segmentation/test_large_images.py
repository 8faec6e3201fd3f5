"""A guard answers a large image a tile at a time."""

import torch
from pixel_toys import Threshold, audit, blocks, photograph, write_set
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from surefoot.tasks.segmentation import postprocessor


class LargestTensor(TorchDispatchMode):
    values = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        self.values = max([self.values, *(each.numel() for each in tree_leaves(result) if torch.is_tensor(each))])
        return result


def test_no_tensor_holds_every_class_of_every_pixel_and_the_answer_is_the_same(tmp_path, monkeypatch):
    write_set(tmp_path, [(16, 16)] * 40)
    model = nn.Sequential(nn.AvgPool2d(3, 1, 1), Threshold())
    guard = audit(model, tmp_path, {"tile": 32}, guard="vanilla", max_miss=0.2).guard
    images = torch.from_numpy(photograph(blocks(0, (2, 90, 100)))).float()[:, None]
    monkeypatch.setattr(postprocessor, "_MOST_LOGITS", 1000)
    with LargestTensor() as largest:
        answers = guard(images)
    assert largest.values <= images.numel()
    whole = guard(images[:, :, :32, :32].clone())
    confidence, label = model(images).detach().softmax(1).max(1)
    assert torch.equal(answers.mask, label)
    torch.testing.assert_close(answers.confidence, confidence)
    assert torch.equal(answers.suspected[..., :20, :20], whole.suspected[..., :20, :20])
    monkeypatch.undo()
    torch.testing.assert_close(answers.expected_dice, guard(images).expected_dice, atol=0.01, rtol=0)
