import math
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from scipy.optimize import minimize_scalar
from sklearn import metrics as sk
from torch.nn import functional

from surefoot import InputError, Scorer, fit_temperature, no_fast_paths
from surefoot.core.cores import across_cores
from surefoot.core.images import Batch
from surefoot.core.predictions import Predictions
from surefoot.predictors.mixture import mix
from surefoot.tasks.segmentation.metrics.expected_dice import ClassTotals
from surefoot.tasks.segmentation.metrics.sampling import drawn_pixels
from surefoot.tasks.segmentation.pixels import VOID, bands, resized_mask, stretches_to
from surefoot.tasks.segmentation.task import Segmentation


def measure(labels, *, logits=None, probs=None, **options):
    scorer = Scorer(**options)
    scorer.update(logits, torch.as_tensor(labels), probs=probs)
    return scorer.compute()


def sure_of(predicted, classes):
    return 5.0 * functional.one_hot(torch.tensor(predicted), classes).movedim(-1, 1)


def random_case(seed, size=(3, 40, 50), classes=5):
    generator = torch.Generator().manual_seed(seed)
    masks = torch.randint(classes, size, generator=generator)
    logits = 2 * torch.randn(size[0], classes, *size[1:], generator=generator)
    logits += 3 * functional.one_hot(masks, classes).movedim(-1, 1)
    return logits, masks.masked_fill(torch.rand(size, generator=generator) < 0.1, 255)


def batch_of(masks):
    positions = torch.arange(len(masks))
    return Batch(None, masks, positions, positions, positions * 1_000_003)


def ece(confidence, right):
    bins = (np.ceil(confidence * 15) - 1).clip(0).astype(int)
    return np.abs(np.bincount(bins, right - confidence)).sum() / len(right)


@pytest.mark.parametrize("size", [(3, 40, 50), (2, 9, 10, 11), (1, 400, 400)])
def test_every_metric_agrees_with_scikit_learn(size):
    logits, masks = random_case(0, size)
    kept = masks != 255
    probs, truth = logits.double().softmax(1).movedim(1, -1)[kept].numpy(), masks[kept].numpy()
    predicted, confidence = probs.argmax(1), probs.max(1)
    right, found = predicted == truth, predicted > 0
    pairs = [(mask[keep], each.argmax(0)[keep]) for each, mask, keep in zip(logits, masks, kept, strict=True)]
    expected = {
        "accuracy": right.mean(),
        "nll": sk.log_loss(truth, probs),
        "brier": np.square(probs - np.eye(5)[truth]).sum(1).mean(),
        "ece": ece(confidence, right),
        "foreground_ece": ece(confidence[found], right[found]),
        "classwise_ece": np.mean([ece(probs[:, number], truth == number) for number in range(5)]),
        "auroc": sk.roc_auc_score(right, confidence),
        "aupr": sk.average_precision_score(right, confidence),
        "miou": sk.jaccard_score(truth, predicted, average="macro"),
        "foreground_iou": sk.jaccard_score(truth, predicted, labels=[1, 2, 3, 4], average="micro"),
        "dice": np.mean([sk.f1_score(*pair, labels=[1, 2, 3, 4], average="macro") for pair in pairs]),
    }
    measured = measure(masks, logits=logits)
    assert {name: measured[name] for name in expected} == pytest.approx(expected, abs=2e-5)


@pytest.mark.parametrize(("centre", "spread"), [(12, 0.5), (20, 2), (16, 6), (60, 10), (120, 10)])
def test_the_ranking_stays_exact_where_confidences_crowd_next_to_one(centre, spread):
    generator = torch.Generator().manual_seed(1)
    margin = (centre + spread * torch.randn(1, 1, 300, 300, generator=generator)).abs()
    right = torch.rand(margin.shape, generator=generator) < (2 + (margin - centre) / spread).sigmoid()
    measured, pair = measure(right, logits=margin), (right.flatten(), margin.flatten())
    assert measured["auroc"] == pytest.approx(sk.roc_auc_score(*pair), abs=1e-4)
    assert measured["aupr"] == pytest.approx(sk.average_precision_score(*pair), abs=1e-4)


def test_batches_workers_layouts_and_threads_change_nothing():
    logits, masks = random_case(2, (4, 200, 190), 21)
    whole, first, second = measure(masks, logits=logits), Scorer(), Scorer()
    threads = torch.get_num_threads()
    try:
        torch.set_num_threads(3)
        first.update(logits[:1], masks[:1, None].byte())
    finally:
        torch.set_num_threads(threads)
    second.update(probs=logits[1:].softmax(1).contiguous(memory_format=torch.channels_last), labels=masks[1:].numpy())
    assert first.merge(second).compute() == pytest.approx(whole, abs=1e-5)


@pytest.mark.parametrize("shrink", [1, 2])
def test_the_size_of_the_pieces_and_the_workers_change_nothing(shrink, three_threads, monkeypatch):
    logits, masks = random_case(6, (70, 16, 24))  # more images than an accumulator lets wait
    logits = logits[..., ::shrink, ::shrink]

    def figures(batch):
        scorer = Scorer()
        for part in zip(logits.split(batch), masks.split(batch), strict=True):
            scorer.update(*part)
        intervals = scorer.intervals()
        assert scorer.compute() == pytest.approx({name: each.value for name, each in intervals.items()}, abs=1e-12)
        return [number for each in intervals.values() for number in (each.value, each.low, each.high)]

    with no_fast_paths():
        expected = figures(70)
    for pixels, batch in ((3 * 16 * 24, 8), (200, 35)):
        monkeypatch.setattr("surefoot.tasks.segmentation.pixels._PIECE_PIXELS", pixels)
        assert figures(batch) == pytest.approx(expected, abs=1e-5)


@pytest.fixture
def three_threads():
    threads = torch.get_num_threads()
    torch.set_num_threads(3)
    yield
    torch.set_num_threads(threads)


def test_workers_take_one_thread_each_and_leave_all_other_threads_theirs(three_threads):
    def work(item):
        return 1 / item, torch.get_num_threads()

    assert list(across_cores(work, range(1, 20), torch.device("cpu"))) == [(1 / item, 1) for item in range(1, 20)]
    with pytest.raises(ZeroDivisionError):
        list(across_cores(work, range(-9, 9), torch.device("cpu")))
    with ThreadPoolExecutor(1) as new:
        assert (torch.get_num_threads(), new.submit(torch.get_num_threads).result()) == (3, 3)


def test_the_summary_of_large_maps_is_that_of_their_probabilities(three_threads):
    logits = random_case(7, (2, 301, 203))[0]
    (totals, labels), probs = ClassTotals.with_labels(logits), logits.double().softmax(1).flatten(2)
    confidence, predicted = probs.max(1, keepdim=True)
    is_top = predicted == torch.arange(5)[:, None]
    expected = is_top.sum(2), (probs * is_top).sum(2), probs.sum(2), (probs / confidence).amax(2)
    torch.testing.assert_close(totals.stacked.double(), torch.stack(expected, 1), rtol=1e-5, atol=0)
    assert labels.equal(predicted[:, 0].int())


def test_small_maps_may_change_size_and_be_overwritten_after_an_update():
    scorer, probs, truths = Scorer(), [], []
    for seed, (side, zoom) in enumerate([(8, 1), (8, 1), (8, 2), (16, 1), (200, 1), (8, 1)]):
        logits, masks = random_case(seed, (2, side * zoom, side * zoom))
        given = logits[..., ::zoom, ::zoom].clone()
        whole, kept = functional.interpolate(given, scale_factor=zoom, mode="bilinear"), masks != 255
        probs.append(whole.double().softmax(1).movedim(1, -1)[kept]), truths.append(masks[kept])
        scorer.update(given, masks)
        given.zero_(), masks.zero_()
    probs, truth, found = torch.cat(probs).numpy(), torch.cat(truths).numpy(), scorer.compute()
    assert found["accuracy"] == pytest.approx((probs.argmax(1) == truth).mean())
    assert found["nll"] == pytest.approx(sk.log_loss(truth, probs), abs=1e-6)


def test_absent_classes_do_not_count():
    assert measure([[[0, 0, 1, 1]]], logits=sure_of([[[0, 0, 1, 1]]], 4))["miou"] == 1


def test_tied_logits_go_to_the_first_class():
    measured = measure([[[1, 0]]], logits=torch.tensor([[-math.inf, 0], [2, 0], [2, 0]]).view(1, 3, 1, 2))
    assert (measured["accuracy"], measured["confidence"]) == pytest.approx((1, (1 / 2 + 1 / 3) / 2))


def test_void_is_left_out_of_everything():
    measured = measure([[[0, 1, 1, 255]]], logits=sure_of([[[0, 1, 0, 1]]], 2))
    assert (measured["miou"], measured["foreground_iou"], measured["accuracy"]) == pytest.approx((0.5, 0.5, 2 / 3))

    logits, masks = random_case(3)
    others = torch.cat([torch.where((masks == 255)[:, None], 99 * logits.flip(1), logits), logits[:1]])
    with_void_image = torch.cat([masks, torch.full_like(masks[:1], 255)])
    assert measure(with_void_image, logits=others) == pytest.approx(measure(masks, logits=logits), abs=1e-9)
    assert fit_temperature(others, with_void_image) == fit_temperature(logits, masks)
    assert measure(masks.masked_fill(masks == 255, -100), logits=logits, void=-100) == measure(masks, logits=logits)


@pytest.mark.parametrize("label", [-1, 5, 254, 1.5])
def test_a_stray_label_is_named(label):
    with pytest.raises(InputError, match=f"label {label} is out of range for 5 classes"):
        measure([[[0, 255, label]]], logits=torch.zeros(1, 5, 1, 3))


def test_classes_last_are_refused():
    with pytest.raises(InputError, match="need labels of"):
        measure(torch.zeros(2, 8, 8), logits=torch.zeros(2, 8, 8, 3))


@pytest.mark.parametrize(
    ("shape", "size", "expected"),
    [
        ((21, 32, 32), (333, 500), True),
        ((150, 171, 128), (683, 512), True),
        ((19, 64, 128), (375, 1242), True),
        ((2, 32, 32), (16, 24), False),
        ((2, 12, 8), (16, 24), False),
        ((8, 12, 21), (160, 240), False),
        ((64, 128, 19), (375, 1242), False),
    ],
)
def test_which_outputs_stretch_to_a_mask(shape, size, expected):
    assert stretches_to(shape, size) == expected


def test_255_without_1_in_two_classes_must_be_explained():
    logits, masks = sure_of([[[0, 1, 0]]], 2), torch.tensor([[[0, 255, 255]]])
    first, second = Scorer(metrics="accuracy"), Scorer(metrics=["accuracy"])
    first.update(logits, masks)
    for unclear in (first.compute, lambda: fit_temperature(logits, masks)):
        with pytest.raises(InputError, match=r"masks // 255.*void=255"):
            unclear()
    assert measure(masks, logits=logits, void=255)["accuracy"] == 1
    second.update(logits, masks // 255)
    assert first.merge(second).compute() == {"accuracy": 0.75}


def test_one_sigmoid_channel():
    mask = torch.tensor([[[1, 1, 1], [0, 255, 255]]])
    assert fit_temperature(torch.full((1, 1, 2, 3), 4.0), mask) == pytest.approx(3.640957, rel=1e-5)
    assert measure(mask, probs=torch.full((1, 2, 3), 0.75))["ece"] == pytest.approx(0, abs=1e-6)


def test_the_temperature_minimises_the_nll_of_the_labelled_pixels():
    logits, masks = random_case(4)
    best = minimize_scalar(
        lambda t: functional.cross_entropy(logits.double() / t, masks, ignore_index=255).item(), bounds=(0.1, 9)
    )
    assert fit_temperature(logits, masks) == pytest.approx(best.x, rel=1e-4)


def test_background_hides_errors():
    probs = torch.tensor([0.001] * 990 + [0.9] * 10).view(1, 1, 1, -1)
    measured = measure([[[0] * 995 + [1] * 5]], probs=probs)
    assert (measured["ece"], measured["foreground_ece"]) == pytest.approx((0.00499, 0.4), abs=1e-6)
    assert math.isnan(measure([[[0, 1]]], probs=probs[..., :2])["foreground_ece"])


def test_pixels_are_counted_exactly_past_float32():
    scorer, count = Scorer(metrics=["accuracy", "ece"]), 2**24 + 101
    probs, masks = (
        torch.full((1, 1, 1024, 1024), 0.75, dtype=torch.float16),
        torch.ones(1, 1024, 1024, dtype=torch.uint8),
    )
    for _ in range(16):
        scorer.update(probs=probs, labels=masks)
    scorer.update(probs=probs[..., :1, :101], labels=0 * masks[:, :1, :101])
    assert (1 - scorer.compute()["accuracy"]) * count == pytest.approx(101, abs=1e-4)


@pytest.mark.parametrize(("have", "want"), [((5, 7), (33, 20)), ((30, 9), (7, 9)), ((3, 4, 5), (7, 9, 11))])
def test_bands_are_the_interpolated_logits(have, want):
    logits = torch.randn(1, 3, *have, generator=torch.Generator().manual_seed(0))
    expected = functional.interpolate(logits, want, mode="bilinear" if len(want) == 2 else "trilinear")[0].flatten(1)
    for run, band in bands(logits[0], want, 50):
        torch.testing.assert_close(band, expected[:, run], atol=1e-5, rtol=0)
    mask = torch.randint(9, have) * 7
    nearest = functional.interpolate(mask[None, None].float(), want, mode="nearest-exact")[0, 0]
    assert resized_mask(mask, want).equal(nearest.long())


def test_logits_smaller_than_the_masks():
    logits, masks = random_case(5)
    small = logits[..., ::4, ::4]
    expected = measure(masks, logits=functional.interpolate(small, (40, 50), mode="bilinear"))
    assert measure(masks, logits=small) == pytest.approx(expected, abs=1e-4)


def test_rows_to_fit_on_are_bounded():
    task, logits = Segmentation(tuple("abcdefgh" * 16)), torch.randn(1, 128, 4, 4)
    rows = task.calibration_rows(Predictions(logits), batch_of(torch.zeros(1, 600, 600, dtype=torch.int16)))
    assert 1 << 16 <= len(rows) <= 1 << 17


def test_pixels_above_a_seed_are_left_out_and_no_others():
    task, output = Segmentation(("a", "b")), Predictions(torch.randn(2, 2, 6, 7))
    batch = batch_of(torch.randint(VOID, 2, (2, 6, 7)))
    whole = task.calibration_rows(output, batch)
    part, expected = (
        task.calibration_rows(output, batch, whole.seeds.median()),
        whole.select(whole.seeds <= whole.seeds.median()),
    )
    assert part.logits.equal(expected.logits) and part.labels.equal(expected.labels)


@pytest.mark.parametrize("classes", [None, torch.tensor([False, True, True, False, False])])
def test_an_images_drawn_pixels_do_not_depend_on_its_batch(classes):
    logits, masks, seeds = torch.randn(3, 5, 8, 9), torch.randint(5, (3, 8, 9)), torch.tensor([5, 600, 70000])
    masks[1, :4], masks[2] = VOID, VOID

    def drawn(images):
        batch = Batch(None, masks[images], seeds[images], seeds[images], seeds[images])
        sample = drawn_pixels(Predictions(logits[images]), batch, 50, classes)
        return torch.column_stack([sample.output.logits, sample.truth, sample.weights])

    assert drawn(slice(None)).equal(torch.cat([drawn(slice(at, at + 1)) for at in range(3)]))


def test_only_pixels_of_the_sought_classes_count():
    masks = torch.tensor([[[0, 2, VOID]], [[0, 1, VOID]]])
    positives = Segmentation(("a", "b", "c")).sample_positives(
        Predictions(torch.randn(2, 3, 1, 3)), batch_of(masks), 9, torch.arange(3) > 1
    )
    assert (positives.by_image(torch.ones(18), 2) > 0).tolist() == [True, False]
    assert positives.truth[positives.weights > 0].tolist() == [2] * 9


def test_void_pixels_do_not_sway_the_choice_of_dropout():
    logits, masks = torch.randn(1, 3, 6, 7), torch.randint(VOID, 3, (1, 6, 7))
    total, count = Segmentation(("a", "b", "c")).losses_by_image(Predictions(logits), batch_of(masks), 1)[:, 0]
    assert total / count == pytest.approx(functional.cross_entropy(logits, masks, ignore_index=VOID).item())


def test_the_mean_of_large_maps_is_that_of_their_probabilities():
    passes = 40 * torch.randn(3, 2, 5, 190, 190, generator=torch.Generator().manual_seed(0))
    passes[:, :, 0, 0] = -math.inf
    mixed, probs = mix([passes[:1], passes[1:]]), passes.double().softmax(2)
    expected = probs.mean(0).clamp(min=2**-126).log()
    torch.testing.assert_close(mixed.logits[expected > -75].double(), expected[expected > -75], atol=1e-4, rtol=0)
    assert mixed.logits.min() == pytest.approx(math.log(2**-126))
    information = torch.special.entr(probs.mean(0)).sum(1) - torch.special.entr(probs).sum(2).mean(0)
    torch.testing.assert_close(mixed.mutual_information.double(), information, atol=1e-5, rtol=0)


def test_agreement_is_the_dice_between_pairs_of_members():
    passes = torch.randn(4, 2, 3, 6, 7, generator=torch.Generator().manual_seed(0))
    masks = torch.zeros(2, 6, 7, dtype=torch.int16)
    masks[:, 0] = VOID
    agreement = Segmentation(("a", "b", "c")).merge([passes[:1], passes[1:]], batch_of(masks)).extras["agreement"]
    for image, labels in enumerate(passes.argmax(2)[:, :, 1:].flatten(2).unbind(1)):
        first, second = (labels[side].flatten() for side in torch.triu_indices(4, 4, 1))
        assert agreement[image] == pytest.approx(sk.f1_score(first, second, labels=[1, 2], average="macro"), abs=1e-6)


def test_the_quality_score_ranks_a_doubtful_case_last():
    masks = torch.tensor([[[0, 0, 1, 1]]] * 2)
    probs = torch.tensor([[0.01, 0.01, 0.99, 0.99], [0.45, 0.45, 0.45, 0.6]]).view(2, 1, 1, 4)
    swapped = torch.tensor([[0.4, 0.4, 0.6, 0.6], [0.01, 0.01, 0.01, 0.99]]).view(2, 1, 1, 4)
    assert measure(masks, probs=probs)["case_aurc"] == pytest.approx((0 + 1 / 6) / 2)
    assert measure(masks, probs=swapped)["case_aurc"] == pytest.approx((1 / 3 + 1 / 6) / 2)
