"""The command line. It only parses and prints, and imports torch only once there is work to do."""

import gc
import re
import shlex
import sys
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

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
from surefoot.core.errors import InputError, printable
from surefoot.core.version import __version__

if TYPE_CHECKING:
    from surefoot.results import Results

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
    _run("demo", "demo", out, seed=seed)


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
    options = {"truth": truth, "ood": ood, "validation": validation, "validation_truth": validation_truth}
    terms = {
        "threshold": threshold,
        "ood_share": ood_share,
        "max_error": max_error,
        "max_miss": max_miss,
        "guard": guard,
    }
    name = _run_name(Path(predictions[0]).stem, *predictions)
    _run(
        "score",
        name,
        out,
        predictions,
        assignments=assignments,
        fail_if=fail_if,
        kind=kind,
        methods=methods,
        bins=bins,
        seed=seed,
        **options | terms,
    )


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
    options = {name: value for name, value in locals().items() if name not in ("model", "data", "out")}
    options |= {name: _numbers(options[name]) for name in ("size", "mean", "std")}
    name = f"{Path(weights[0]).stem if weights else Path(model).name.rpartition(':')[2]}-{Path(data).resolve().stem}"
    _run("audit", _run_name(name, model, data, *weights or ()), out, model, data, **options)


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
    name = _run_name(file.stem + ("-reduced" if reduced else ""), file, data or "")
    _run(
        "study",
        name,
        out,
        file,
        data=data,
        reduced=reduced,
        max_error=max_error,
        max_miss=max_miss,
        guard=guard,
        cluster=cluster,
        assignments=assignments,
        fail_if=fail_if,
        seed=seed,
    )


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
    _import_torch()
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
    from surefoot import api

    print(f"Report: {api.compare(runs, out)}")


def main(arguments: Sequence[str] | None = None) -> int:
    """The exit status: 0; 1 when a --fail-if condition holds; 2 when the input is at fault."""
    _arguments[:] = sys.argv[1:] if arguments is None else arguments
    try:
        app(_arguments, print_error=False, exit_on_error=False, result_action="return_value")
    except CycloptsError as error:
        print(f"surefoot: {printable(_misuse(error))}", file=sys.stderr)
        return 2
    except _TurnedDown as failures:
        print(printable(str(failures)), file=sys.stderr)
        return 1
    except InputError as error:
        print(f"surefoot: {printable(str(error))}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("surefoot: interrupted. The same command resumes the run.", file=sys.stderr)
        return 130
    return 0


_arguments: list[str] = []


class _TurnedDown(Exception):
    pass


def _misuse(error: CycloptsError) -> str:
    swallowed = type(error) is MissingArgumentError and any(word.startswith("--") for word in _arguments)
    order = " Put it before the flags, since some of those take several values." if swallowed else ""
    return f"{error}{order} See {' '.join(['surefoot', *(error.command_chain or ())])} --help."


def _run(
    verb: str, name: str, out: Path | None, *inputs: Any, assignments: list[str] | None = None, **options: Any
) -> None:
    _import_torch()
    from rich.console import Console

    from surefoot import api
    from surefoot.engine.study_file import parse_assignments
    from surefoot.report.checks import Check
    from surefoot.report.terminal import summary

    checks = [Check.parse(condition) for condition in options.pop("fail_if", None) or ()]
    options = {key: value for key, value in options.items() if value is not None}
    if assignments:
        options["settings"] = parse_assignments(assignments)
    out = out or Path("runs", name)
    token = api.COMMAND.set(shlex.join(["surefoot", *_arguments]))
    try:
        results: Results = getattr(api, verb)(*inputs, out=out, **options)
    finally:
        api.COMMAND.reset(token)
    Console().print(summary(results.findings))
    built = results.guard.manifest.architecture
    own = shlex.quote(inputs[0]) if verb == "audit" else "FILE.py:FACTORY"
    given = "OUTPUTS" if built is None else "IMAGES" + (f" --model {own}" if built.is_users_own else "")
    print(printable(f"\nReport: {out / 'report.html'}\nGuard:  surefoot predict {shlex.quote(str(out))} {given}"))
    if failures := [f"surefoot: failed {line}." for check in checks for line in check.failures(results.findings)]:
        raise _TurnedDown("\n".join(failures))


def _import_torch() -> None:
    """Its objects live to the end. Sparing them the garbage collector takes a quarter off the start-up."""
    if "torch" not in sys.modules:
        gc.disable()
        import torch  # noqa: F401

        gc.freeze()
        gc.enable()


def _run_name(words: str, *inputs: str | Path) -> str:
    """With a few digits that tell a/test.npz from b/test.npz, so that neither replaces the other's run."""
    places = "\0".join(str(Path(each).resolve()) for each in inputs)
    return re.sub(r"[^\w.+-]+", "-", words)[:80] + f"-{zlib.crc32(places.encode(errors='replace')):08x}"


def _numbers(texts: list[str] | None) -> Any:
    """From "0.5 0.5", "0.5,0.5" or "224x160"; the settings check that they are numbers."""
    parts = [part for text in texts or () for part in re.split(r"[,x×\s]+", text) if part]
    return (parts if len(parts) > 1 else _number(parts[0])) if parts else None


def _number(text: str) -> float | str:
    try:
        return float(text)
    except ValueError:
        return text
