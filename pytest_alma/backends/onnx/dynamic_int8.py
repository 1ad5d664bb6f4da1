"""ONNX Runtime's dynamic quantisation. Only matmuls: its integer convolutions are slower than the float ones."""

from __future__ import annotations

from collections import Counter
from pathlib import Path
from typing import Any

import onnx
from onnxruntime import quantization
from torch import nn

from ...errors import ConversionError
from ...results import units
from ...worker.context import Context
from ..shared.graphs import Graph, Runner
from ..shared.overflow import sums_can_overflow
from . import exporting, int8_files
from .running import run_whole


def convert(model: nn.Module, context: Context, *, dynamo: bool, **options: Any) -> Runner:
    """`options` go to `torch.onnx.export`."""

    def file_of(graph: Graph) -> Path:
        source = exporting.file_of(graph, context, dynamo=dynamo, options=options)
        path = context.artifact("int8.onnx", lambda target: _quantize(source, target))
        _record_layers(path, context)
        context.report.choices["sums_can_overflow"] = sums_can_overflow()
        return path

    return run_whole(model, context, file_of)


def _quantize(source: Path, target: Path) -> None:
    quantization.quantize_dynamic(
        source,
        target,
        op_types_to_quantize=["MatMul"],
        per_channel=True,
        reduce_range=sums_can_overflow(),
        weight_type=quantization.QuantType.QInt8,
        use_external_data_format=int8_files.is_too_large_for_one_file(source),
        extra_options={"DefaultTensorType": onnx.TensorProto.FLOAT},
    )


def _record_layers(path: Path, context: Context) -> None:
    operators = Counter(node.op_type for node in onnx.load(path, load_external_data=False).graph.node)
    converted = operators["MatMulInteger"]
    if not converted:
        raise ConversionError("ONNX Runtime quantised nothing: the model has no matmul with constant weights")
    context.report.layers_converted = converted
    context.report.layers_unconverted = operators["Conv"] + operators["ConvTranspose"] + operators["Gemm"]
    context.verify(lambda _: f"{units.counted(converted, 'matmul')} in int8")
