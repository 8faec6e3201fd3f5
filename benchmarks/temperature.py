"""`fit_temperature` against probmetrics' temperature scaling, which must reach the same NLL."""

import torch
from probmetrics.calibrators import get_calibrator
from probmetrics.distributions import CategoricalLogits
from timing import DEVICE, best_seconds, show
from torch.nn.functional import cross_entropy

import surefoot


def compare(rows, classes):
    honest = 3 * torch.randn(rows, classes, device=DEVICE)
    logits, labels = 1.7 * honest, torch.multinomial(honest.softmax(1), 1)[:, 0]

    def ours():
        return surefoot.fit_temperature(logits, labels)

    def theirs():
        return 1 / get_calibrator("temp-scaling").fit_torch(CategoricalLogits(logits), labels).invtemp_

    our_nll, their_nll = (cross_entropy(logits / fit(), labels).item() for fit in (ours, theirs))
    assert our_nll <= their_nll + 1e-5, (our_nll, their_nll)
    seconds = best_seconds(ours, theirs, repeats=2 if logits.numel() > 1e7 else 9, warm_up=False)
    show(f"fit_temperature, {rows:,} x {classes:,}", seconds[0], "probmetrics", seconds[1])


if __name__ == "__main__":
    torch.manual_seed(0)
    for shape in [(5000, 10), (10_000, 100), (25_000, 1000)]:
        compare(*shape)
