"""A small valid set in each format, and what each reader makes of it."""

import gzip
import io
import json
import struct

import numpy as np
from detection.scenes import results_of, truth_of, voc_xml
from PIL import Image

from surefoot.data.classes import read_class_names
from surefoot.data.saved.outputs import read_outputs
from surefoot.data.sources import open_images
from surefoot.engine.study_file import read_study
from surefoot.tasks.detection.loader import DetectionLoader
from surefoot.tasks.segmentation.data.classes import joined, own_classes
from surefoot.tasks.segmentation.loader import SegmentationLoader

PIXELS = np.arange(48, dtype=np.uint8).reshape(6, 8)


def encoded(pixels=PIXELS, form="PNG", **options):
    image = pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)
    image.save(content := io.BytesIO(), form, **options)
    return content.getvalue()


def npz(**arrays):
    np.savez(content := io.BytesIO(), **arrays)
    return content.getvalue()


def write(root, files):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        text = json.dumps(content) if isinstance(content, dict | list) else content
        (root / name).write_bytes(text.encode() if isinstance(text, str) else text)
    return root


def labels(root):
    images = open_images(root)
    return [(images.classes or range(256))[label] for label in images.targets], np.shape(images.images[0])


def boxes(root):
    images = DetectionLoader({}).open_data(root, "test", True)
    return images.classes, [each.table.tolist() for each in images.targets], images.images[0].size


def masks(root):
    task_loader = SegmentationLoader({})
    images = task_loader.open_data(root, "test", True)
    images = joined(images, own_classes(images, task_loader.options), task_loader.options)[0]
    return images.classes, [mask.tolist() for mask in images.targets], np.shape(images.images[0])


def saved_boxes(root):
    found, truth = (next(root.glob(f"{name}*")) for name in ("found", "truth"))
    DetectionLoader.recognises_saved(found, truth)  # it looks into the files too
    return [each.table.tolist() for each in DetectionLoader({}).open_saved([found], truth, True).images.outputs[0]]


def saved_masks(root):
    return SegmentationLoader({}).open_saved([root / "found"], root / "masks", True).images.outputs[0][0].shape


def saved_scores(root):
    outputs = read_outputs(root / "outputs.csv", root / "truth.csv")
    return outputs.logits.tolist(), outputs.labels.tolist()


def coco(shape=((1, 1, 5, 1, 5, 4),), name="0.png", **fields):
    content = truth_of([(0, 1, [1, 1, 4, 3])], categories=[(1, "cat")], size=(8, 6))
    content["images"][0]["file_name"] = name
    content["annotations"][0] |= {"segmentation": shape, **fields}
    return content


IMAGE, MASK, XML = encoded(), encoded(PIXELS // 16), voc_xml([("cat", (2, 2, 5, 4))], (8, 6))
LINE, YAML = "0 0.5 0.5 0.25 0.5\n", "val: images\nnames:\n  0: cat\n  1: dog\n"
YOLO = {"data.yaml": YAML, "images/a.png": IMAGE, "labels/a.txt": LINE}
VOC = {"Annotations/a.xml": XML, "JPEGImages/a.png": IMAGE, "ImageSets/Main/val.txt": "a\n"}
PAIRS = {"images/a.png": IMAGE, "masks/a.png": MASK}
SCORES = {"outputs.csv": "file,cat,dog\na.png,0.9,0.1\nb.png,0.2,0.8\n", "truth.csv": "file,label\nb,dog\na,cat\n"}
STUDY = 'methods = ["vanilla"]\n[data]\ntest = "t*"\n[model]\nname = "lenet5"\n[training]\nepochs = 2\n'
_IDX = struct.pack(">4I", 0x803, 1, 6, 8) + PIXELS.tobytes(), struct.pack(">2IB", 0x801, 1, 3)

SAMPLES = {
    "folders": (labels, {"cat/a.jpg": encoded(form="JPEG"), "cat/b.tif": encoded(form="TIFF"), "dog/c.png": IMAGE}),
    "manifest": (labels, {"labels.csv": "file,label,split,patient\na.png,cat,test,7\n", "a.png": IMAGE}),
    "signs": (labels, {"GT-final_test.csv": "Filename;ClassId\n00000.ppm;3\n", "00000.ppm": encoded(form="PPM")}),
    "idx": (labels, {"t-images-idx3-ubyte": _IDX[0], "t-labels-idx1-ubyte.gz": gzip.compress(_IDX[1], mtime=0)}),
    "truth": (saved_scores, SCORES),
    "classes": (lambda root: read_class_names(root / "names.json"), {"names.json": {"0": "cat", "1": ["n1", "dog"]}}),
    "study": (lambda root: read_study(root / "study.toml", None, {}), {"study.toml": STUDY, "test": ""}),
    "voc boxes": (boxes, VOC),
    "coco boxes": (boxes, {"instances.json": coco(), "0.png": IMAGE}),
    "yolo": (boxes, YOLO),
    "coco results": (saved_boxes, {"truth.json": coco(), "found.json": results_of([(0, 1, [1, 1, 4, 3], 0.9)])}),
    "text results": (saved_boxes, {"found/a.txt": "0 0.5 0.5 0.25 0.5 0.9\n", "truth/labels/a.txt": LINE}),
    "masks": (masks, PAIRS | {"dataset.json": {"labels": {"background": 0, "a": [1], "b": 2, "ignore": 3}}}),
    "voc masks": (
        masks,
        {"JPEGImages/a.png": IMAGE, "SegmentationClass/a.png": MASK, "ImageSets/Segmentation/val.txt": "a"},
    ),
    "coco polygons": (masks, {"instances.json": coco(), "0.png": IMAGE}),
    "coco runs": (masks, {"instances.json": coco({"size": [6, 8], "counts": [7, 3, 38]}), "0.png": IMAGE}),
    "coco packed runs": (masks, {"instances.json": coco({"size": [6, 8], "counts": "73V1"}), "0.png": IMAGE}),
    "saved masks": (saved_masks, {"found/a.npz": npz(logits=np.zeros((3, 6, 8), np.float16)), "masks/a.png": MASK}),
}
