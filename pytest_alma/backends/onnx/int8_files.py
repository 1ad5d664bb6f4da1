"""What the int8 steps need to know about an ONNX file."""

from __future__ import annotations

import json
import tempfile
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import onnx

from ...errors import ConversionError
from ...worker.context import Context
from ..shared import builds, graphs
from . import sessions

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
    return builds.size_of(source.parent) > _PROTOBUF_LIMIT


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
    """The file only asks for int8. A profiled call shows which layers got an integer kernel."""
    with tempfile.TemporaryDirectory() as scratch:
        session = sessions.open_file(path, context, disabled, profile=Path(scratch, "profile"))
        session.run(None, sessions.feed(session, graphs.as_float32(context.args)))
        events = json.loads(Path(session.end_profiling()).read_text())
    kernels = Counter(event["args"]["op_name"] for event in events if event["cat"] == "Node")
    converted = sum(kernels[name] for name in _INT8_KERNELS)
    if not converted:
        raise ConversionError("ONNX Runtime used no int8 kernel, so int8 would only be simulated")
    total = max(converted, count_layers(source))
    context.report.layers_converted, context.report.layers_unconverted = converted, total - converted
    return f"{converted} of {total} layers on int8 kernels"
