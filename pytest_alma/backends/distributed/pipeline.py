"""Each rank computes a run of the model's layers, on one slice of the batch after another."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import fx, nn
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe

from ...errors import Unavailable, UsageError, one_line
from ...jobs.calls import Call
from ...results import units
from ...worker import models
from ...worker.context import Context
from ...worker.ranks.shard import Spread
from ..shared import export
from . import stages
from .evidence import count_collectives

# More of them leave the stages less idle, and give each less to compute at a time.
_MICROBATCHES_PER_RANK = 2


class Pipeline(Spread):
    """A call ends when every stage has, so that its time is that of one batch from end to end."""

    def __init__(
        self,
        parts: Sequence[stages.Stage],
        whole_size: int | None,
        slicing: _Slicing,
        device: torch.device,
    ) -> None:
        rank = dist.get_rank()
        own = parts[rank]
        super().__init__(own.module, whole_size)
        self._slicing, self._device, self._gives = slicing, device, own.gives
        self._owners = {position: index for index, part in enumerate(parts) for position in part.gives}
        self._finished = torch.zeros(1, device=device)
        self._runner = _Runner(own.module, len(own.received), len(own.sent), self._finished)
        given, sent = own.received or (self._finished,), own.sent or (self._finished,)
        stage = PipelineStage(self._runner, rank, len(parts), device, input_args=given, output_args=sent)
        self._schedule = ScheduleGPipe(stage, slicing.count)
        self._tickets = (torch.zeros(slicing.count, device=device),) if rank == 0 else ()

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        self._runner.begin(self._slicing.inputs(tensors))
        self._schedule.step(*self._tickets)
        slices = zip(*self._runner.end(), strict=True)
        own = {at: self._slicing.joined(at, parts) for at, parts in zip(self._gives, slices, strict=True)}
        last = dist.get_world_size() - 1
        if last:
            dist.broadcast(self._finished, last)
        if self.is_measured:
            return tuple(own.values())
        outputs = []
        for position, (shape, dtype) in enumerate(self._slicing.outputs):
            given = own[position] if position in own else torch.empty(shape, dtype=dtype, device=self._device)
            outputs.append(given.contiguous())
            dist.broadcast(outputs[-1], self._owners[position])
        return tuple(outputs)

    def compile_part(self, compiler: Callable[[nn.Module], Any]) -> None:
        super().compile_part(compiler)
        self._runner.part = self.part


class _Runner(nn.Module):
    """A stage as the schedule sees it. Every rank has the model's inputs, so only the layers' results are sent."""

    def __init__(self, part: nn.Module, received: int, sent: int, nothing: torch.Tensor) -> None:
        super().__init__()
        self.part = part
        self._received, self._sent, self._nothing = received, sent, nothing

    def begin(self, microbatches: Sequence[Sequence[torch.Tensor]]) -> None:
        self._microbatches = microbatches
        self._outputs: list[Sequence[torch.Tensor]] = []

    def forward(self, *received: torch.Tensor) -> tuple[torch.Tensor, ...]:
        results = self.part(*received[: self._received], *self._microbatches[len(self._outputs)])
        self._outputs.append(results[self._sent :])
        return tuple(results[: self._sent]) or (self._nothing,)

    def end(self) -> list[Sequence[torch.Tensor]]:
        outputs = self._outputs
        self.begin([])
        return outputs


class _Slicing:
    """How a batch becomes `count` microbatches, and their outputs one. `outputs` has each whole's shape and type."""

    def __init__(self, flat: nn.Module, example: Call, count: int) -> None:
        self.count, self._rows = count, example.batch_size()
        self.outputs = [(tensor.shape, tensor.dtype) for tensor in example.on(flat)]
        self.first = self.inputs(example.args)[0]
        parts = Call(tuple(self.first), {}).on(flat) if count > 1 else ()
        self._axes = [self._axis(part.shape, whole) for part, (whole, _) in zip(parts, self.outputs, strict=False)]
        self.can_join = None not in self._axes

    def inputs(self, tensors: Sequence[torch.Tensor]) -> list[Sequence[torch.Tensor]]:
        cut = (t.chunk(self.count) if t.shape[:1] == (self._rows,) else [t] * self.count for t in tensors)
        return list(zip(*cut, strict=True))

    def joined(self, position: int, parts: Sequence[torch.Tensor]) -> torch.Tensor:
        return torch.cat(list(parts), self._axes[position] or 0) if self.count > 1 else parts[0]

    def _axis(self, part: torch.Size, whole: torch.Size) -> int | None:
        grown = ((*part[:axis], part[axis] * self.count, *part[axis + 1 :]) for axis in range(len(part)))
        return next((axis for axis, shape in enumerate(grown) if shape == tuple(whole)), None)


def split(model: nn.Module, context: Context, *, microbatches: int | None) -> nn.Module:
    ranks, size = dist.get_world_size(), models.weights_size(model)
    flat = context.flatten(model)
    if not context.calls[0].args:
        raise Unavailable("PIPELINE passes tensors from stage to stage, and the model takes none")
    slicing = _slicing(flat, context, _count(context.adapter.example.batch_size() or 1, ranks, microbatches))
    slices = "1 microbatch" if slicing.count == 1 else f"{slicing.count} microbatches"
    if slicing.count < ranks:
        context.note(f"with {slices}, the stages cannot all work at once")
    graph = _layers(model, slicing, ranks) or _captured(flat, slicing.first)
    pipeline = Pipeline(stages.cut(graph, slicing.first, ranks), size, slicing, context.device)
    context.guard(pipeline.measured)
    context.verify(lambda _: f"a pipeline of {units.counted(ranks, 'stage')}, with {slices} per call")
    count_collectives(context, "PIPELINE", ["send", "receive"])
    return pipeline


def _slicing(flat: nn.Module, context: Context, count: int) -> _Slicing:
    try:
        slicing = _Slicing(flat, context.adapter.example, count)
    except Exception as error:  # if the whole batch fails too, that is raised below
        context.note(f"the model fails on a slice of its inputs ({one_line(error)}), so the batch was not cut")
    else:
        if slicing.can_join:
            return slicing
        context.note("an output, such as a loss, is for the batch as a whole, so the batch was not cut")
    return _Slicing(flat, context.adapter.example, 1)


def _count(rows: int, ranks: int, wanted: int | None) -> int:
    if wanted is None:
        most = _MICROBATCHES_PER_RANK * ranks if ranks > 1 else 1
        return max(count for count in range(1, most + 1) if rows % count == 0)
    if not isinstance(wanted, int) or wanted < 1 or rows % wanted:
        raise UsageError(
            f"PIPELINE's microbatches must be a number that divides the batch size {rows}, not {wanted!r}."
        )
    return wanted


def _layers(model: nn.Module, slicing: _Slicing, ranks: int) -> fx.GraphModule | None:
    """A plain nn.Sequential is cut between its layers, which then run as they are written."""
    if type(model).forward is not nn.Sequential.forward or model._forward_hooks or model._forward_pre_hooks:
        return None
    layers = list(model)  # type: ignore[call-overload]
    if len(layers) < ranks or (len(slicing.first), len(slicing.outputs)) != (1, 1):
        return None
    graph = fx.Graph()
    value = graph.placeholder("given")
    for index in range(len(layers)):
        value = graph.call_module(f"layer_{index}", (value,))
    graph.output((value,))
    return fx.GraphModule({f"layer_{index}": layer for index, layer in enumerate(layers)}, graph)


def _captured(flat: nn.Module, inputs: Sequence[torch.Tensor]) -> fx.GraphModule:
    program = export.capture(flat, tuple(inputs), ())
    # Autocast's region is one node, which cannot be cut, until its casts are written out.
    if any("autocast" in str(node.target) for node in program.graph.nodes):
        program = program.run_decompositions({})
    return export.module_of(program)
