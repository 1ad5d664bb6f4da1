"""From a graph to an ONNX file."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import fx

from ...errors import AlmaError, ConversionError, ExportFailed, one_line, ran_out_of_memory
from ...system import machine
from ...worker.context import Context
from ..shared import build_cache, workarounds
from ..shared.graphs import Graph


def file_of(graph: Graph, context: Context, *, dynamo: bool, options: Mapping[str, Any]) -> Path:
    """Inputs are named `input_<position>`. Weights over 2 GB lie in files beside it."""
    if any(tensor.is_complex() for tensor in graph.example):
        raise ConversionError("ONNX Runtime takes no complex inputs. Pass torch.view_as_real of them")
    if not dynamo and isinstance(graph.module, fx.GraphModule) and any(graph.dynamic):
        context.note("used the torch.export exporter, as tracing would fix an exported graph's shapes")
        dynamo = True
    options = {**options, "input_names": [f"input_{position}" for position in range(len(graph.example))]}
    try:
        if dynamo:
            return context.artifact(f"{graph.name}-exported.onnx", partial(_translate, graph, context, options=options))
        return context.artifact(f"{graph.name}.onnx", partial(_trace, graph, options=options))
    except (AlmaError, OSError):
        raise
    except Exception as error:
        raise ExportFailed(_explanation(error)) from error


def _explanation(error: Exception) -> str:
    # The outer message of these is advice on filing a bug report.
    cause = one_line(_root_cause(error) if isinstance(error, torch.onnx.OnnxExporterError) else error)
    advice = ". Use a smaller batch" if ran_out_of_memory(error) else ""
    return f"the ONNX exporter failed: {cause.removesuffix('.')}{advice}"


def _trace(graph: Graph, path: Path, options: Mapping[str, Any]) -> None:
    axes = {
        name: {axis: f"{name}_{axis}" for axis in varying}
        for name, varying in zip(options["input_names"], graph.dynamic, strict=False)
        if varying
    }
    module: Any = graph.to_trace()
    with workarounds.for_onnx_tracing(dynamic=bool(axes)):
        # The exporter's own tracer cannot enter a scripted module, and TorchScript's can.
        if any(isinstance(part, torch.jit.ScriptModule) for part in module.modules()):
            module = torch.jit.trace(module, graph.inputs(), check_trace=False)
        torch.onnx.export(module, graph.inputs(), str(path), dynamo=False, **{"dynamic_axes": axes, **options})


def _translate(graph: Graph, context: Context, path: Path, options: Mapping[str, Any]) -> None:
    program = graph.program()
    key = build_cache.key_of(program, path.name, options, machine.versions(("onnx", "onnx-ir", "onnxscript")))

    def build() -> None:
        exported: Any = torch.onnx.export(program, (), dynamo=True, **options)
        # Where it cannot convert to the requested opset, the exporter only logs that.
        wanted, given = options.get("opset_version"), exported.model.opset_imports[""]
        if wanted not in (None, given):
            raise ConversionError(
                f"the ONNX exporter gave opset {given}, as it cannot convert this model to opset_version={wanted}."
                f" Ask for {given}, or vary ONNX_CPU, whose exporter writes older opsets"
            )
        # These hold the paths of the user's sources, which would be shipped and would change the file's size.
        for node in exported.model.graph.all_nodes():
            node.metadata_props.pop("pkg.torch.onnx.stack_trace", None)
        layout = {name: options[name] for name in ("external_data", "keep_initializers_as_inputs") if name in options}
        exported.save(path, **{"external_data": True, **layout})

    build_cache.reuse_or_build(context, key, path, build)


def _root_cause(error: BaseException) -> BaseException:
    return _root_cause(error.__cause__) if error.__cause__ else error
