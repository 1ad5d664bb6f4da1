"""ONNX Runtime's static quantisation, calibrated on the workload."""

from __future__ import annotations

import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import onnx
import torch
from onnxruntime import quantization
from torch import nn

from ...worker.context import Context
from ..shared import graphs, layers
from ..shared.graphs import Graph, Runner
from ..shared.processor import sums_can_overflow
from . import int8, runtime, sessions

_PRODUCTS = ("MatMul", "Gemm")
# Between two convolutions these keep the activations in int8. Elsewhere, as on an attention mask, they would do harm.
_BETWEEN_CONVOLUTIONS = ("Relu", "Clip", "Add", "MaxPool", "Concat")
# This optimiser would turn an int8 matmul and its bias into one float operator.
_DISABLED = ("MatMulAddFusion",)


def convert(model: nn.Module, context: Context, **options: Any) -> Runner:
    return runtime.convert(model, context, _quantized, _DISABLED, **options)


def _quantized(source: Path, _: Graph, context: Context) -> Path:
    path = context.artifact("static-int8.onnx", lambda target: _write_most_exact(source, target, context))
    context.verify(lambda _: int8.evidence(source, path, context, _DISABLED))
    return path


class _Calibration(quantization.CalibrationDataReader):  # type: ignore[misc]
    def __init__(self, feeds: Sequence[dict[str, Any]]) -> None:
        self._feeds = iter(feeds)

    def get_next(self) -> dict[str, Any] | None:
        return next(self._feeds, None)


def _write_most_exact(source: Path, target: Path, context: Context) -> None:
    """Where 8-bit weights can overflow a sum, they seldom do after a ReLU, and have half the error of 7-bit ones."""
    graph = onnx.load(source, load_external_data=False).graph
    nodes = _nodes_to_quantize(graph)
    layers.require_some(len(nodes), int8.count_layers(source))
    session = sessions.open_file(source, context)
    feeds = [sessions.feed(session, graphs.as_float32(call.args)) for call in context.calibration]
    expected = [session.run(None, feed) for feed in feeds]
    del session
    with tempfile.TemporaryDirectory() as scratch:
        drafts = []
        for seven_bits in {False, sums_can_overflow()}:
            draft = Path(tempfile.mkdtemp(dir=scratch), target.name)
            quantization.quantize_static(
                source,
                draft,
                _Calibration(feeds),
                op_types_to_quantize=sorted({node.op_type for node in nodes}),
                nodes_to_quantize=[node.name for node in nodes],
                per_channel=True,
                reduce_range=seven_bits,
                activation_type=quantization.QuantType.QUInt8,
                use_external_data_format=int8.is_too_large_for_one_file(source),
                extra_options={
                    "OpTypesToExcludeOutputQuantization": list(_PRODUCTS),
                    "TensorQuantOverrides": _seven_bits_for_signed_inputs(graph, nodes),
                },
            )
            if context.store.record.read().decisions:
                _unround_for_float_readers(draft, nodes)
            drafts.append(draft)
        best = min(
            drafts, key=lambda draft: _squared_error(sessions.open_file(draft, context, _DISABLED), feeds, expected)
        )
        shutil.copytree(best.parent, target.parent, dirs_exist_ok=True)


def _unround_for_float_readers(path: Path, quantized: Sequence[Any]) -> None:
    """Every reader of a layer's input gets it clipped to the calibrated range, where a check would never fail."""
    model, names = onnx.load(path, load_external_data=False), {node.name for node in quantized}
    makers = {name: node for node in model.graph.node for name in node.output}

    def exact(name: str) -> str:
        if (rounded := makers.get(name)) is None or rounded.op_type != "DequantizeLinear":
            return name
        if (rounding := makers.get(rounded.input[0])) is None:
            return name
        maker = makers.get(rounding.input[0])
        is_int8 = maker is not None and maker.name in names and maker.op_type not in _PRODUCTS
        return name if is_int8 else str(rounding.input[0])

    for node in model.graph.node:
        if node.name not in names and node.op_type != "QuantizeLinear":
            node.input[:] = list(map(exact, node.input))
    onnx.save(model, path)


def _seven_bits_for_signed_inputs(graph: Any, nodes: Sequence[Any]) -> dict[str, Any]:
    """A signed input's zero lies in the middle of its range, so all of its products are large."""
    unsigned = {name for node in graph.node if node.op_type in ("Relu", "Clip", "MaxPool") for name in node.output}
    exposed = [node for node in nodes if node.op_type == "Conv" and node.input[0] not in unsigned]
    return {node.input[1]: [{"axis": 0, "reduce_range": True}] for node in exposed if sums_can_overflow()}


def _squared_error(session: Any, feeds: Sequence[dict[str, Any]], expected: Sequence[Any]) -> float:
    return sum(
        float((torch.from_numpy(actual).double() - torch.from_numpy(wanted).double()).nan_to_num().square().sum())
        for feed, outputs in zip(feeds, expected, strict=True)
        for actual, wanted in zip(session.run(None, feed), outputs, strict=True)
    )


def _nodes_to_quantize(graph: Any) -> list[Any]:
    weights, stored = {weight.name for weight in graph.initializer}, int8.stored(graph)
    chosen = []
    in_int8: set[str] = set()
    for node in graph.node:
        if node.op_type in _BETWEEN_CONVOLUTIONS:
            varying = set(node.input) - stored - {""}
            wanted = bool(varying) and varying <= in_int8
        else:
            wanted = node.op_type in ("Conv", *_PRODUCTS) and node.input[1] in weights
        if wanted:
            chosen.append(node)
            in_int8.update(() if node.op_type in _PRODUCTS else node.output)
    return chosen
