"""torch.export."""

from typing import Any

import torch
from torch import nn

from ..worker.context import Context
from ..worker.models import without_fused_attention


def export(model: nn.Module, context: Context) -> nn.Module:
    module = module_of(program_of(model, context))
    operators = sum(node.op == "call_function" for node in module.graph.nodes)
    context.verify(lambda _: f"an exported graph of {operators} operators")
    return module


def program_of(model: nn.Module, context: Context) -> torch.export.ExportedProgram:
    """The model as a program with flat tensors in and out."""
    flat = context.flatten(model)
    example = context.example.args
    with without_fused_attention():
        return torch.export.export(flat, example, dynamic_shapes=dynamic_shapes(example, context), strict=False)


def module_of(program: torch.export.ExportedProgram) -> torch.fx.GraphModule:
    module = program.module()
    # The mode is baked into the graph, so these raise; but other exporters call them as a matter of course.
    for refusal in ("train", "eval"):
        vars(module).pop(refusal, None)
    return module.eval()


def dynamic_shapes(example: tuple[torch.Tensor, ...], context: Context) -> Any:
    if not any(context.dynamic_dimensions):
        return None
    shapes = torch.export.ShapesCollection()
    for tensor, axes in zip(example, context.dynamic_dimensions, strict=True):
        shapes[tensor] = dict.fromkeys(axes, torch.export.Dim.AUTO)
    return shapes
