import torch
from synthetic import colour_net, write_folders
from torch import nn

import surefoot
from surefoot.predictors.methods.dropout import candidates, choose, mean_losses
from surefoot.predictors.options import DropoutOptions

PLACEMENTS = candidates(DropoutOptions())
ALL = torch.ones(100, dtype=torch.bool)


def chosen(changes, seen=ALL, needs_gain=False):
    """The number of the candidate that wins, when each changes every image's loss by so much; and those tried."""
    noise, tried = torch.randn(7, 100, generator=torch.Generator().manual_seed(0)) / 10, []

    def losses(placement, part):
        tried.append(number := PLACEMENTS.index(placement))
        return torch.stack([1 + noise[6], 1 + noise[number] + changes[number]])

    return PLACEMENTS.index(choose(PLACEMENTS, losses, [seen], needs_gain)), tried


def test_a_rate_rises_only_until_it_does_clear_harm():
    assert chosen([0, 0.1, 0.5, 0.5, 5, 9]) == (0, [0, 1, 3])


def test_a_flat_start_does_not_hide_a_later_gain():
    assert chosen([0, 0, -0.1, 0, 0, -0.3]) == (5, [0, 1, 2, 3, 4, 5])


def test_the_dearer_place_must_win_clearly():
    assert chosen([0, -0.1, 0.1, -0.105, 0.1, 1])[0] == 1


def test_unseen_images_have_no_say():
    seen = torch.arange(100) < 50
    assert chosen([0, torch.where(seen, -0.2, 9), 1, 1, 1, 1], seen)[0] == 1


def test_a_hopeless_candidate_is_given_up_after_the_first_part():
    noise, changes = torch.randn(7, 100, generator=torch.Generator().manual_seed(0)) / 10, [-0.3, -0.5, 1, -0.1, -1, 1]
    parts, finished = [slice(25), slice(25, None)], []

    def losses(placement, part):
        number = PLACEMENTS.index(placement)
        finished.extend([number] * part)
        return torch.stack([1 + noise[6], 1 + noise[number] + changes[number]])[:, parts[part]]

    # The fourth is far behind the best so far, but it beats no dropout, so a higher rate may yet win.
    assert choose(PLACEMENTS, losses, [ALL[part] for part in parts]) == PLACEMENTS[4]
    assert finished == [0, 1, 3, 4]


def test_dropout_gains_nothing_by_silencing_a_detector():
    sums, counts = torch.tensor([[0.4, 0.4, 0.0], [0.0, 0.4, 0.0]]), torch.tensor([[2.0, 2.0, 0.0], [0.0, 2.0, 0.0]])
    expected = torch.tensor([[0.2, 0.2, 0.0], [0.693147, 0.2, 0.0]])
    torch.testing.assert_close(mean_losses(sums, counts), expected)


def test_a_default_audit_tries_the_dearer_place_only_if_the_cheaper_gains(tmp_path, capsys):
    assert chosen([0.02, 0.02, 0.02, -0.5, 1, 1], needs_gain=True)[1] == [0, 1, 2]
    assert chosen([0, -0.1, 1, -0.5, 1, 1], needs_gain=True)[0] == 3
    blocks = [nn.Sequential(nn.Conv2d(3, 3, 1), nn.ReLU()) for _ in range(4)]
    for block in blocks:  # The network stays right about every image, so dropout can only harm it.
        nn.init.dirac_(block[0].weight), nn.init.zeros_(block[0].bias)
    net, photos = nn.Sequential(*blocks, colour_net()), write_folders(tmp_path / "photos", 3)
    for full in (False, True):
        surefoot.audit(net, photos, mean=0, std=1, size=12, full=full)
        said = capsys.readouterr().err
        assert "after late-blocks" in said and ("after blocks" in said) == full


def test_a_costly_network_gets_one_strength_and_late_dropout_unless_asked(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("surefoot.core.model.COSTLY", 1)
    blocks = [nn.Sequential(nn.Conv2d(3, 3, 1), nn.ReLU()) for _ in range(4)]
    net, photos = nn.Sequential(*blocks, colour_net()), write_folders(tmp_path / "photos", 1)
    options = {"mean": 0, "std": 1, "size": 12, "passes": 2}
    found = surefoot.audit(net, photos, methods="dropout-inference", **options).findings
    assert [sweep.strengths for sweep in found.sweeps] == [(0.1,), (0.4,), (30,)]
    said = capsys.readouterr().err
    assert "after late-blocks" in said and "after blocks" not in said
    asked = surefoot.audit(net, photos, methods="vanilla", shifts="noise", **options).findings
    assert asked.sweeps[0].strengths == (0.05, 0.1, 0.2)
