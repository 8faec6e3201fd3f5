"""ECE, AUROC, AUPR, Brier, NLL and mIoU over every pixel, against torchmetrics and torch-uncertainty.

    python benchmarks/pixel_metrics.py speed [--images 8] [--classes 21 2 150]
    python benchmarks/pixel_metrics.py memory

Each contender takes the same logits two images at a time and computes its figures at the end. The largest
difference is printed; that in ECE is the peers' float32 sums.
torchmetrics has no Brier score or NLL, so plain torch supplies them. torch-uncertainty's AUROC and AUPR are
torchmetrics' own. The peers' time for a pixel grows with the number of images, since they sort them all.
"""

import argparse
import resource
from functools import partial

import torch
from timing import DEVICE, best_seconds, show

from surefoot import Scorer

METRICS = ("ece", "auroc", "aupr", "brier", "nll", "miou")
SIDE, BATCH = 512, 2


def make_batch(classes):
    """Patches of one class, about a tenth of whose pixels are predicted wrong."""
    masks = torch.randint(classes, (BATCH, 16, 16)).repeat_interleave(SIDE // 16, 1).repeat_interleave(SIDE // 16, 2)
    lead = torch.full((BATCH, 1, SIDE, SIDE), {2: 3.6, 21: 6.8}.get(classes, 8.0))
    logits = torch.empty(BATCH, classes, SIDE, SIDE).normal_(std=2).scatter_add_(1, masks[:, None], lead)
    return logits.to(DEVICE), masks.to(DEVICE)


def ours(batches, metrics=METRICS):
    scorer = Scorer(metrics=metrics)
    for logits, masks in batches:
        scorer.update(logits, masks)
    return scorer.compute()


def with_torchmetrics_tuned(batches):
    """As quick as we could make it: one argmax for all its metrics, and its checks of the input turned off."""
    from torchmetrics import classification as tm

    binary = {"ece": tm.BinaryCalibrationError, "auroc": tm.BinaryAUROC, "aupr": tm.BinaryAveragePrecision}
    binary = {name: kind(validate_args=False).to(DEVICE) for name, kind in binary.items()}
    iou, brier, nll = tm.MulticlassJaccardIndex(batches[0][0].shape[1], validate_args=False).to(DEVICE), [], []
    for logits, masks in batches:
        probs = logits.softmax(1)
        (confidence, predicted), true = probs.max(1), probs.gather(1, masks[:, None])[:, 0]
        for metric in binary.values():
            metric.update(confidence.flatten(), (predicted == masks).flatten())
        iou.update(predicted, masks)
        brier.append((probs.square_().sum(1) - 2 * true + 1).mean())
        nll.append(-true.log().mean())
    means = {"brier": torch.stack(brier).mean(), "nll": torch.stack(nll).mean(), "miou": iou.compute()}
    return means | {name: metric.compute() for name, metric in binary.items()}


def with_torchmetrics_as_usual(batches):
    """As its manual has it: each metric is handed the probabilities, with its default settings."""
    from torchmetrics import classification as tm

    classes, brier, nll = batches[0][0].shape[1], [], []
    of_probs = {"ece": tm.MulticlassCalibrationError(classes), "miou": tm.MulticlassJaccardIndex(classes)}
    binary = {"auroc": tm.BinaryAUROC(), "aupr": tm.BinaryAveragePrecision()}
    for metric in (of_probs | binary).values():
        metric.to(DEVICE)
    for logits, masks in batches:
        probs = logits.softmax(1)
        for metric in of_probs.values():
            metric.update(probs, masks)
        (confidence, predicted), true = probs.max(1), probs.gather(1, masks[:, None])[:, 0]
        for metric in binary.values():
            metric.update(confidence, predicted == masks)
        brier.append((probs.square_().sum(1) - 2 * true + 1).mean())
        nll.append(-true.log().mean())
    means = {"brier": torch.stack(brier).mean(), "nll": torch.stack(nll).mean()}
    return means | {name: metric.compute() for name, metric in (of_probs | binary).items()}


def with_torch_uncertainty(batches):
    from torch_uncertainty import metrics as tu
    from torchmetrics.classification import BinaryAUROC, BinaryAveragePrecision

    classes = batches[0][0].shape[1]
    of_probs = {
        "ece": tu.CalibrationError(task="multiclass", num_classes=classes, num_bins=15, validate_args=False),
        "brier": tu.BrierScore(num_classes=classes),
        "nll": tu.CategoricalNLL(),
    }
    binary = {"auroc": BinaryAUROC(validate_args=False), "aupr": BinaryAveragePrecision(validate_args=False)}
    iou = tu.MeanIntersectionOverUnion(num_classes=classes, validate_args=False)
    for metric in (*of_probs.values(), *binary.values(), iou):
        metric.to(DEVICE)
    for logits, masks in batches:
        probs, truth = logits.softmax(1).movedim(1, -1).flatten(0, 2).contiguous(), masks.flatten()
        confidence, predicted = probs.max(1)
        for metric in of_probs.values():
            metric.update(probs, truth)
        for metric in binary.values():
            metric.update(confidence, predicted == truth)
        iou.update(predicted, truth)
    return {name: metric.compute() for name, metric in (of_probs | binary | {"miou": iou}).items()}


@torch.inference_mode()
def speed(classes, images):
    batches = [make_batch(classes) for _ in range(max(1, images // BATCH))]
    peers = {
        "torchmetrics": with_torchmetrics_as_usual,
        "torchmetrics, tuned": with_torchmetrics_tuned,
        "torch-uncertainty": with_torch_uncertainty,
    }
    contenders, results = [ours, partial(ours, metrics=None), *peers.values()], {}
    for contender in contenders:
        contender([tuple(tensor[..., :32, :32] for tensor in batches[0])])
    calls = [lambda each=each: results.update({each: each(batches)}) for each in contenders]
    same, everything, *theirs = best_seconds(*calls, repeats=2, warm_up=False)
    case = f"{len(batches) * BATCH} images of {classes} x {SIDE} x {SIDE}"
    for (name, peer), seconds in zip(peers.items(), theirs, strict=True):
        gap, worst = max((abs(results[ours][metric] - float(results[peer][metric])), metric) for metric in METRICS)
        show(f"{case}, within {gap:.0e} ({worst})", same, name, seconds)
    show(f"{case}, ours with all its metrics", everything, "the quickest peer", min(theirs))


def memory():
    def peak():
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024  # Linux counts in kB

    batch, scorer = make_batch(21), Scorer()
    before = peak()
    for seen in range(BATCH, 1001, BATCH):
        scorer.update(*batch)
        if seen in (100, 1000):
            scorer.compute()
            print(
                f"{seen:,} images of 21 x {SIDE} x {SIDE}, all metrics: peak {peak() - before:.0f} MB above the input"
            )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("case", choices=["speed", "memory"])
    parser.add_argument("--images", type=int, default=16, help="a quarter of these for over 100 classes")
    parser.add_argument("--classes", type=int, nargs="+", default=[21, 2, 150])
    arguments = parser.parse_args()
    torch.manual_seed(0)
    if arguments.case == "memory":
        memory()
    for count in arguments.classes if arguments.case == "speed" else ():
        speed(count, arguments.images // (4 if count > 100 else 1))
