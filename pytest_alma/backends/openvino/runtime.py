"""OpenVINO's CPU runtime, directly and behind torch.compile."""

from __future__ import annotations

import os
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from torch import nn

from ...errors import ConversionError, one_line
from ...saved.forms import Names, Opening, SavedForm
from ...worker.context import Context
from ..shared import build_cache, captured, graphs, processor
from ..shared.graphs import Graph, Runner
from .steps import IS_PART, USUAL_SHAPES

# The import itself reports usage. Releases that do not know the first variable honour the second.
NO_TELEMETRY = {"OPENVINO_TELEMETRY_OPTOUT": "1", "CI": "true"}
with patch.dict(os.environ, NO_TELEMETRY):
    import openvino

ATTENTION = "ScaledDotProductAttention"
_RUNTIME = "OpenVINO"
_HINTS = {None: "f32", torch.float16: "f16", torch.bfloat16: "bf16"}
_PRECISIONS = {"f16": "fp16", "bf16": "bf16"}
_PROBE_WIDTH = 64


def convert(model: nn.Module, context: Context, **properties: Any) -> Runner:
    """`properties` go to `Core.compile_model`."""
    return runner(graphs.whole(model, context), context, properties)


def compile_model(model: nn.Module, context: Context, **properties: Any) -> Any:
    return captured.compile_for(_RUNTIME, lambda graph: runner(graph, context, properties), model, context)


def file_of(graph: Graph, context: Context) -> Path:
    return context.artifact(f"{graph.name}.xml", lambda target: _save(graph, context, target))


def settings_for(model: Any, graph: Graph, context: Context, properties: Mapping[str, Any]) -> dict[str, Any]:
    """The options of `opened` for the graph's model."""
    return {
        "PERFORMANCE_HINT": "LATENCY",
        # Left alone, this follows the CPU, and a float32 model would run in bfloat16 on some.
        "INFERENCE_PRECISION_HINT": _HINTS[graph.half_type],
        # As in torch, each caller gets `threads` threads.
        "NUM_STREAMS": str(context.settings.callers),
        "INFERENCE_NUM_THREADS": context.threads * context.settings.callers,
        "ENABLE_HYPER_THREADING": True,
        "ENABLE_CPU_PINNING": False,
        **(_for_a_part(model, graph, context) if context.inputs.is_part else {}),
        **properties,
    }


def _for_a_part(model: Any, graph: Graph, context: Context) -> dict[str, Any]:
    settings: dict[str, Any] = {IS_PART: True}
    # Fused attention first copies the keys into another order, which for one token takes longer than the product.
    if {queries for queries, _ in attention_lengths(model, graph)} == {1}:
        settings["SNIPPETS_MODE"] = "DISABLE"
    if context.inputs.is_steady and graph.is_whole and any(graph.dynamic):
        settings[USUAL_SHAPES] = [list(context.calls[0].args[position].shape) for position in positions_of(model)]
    return settings


def attention_lengths(model: Any, graph: Graph) -> list[tuple[int, int]]:
    """How many queries and keys each attention has for the graph's example, as far as the shapes tell it."""
    if not any(node.get_type_name() == ATTENTION for node in model.get_ops()):
        return []
    fixed = _with_shapes(model, [graph.example[position].shape for position in positions_of(model)])
    nodes = (node for node in fixed.get_ops() if node.get_type_name() == ATTENTION)
    shapes = ((node.get_input_partial_shape(0), node.get_input_partial_shape(1)) for node in nodes)
    return [
        (q[-2].get_min_length(), k[-2].get_min_length()) for q, k in shapes if q.rank.is_static and k.rank.is_static
    ]


def _with_shapes(model: Any, shapes: Sequence[Sequence[int]]) -> Any:
    fixed = model.clone()
    fixed.reshape({index: openvino.PartialShape(list(shape)) for index, shape in enumerate(shapes)})
    return fixed


def runner(
    graph: Graph,
    context: Context,
    properties: Mapping[str, Any],
    file_of: Callable[[Graph, Context], Path] = file_of,
    inspect: Callable[[Any], None] = lambda _: None,
) -> Runner:
    """`inspect` sees the compiled model."""

    def load(wide: Graph) -> Runner:
        path = file_of(wide, context)
        model = _read(path)
        settings = settings_for(model, graph, context, properties)
        if graph.is_whole:
            context.saved_form = SavedForm("openvino", partial(_write, path), settings, in_float32=wide is not graph)
        graphs.add_size(context, build_cache.size_of(path.parent))
        compiled, run = opened(model, settings)
        context.report.restarts_threads |= IS_PART in settings and context.threads > 1
        _record_kernels(compiled, context)
        inspect(compiled)
        return run

    return graphs.in_float32(graph, load)


def open_saved(path: Path, opening: Opening) -> Runner:
    assert opening.names is not None
    settings = dict(opening.options)
    if opening.threads:
        settings["INFERENCE_NUM_THREADS"] = opening.threads
    model = _read(path)
    positions = [opening.names.inputs.index(port.get_node().get_friendly_name()) for port in model.inputs]
    return opened(model, settings, positions)[1]


def _read(path: Path) -> Any:
    with _explained():
        return openvino.Core().read_model(path)


def _write(source: Path, path: Path, names: Names) -> list[str]:
    """The model that ran, with the original's names on its ports. Returns the inputs that it lacks."""
    model = openvino.Core().read_model(source)
    used = [names.inputs[position] for position in positions_of(model)]
    for output in (output for node in model.get_ops() for output in node.outputs()):
        output.get_tensor().set_names(output.get_names() - {*names.inputs, *names.outputs})
    for port, name in zip([*model.inputs, *model.outputs], [*used, *names.outputs], strict=False):
        port.get_node().set_friendly_name(name)
        port.get_tensor().set_names({name})
    openvino.save_model(model, path, compress_to_fp16=False)
    return [name for name in names.inputs if name not in used]


def _save(graph: Graph, context: Context, path: Path) -> None:
    program = graph.decided_program()

    def build() -> None:
        with patch.dict(os.environ, NO_TELEMETRY), _explained():
            model = openvino.convert_model(program)
        _mask_by_adding(model)
        _describe_inputs(model, graph, program.graph_signature.user_inputs)
        openvino.save_model(model, path, compress_to_fp16=False)

    key = build_cache.key_of(program, path.name, openvino.__version__, _mask_by_adding.__name__)
    build_cache.reuse_or_build(context, key, path, build)


@contextmanager
def _explained() -> Iterator[None]:
    """OpenVINO's messages open with places in its source. The cause is in their summary, or follows those."""
    try:
        yield
    except Exception as error:
        lines = [line.strip() for line in str(error).splitlines() if line.strip()]
        causes = [line[3:] for line in lines if line.startswith("-- ")]
        causes = causes or [line for line in lines if not line.endswith(":")][:1]
        raise ConversionError(f"{_RUNTIME} failed: {'; '.join(causes)[:300] or one_line(error)}") from error


def _mask_by_adding(model: Any) -> None:
    """A boolean mask gives NaN for a position that sees no other, as left padding does, and that spreads to all."""
    for node in model.get_ops():
        given = node.input_values() if node.get_type_name() == ATTENTION else []
        if len(given) > 3 and given[3].get_element_type() == openvino.Type.boolean:
            added = openvino.opset13.select(given[3], np.float32(0), np.finfo(np.float32).min)
            node.input(3).replace_source_output(openvino.opset13.convert_like(added, given[0]).output(0))


def _describe_inputs(model: Any, graph: Graph, names: tuple[Any, ...]) -> None:
    """Name each input after its position, and fix the dimensions that do not vary, which picks faster kernels."""
    shapes, complete = {}, len(model.inputs) == len(names)
    for index, port in enumerate(model.inputs):
        position = index if complete else next(p for p, name in enumerate(names) if name in port.get_names())
        varying = graph.dynamic[position] if graph.dynamic else ()
        sizes = [-1 if axis in varying else size for axis, size in enumerate(graph.example[position].shape)]
        port.get_node().set_friendly_name(f"input_{position}")
        shapes[index] = openvino.PartialShape(sizes)
    model.reshape(shapes)


def _record_kernels(compiled: Any, context: Context) -> None:
    """The hint is only a wish, so read the precision from the kernels that were chosen."""
    kernels = [operation.get_rt_info() for operation in compiled.get_runtime_model().get_ops()]
    kernels = [info for info in kernels if info["layerType"].astype(str) not in ("Input", "Const", "Output")]
    used = {info["runtimePrecision"].astype(str) for info in kernels}
    # Fused layers show only the type of their input. Inside, they follow the hint as far as the CPU took it up.
    if any(info["layerType"].astype(str) == "Subgraph" for info in kernels):
        used.add(compiled.get_property("INFERENCE_PRECISION_HINT").get_type_name())
    graphs.record_precision(context, _RUNTIME, next((_PRECISIONS[n] for n in _PRECISIONS if n in used), "fp32"))
    evidence = f"compiled by {_RUNTIME} for the {compiled.get_property('EXECUTION_DEVICES')[0]}"
    context.verify(lambda _: evidence)


def positions_of(model: Any) -> list[int]:
    """Which of the graph's tensors each input takes."""
    return [int(port.get_node().get_friendly_name().removeprefix("input_")) for port in model.inputs]


def opened(model: Any, options: Mapping[str, Any], positions: Sequence[int] = ()) -> tuple[Any, Runner]:
    """The compiled model, and what calls it.

    For fixed shapes OpenVINO fuses more, and changes layouts for free. So the usual shapes get a build of their own,
    and the one for all others waits for its first call.
    """
    settings, positions = dict(options), positions or positions_of(model)
    is_part, usual = settings.pop(IS_PART, False), list(map(tuple, settings.pop(USUAL_SHAPES, ())))

    def compiled(source: Any) -> Any:
        with _explained():
            return openvino.Core().compile_model(source, "CPU", settings)

    first = compiled(_with_shapes(model, usual) if usual else model)
    run = _per_thread(first)
    general = cache(partial(lambda source: _per_thread(compiled(source)), model)) if usual else None

    def call(*tensors: torch.Tensor) -> list[torch.Tensor]:
        arrays = [tensors[position].numpy(force=True) for position in positions]
        if is_part:
            processor.rest_torchs_threads()
        return (general() if general and [array.shape for array in arrays] != usual else run)(arrays)

    return first, call


def _per_thread(compiled: Any) -> Callable[[Sequence[Any]], list[torch.Tensor]]:
    """A request serves one call at a time, and the next call overwrites its outputs."""
    local = threading.local()

    def call(arrays: Sequence[Any]) -> list[torch.Tensor]:
        if not hasattr(local, "request"):
            local.request = compiled.create_infer_request()
        request = local.request
        request.infer(dict(enumerate(arrays)), share_inputs=True, share_outputs=True)
        return [torch.from_numpy(output.data.copy()) for output in request.output_tensors]

    return call


def safe_options() -> dict[str, Any]:
    """Where 8-bit sums overflow, OpenVINO has no exact kernel, so the model rounds and then multiplies floats."""
    if not _saturates():
        return {}
    warnings.warn(
        "This int8 model was saved on a processor with VNNI, and its sums would overflow on this one. It runs in"
        " floating point, which is slower. Save it on a machine of this kind to run it in int8.",
        stacklevel=2,
    )
    return {"LP_TRANSFORMS_MODE": False, "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0}


@cache
def _saturates() -> bool:
    """Asks the kernel itself, since several instruction sets add exactly and variables can hide them."""
    ops = openvino.opset13

    def rounded(values: Any, low: int, high: int) -> Any:
        return ops.fake_quantize(values, *map(np.float32, (low, high, low, high)), high - low + 1)

    given = ops.parameter([_PROBE_WIDTH, _PROBE_WIDTH], np.float32)
    weights = ops.constant(np.full((_PROBE_WIDTH, _PROBE_WIDTH), 127, np.float32))
    product = ops.matmul(rounded(given, 0, 255), rounded(weights, -127, 127), False, True)
    settings = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": 1}
    compiled = openvino.Core().compile_model(openvino.Model([product], [given]), "CPU", settings)
    return not np.allclose(
        compiled(np.full((_PROBE_WIDTH, _PROBE_WIDTH), 255, np.float32))[0], 255 * 127 * _PROBE_WIDTH, rtol=0.01
    )
