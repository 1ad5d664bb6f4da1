"""Calibrate an exported model, and offer its variants to the search."""

from __future__ import annotations

import re
import tempfile
from collections.abc import Callable, Collection, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import onnx
from torch import nn

from ....worker.context import Context
from ...shared import layers
from ...shared.graphs import Graph, Runner
from ...shared.processor import sums_can_overflow
from ...shared.tuning.artifact import LayerNames, tuned_file
from .. import int8, runtime, sessions
from . import attention, calibration, convolutions, matmuls
from .editing import Source

# The first has a kernel that is slower than the two operators which it replaces. The second is as in static int8.
_DISABLED = ("SkipLayerNormFusion", "MatMulAddFusion")


def convert(model: nn.Module, context: Context, **options: Any) -> Runner:
    return runtime.convert(model, context, _quantized, _DISABLED, **options)


def _quantized(exported: Path, graph: Graph, context: Context) -> Path:
    with tempfile.TemporaryDirectory() as scratch:
        path = tuned_file("tuned-int8.onnx", graph, context, lambda: _makers(exported, Path(scratch), graph, context))
    context.verify(lambda _: int8.evidence(exported, path, context, _DISABLED))
    return path


class _Quantization:
    def __init__(self, calibrated: _Calibrated, *, bold: bool) -> None:
        self.layers: Sequence[str] = calibrated.names
        self._calibrated, self._source = calibrated, calibrated.source
        self._convolutions = convolutions.Convolutions(self._source, calibrated.filters, calibrated.ranges, bold=bold)

    def runner(self, in_float: Collection[int]) -> Runner:
        return self._calibrated.runner(self._model(in_float))

    def write(self, in_float: Collection[int], path: Path) -> None:
        model = self._model(in_float)
        onnx.load_external_data_for_model(model, str(self._source.folder))
        onnx.save(model, path, save_as_external_data=self._calibrated.is_large, location=f"{path.name}.data")

    def _model(self, in_float: Collection[int]) -> Any:
        in_int8 = {node.output[0] for index, node in enumerate(self._calibrated.layers) if index not in in_float}
        nodes = self._convolutions.applied(self._source.nodes, in_int8)
        return self._source.variant(self._calibrated.matmuls.applied(nodes, in_int8))


class _Calibrated:
    """What all drafts share."""

    def __init__(self, exported: Path, scratch: Path, graph: Graph, context: Context) -> None:
        self._context = context
        self.is_large = int8.is_too_large_for_one_file(exported)
        self.source = source = Source(exported, scratch)
        source.nodes = attention.with_cheaper_guards(source)
        self.layers: list[Any] = []
        self.names: list[str] = []
        known = LayerNames(graph.module)
        for node in source.variant(source.nodes).graph.node:
            weight = (convolutions if node.op_type == "Conv" else matmuls).weight_of(node, source)
            if weight is not None:
                self.layers.append(node)
                self.names.append(known.of(weight, _scope(node)))
        layers.require_some(len(self.layers), int8.count_layers(exported))
        self.filters = [node for node in self.layers if node.op_type == "Conv"]
        products = [node for node in self.layers if node.op_type != "Conv"]
        carried = convolutions.carriers(source.nodes, {node.output[0] for node in self.filters})
        observed = partial(calibration.observed, source, self.runner, context.calibration)
        self.ranges = observed({*carried, *(node.input[0] for node in self.filters)}, by_channel=False)
        self.matmuls = matmuls.Matmuls(source, products, observed({n.input[0] for n in products}, by_channel=True))

    def runner(self, model: Any) -> Runner:
        path = self.source.folder / "trial.onnx"
        path.write_bytes(model.SerializeToString())
        return sessions.through_numpy(sessions.open_file(path, self._context, _DISABLED))


def _makers(exported: Path, scratch: Path, graph: Graph, context: Context) -> list[Callable[[], _Quantization]]:
    calibrated = _Calibrated(exported, scratch, graph, context)
    choices = (True, False) if calibrated.filters and sums_can_overflow() else (True,)
    return [partial(_Quantization, calibrated, bold=bold) for bold in choices]


def _scope(node: Any) -> str:
    """For a layer whose weights the exporter changed, as by folding batch norm into them."""
    return re.sub(r"^(/module)*/model/|/[^/]*$", "", node.name).replace("/", ".") or str(node.name)
