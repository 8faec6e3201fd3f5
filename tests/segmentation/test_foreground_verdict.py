import torch
from rich.console import Console

import surefoot
from surefoot.report.terminal import summary


def test_an_easy_background_does_not_hide_an_overconfident_foreground(capsys):
    masks = torch.zeros(12, 40, 40, dtype=torch.long)
    masks[:, :4, :6] = 1
    logits = torch.full((12, 1, 40, 40), -9.0)
    logits[:, :, :4, :8] = 9  # sure of 32 pixels, of which 24 are foreground
    results = surefoot.score(logits, masks, guard="vanilla")
    assert "badly overconfident where it finds foreground" in results.verdict.splitlines()[0]
    assert "off by 25.0 points, against 0.5 points over all pixels" in results.verdict
    assert "Of the true foreground it answers 100" in str(results.verdict)
    Console(width=200).print(summary(results.findings))
    assert f"{2 * 24 / (24 + 32):.3f}" in capsys.readouterr().out  # Dice
