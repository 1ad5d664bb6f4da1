"""Weights and inputs in another floating type or memory format."""

from contextlib import nullcontext
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from ...errors import ConversionError, Unavailable
from ...jobs import trees
from ...jobs.calls import Call
from ...scenarios.generation.generating import Generating
from ...scenarios.training.objective import TrainingBrief
from ...scenarios.training.weights import left_unchanged
from ...worker.context import Context

_FORMATS = {4: torch.channels_last, 5: torch.channels_last_3d}


def cast(model: nn.Module, context: Context, *, dtype: str) -> nn.Module:
    target = getattr(torch, dtype)

    def cast_leaf(leaf: Any) -> Any:
        if isinstance(leaf, torch.Tensor | torch.dtype) and _is_floating(leaf):
            # A KV cache keeps its type beside its tensors.
            return leaf.to(target) if isinstance(leaf, torch.Tensor) else target
        return leaf

    model = cast_weights(model, dtype)
    context.record_edit("cast", dtype=dtype)
    context.adapter.map_calls(lambda call: Call(*trees.map_leaves(cast_leaf, (call.args, call.kwargs))))
    count = sum(t.dtype is target for t in (*model.parameters(), *model.buffers(), *context.calls[0].tensors()))
    if not count:
        raise ConversionError(f"the model has no floating weights or inputs to cast to {dtype}")
    context.verify(lambda _: f"{count} weights and inputs are {dtype}")
    return model


def cast_weights(model: nn.Module, dtype: str) -> nn.Module:
    return model.to(getattr(torch, dtype))  # type: ignore[no-any-return]


class Autocast(nn.Module):
    def __init__(self, model: nn.Module, device_type: str, dtype: torch.dtype) -> None:
        super().__init__()
        self.model = model
        self.device_type = device_type
        self.dtype = dtype
        self.training = False

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        # The cache lasts for one call only, and tracers would take its entries for constants.
        with torch.autocast(self.device_type, self.dtype, cache_enabled=False):
            return self.model(*args, **kwargs)


class _ResultCounter(TorchFunctionMode):
    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self.dtype = dtype
        self.count = 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        self.count += isinstance(result, torch.Tensor) and result.dtype is self.dtype
        return result


def autocast(model: nn.Module, context: Context, *, dtype: str) -> nn.Module:
    wrapped = under_autocast(model, context.device.type, dtype)
    if generating := context.brief(Generating):
        generating.wrap_encoder(torch.autocast(context.device.type, wrapped.dtype, cache_enabled=False))
    context.record_edit("autocast", device=context.device.type, dtype=dtype)
    with (
        left_unchanged(model) if context.brief(TrainingBrief) else nullcontext(),
        _ResultCounter(wrapped.dtype) as results,
    ):
        context.calls[0].on(wrapped)
    if not results.count:
        raise ConversionError(f"autocast ran no operator of this model in {dtype}")
    context.verify(lambda _: f"{results.count} operators per call give {dtype}")
    return wrapped


def under_autocast(model: nn.Module, device: str, dtype: str) -> Autocast:
    return Autocast(model, device, getattr(torch, dtype))


def _is_floating(leaf: torch.Tensor | torch.dtype) -> bool:
    return (leaf.dtype if isinstance(leaf, torch.Tensor) else leaf).is_floating_point


def channels_last(model: nn.Module, context: Context) -> nn.Module:
    weights = [weight for weight in model.parameters() if weight.dim() in _FORMATS]
    if not weights:
        raise Unavailable("the model has no 2D or 3D convolution, so channels-last would change nothing")
    reorder_weights(model)
    context.record_edit("channels_last")
    ranks = {weight.dim() for weight in weights}
    context.adapter.map_inputs(lambda tensor: _reordered(tensor) if tensor.dim() in ranks else tensor)
    context.verify(lambda _: f"{len(weights)} weights are channels-last")
    return model


def reorder_weights(model: nn.Module) -> nn.Module:
    for weight in model.parameters():
        if weight.dim() in _FORMATS:
            weight.data = _reordered(weight.data)
    return model


def _reordered(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to(memory_format=_FORMATS[tensor.dim()])
