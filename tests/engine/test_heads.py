"""The methods that train a head, through the verbs."""

import pytest
from pixel_toys import Threshold, audit, write_set
from synthetic import colour_net, read_metrics

import surefoot
from surefoot.core.digest import digest

HEADS = ["evidential", "learned-confidence"]


def test_heads_learn_take_suffixes_and_resume_to_the_same_figures(study_file, tmp_path, watcher):
    settings = {"methods": [*HEADS, *(f"{name}+temperature" for name in HEADS)], "shifts": "none"}
    unbroken = surefoot.study(study_file, out=tmp_path / "unbroken", settings=settings)
    assert "collapsed" not in unbroken.verdict
    assert sum(title.startswith("Training network") for title in watcher.take()) == 2
    metrics = read_metrics(tmp_path / "unbroken")
    for name in HEADS:
        plain, calibrated = ((each, "test", "none", "0") for each in (name, f"{name}+temperature"))
        assert metrics[*plain, "accuracy"][0] > 0.7
        assert metrics[*plain, "aurc"] == metrics[*calibrated, "aurc"]  # the head still orders the answers
    for patience in (12, 22):  # once in each training
        watcher.patience = patience
        with pytest.raises(KeyboardInterrupt):
            surefoot.study(study_file, out=tmp_path / "broken", settings=settings)
    watcher.take()
    surefoot.study(study_file, out=tmp_path / "broken", settings=settings)
    assert watcher.steps[0][0].endswith("(learned-confidence)") and watcher.steps[0][1] < 4 * 90
    assert read_metrics(tmp_path / "broken") == metrics


def test_an_audit_finetunes_the_users_weights_and_leaves_them_as_they_were(study_file, tmp_path, watcher):
    net = colour_net()
    before = digest(net.state_dict())
    options = {"mean": 0, "std": 1, "shifts": "none", "methods": ["vanilla", *HEADS]}
    with pytest.raises(surefoot.InputError, match="evidential cannot be used: it needs training images"):
        surefoot.audit(net, tmp_path / "test", **options)
    settings = {"training": {"finetune_epochs": 1, "finetune_learning_rate": 1e-7, "freeze": ["*"]}}
    results = surefoot.audit(net, tmp_path / "test", train=tmp_path / "train", settings=settings, **options)
    assert sum(title.startswith("Training network") for title in watcher.take()) == 2
    assert digest(net.state_dict()) == before
    accuracy = {name: results.findings.estimate("accuracy", name).value for name in results.methods}
    assert len(set(accuracy.values())) == 1 and 0.5 < accuracy["vanilla"] < 1
    # At that rate the head learns nothing, and the network's max softmax is still vanilla's.
    (warning,) = (each for each in results.findings.warnings if "collapsed" in each)
    assert (
        warning.startswith("learned-confidence:")
        and f"beside {results.findings.estimate('auroc').value:.3f}" in warning
    )
    assert "confidence head has collapsed" in results.verdict


def test_a_segmenter_trains_with_either_head_in_tiles(tmp_path):
    write_set(tmp_path / "train", [(16, 24)] * 12, seed=20)
    write_set(tmp_path / "test")
    training = {"finetune_epochs": 6, "finetune_learning_rate": 0.05, "batch_size": 4}
    settings = {"training": training, "task": {"tile": 12, "dice_loss": 1}}
    findings = audit(
        Threshold(), tmp_path / "test", train=tmp_path / "train", methods=HEADS, settings=settings
    ).findings
    assert all(findings.estimate("miou", name).value > 0.7 for name in HEADS)
