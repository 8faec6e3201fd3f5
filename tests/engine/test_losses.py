"""Label smoothing, mixup and the focal loss against torch and their formulas, and through the verbs."""

import pytest
import torch
from detection.scenes import squares
from detection.test_models import small_ssd
from pixel_toys import Threshold, audit, write_set
from torch.nn import functional

import surefoot
from surefoot import Guard, InputError
from surefoot.core.images import Batch
from surefoot.predictors.methods.losses import LossOptions
from surefoot.predictors.training import TrainingOptions

NAMES = ["label-smoothing", "mixup", "focal-loss"]


@pytest.mark.parametrize("spatial", [(), (3, 4)])
def test_smoothing_equals_torchs_and_the_focal_loss_its_formula(spatial):
    torch.manual_seed(0)
    logits, labels = 3 * torch.randn(9, 5, *spatial), torch.randint(-1, 5, (9, *spatial))  # -1 is void

    def loss(logits=logits, **keys):
        return LossOptions(**keys).criterion()(logits, None, labels)

    expected = functional.cross_entropy(logits, labels, ignore_index=-1, label_smoothing=0.2)
    torch.testing.assert_close(loss(label_smoothing=0.2), expected)
    probs, one_hot = logits.softmax(1).movedim(1, -1)[labels >= 0], torch.eye(5)[labels[labels >= 0]]
    for epsilon in (0.0, 0.2):
        expected = -(((1 - epsilon) * one_hot + epsilon / 5) * (1 - probs) ** 2 * probs.log()).sum(1).mean()
        torch.testing.assert_close(loss(label_smoothing=epsilon, focal_gamma=2), expected)
    certain = (1000 * logits).requires_grad_()
    assert torch.autograd.grad(loss(certain, focal_gamma=0.5), certain)[0].isfinite().all()


@pytest.mark.parametrize("as_targets", [torch.as_tensor, list])
def test_mixup_blends_labels_as_it_blends_images_by_a_beta_ratio(as_targets):
    torch.manual_seed(0)
    rows, weights, shares = torch.arange(4), torch.randn(4, 4), []
    batch = Batch(torch.eye(4), as_targets(range(4)), rows, rows, rows)  # each image is its own one-hot label

    def forward(images):
        shares.append(images[0, 0])
        forward.images = images
        return images @ weights

    def loss(raw, batch):
        return functional.cross_entropy(raw, torch.as_tensor(batch.targets))

    for _ in range(500):
        found = LossOptions(mixup=0.4).step_loss(batch, forward, loss)
        torch.testing.assert_close(found, functional.cross_entropy(forward.images @ weights, forward.images))
    variance, mean = map(float, torch.var_mean(torch.stack(shares)))
    assert mean == pytest.approx(0.5, abs=0.06) and variance == pytest.approx(1 / (4 * (2 * 0.4 + 1)), rel=0.1)


def test_keys_that_are_off_leave_trained_weights_in_the_cache():
    cpu = torch.device("cpu")
    assert LossOptions(epochs=3, mixup=0).in_effect(cpu) == TrainingOptions(epochs=3).in_effect(cpu)
    assert LossOptions(epochs=3, mixup=1).in_effect(cpu) != TrainingOptions(epochs=3).in_effect(cpu)


def test_a_study_compares_them_and_each_method_equals_its_training_key(study_file, tmp_path):
    settings = {"shifts": "none", "label_smoothing.epsilon": 0.3, "guard.method": "mixup"}
    results = surefoot.study(study_file, out=tmp_path / "run", settings=settings | {"methods": ["vanilla", *NAMES]})
    figure = results.findings.estimate
    assert all(figure("accuracy", name).value > 0.7 for name in NAMES)
    assert len({figure("nll", name).value for name in results.methods}) == 4
    assert max(figure("confidence", name).value for name in NAMES[::2]) < figure("confidence").value
    guard = Guard.load(tmp_path / "run", model=f"{tmp_path / 'net.py'}:build")
    torch.testing.assert_close(guard(tmp_path / "test").probs, results.guard(tmp_path / "test").probs)
    by_key = {"shifts": "none", "methods": "vanilla", "training.label_smoothing": 0.3}
    findings = surefoot.study(study_file, out=tmp_path / "other", settings=by_key).findings
    assert findings.estimate("nll").value == figure("nll", "label-smoothing").value


def test_an_audit_finetunes_a_segmenter_with_each(tmp_path):
    write_set(tmp_path / "train", seed=20)
    write_set(tmp_path / "test")
    with pytest.raises(InputError, match="mixup cannot be used: it needs training images"):
        audit(Threshold(), tmp_path / "test", methods="mixup")
    settings = {"training": {"finetune_epochs": 2, "finetune_learning_rate": 0.05, "batch_size": 2}}
    results = audit(
        Threshold(), tmp_path / "test", train=tmp_path / "train", methods=["vanilla", *NAMES], settings=settings
    )
    assert all(results.findings.estimate("miou", name).value > 0.7 for name in NAMES)
    assert len({results.findings.estimate("nll", name).value for name in results.methods}) == 4


def test_a_detector_is_told_that_they_are_not_for_it(tmp_path):
    train, test = squares(tmp_path / "a"), squares(tmp_path / "b", 6, (66, 48))
    options = {"classes": ["__background__", "red", "green"], "shifts": "none", "progress": False, "train": train}
    with pytest.raises(InputError, match="focal-loss cannot be used: it is for classifiers and segmenters"):
        surefoot.audit(small_ssd(), test, methods="focal-loss", **options)
    with pytest.raises(InputError, match=r"training\.mixup is for classifiers and segmenters"):
        surefoot.audit(small_ssd(), test, methods="swag", settings={"training.mixup": 0.2}, **options)
