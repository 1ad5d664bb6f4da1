"""torch.export."""

import inspect
from collections.abc import Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import fx, nn
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from ...checking.capture import frozen, lines
from ...checking.capture.guards import Guards
from ...checking.capture.tracing import Wrapper
from ...errors import ConversionError
from ...saved.forms import Names
from ...worker.context import Context
from . import workarounds


def export(model: nn.Module, context: Context) -> nn.Module:
    return _counted(_program_of(model, context), context, "an exported graph of")


def decompose(model: fx.GraphModule, context: Context) -> nn.Module:
    """Lower an exported graph to core ATen operators."""
    workarounds.reshape_instead_of_view(model)
    return _counted(_program_of(model, context).run_decompositions(), context, "decomposed into")


def _program_of(model: nn.Module, context: Context) -> torch.export.ExportedProgram:
    flat = context.flatten(model)
    return capture(flat, context.args, context.dynamic_dimensions, context)


def _counted(program: torch.export.ExportedProgram, context: Context, evidence: str) -> nn.Module:
    module = module_of(program)
    operators = sum(node.op == "call_function" for node in module.graph.nodes)
    context.verify(lambda _: f"{evidence} {operators} operators")
    return module


def named_program(flat: nn.Module, context: Context, names: Names) -> torch.export.ExportedProgram:
    """A program that takes its tensors as keywords and returns a dictionary, both by the model's own names."""
    inputs, shapes = _example(context.args, context.dynamic_dimensions)
    named = dict(zip(names.inputs, inputs, strict=True))
    return _exported(_with_names(flat, names), (), named, shapes, context)


def capture(
    flat: nn.Module, inputs: tuple[torch.Tensor, ...], dynamic: Sequence[Sequence[int]], context: Context | None = None
) -> torch.export.ExportedProgram:
    """`dynamic` lists the dimensions of each input that vary. Pass the `context` if this is all of its model."""
    inputs, shapes = _example(inputs, dynamic)
    return _exported(flat, inputs, {}, shapes, context)


def symbolic_inputs(program: torch.export.ExportedProgram, names: Names) -> dict[str, torch.Tensor]:
    return dict(zip(names.inputs, (node.meta["val"] for node in _user_inputs(program)), strict=True))


def decide_extremes(program: torch.export.ExportedProgram, context: Context) -> None:
    """For a runtime without `min` and `max` of sizes, which slices give: keep the example's choice, as a condition."""
    guards = Guards()
    for node in [node for node in program.graph.nodes if node.target in (torch.sym_min, torch.sym_max)]:
        sizes = {one: one.meta["val"] if isinstance(one, torch.fx.Node) else one for one in node.args}
        least, most = sorted(node.args, key=lambda one: _in_example(sizes[one]))
        with guards.gathered(partial(lines.in_traceback, node.stack_trace or "")):
            bool(sizes[least] <= sizes[most])  # this makes the guard
        chosen = least if node.target is torch.sym_min else most
        for user in list(node.users):
            user.args, user.kwargs = torch.fx.node.map_arg((user.args, user.kwargs), partial(_replaced, node, chosen))
        program.graph.erase_node(node)
    program.graph_module.recompile()
    assert context.adapter.names is not None
    context.store.record.add_export(guards.conditions(symbolic_inputs(program, context.adapter.names)))


def _in_example(size: Any) -> int:
    """-1 for a size that depends on values, for which no guard can be made."""
    return int((size.node.hint if size.node.hint is not None else -1) if isinstance(size, torch.SymInt) else size)


def _replaced(old: torch.fx.Node, new: Any, given: torch.fx.Node) -> Any:
    return new if given is old else given


def _user_inputs(program: torch.export.ExportedProgram) -> list[torch.fx.Node]:
    return [
        node for node in program.graph.find_nodes(op="placeholder") if node.name in program.graph_signature.user_inputs
    ]


def _exported(
    module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], shapes: Any, context: Context | None
) -> torch.export.ExportedProgram:
    guards = Guards()
    try:
        with workarounds.for_export(dynamic=bool(shapes)), guards.gathered() if shapes else nullcontext():
            program = torch.export.export(module, args, kwargs, dynamic_shapes=shapes, strict=False)
    except GuardOnDataDependentSymNode as error:
        if context is None or (line := lines.raising(error)) is None:
            raise
        raise ConversionError(
            f"{line}: in `{line.code}`, the model decides on a tensor's values, which torch.export cannot capture."
            " Use torch.where or torch.cond there, or a COMPILE_ conversion"
        ) from error
    workarounds.mend_guards(program)
    if context is not None and context.adapter.names is not None:
        if not any(node.users for node in _user_inputs(program)):
            raise frozen.unused_inputs()
        context.store.record.add_export(guards.conditions(symbolic_inputs(program, context.adapter.names)))
    return program


def _example(inputs: tuple[torch.Tensor, ...], dynamic: Sequence[Sequence[int]]) -> tuple[tuple[Any, ...], Any]:
    """The inputs to export with, and their `dynamic_shapes`."""
    inputs = tuple(map(workarounds.without_ones, inputs, dynamic)) if dynamic else inputs
    shapes: Any = torch.export.ShapesCollection()
    for tensor, axes in zip(inputs, dynamic, strict=False):
        shapes[tensor] = dict.fromkeys(axes, torch.export.Dim.AUTO)
    return inputs, shapes if any(dynamic) else None


def _with_names(flat: nn.Module, names: Names) -> nn.Module:
    class Named(Wrapper):
        def forward(self, **tensors: torch.Tensor) -> dict[str, torch.Tensor]:  # type: ignore[override]
            return dict(zip(names.outputs, self.module(*[tensors[name] for name in names.inputs]), strict=True))

    # torch.export names a graph's inputs after the parameters that it sees.
    parameters = [inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD) for name in ("self", *names.inputs)]
    vars(Named.forward)["__signature__"] = inspect.Signature(parameters)
    return Named(flat)


def module_of(program: torch.export.ExportedProgram) -> fx.GraphModule:
    return workarounds.with_inert_modes(program.module()).eval()
