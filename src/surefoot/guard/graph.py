"""A guard's pipeline, from pixels to decision, as one ONNX graph."""

import logging
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, redirect_stderr
from dataclasses import replace
from io import StringIO
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map

from surefoot.core.copying import copy_module
from surefoot.core.errors import InputError
from surefoot.core.foreign_errors import summarise
from surefoot.core.images import Batch
from surefoot.core.pipeline import Pipeline
from surefoot.models.sources.onnx_file import OnnxModule
from surefoot.predictors.network import NetworkPredictor
from surefoot.tasks.postprocessor import Postprocessor

MARK = "surefoot_export"
MEND = "The model's forward should be plain tensor operations, with x.shape[0] for len(x) and no branch on values."

_OPSET = 18
_DOMAIN = "surefoot"


class _GuardModule(nn.Module):
    def __init__(self, pipeline: Pipeline, postprocessor: Postprocessor[Any]) -> None:
        super().__init__()
        self.networks, self.graphs = nn.ModuleList(), []
        for predictor in pipeline.predictors:
            assert isinstance(predictor, NetworkPredictor)
            network = predictor.network
            if isinstance(network.module, OnnxModule):
                self.graphs.append(_Placeholder(network.module))
                network = replace(network, module=self.graphs[-1])
            self.networks.append(network.runnable() if self.graphs else copy_module(network.runnable()).cpu())
        *self.stages, self.decider = (
            stage.with_tensors({name: each.cpu().clone() for name, each in stage.tensors.items()})
            for stage in pipeline.stages
        )
        self.merge, self.postprocessor = pipeline.merge, postprocessor

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        passes = [tree_map(lambda tensor: tensor[None], network(images.clone())) for network in self.networks]
        unused = torch.zeros(0)
        output = self.merge(passes, Batch(images, None, unused, unused, unused))
        for stage in self.stages:
            output = stage.apply(output)
        return self.postprocessor.graph_outputs(output, self.decider, images.shape[2:])


class _Placeholder(nn.Module):
    """Stands for a model that is an ONNX graph already. It becomes one node, which that graph then replaces."""

    def __init__(self, module: OnnxModule) -> None:
        super().__init__()
        if module.batch_size:
            raise InputError("The ONNX model has a fixed batch size. Export it with a free one, and audit that.")
        self.module = module

    def forward(self, images: Tensor) -> Tensor:
        if not torch.compiler.is_exporting():
            values = self.module(images)
            self.sides = values.shape[1:]
            return values
        given, shape = self.module.as_input(images), (images.shape[0], *self.sides)
        return torch.onnx.ops.symbolic(f"{_DOMAIN}::Model", [given], dtype=torch.float32, shape=shape, version=1)

    def splice_into(self, whole: Any) -> None:
        import onnx

        model = onnx.load_from_string(self.module.self_contained())
        if _opset(model) < _opset(whole):
            model = onnx.version_converter.convert_version(model, _opset(whole))
        own, nodes = onnx.compose.add_prefix(model, "model/"), []
        for node in whole.graph.node:
            if node.domain != _DOMAIN:
                nodes.append(node)
                continue
            into = onnx.helper.make_node("Identity", node.input, [f"model/{self.module.input_name}"])
            scores = f"model/{self.module.output_name}"
            out = onnx.helper.make_node("Cast", [scores], node.output, to=onnx.TensorProto.FLOAT)
            nodes += [into, *own.graph.node, out]
        imports = {each.domain: each for each in (*whole.opset_import, *own.opset_import) if each.domain != _DOMAIN}
        del whole.graph.node[:], whole.opset_import[:]
        whole.graph.node.extend(nodes)
        whole.opset_import.extend(imports.values())
        whole.graph.initializer.extend(own.graph.initializer)
        whole.functions.extend(own.functions)


def build(
    pipeline: Pipeline, postprocessor: Postprocessor[Any], shape: tuple[int, ...], notes: Mapping[str, str]
) -> bytes:
    import onnx

    with torch.inference_mode(False), torch.no_grad():
        whole = _GuardModule(pipeline, postprocessor).eval()
        example = torch.rand(2, *shape, generator=torch.Generator())
        opset = max([_OPSET, *(_opset(onnx.load_from_string(each.module.self_contained())) for each in whole.graphs)])
        with _exporting():
            program = torch.onnx.export(
                whole,
                (example,),
                input_names=["images"],
                output_names=list(whole(example)),
                dynamic_shapes=({0: torch.export.Dim("batch")},),
                opset_version=opset,
                verbose=False,
            )
            assert program is not None
            model = program.model_proto
            for placeholder in whole.graphs:
                placeholder.splice_into(model)
            _scrub(model.graph)
            model.producer_name = MARK
            onnx.helper.set_model_props(model, dict(notes))
            return model.SerializeToString()


def _opset(model: Any) -> int:
    return next(each.version for each in model.opset_import if each.domain in ("", "ai.onnx"))


def _scrub(graph: Any) -> None:
    """The exporter notes the source file and line of every operation."""
    for part in (graph, *graph.node, *graph.input, *graph.output, *graph.value_info, *graph.initializer):
        part.ClearField("metadata_props")
        part.ClearField("doc_string")
    for attribute in (attribute for node in graph.node for attribute in node.attribute if attribute.HasField("g")):
        _scrub(attribute.g)


@contextmanager
def _exporting() -> Iterator[None]:
    """The exporter's pages of warnings are silenced, and its failure becomes one line."""
    level = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stderr(StringIO()):
            yield
    except Exception as error:
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        raise InputError(f"The guard cannot be exported ({summarise(cause)}). {MEND}") from error
    finally:
        logging.disable(level)
