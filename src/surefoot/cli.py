"""The command line's verbs, their help and the exit status. Torch is imported only once there is work to do."""

import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

from cyclopts import App, CycloptsError, MissingArgumentError, Parameter

from surefoot.cli_flags import (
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
    OwnModel,
    Seed,
    Set,
    Several,
    Threshold,
)
from surefoot.cli_run import COMMAND_LINE, TurnedDown, check_exist, run_name, run_verb, starting_up
from surefoot.core.errors import InputError, printable
from surefoot.core.version import __version__

app = App(
    name="surefoot",
    help="Find out whether a vision model's confidence can be trusted, mend it, and deploy the result.",
    version=__version__,
    suppress_keyboard_interrupt=False,
    default_parameter=Parameter(negative=()),
)


@app.command(sort_key=0)
def demo(*, out: Out = None, seed: Seed = None) -> None:
    """Run a small real study, offline, in about a minute."""
    run_verb("demo", "demo", out=out, seed=seed)


@app.command(sort_key=1)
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


@app.command(sort_key=2)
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
    channels: OfModel[int | None] = None,
    mean: OfModel[Several] = None,
    std: OfModel[Several] = None,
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
        channels: 1 for grey, 3 for colour; by default what the model takes.
        mean: Subtracted from pixels in [0, 1], or from a volume's intensities; one value, or one a channel.
        std: Then divides them.
        dropout: The rate of inserted dropout; by default chosen on held-out images.
        dropout_at: blocks, late-blocks, activations or module names; by default chosen too.
        passes: With dropout on; by default 20.
        device: auto, cpu, cuda, cuda:1 or mps.
    """
    options = _flags(locals(), "model", "data")
    options |= {name: _numbers(options[name]) for name in ("size", "mean", "std")}
    name = f"{Path(weights[0]).stem if weights else Path(model).name.rpartition(':')[2]}-{Path(data).resolve().stem}"
    if ":" in model:  # otherwise the model may be the mistake
        check_exist(data)
    run_verb("audit", run_name(name, model, data, *weights or ()), model, data, **options)


@app.command(sort_key=3)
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


@app.command(sort_key=4)
def predict(
    run: Path,
    images: list[str],
    /,
    *,
    csv: Path | None = None,
    json: Path | None = None,
    maps: Path | None = None,
    model: OwnModel = None,
    kind: Literal["logits", "probabilities"] | None = None,
    device: str = "auto",
) -> None:
    """Answer for new images with a run's guard, or refer them to a person.

    Args:
        run: The run's folder, or its guard's.
        images: Files or folders. For a guard from score, saved outputs.
        csv: A file for all the answers.
        json: The same, with the estimated accuracy and the drift test.
        maps: A folder for a segmenter's masks and uncertainty maps.
        kind: What saved outputs are, where their names do not say.
        device: auto, cpu, cuda, cuda:1 or mps.
    """
    check_exist(run, *images)
    with starting_up():
        from rich.console import Console

        from surefoot import Guard, predicting
        from surefoot.progress_display import TerminalProgress

        guard = Guard.load(run, model, device)
    Console().print(predicting.predict(guard, images, TerminalProgress(), csv=csv, json=json, maps=maps, kind=kind))
    if written := [str(path) for path in (csv, json, maps) if path]:
        print(printable(f"Wrote {' and '.join(written)}."))


@app.command(sort_key=5)
def export(
    run: Path,
    /,
    *,
    onnx: Path | None = None,
    json: Path | None = None,
    model: OwnModel = None,
    size: Several = None,
    check: Several = None,
) -> None:
    """Write a run's guard as one ONNX file, or a detector's calibration as JSON.

    Args:
        run: The run's folder, or its guard's.
        onnx: For a classifier or segmenter: the file to write.
        json: For a detector: the file to write.
        size: The graph's input, where the preprocessing fixes none: a side, or height and width.
        check: Images of yours to compare the graph with the guard on, beside made-up ones.
    """
    check_exist(run)
    with starting_up():  # the exporter is mostly imports too
        from surefoot import Guard

        Guard.load(run, model, "cpu").export(onnx, json=json, size=_numbers(size), check=check)
    print(printable(f"Wrote {onnx}. In onnxruntime it agrees with the guard." if onnx else f"Wrote {json}."))


@app.command(sort_key=6)
def compare(runs: list[Path], /, *, out: Path = Path("comparison.html")) -> None:
    """Set several runs side by side in one report.

    Args:
        runs: The runs' folders.
        out: The HTML file to write.
    """
    check_exist(*runs)
    with starting_up():
        from surefoot import api

    print(f"Report: {api.compare(runs, out)}")


def main(arguments: Sequence[str] | None = None) -> int:
    """The exit status: 0; 1 when a --fail-if condition holds; 2 when the input is at fault."""
    COMMAND_LINE[:] = sys.argv[1:] if arguments is None else arguments
    try:
        app(COMMAND_LINE, print_error=False, exit_on_error=False, result_action="return_value")
    except CycloptsError as error:
        print(f"surefoot: {printable(_misuse(error))}", file=sys.stderr)
        return 2
    except TurnedDown as failures:
        print(printable(str(failures)), file=sys.stderr)
        return 1
    except InputError as error:
        print(f"surefoot: {printable(str(error))}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("surefoot: interrupted. The same command resumes the run.", file=sys.stderr)
        return 130
    return 0


def _misuse(error: CycloptsError) -> str:
    swallowed = type(error) is MissingArgumentError and any(word.startswith("--") for word in COMMAND_LINE)
    order = " Put it before the flags, since some of those take several values." if swallowed else ""
    return f"{error}{order} See {' '.join(['surefoot', *(error.command_chain or ())])} --help."


def _flags(parameters: dict[str, Any], *positional: str) -> dict[str, Any]:
    """A verb's flags are the API's keyword arguments."""
    return {name: value for name, value in parameters.items() if name not in positional}


def _numbers(texts: list[str] | None) -> Any:
    """From "0.5 0.5", "0.5,0.5" or "224x160"; the settings check that they are numbers."""
    parts = [part for text in texts or () for part in re.split(r"[,x×\s]+", text) if part]
    return (parts if len(parts) > 1 else _number(parts[0])) if parts else None


def _number(text: str) -> float | str:
    try:
        return float(text)
    except ValueError:
        return text
