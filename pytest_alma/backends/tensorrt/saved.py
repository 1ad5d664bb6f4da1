"""A TensorRT engine as a file, where one engine is the whole graph."""

from __future__ import annotations

import operator
from pathlib import Path
from typing import Any

import torch
from torch import fx

from ...saved.forms import Names, NoFile, Opening, SavedForm
from ..shared.graphs import Runner

_NOT_WHOLE = "part of the model runs in PyTorch, so no one TensorRT engine holds it"


def form_of(compiled: fx.GraphModule, *, hardware_compatible: bool = False) -> SavedForm:
    """`compiled` is what Torch-TensorRT made of a flat graph. A `hardware_compatible` one runs on Ampere and later."""
    graph = compiled.graph
    inputs = graph.find_nodes(op="placeholder")
    outputs: list[Any] = torch.utils._pytree.tree_leaves(graph.output_node().args)
    calls = [node for node in graph.find_nodes(op="call_module") if node.target != "_guards_fn"]
    if len(calls) != 1 or "_run_on_acc" not in str(calls[0].target):
        raise NoFile(_NOT_WHOLE)
    engine, call = compiled.get_submodule(str(calls[0].target)), calls[0]
    gives = [_position_in(call, node) for node in outputs]
    if None in gives or any(argument not in inputs for argument in call.args):
        raise NoFile(_NOT_WHOLE)
    # The C++ runtime's module has the first names, and the Python runtime's the second.
    options = {
        f"{side}_bindings": list(getattr(engine, f"{side}_binding_names", None) or getattr(engine, f"{side}_names"))
        for side in ("input", "output")
    }

    def write(path: Path, _: Names) -> None:
        stored: Any = engine.serialized_engine
        path.write_bytes(stored)

    takes = [inputs.index(argument) for argument in call.args]
    return SavedForm(
        "tensorrt",
        write,
        {**options, "hardware_compatible": hardware_compatible},
        takes=takes,
        gives=[place or 0 for place in gives],
    )


def open_file(path: Path, opening: Opening) -> Runner:
    from torch_tensorrt import runtime

    module = runtime.TorchTensorRTModule(
        path.read_bytes(), opening.options["input_bindings"], opening.options["output_bindings"]
    )
    return lambda *tensors: as_sequence(module(*tensors))


def as_sequence(outputs: Any) -> Any:
    return (outputs,) if isinstance(outputs, torch.Tensor) else outputs


def _position_in(call: fx.Node, node: Any) -> int | None:
    if node is call:
        return 0
    is_part = isinstance(node, fx.Node) and node.target is operator.getitem and node.args[0] is call
    return node.args[1] if is_part else None  # type: ignore[no-any-return]
