"""TorchScript, by tracing and from source."""

from typing import Any

import torch
from torch import nn

from ..errors import ConversionError
from ..worker import models
from ..worker.context import Context


def trace(model: nn.Module, context: Context) -> Any:
    flat = context.flatten(model)
    # The output check does the tracer's own check better, on other inputs.
    return _verified(torch.jit.trace(flat, context.example.args, check_trace=False), context)


def script(model: nn.Module, context: Context) -> Any:
    return _verified(torch.jit.script(models.unwrapped(model)), context)


def _verified(model: Any, context: Context) -> Any:
    if not isinstance(model, torch.jit.ScriptModule | torch.jit.ScriptFunction):
        raise ConversionError("TorchScript is switched off, so the model would run eagerly. Unset PYTORCH_JIT")
    if not hasattr(model, "inlined_graph") and not hasattr(model, "graph"):
        raise ConversionError("TorchScript compiled no forward method, so the model would run eagerly")
    nodes = sum(1 for _ in model.inlined_graph.nodes())
    context.verify(lambda _: f"a TorchScript graph of {nodes} nodes")
    return model
