"""Simulated models with as much labelled data as is wanted, for fresh_data.py.

A world draws a data set, runs surefoot on it as a user would, and applies a guard to fresh data. What the guard did
is counted here, from its public answers alone.
"""

import json
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import onnx.parser
import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import TensorDataset

import surefoot

LATENT, SHAPE = 32, (1, 24, 24)


@dataclass
class Fresh:
    """A guard's answers on fresh data, one entry an image, pixel or box."""

    right: np.ndarray
    accepted: np.ndarray
    confidence: np.ndarray
    bare_right: np.ndarray  # of the model without its guard
    bare_confidence: np.ndarray
    figures: dict = field(default_factory=dict)  # others, by the name of the guard's metric

    def all_figures(self):
        error = 1 - self.right[self.accepted].mean() if self.accepted.any() else np.nan
        return {"answered": self.accepted.mean(), "answered_error": error, **self.figures}


def of_labels(answers, logits, labels):
    """From a classifier's answers, its own logits and the truth."""
    wrong_and_accepted = (answers.accepted & (answers.label != labels)).double()
    figures = {f"missed:{each}": wrong_and_accepted[labels == each].mean().item() for each in (0, 1)}
    figures["unfamiliar"] = answers.unfamiliar.double().mean().item()
    if answers.prediction_set is not None:
        figures["set_coverage"] = answers.prediction_set.gather(1, labels[:, None]).double().mean().item()
        figures["set_size"] = answers.prediction_set.sum(1).double().mean().item()
    bare = logits.double().softmax(1).max(1)
    columns = answers.label == labels, answers.accepted, answers.confidence, bare.indices == labels, bare.values
    return Fresh(*(each.numpy() for each in columns), figures)


@dataclass(frozen=True)
class Images:
    """A classifier's audit. Classes are Gaussian clusters that an overconfident network reads out of the pixels."""

    classes: int
    per_class: int  # on average, where there is a long tail
    present: int | None = None  # the classes that the run sees; the ranking is checked on all
    long_tail: bool = False
    copies: int = 1
    unknowns: int = 0
    on_pixels: bool = False  # the network is linear, so its features are its pixels
    blind: int = 0  # the network ignores so many of the latent dimensions
    encoder: str = ""  # the kind of `write_encoder` that gives a second opinion, if any does
    fresh: int = 10_000

    @cached_property
    def parts(self):
        """The classes' centres, and the pixels that each latent dimension is drawn with."""
        generator = torch.Generator().manual_seed(self.classes)
        centres = functional.normalize(torch.randn(self.classes, LATENT, generator=generator))
        patterns = torch.linalg.qr(torch.randn(np.prod(SHAPE), LATENT, generator=generator)).Q
        return centres * (1.8 + 0.45 * np.log(self.classes)), patterns

    @cached_property
    def network(self):
        centres, patterns = self.parts
        centres = centres * (torch.arange(LATENT) >= self.blind)
        read, both_signs = patterns.T / 0.1, torch.cat([torch.eye(LATENT), -torch.eye(LATENT)])
        if self.on_pixels:
            return nn.Sequential(nn.Flatten(), _linear(1.8 * centres @ read, 0.5)).eval()
        layers = _linear(both_signs @ read, 0.5), nn.ReLU(), _linear(1.8 * centres @ both_signs.T)
        return nn.Sequential(nn.Flatten(), *layers).eval()

    def write_encoder(self, file, kind="latent"):
        """Write a linear encoder as ONNX, which reads noisy latent values, only their noise, or the pixels."""
        patterns = self.parts[1]
        noise = torch.randn(len(patterns), 48, generator=torch.Generator().manual_seed(0)) / 24
        noise -= patterns @ patterns.T @ noise
        mixed = functional.pad(patterns, (0, 16)) + noise
        weight = {"latent": mixed, "noise": noise, "pixels": torch.eye(len(patterns))}[kind]
        text = f"""<ir_version: 9, opset_import: ["" : 17]>
            encoder (float[N, 3, 24, 24] images) => (float[N, {weight.shape[1]}] embedding) {{
                grey = ReduceMean <axes = [1]> (images)
                flat = Flatten(grey)
                embedding = MatMul(flat, weight)
            }}"""
        model = onnx.parser.parse_model(text)
        model.graph.initializer.append(onnx.numpy_helper.from_array(weight.contiguous().numpy(), "weight"))
        onnx.save(model, file)
        return file

    def images(self, centres, generator):
        """Some images are harder than others, and all have detail that the network ignores."""
        spread = 0.7 + 0.6 * torch.rand(len(centres), 1, generator=generator)
        latent = centres + spread * torch.randn(centres.shape, generator=generator)
        detail, patterns = torch.randn(len(centres), np.prod(SHAPE), generator=generator), self.parts[1]
        return (0.5 + 0.1 * latent @ patterns.T + 0.04 * (detail - detail @ patterns @ patterns.T)).view(-1, *SHAPE)

    def labelled(self, count, classes, generator):
        labels = torch.arange(count) % classes
        if self.long_tail:
            labels = torch.multinomial(torch.arange(1.0, classes + 1) ** -1.5, count, True, generator=generator)
        return self.images(self.parts[0][labels], generator), labels

    def unknown(self, count, generator):
        """Of two further classes, which lie off to one side."""
        centres = 2 * self.parts[0].norm(dim=1).mean() * torch.eye(2, LATENT)
        return self.images(centres[torch.arange(count) % 2], generator)

    def run(self, seed, validation, folder, **options):
        generator, present = torch.Generator().manual_seed(seed), self.present or self.classes

        def dataset():
            columns = self.labelled(present * self.per_class, present, generator)
            return TensorDataset(*(each.repeat_interleave(self.copies, 0) for each in columns))

        options |= {"validation": dataset()} if validation else {}
        options |= {"ood": {"unknown": TensorDataset(self.unknown(self.unknowns, generator))}} if self.unknowns else {}
        if self.encoder:
            options["second_opinion"] = self.write_encoder(folder.with_name("encoder.onnx"), self.encoder)
        surefoot.audit(self.network, dataset(), mean=0, std=1, shifts="none", progress=False, out=folder, **options)
        return surefoot.Guard.load(folder, self.network)

    @cached_property
    def fresh_sets(self):
        generator = torch.Generator().manual_seed(1 << 40)
        like_the_run = self.labelled(self.fresh, self.present or self.classes, generator)
        every_class = self.labelled(self.fresh, self.classes, generator) if self.present else None
        return like_the_run, every_class, self.unknown(self.fresh // 2, generator) if self.unknowns else None

    @torch.no_grad()
    def apply(self, guard):
        """What the guard does on data like the run's, and on the data that its ranking is checked on."""
        *labelled, unknown = self.fresh_sets
        found = [of_labels(guard(each[0]), self.network(each[0]), each[1]) for each in labelled if each]
        if unknown is not None:
            answers = guard(unknown)
            found[0].figures["answered@unknown"] = answers.accepted.double().mean().item()
            found[0].figures["unfamiliar@unknown"] = answers.unfamiliar.double().mean().item()
        return found[0], found[-1]


def _linear(weight, origin=0.0):
    layer = nn.Linear(weight.shape[1], len(weight)).requires_grad_(False)
    layer.weight.copy_(weight)
    layer.bias.copy_(-origin * weight.sum(1))
    return layer


@dataclass(frozen=True)
class Logits:
    """A classifier's saved logits. With `uneven`, one patient in ten has 30 harder images, and the others have two."""

    classes: int
    units: int  # images, or patients
    rare: float = 0  # the share of class 1, of two
    uneven: bool = False
    fresh: int = 30_000

    def draw(self, units, rng):
        sizes = np.where(rng.random(units) < 0.1, 30, 2) if self.uneven else np.ones(units, int)
        group = np.arange(units).repeat(sizes)
        labels = rng.random(len(group)) < self.rare if self.rare else np.arange(len(group)) % self.classes
        signal = (2.4 + 0.4 * np.log(self.classes) + 0.4 * rng.normal(size=units) - (sizes == 30))[group]
        logits = rng.standard_normal((len(group), self.classes), np.float32)
        logits[np.arange(len(group)), labels.astype(int)] += signal
        logits[:, 1] += np.log(self.rare) / 2.7 if self.rare else 0
        return {"logits": 4 * logits, "labels": labels.astype(int)} | ({"group": group} if self.uneven else {})

    def run(self, seed, validation, folder, **options):
        rng, files = np.random.default_rng(seed), [folder.with_name(name) for name in ("test.npz", "validation.npz")]
        for number, file in enumerate(files[: 1 + validation]):
            drawn = self.draw(self.units, rng)
            np.savez(file, **drawn | ({"group": drawn["group"] + number * self.units} if self.uneven else {}))
        surefoot.score(files[0], validation=files[1] if validation else None, out=folder, **options)
        return surefoot.Guard.load(folder)

    @cached_property
    def fresh_set(self):
        drawn = self.draw(self.fresh, np.random.default_rng(1 << 40))
        return torch.from_numpy(drawn["logits"]), torch.from_numpy(drawn["labels"])

    def apply(self, guard):
        return (of_labels(guard(self.fresh_set[0]), *self.fresh_set),) * 2


def of_images(accepted, wrong):
    """The figures of a guard that decides on whole images, from a boolean of each kind for each image."""
    means = {"images_answered": accepted, "images_wrong": wrong, "image_error": wrong[accepted]}
    return {name: each.double().mean().item() for name, each in means.items()}


@dataclass(frozen=True)
class Masks:
    """A segmenter's saved logits. Images differ in how hard they are, and the last class is rare."""

    images: int
    empty: float = 0  # the share of images in which the model finds nothing. A third of those do hold objects.
    min_dice: float | None = None
    fresh: int = 1000

    def draw(self, count, generator):
        def smooth(channels):
            coarse = torch.randn(count, channels, 4, 4, generator=generator)
            return functional.interpolate(coarse, (16, 16), mode="bilinear")

        truth = smooth(3) - torch.tensor([0, 0.5, 1.5]).view(3, 1, 1)
        difficulty = 0.1 + 0.5 * torch.rand(count, 1, 1, 1, generator=generator)
        logits, masks = 8 * (truth + difficulty * smooth(3)), truth.argmax(1)
        if self.empty:
            chance = torch.rand(count, generator=generator)
            logits[chance < self.empty, 0] = logits[chance < self.empty].amax(1) + 6
            masks[chance < self.empty * 2 / 3] = 0
        return logits, masks

    def run(self, seed, validation, folder, **options):
        generator = torch.Generator().manual_seed(seed)
        if validation:
            options["validation"], options["validation_truth"] = self.draw(self.images, generator)
        surefoot.score(*self.draw(self.images, generator), min_dice=self.min_dice, out=folder, **options)
        return surefoot.Guard.load(folder)

    @cached_property
    def fresh_set(self):
        return self.draw(self.fresh, torch.Generator().manual_seed(1 << 40))

    def apply(self, guard):
        logits, truth = self.fresh_set
        answers, bare = guard(logits), logits.double().softmax(1).max(1)
        true, predicted = (functional.one_hot(each.long(), 3)[..., 1:].flatten(1, 2) for each in (truth, answers.label))
        dice = (2 * (true * predicted).sum(1) / (true + predicted).sum(1)).nanmean(1).nan_to_num(1)
        figures = of_images(answers.image_accepted, dice < (self.min_dice or 0.7))
        figures["answered_dice"] = dice[answers.image_accepted].mean().item()
        if getattr(answers, "suspected", None) is not None:
            missed = (truth > 0) & (answers.label == 0) & ~answers.suspected.view_as(truth).bool()
            figures["missed:foreground"] = (missed.sum((1, 2)) / (truth > 0).sum((1, 2))).nanmean().item()
        columns = answers.label == truth, answers.accepted, answers.confidence, bare.indices == truth, bare.values
        return (Fresh(*(each.flatten().numpy() for each in columns), figures),) * 2


@dataclass(frozen=True)
class Boxes:
    """A detector's saved boxes. Objects lie in a row, far apart, so a box is right exactly where it lies on one."""

    images: int
    crowded: float = 0  # the share of images that have 20 harder objects, rather than one to three
    lost: float = 0.01  # the share of objects that get no box at any score
    allowed: int | None = None  # the misses, and the false boxes, with which an image is still right
    fresh: int = 3000

    def draw(self, count, rng):
        """For each image, the labels of its objects, and a table of boxes in which object n is at x = 20 n."""
        scenes = []
        for crowded in rng.random(count) < self.crowded:
            objects = 20 if crowded else rng.integers(1, 4)
            false = rng.poisson(objects)
            labels = rng.choice(3, objects + false, p=[0.75, 0.22, 0.03])
            means = np.repeat([1.5, -0.5 if crowded else -2.5], [objects, false])
            scores = 1 / (1 + np.exp(-0.7 * rng.normal(means, 1.3)))
            left, top = 20.0 * np.arange(len(labels)), np.zeros(len(labels))
            table = np.column_stack([left, top, left + 10, top + 10, scores, labels])
            scenes.append((labels[:objects], table[(means < 1) | (rng.random(len(labels)) >= self.lost)]))
        return scenes

    def save(self, scenes, first, folder, name):
        def box(image, left, label):
            return {"image_id": image, "category_id": int(label), "bbox": [left, 0, 10, 10]}

        numbered = list(enumerate(scenes, first))
        objects = [box(image, 20 * n, label) for image, (labels, _) in numbered for n, label in enumerate(labels)]
        truth = {
            "images": [{"id": image, "width": 2000, "height": 20} for image, _ in numbered],
            "categories": [{"id": number, "name": name} for number, name in enumerate(("car", "person", "dog"))],
            "annotations": [each | {"id": number} for number, each in enumerate(objects, 1)],
        }
        found = [
            box(image, row[0], row[5]) | {"score": row[4]} for image, (_, rows) in numbered for row in rows.tolist()
        ]
        files = folder.with_name(f"{name}-boxes.json"), folder.with_name(f"{name}-truth.json")
        for file, content in zip(files, (found, truth), strict=True):
            file.write_text(json.dumps(content))
        return files

    def run(self, seed, validation, folder, **options):
        rng = np.random.default_rng(seed)
        if validation:
            files = self.save(self.draw(self.images, rng), self.images + 1, folder, "validation")
            options["validation"], options["validation_truth"] = files
        options |= {"allow_misses": self.allowed, "allow_false_boxes": self.allowed}
        surefoot.score(*self.save(self.draw(self.images, rng), 1, folder, "test"), out=folder, **options)
        return surefoot.Guard.load(folder)

    @cached_property
    def fresh_set(self):
        return self.draw(self.fresh, np.random.default_rng(1 << 40))

    def apply(self, guard):
        answers = guard([table for _, table in self.fresh_set])
        objects = [len(labels) for labels, _ in self.fresh_set]
        hits = [boxes[:, 0] < 20 * count for boxes, count in zip(answers.boxes, objects, strict=True)]
        missed = np.mean([1 - int(found.sum()) / count for found, count in zip(hits, objects, strict=True)])
        right, accepted, confidence, score = (
            torch.cat(each).numpy() for each in (hits, answers.accepted, answers.confidence, answers.score)
        )
        threshold = guard.postprocessor.task.options.threshold  # weaker boxes are shown only so that less is missed
        counted, by_image = (
            score >= threshold,
            [hit[own >= threshold] for hit, own in zip(hits, answers.score, strict=True)],
        )
        errors = torch.tensor([[count - hit.sum(), (~hit).sum()] for hit, count in zip(by_image, objects, strict=True)])
        figures = of_images(answers.image_accepted, errors.amax(1) > (self.allowed or 0))
        columns = (each[counted] for each in (right, accepted, confidence, right, score))
        return (Fresh(*columns, figures | {"missed:objects": missed}),) * 2


def of_tags(answers, logits, truth):
    """From a multi-label model's answers, its own logits and the truth. The bare model ranks the same tags."""
    tags, missed = answers.label, truth & ~answers.label & answers.accepted
    figures = {f"missed:{each}": (missed[:, each].sum() / truth[:, each].sum()).item() for each in (0, 1)}
    figures["missed"] = (missed.sum() / truth.sum()).item()
    figures["missed:labels"] = (missed.sum(1) / truth.sum(1)).nanmean().item()
    figures["images_referred"] = (~answers.accepted).any(1).double().mean().item()
    figures["unfamiliar"] = answers.unfamiliar.double().mean().item()
    columns = truth, answers.accepted, answers.probs, truth, logits
    return Fresh(*(each[tags].numpy() for each in columns), figures)


@dataclass(frozen=True)
class Tags:
    """A multi-label model's saved logits. Label n is about n + 1 times as rare as label 0, and miscalibrated in its own
    way. Some images are hard for all labels at once. With `uneven`, they come in patients, as those of `Logits` do."""

    labels: int
    units: int
    uneven: bool = False
    fresh: int = 20_000

    def draw(self, units, rng):
        sizes = np.where(rng.random(units) < 0.1, 30, 2) if self.uneven else np.ones(units, int)
        group, rates = np.arange(units).repeat(sizes), 0.4 / np.arange(1, self.labels + 1)
        truth = (rng.random((units, self.labels)) < rates)[group]
        signal = (3 + 0.6 * rng.normal(size=units) - 0.7 * (sizes == 30))[group, None]
        log_odds = 3 * (signal * (truth - 0.5) + rng.standard_normal(truth.shape)) + np.log(rates / (1 - rates))
        scales, offsets = np.random.default_rng(self.labels).normal([[1.5], [0]], [[0.3], [1.5]], (2, self.labels))
        drawn = {"logits": (scales * log_odds + offsets).astype(np.float32), "labels": truth}
        return drawn | ({"group": group} if self.uneven else {})

    run, fresh_set = Logits.run, cached_property(Logits.fresh_set.func)

    def apply(self, guard):
        return (of_tags(guard(self.fresh_set[0]), *self.fresh_set),) * 2


@dataclass(frozen=True)
class TaggedImages(Images):
    """A multi-label model's audit. An image is the sum of its labels' centres, and each label is on one in four."""

    @cached_property
    def network(self):
        network = Images.network.func(self)
        network[-1].bias -= 0.9 * self.parts[0].square().sum(1) + 1
        return network

    def labelled(self, count, classes, generator):
        truth = torch.rand(count, classes, generator=generator) < 0.25
        return self.images(truth.float() @ self.parts[0], generator), truth

    @torch.no_grad()
    def apply(self, guard):
        (images, truth), _, unknown = self.fresh_sets
        found = of_tags(guard(images), self.network(images), truth)
        if unknown is not None:
            found.figures["unfamiliar@unknown"] = guard(unknown).unfamiliar.double().mean().item()
        return found, found
