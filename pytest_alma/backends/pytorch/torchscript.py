"""TorchScript, by tracing and from source."""

from typing import Any

import torch
from torch import nn

from ...checking.capture.tracing import SelfChecking
from ...errors import ConversionError, Unavailable
from ...worker import models
from ...worker.context import Context
from . import saved_scripts


def trace(model: nn.Module, context: Context) -> Any:
    flat = SelfChecking(
        context.flatten(model), context.store.record, has_fixed_sizes=not any(context.dynamic_dimensions)
    )
    # The output check does the tracer's own check better, on other inputs.
    return _verified(torch.jit.trace(flat, context.args, check_trace=False), context)


def script(model: nn.Module, context: Context) -> Any:
    return _verified(torch.jit.script(models.unwrapped(model)), context)


def optimize(model: Any, context: Context) -> Any:
    if not isinstance(model, torch.jit.ScriptModule):
        raise Unavailable("optimize_for_inference takes a scripted module, not a function")
    # Freezing turns the weights into constants, which no longer show as weights.
    context.report.model_size = models.weights_size(model)
    if context.inputs.saves:
        context.saved_form = saved_scripts.form_to_optimize(model, context)
    frozen = torch.jit.optimize_for_inference(model.eval())
    context.verify(lambda _: f"frozen into {sum(1 for _ in frozen.graph.nodes())} nodes")
    return frozen


def _verified(model: Any, context: Context) -> Any:
    if not isinstance(model, torch.jit.ScriptModule | torch.jit.ScriptFunction):
        raise ConversionError("TorchScript is switched off, so the model would run eagerly. Unset PYTORCH_JIT")
    if isinstance(model, torch.jit.ScriptModule) and not model._c._has_method("forward"):
        raise ConversionError("TorchScript compiled no forward method, so the model would run eagerly")
    graph: Any = model.inlined_graph
    nodes = len(list(graph.nodes()))
    context.verify(lambda _: f"a TorchScript graph of {nodes} nodes")
    return model
