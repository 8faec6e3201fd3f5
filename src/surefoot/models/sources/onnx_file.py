"""file.onnx, run by onnxruntime."""

import glob
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from surefoot.core.digest import digest
from surefoot.core.errors import InputError, import_extra, reading, some
from surefoot.core.images import Preprocess
from surefoot.core.user_code import blaming
from surefoot.models.options import ModelOptions
from surefoot.models.sources.source import Card, Source

_TYPES = {"tensor(float)": torch.float32, "tensor(float16)": torch.float16, "tensor(double)": torch.float64}


class OnnxModule(nn.Module):
    """An ONNX graph as a module that takes (N, channels, height, width) for any N."""

    def __init__(self, path: Path) -> None:
        super().__init__()
        self._path = path.resolve()
        inputs = self._session.get_inputs()
        if len(inputs) != 1 or len(inputs[0].shape) != 4 or inputs[0].type not in _TYPES:
            found = some(f"{entry.name}: {entry.type} {entry.shape}" for entry in inputs)
            raise InputError(f"{path} takes {found}. Export it with one input: a batch of images, as floats.")
        self.input_name, self.input_type = inputs[0].name, _TYPES[inputs[0].type]
        self.batch_size, *sides = (side if isinstance(side, int) and side > 0 else None for side in inputs[0].shape)
        self.channels_last = sides[2] in (1, 3) and sides[0] not in (1, 3)
        self.channels, self.height, self.width = sides[2:] + sides[:2] if self.channels_last else sides

    @cached_property
    def _session(self) -> Any:
        return open_session(self._path)

    def self_contained(self) -> bytes:
        """The graph, with any tensors that lie in files beside it."""
        if not _sidecars(self._path):
            with reading(self._path):
                return self._path.read_bytes()
        with blaming(f"{self._path} cannot be put into one file, which holds at most 2 GB"):
            return import_extra("onnx", "onnx").load(self._path).SerializeToString()

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in self.__dict__.items() if name != "_session"}

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        batch = (images.permute(0, 2, 3, 1) if self.channels_last else images).detach().to("cpu", self.input_type)
        size = self.batch_size or len(batch)
        filled = torch.cat([batch, batch.new_zeros(-len(batch) % size, *batch.shape[1:])]).contiguous()
        runs = [self._session.run(None, {self.input_name: part.numpy()}) for part in filled.split(size)]
        return {
            output.name: torch.cat([torch.as_tensor(part) for part in parts])[: len(images)].to(images.device)
            for output, parts in zip(self._session.get_outputs(), zip(*runs, strict=True), strict=True)
        }


def open_session(graph: Path | bytes) -> Any:
    runtime = import_extra("onnxruntime", "onnx")
    settings = runtime.SessionOptions()
    settings.intra_op_num_threads = torch.get_num_threads()
    settings.log_severity_level = 4  # its errors are raised as well as logged
    settings.add_session_config_entry("session.intra_op.allow_spinning", "0")  # torch needs the cores in between
    wanted = {"CUDAExecutionProvider": {"use_tf32": "0"}, "CPUExecutionProvider": {}}
    providers = [each for each in wanted.items() if each[0] in runtime.get_available_providers()]
    return runtime.InferenceSession(graph, settings, providers)


def _sidecars(path: Path) -> list[Path]:
    """Exporters put large tensors in a file beside the graph: model.onnx.data, model.onnx_data or model.data."""
    return sorted(path.parent.glob(f"{glob.escape(path.stem)}.*data"))


def open_onnx(name: str, options: ModelOptions) -> Source:
    path = Path(name).expanduser()
    if not path.is_file():
        raise InputError(f"{path}: no such file.")
    module = OnnxModule(path)
    resize = (module.height, module.width) if module.height and module.width else None
    parts = [path, *_sidecars(path)]
    return Source(
        module,
        Card(f"from the input shape of {path.name}", Preprocess(resize=resize, channels=module.channels)),
        trained=True,
        opaque="an ONNX graph is fixed, so it takes no dropout, training or other weights",
        digest=digest([digest(part.read_bytes()) for part in parts]),
    )
