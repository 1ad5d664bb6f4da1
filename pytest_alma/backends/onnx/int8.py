"""ONNX Runtime's dynamic quantisation, and what every int8 step needs to know about an ONNX file."""

from __future__ import annotations

import json
import tempfile
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import onnx
from onnxruntime import quantization
from torch import nn

from ...errors import ConversionError
from ...results import units
from ...worker.context import Context
from ..shared import build_cache, graphs, layers
from ..shared.graphs import Graph, Runner
from ..shared.processor import sums_can_overflow
from . import runtime, sessions

_PROTOBUF_LIMIT = 2**31 - 1
_LAYERS = ("Conv", "ConvTranspose", "LSTM", "GRU", "RNN", "MatMul", "Gemm")
_INT8_KERNELS = (
    "QLinearConv",
    "QLinearMatMul",
    "QGemm",
    "MatMulInteger",
    "MatMulIntegerToFloat",
    "DynamicQuantizeMatMul",
)


def is_too_large_for_one_file(source: Path) -> bool:
    return build_cache.size_of(source.parent) > _PROTOBUF_LIMIT


def stored(graph: Any) -> set[str]:
    """The names of the constants."""
    found = {weight.name for weight in graph.initializer}
    for node in graph.node:
        if node.op_type == "Constant" or (node.op_type in ("Identity", "Transpose") and node.input[0] in found):
            found.update(node.output)
    return found


def count_layers(source: Path) -> int:
    graph = onnx.load(source, load_external_data=False).graph
    constants = stored(graph)
    return sum(node.op_type in _LAYERS and node.input[1] in constants for node in graph.node)


def evidence(source: Path, path: Path, context: Context, disabled: Sequence[str]) -> str:
    """A profiled call shows which layers got an integer kernel."""
    with tempfile.TemporaryDirectory() as scratch:
        session = sessions.open_file(path, context, disabled, profile=Path(scratch, "profile"))
        session.run(None, sessions.feed(session, graphs.as_float32(context.args)))
        events = json.loads(Path(session.end_profiling()).read_text())
    kernels = Counter(event["args"]["op_name"] for event in events if event["cat"] == "Node")
    converted = sum(kernels[name] for name in _INT8_KERNELS)
    return layers.report_kernels(context, "ONNX Runtime", converted, count_layers(source))


def convert_dynamic(model: nn.Module, context: Context, **options: Any) -> Runner:
    """Only matmuls: its integer convolutions are slower than the float ones."""
    return runtime.convert(model, context, _dynamic_file, **options)


def _quantize(source: Path, target: Path) -> None:
    quantization.quantize_dynamic(
        source,
        target,
        op_types_to_quantize=["MatMul"],
        per_channel=True,
        reduce_range=sums_can_overflow(),
        weight_type=quantization.QuantType.QInt8,
        use_external_data_format=is_too_large_for_one_file(source),
        extra_options={"DefaultTensorType": onnx.TensorProto.FLOAT},
    )


def _dynamic_file(source: Path, _: Graph, context: Context) -> Path:
    path = context.artifact("int8.onnx", lambda target: _quantize(source, target))
    operators = Counter(node.op_type for node in onnx.load(path, load_external_data=False).graph.node)
    converted = operators["MatMulInteger"]
    if not converted:
        raise ConversionError("ONNX Runtime quantised nothing: the model has no matmul with constant weights")
    context.report.layers_converted = converted
    context.report.layers_unconverted = operators["Conv"] + operators["ConvTranspose"] + operators["Gemm"]
    context.verify(lambda _: f"{units.counted(converted, 'matmul')} in int8")
    return path
