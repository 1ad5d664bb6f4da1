"""An ONNX file to keep: the one that ran, with the model's own names on its inputs and outputs."""

from __future__ import annotations

import shutil
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import onnx

from ...saved.forms import Names, Opening, SavedForm
from ...worker.context import Context
from ..shared import processor
from ..shared.graphs import Runner
from . import sessions


def form_of(source: Path, context: Context, disabled: Sequence[str], *, in_float32: bool) -> SavedForm:
    options = {"threads": context.threads, "disabled_optimizers": list(disabled), "tf32": context.settings.tf32}
    if context.inputs.is_part:
        options["is_part"] = True
    return SavedForm("onnx", partial(write, source), options, in_float32=in_float32)


def write(source: Path, path: Path, names: Names) -> list[str]:
    model = onnx.load(source, load_external_data=False)
    graph, weights = model.graph, {weight.name for weight in model.graph.initializer}
    wanted = {
        port.name: names.inputs[sessions.position_of(port.name)] for port in graph.input if port.name not in weights
    }
    ignored = [name for name in names.inputs if name not in wanted.values()]
    # A value that is an input too, or is returned twice, needs a second name.
    aliases = []
    for port, name in zip(graph.output, names.outputs, strict=False):
        if port.name in wanted or port.name in weights:
            aliases.append((port, name))
        else:
            wanted[port.name] = name
    inner = {name: f"{name}.inner" for name in (*names.inputs, *names.outputs)}
    _name_dimensions(graph, wanted)
    _rename(graph, inner | wanted)
    for port, name in aliases:
        graph.node.append(onnx.helper.make_node("Identity", [port.name], [name]))
        port.name = name
    path.write_bytes(model.SerializeToString())
    for other in source.parent.iterdir():
        if other != source:
            shutil.copyfile(other, path.with_name(other.name))
    return ignored


def open_file(path: Path, opening: Opening) -> Runner:
    assert opening.names is not None
    options, device = opening.options, opening.device
    disabled, flags = (
        options["disabled_optimizers"],
        {name: options.get(name, False) for name in ("exact_sums", "is_part")},
    )
    session = sessions.session_on(device, path, opening.thread_count, options["tf32"], disabled, **flags)
    return sessions.runner(session, device, opening.names.inputs)


def _name_dimensions(graph: Any, names: Mapping[str, str]) -> None:
    """The tracing exporter's, such as `input_0_1`, become `input_ids_1`."""
    for value in (*graph.input, *graph.output, *graph.value_info):
        for dimension in value.type.tensor_type.shape.dim:
            owner, _, axis = dimension.dim_param.rpartition("_")
            if owner in names:
                dimension.dim_param = f"{names[owner]}_{axis}"


def _rename(outermost: Any, names: Mapping[str, str]) -> None:
    for graph in _graphs_in(outermost):
        for value in (*graph.input, *graph.output, *graph.value_info, *graph.initializer):
            value.name = names.get(value.name, value.name)
        for node in graph.node:
            node.input[:] = [names.get(name, name) for name in node.input]
            node.output[:] = [names.get(name, name) for name in node.output]


def _graphs_in(graph: Any) -> Iterator[Any]:
    yield graph
    for attribute in (attribute for node in graph.node for attribute in node.attribute):
        for inner in (attribute.g,) if attribute.HasField("g") else attribute.graphs:
            yield from _graphs_in(inner)


def safe_options() -> dict[str, Any]:
    """Where 8-bit sums overflow, this makes the weights unsigned. With VNNI it would leave the timed kernels."""
    return {"exact_sums": processor.sums_can_overflow()}
