"""TorchScript, by tracing and from source. A traced model's file has its inputs' names, and returns a dictionary."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ...checking.capture.tracing import SelfChecking
from ...errors import ConversionError, Unavailable
from ...saved.forms import Names, Opening, SavedForm, copy_of
from ...worker import models
from ...worker.context import Context


def trace(model: nn.Module, context: Context) -> Any:
    is_fixed = not any(context.dynamic_dimensions)
    flat = SelfChecking(context.flatten(model), context.store.record, has_fixed_sizes=is_fixed)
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
        context.saved_form = _form_to_optimize(model, context)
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


def form_of(model: Any, context: Context) -> SavedForm:
    names = context.adapter.names
    return SavedForm("torchscript", lambda path, _: _write(model, names, path), {"optimize": False}, flat=bool(names))


def _form_to_optimize(model: Any, context: Context) -> SavedForm:
    """torch cannot load what `optimize_for_inference` gives, so the file holds the model that it was given.

    It is written at once: to keep that model until later would add to the measured memory.
    """
    path = context.artifact("script.pt", partial(_write, model, context.adapter.names))
    return SavedForm("torchscript", copy_of(path), {"optimize": True}, flat=context.adapter.names is not None)


def open_file(path: Path, opening: Opening) -> Callable[..., Any]:
    model = torch.jit.load(str(path), map_location=opening.device).eval()
    if opening.options["optimize"]:
        model = torch.jit.optimize_for_inference(model)

    def call(*args: Any, **kwargs: Any) -> Any:
        with torch.no_grad():
            outputs = model(*args, **kwargs)
        return outputs if opening.names is None else list(outputs.values())

    return call


def _write(model: Any, names: Names | None, path: Path) -> None:
    torch.jit.save(_named(model, names) if names else model, str(path))


class _Holder(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model


def _named(model: nn.Module, names: Names) -> Any:
    inputs = ", ".join(names.inputs)
    outputs = ", ".join(f'"{name}": flat__[{position}]' for position, name in enumerate(names.outputs))
    holder: Any = torch.jit.script(_Holder(model).eval())
    holder.define(f"def forward(self, {inputs}):\n    flat__ = self.model({inputs})\n    return {{{outputs}}}\n")
    return holder
