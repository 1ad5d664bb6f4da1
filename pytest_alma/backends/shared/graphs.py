"""A piece of a model with flat tensors in and out, ready to hand to another runtime."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import fx, nn

from ...checking.capture.tracing import SelfChecking, Wrapper
from ...worker.context import Context
from . import export, graph_edits
from .graph_edits import HALF_TYPES

Runner = Callable[..., Sequence[torch.Tensor]]

_FLOAT_PRECISIONS = ("fp64", "fp32", "fp16", "bf16")


@dataclass(frozen=True, eq=False)
class Graph:
    """`name` is unique within a job and shape. `dynamic` lists the dimensions of each input that vary.

    A graph with a `context` is all of that context's model, so its file can be saved.
    """

    name: str
    module: nn.Module
    example: tuple[torch.Tensor, ...]
    dynamic: Sequence[Sequence[int]] = ()
    context: Context | None = None

    @property
    def is_whole(self) -> bool:
        return self.context is not None

    @property
    def half_type(self) -> torch.dtype | None:
        tensors = (*self.module.parameters(), *self.module.buffers(), *self.example)
        return next((tensor.dtype for tensor in tensors if tensor.dtype in HALF_TYPES), None)

    def inputs(self) -> tuple[torch.Tensor, ...]:
        """Copies, since the graph may write to them, and exporters take one tensor given twice for one input."""
        return tuple(tensor.detach().clone(memory_format=torch.contiguous_format) for tensor in self.example)

    def program(self) -> torch.export.ExportedProgram:
        return export.capture(Wrapper(self.module), self.inputs(), self.dynamic, self.context)

    def decided_program(self) -> torch.export.ExportedProgram:
        """Without `min` and `max` of sizes."""
        program = self.program()
        if self.context is not None and any(self.dynamic):
            export.decide_extremes(program, self.context)
        return program

    def to_trace(self) -> nn.Module:
        """torch.compile's graphs end at any decision, so only a whole model has some to check."""
        if self.context is None:
            return Wrapper(self.module)
        return SelfChecking(self.module, self.context.store.record, has_fixed_sizes=not any(self.dynamic))


def whole(model: nn.Module, context: Context) -> Graph:
    context.report.model_size = None  # the runtime's file takes the place of the weights
    flat = context.flatten(model)
    context.adapter.make_contiguous()
    if isinstance(flat, fx.GraphModule):
        flat = graph_edits.without_assertions(flat)
    return Graph("model", flat, context.args, context.dynamic_dimensions, context)


def in_float32(graph: Graph, build: Callable[[Graph], Runner]) -> Runner:
    """Build from a float32 copy of a half-precision graph. Inputs and outputs keep their types."""
    if graph.half_type is None:
        return build(graph)
    module = export.module_of(graph.program())
    returned: Any = module.graph.output_node().args[0]
    types = [node.meta["val"].dtype for node in returned]
    wide = replace(
        graph, name=f"{graph.name}-fp32", module=graph_edits.widened(module), example=as_float32(graph.example)
    )
    run = build(wide)
    return lambda *tensors: [output.to(dtype) for output, dtype in zip(run(*as_float32(tensors)), types, strict=True)]


def record_precision(context: Context, runtime: str, used: str) -> None:
    """Say which floating type the runtime computes in. An earlier step's quantisation still counts."""
    wanted = context.report.precision
    if wanted in _FLOAT_PRECISIONS and wanted != used:
        context.report.precision = used
        context.note(f"{runtime} computes this {wanted} model in {used} here")


def add_size(context: Context, size: int) -> None:
    context.report.model_size = (context.report.model_size or 0) + size


def off_mps(model: nn.Module, context: Context, runtime: str) -> nn.Module:
    """Move the work to the CPU for a runtime that cannot use Apple's GPU."""
    if context.device.type != "mps":
        return model
    context.note(f"ran on the CPU, because {runtime} cannot use mps")
    context.device, context.report.device = torch.device("cpu"), "cpu"
    context.adapter.map_inputs(torch.Tensor.cpu)
    return graph_edits.moved(model, context.device)


def as_float32(tensors: Sequence[torch.Tensor]) -> tuple[torch.Tensor, ...]:
    return tuple(tensor.float() if tensor.dtype in HALF_TYPES else tensor for tensor in tensors)
