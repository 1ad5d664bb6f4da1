"""torch.export."""

import inspect
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch import nn
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from ...checking.capture import frozen, lines
from ...checking.capture.guards import Guards, only_excludes_one
from ...errors import ConversionError
from ...saved.forms import Names
from ...worker.context import Context
from ...worker.models import without_fused_attention


def export(model: nn.Module, context: Context) -> nn.Module:
    module = module_of(program_of(model, context))
    operators = sum(node.op == "call_function" for node in module.graph.nodes)
    context.verify(lambda _: f"an exported graph of {operators} operators")
    return module


def program_of(model: nn.Module, context: Context) -> torch.export.ExportedProgram:
    """The model as a program with flat tensors in and out."""
    flat = context.flatten(model)
    return capture(flat, context.args, context.dynamic_dimensions, context)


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
        with without_fused_attention(), _on_symbolic_sizes(guards) if shapes else nullcontext():
            program = torch.export.export(module, args, kwargs, dynamic_shapes=shapes, strict=False)
    except GuardOnDataDependentSymNode as error:
        if context is None or (line := lines.raising(error)) is None:
            raise
        raise ConversionError(
            f"{line}: in `{line.code}`, the model decides on a tensor's values, which torch.export cannot capture."
            " Use torch.where or torch.cond there, or a COMPILE_ conversion"
        ) from error
    # The program would refuse a size of 1 that it gets right. A saved file's domain says whether it does.
    kept = (code for code in program._guards_code if not only_excludes_one(code))
    # torch 2.9 looks for the members of `*tensors` under the names that the program gives them.
    program._guards_code = [re.sub(r"L\['tensors'\]\[(\d+)\]", r"L['tensors_\1']", code) for code in kept]
    if context is not None and context.adapter.names is not None:
        if not any(node.users for node in _user_inputs(program)):
            raise frozen.unused_inputs()
        context.store.record.add_export(guards.conditions(symbolic_inputs(program, context.adapter.names)))
    return program


@contextmanager
def _on_symbolic_sizes(guards: Guards) -> Iterator[None]:
    def max_pool1d(
        x: torch.Tensor,
        kernel_size: Any,
        stride: Any = (),
        padding: Any = 0,
        dilation: Any = 1,
        ceil_mode: bool = False,
    ) -> Any:
        """torch's own fixes the length."""
        given = zip((1, 1, 0, 1), (kernel_size, stride or kernel_size, padding, dilation), strict=True)
        pairs = [[first, *([size] if isinstance(size, int) else size)] for first, size in given]
        return torch.max_pool2d(x.unsqueeze(-2), pairs[0], pairs[1], pairs[2], pairs[3], ceil_mode).squeeze(-2)

    with guards.gathered(), patch.object(torch, "max_pool1d", max_pool1d):
        yield


def _example(inputs: tuple[torch.Tensor, ...], dynamic: Sequence[Sequence[int]]) -> tuple[tuple[Any, ...], Any]:
    """The inputs to export with, and their `dynamic_shapes`."""
    inputs = tuple(map(_without_ones, inputs, dynamic)) if dynamic else inputs
    shapes: Any = torch.export.ShapesCollection()
    for tensor, axes in zip(inputs, dynamic, strict=False):
        shapes[tensor] = dict.fromkeys(axes, torch.export.Dim.AUTO)
    return inputs, shapes if any(dynamic) else None


def _with_names(flat: nn.Module, names: Names) -> nn.Module:
    class Named(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.module, self.training = flat, False

        def forward(self, **tensors: torch.Tensor) -> dict[str, torch.Tensor]:
            return dict(zip(names.outputs, self.module(*[tensors[name] for name in names.inputs]), strict=True))

    # torch.export names a graph's inputs after the parameters that it sees.
    parameters = [inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD) for name in ("self", *names.inputs)]
    vars(Named.forward)["__signature__"] = inspect.Signature(parameters)
    return Named()


def _without_ones(tensor: torch.Tensor, varying: Sequence[int]) -> torch.Tensor:
    """torch.export takes a size of 1 for a constant, and there may be no batch without one."""
    for axis in varying:
        if tensor.shape[axis] == 1:
            tensor = torch.cat([tensor, tensor], axis)
    return tensor


def module_of(program: torch.export.ExportedProgram) -> torch.fx.GraphModule:
    module = program.module()
    # The mode is baked into the graph, so these raise; but other exporters call them as a matter of course.
    for refusal in ("train", "eval"):
        vars(module).pop(refusal, None)
    return module.eval()
