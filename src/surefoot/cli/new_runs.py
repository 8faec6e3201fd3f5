"""The verbs that make a run, with their flags and help."""

from pathlib import Path
from typing import Annotated, Any, Literal

from cyclopts import Parameter

from surefoot.cli.flags import (
    Bins,
    Cluster,
    Compared,
    FailIf,
    GuardMethod,
    MaxError,
    MaxMiss,
    Methods,
    OfData,
    OfModel,
    OfRun,
    OodShare,
    Out,
    Seed,
    Set,
    Several,
    Threshold,
    numbers,
)
from surefoot.cli.running import run_name, run_verb
from surefoot.cli.start_up import check_exist


def demo(
    *,
    max_error: MaxError = None,
    max_miss: MaxMiss = None,
    guard: GuardMethod = None,
    fail_if: FailIf = None,
    assignments: Set = None,
    out: Out = None,
    seed: Seed = None,
) -> None:
    """Run a small real study, offline, in about a minute."""
    run_verb("demo", "demo", **_flags(locals()))


def score(
    predictions: list[str],
    /,
    *,
    truth: OfData[str | None] = None,
    ood: OfData[Several] = None,
    validation: OfData[Several] = None,
    validation_truth: OfData[str | None] = None,
    kind: OfData[Literal["logits", "probabilities"] | None] = None,
    methods: Methods = None,
    threshold: Threshold = None,
    ood_share: OodShare = None,
    max_error: MaxError = None,
    max_miss: MaxMiss = None,
    guard: GuardMethod = None,
    bins: Bins = 15,
    fail_if: FailIf = None,
    assignments: Set = None,
    out: Out = None,
    seed: Seed = None,
) -> None:
    """Judge a model's saved outputs, without the model.

    ```
    surefoot score logits.npz
    surefoot score runs/detect/predict --truth data.yaml
    ```

    Args:
        predictions: Logits or probabilities (.npz, .npy, CSV, Parquet), a folder of .npz for masks, or boxes as
            COCO JSON or YOLO text. Several are an ensemble's members.
        truth: The labels, masks or boxes, unless they are saved with the outputs.
        ood: The same model's outputs on images of classes that it never learned.
        validation: Outputs to fit calibrators on. Without them, the test set is cross-fitted.
        validation_truth: The labels of those.
        kind: What the numbers are, where their names do not say.
    """
    options = _flags(locals(), "predictions")
    check_exist(*predictions)
    run_verb("score", run_name(Path(predictions[0]).stem, *predictions), predictions, **options)


def audit(
    model: str,
    data: str,
    /,
    *,
    weights: OfModel[Several] = None,
    ood: OfData[Several] = None,
    validation: OfData[str | None] = None,
    train: OfData[str | None] = None,
    shifted: OfData[Several] = None,
    methods: Methods = None,
    shifts: Compared[str | None] = None,
    limit: OfData[int | None] = None,
    shift_limit: Compared[int | None] = None,
    classes: OfModel[str | None] = None,
    size: OfModel[Several] = None,
    resize: OfModel[int | None] = None,
    interpolation: OfModel[str | None] = None,
    channels: OfModel[int | None] = None,
    mean: OfModel[Several] = None,
    std: OfModel[Several] = None,
    bgr: Annotated[OfModel[bool | None], Parameter(negative="--no-bgr")] = None,
    dropout: Compared[float | None] = None,
    dropout_at: Compared[str | None] = None,
    passes: Compared[int | None] = None,
    threshold: Threshold = None,
    ood_share: OodShare = None,
    max_error: MaxError = None,
    max_miss: MaxMiss = None,
    guard: GuardMethod = None,
    bins: Bins = 15,
    device: OfRun[str] = "auto",
    cluster: Cluster = None,
    fail_if: FailIf = None,
    assignments: Set = None,
    out: Out = None,
    seed: Seed = None,
) -> None:
    """Judge a trained model on labelled images.

    ```
    surefoot audit timm:resnet18 test/ --weights best.pt --size 224
    surefoot audit net.py:build scans/ --weights best.pt --set task.standardise=true
    ```

    Args:
        model: timm:NAME, hf:NAME, torchvision:NAME, file.py:factory or file.onnx.
        data: Labelled test images: class folders, images and masks, NIfTI, COCO, VOC, YOLO and more.
        weights: Checkpoints to load; several make an ensemble.
        ood: Sets of images of classes that the model never learned.
        validation: Images to fit and choose on. Without them, the test set is cross-fitted.
        train: Training images, for the finetuned methods.
        shifted: Labelled sets of really shifted images.
        shifts: none, or such as noise,jpeg,blur=0.5/1,file.py:function.
        limit: Use a random part of each set, of so many images.
        shift_limit: The number of test images to shift.
        classes: A file of the model's class names, in order.
        size: The network's input: a side, or height and width. Alone, it means no crop.
        resize: The shorter side, before a centre crop to --size.
        interpolation: nearest, bilinear (as in torchvision's Resize), bicubic or lanczos.
        channels: 1 for grey, 3 for colour; by default what the model takes.
        mean: Subtracted from pixels in [0, 1], or from a volume's intensities; one value, or one a channel.
        std: Then divides them.
        bgr: The network takes blue first, as OpenCV gives it. --mean and --std are then in that order.
        dropout: The rate of inserted dropout; by default chosen on held-out images.
        dropout_at: blocks, late-blocks, activations or module names; by default chosen too.
        passes: With dropout on; by default 20.
        device: auto, cpu, cuda, cuda:1 or mps.
    """
    options = _flags(locals(), "model", "data")
    options |= {name: numbers(options[name]) for name in ("size", "mean", "std")}
    name = f"{Path(weights[0]).stem if weights else Path(model).name.rpartition(':')[2]}-{Path(data).resolve().stem}"
    if ":" in model:  # otherwise the model may be the mistake
        check_exist(data)
    run_verb("audit", run_name(name, model, data, *weights or ()), model, data, **options)


def study(
    file: Path,
    /,
    *,
    data: OfData[Path | None] = None,
    reduced: OfRun[bool] = False,
    max_error: MaxError = None,
    max_miss: MaxMiss = None,
    guard: GuardMethod = None,
    cluster: Cluster = None,
    fail_if: FailIf = None,
    assignments: Set = None,
    out: Out = None,
    seed: Seed = None,
) -> None:
    """Train networks and compare methods, as a study file says.

    Args:
        file: The study, in TOML.
        data: The folder that holds its sets of images.
        reduced: Apply the file's [reduced] table: a smaller recipe, for a CPU.
    """
    options = _flags(locals(), "file")
    check_exist(file)
    run_verb("study", run_name(file.stem + ("-reduced" if reduced else ""), file, data or ""), file, **options)


def _flags(parameters: dict[str, Any], *positional: str) -> dict[str, Any]:
    """A verb's flags are the API's keyword arguments."""
    return {name: value for name, value in parameters.items() if name not in positional}
