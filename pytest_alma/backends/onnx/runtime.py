"""ONNX Runtime, directly and behind torch.compile."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from onnxruntime.capi import onnxruntime_pybind11_state as statuses
from torch import nn

from ...errors import ExportFailed
from ...worker.context import Context
from ..shared import captured, graphs
from ..shared.graphs import Graph, Runner
from . import exporter, saved, sessions

_RUNTIME = "ONNX Runtime"


def convert(
    model: nn.Module,
    context: Context,
    quantized: Callable[[Path, Graph, Context], Path] = lambda exported, *_: exported,
    disabled: Sequence[str] = (),
    /,
    *,
    dynamo: bool,
    **options: Any,
) -> Runner:
    """`quantized` makes another file of the exported one. `options` go to `torch.onnx.export`."""

    def file_of(graph: Graph) -> Path:
        return quantized(exporter.file_of(graph, context, dynamo=dynamo, options=options), graph, context)

    _name_provider(context)
    return _runner(graphs.whole(model, context), context, file_of, disabled)


def compile_model(model: nn.Module, context: Context, *, dynamo: bool | None = None, **options: Any) -> Any:
    """Unless `dynamo` names one exporter, the tracing one goes first: it is many times quicker."""

    def file_of(graph: Graph) -> Path:
        try:
            return exporter.file_of(graph, context, dynamo=bool(dynamo), options=options)
        except ExportFailed:
            if dynamo is not None:
                raise
            return exporter.file_of(graph, context, dynamo=True, options=options)

    model = graphs.off_mps(model, context, _RUNTIME)
    _name_provider(context)
    return captured.compile_for(_RUNTIME, lambda graph: _runner(graph, context, file_of), model, context)


def _name_provider(context: Context) -> None:
    context.verify(lambda _: f"a session on {_RUNTIME}'s {sessions.provider_for(context)}")


def _runner(graph: Graph, context: Context, file_of: Callable[[Graph], Path], disabled: Sequence[str] = ()) -> Runner:
    def load(chosen: Graph) -> Runner:
        path = file_of(chosen)
        if graph.is_whole:
            context.saved_form = saved.form_of(path, context, disabled, in_float32=chosen is not graph)
        return sessions.load(path, context, disabled)

    # The CPU provider has no bfloat16 kernels, and quietly casts float16 up around nearly every operator.
    if graph.half_type is None:
        if context.device.type != "cuda" and context.report.precision == "fp16":  # under autocast
            graphs.record_precision(context, _RUNTIME, "fp32")
        return load(graph)
    if context.device.type == "cuda":
        try:
            return load(graph)
        except (statuses.InvalidGraph, statuses.NotImplemented, statuses.Fail):
            if graph.half_type is not torch.bfloat16:  # only some operators have it
                raise
    graphs.record_precision(context, _RUNTIME, "fp32")
    return graphs.in_float32(graph, load)
