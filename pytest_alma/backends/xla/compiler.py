"""torch-xla's `openxla` backend, with weights and inputs on the XLA device."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any
from unittest.mock import patch

import torch_xla
import torch_xla.core.xla_model as xla_model
from torch import nn
from torch_xla.debug import metrics

from ...errors import ConversionError
from ...jobs import trees
from ...results import units
from ...worker import models
from ...worker.context import Context
from ..shared import captured, dynamo, graph_edits


def compile_model(model: nn.Module, context: Context) -> Any:
    context.require_single_caller("torch-xla has one queue for all threads, so no caller can wait for its own call")
    # XLA sizes its thread pool once, when the device is first used.
    context.keep(patch.dict(os.environ, PJRT_NPROC=str(context.threads)))
    device = torch_xla.device()
    context.note(f"ran on XLA's {torch_xla.runtime.device_type()} device")
    context.report.model_size = models.weights_size(model)
    # With tensors on the CPU, the backend runs PyTorch.
    model = graph_edits.moved(model, device)
    context.adapter.map_inputs(lambda tensor: tensor.to(device))
    torch_xla.sync()
    context.synchronize = xla_model.wait_device_ops  # sync(wait=True) returns before the work is done
    context.verify(_verify)
    return captured.unfused(dynamo.compile_with(model, context, dynamo.Compiler("openxla")))


def _verify(call_model: Callable[[], Any]) -> str:
    xla_model.wait_device_ops()
    metrics.clear_all()
    outputs = call_model()
    xla_model.wait_device_ops()
    if operators := metrics.executed_fallback_ops():
        raise ConversionError(f"XLA left {', '.join(sorted(operators)[:3])} to PyTorch on the CPU")
    executions = (metrics.metric_data("ExecuteTime") or (0,))[0]
    if not executions:
        raise ConversionError("XLA ran no graph: torch.compile left the model to PyTorch")
    if _still_lazy(outputs):
        raise ConversionError(
            "XLA would compute an output only when it is read, outside the timed call."
            " TORCH_LOGS=graph_breaks shows what torch.compile left out"
        )
    return f"XLA ran {units.counted(executions, 'executable')} per call, with no fallback operator"


def _still_lazy(outputs: Any) -> bool:
    """Views are replayed lazily after a compiled graph, and cost nothing."""
    computed = [tensor for tensor in trees.tensors(outputs) if tensor.device.type == "xla" and not tensor._is_view()]
    return any(torch_xla._XLAC._check_tensor_need_materialization(computed))
