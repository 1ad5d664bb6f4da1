"""From a model to a .pte file in which XNNPACK has every operator that it can take."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
import torch
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.exir import ExecutorchBackendConfig, schema, to_edge_transform_and_lower
from executorch.exir.passes.init_mutable_pass import InitializedMutableBufferPass
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from ...errors import ConversionError
from ...results import units
from ...saved.forms import SavedForm, copy_of
from ...system import machine
from ...worker.context import Context
from ..shared import build_cache, evidence, graphs
from ..shared.graphs import Graph, Runner
from .runtime import Method

_HEAVY_OPERATORS = ("addmm", "bmm", "convolution", "linear", "mm")


class Plan(msgspec.Struct):
    """What one call of the file does. `gives` leaves out the changed inputs, which come before the model's outputs."""

    partitions: int
    operators: dict[str, int]
    gives: list[int]


def convert(model: nn.Module, context: Context) -> Runner:
    context.require_single_caller("ExecuTorch's Python binding holds the interpreter's lock during a call")
    graph = graphs.whole(model, context)
    path = context.artifact("model.pte", lambda target: _save(graph, context, target))
    plan = msgspec.json.decode(path.with_suffix(".json").read_bytes(), type=Plan)
    context.verify(partial(_verify, plan))
    if heavy := sorted(plan.operators.keys() & _HEAVY_OPERATORS):
        context.note(f"XNNPACK left some of {', '.join(heavy)} to ExecuTorch's own kernels, which can be much slower")
    context.report.model_size = path.stat().st_size
    context.saved_form = SavedForm("executorch", copy_of(path), {"threads": context.threads}, gives=plan.gives)
    method = Method(path, context.threads)
    if remark := method.other_threads(context.threads):
        context.note(remark)
    first = plan.gives[0]
    return (lambda *tensors: method(*tensors)[first:]) if first else method


def _verify(plan: Plan, call_model: Callable[[], Any]) -> str:
    if not plan.partitions:
        left = f", and left {', '.join(sorted(plan.operators)[:3])} to ExecuTorch's own kernels"
        raise ConversionError(f"XNNPACK took no part of the model{left if plan.operators else ''}")
    evidence.require_no_torch_kernels("ExecuTorch", call_model)
    partitions = units.counted(plan.partitions, "XNNPACK partition")
    return f"ExecuTorch runs {partitions} and {units.counted(sum(plan.operators.values()), 'other operator')} per call"


def _save(graph: Graph, context: Context, path: Path) -> None:
    # XNNPACK's passes choose the layout, and expect this one.
    graph.module.to(memory_format=torch.contiguous_format)  # type: ignore[call-overload]
    # Otherwise attention gets other strides when it is decomposed, which a later `view` may not be able to take.
    with sdpa_kernel(SDPBackend.MATH):
        program = graph.program()
        key = build_cache.key_of(
            program, path.name, machine.installed_version("executorch"), Path(__file__).read_text()
        )
        build_cache.reuse_or_build(context, key, path, lambda: _lower(program, path))


def _lower(program: torch.export.ExportedProgram, path: Path) -> None:
    returned = len(program.graph_signature.user_outputs)
    edge = to_edge_transform_and_lower(program, partitioner=[XnnpackPartitioner()])
    # Otherwise a buffer that the model changes starts with whatever was in its memory.
    has_state = edge.exported_program().graph_signature.buffers_to_mutate
    lowered = edge.to_executorch(
        ExecutorchBackendConfig(passes=[InitializedMutableBufferPass([""])] if has_state else [])
    )
    with path.open("wb") as file:
        lowered.write_to_file(file)
    plan = _plan_of(lowered.executorch_program.execution_plan[0], returned)
    path.with_suffix(".json").write_bytes(msgspec.json.encode(plan))


def _plan_of(emitted: Any, returned: int) -> Plan:
    steps = [instruction.instr_args for chain in emitted.chains for instruction in chain.instructions]
    names = (emitted.operators[step.op_index].name for step in steps if isinstance(step, schema.KernelCall))
    return Plan(
        partitions=sum(isinstance(step, schema.DelegateCall) for step in steps),
        operators=dict(Counter(name.rpartition("::")[2] for name in names)),
        gives=list(range(len(emitted.outputs)))[-returned:],
    )
