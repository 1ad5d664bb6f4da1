"""quanto's 2-bit rounding in plain torch, which its own layers are checked against."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch import nn

from ...worker.context import Context
from ..shared import layers

_LEVELS = 4
_GROUP_SIZES = (128, 96, 64, 32)
_FLOAT8 = {"qfloat8_e4m3fnuz": torch.float8_e4m3fnuz, "qfloat8_e5m2": torch.float8_e5m2}


def round_layers(model: nn.Module, context: Context, *, weights: str, activations: str | None = None) -> nn.Module:
    chosen = [layer.module for layer in layers.survey(model, context) if layer.is_plain(nn.Linear, nn.Conv2d)]
    if activations:
        dtype = torch.int8 if activations == "qint8" else _FLOAT8.get(activations, torch.float8_e4m3fn)
        for module, largest in _largest_inputs(model, context, chosen).items():
            module.register_forward_pre_hook(partial(_round_input, largest, dtype))
    for module in chosen:
        # A new parameter, since an embedding may share the old one.
        module.weight = nn.Parameter(_rounded(module.weight), requires_grad=False)
    return model


def _rounded(weight: torch.Tensor) -> torch.Tensor:
    """Each group of a row's weights gets evenly spaced levels, from its least to its greatest."""
    row = weight[0].numel()
    size = next((size for size in _GROUP_SIZES if row > _GROUP_SIZES[0] and row % size == 0), row)
    groups = weight.reshape(-1, size)
    least, greatest = groups.aminmax(dim=1, keepdim=True)
    step = (greatest - least) / (_LEVELS - 1)
    levels = ((groups - least) / step).nan_to_num().round().clamp(0, _LEVELS - 1)
    return (levels * step + least).reshape(weight.shape)


def _largest_inputs(model: nn.Module, context: Context, modules: list[nn.Module]) -> dict[nn.Module, float]:
    found: dict[nn.Module, float] = {}

    def widen(module: nn.Module, args: tuple[Any, ...], _: dict[str, Any]) -> None:
        if args and args[0].numel():
            found[module] = max(found.get(module, 1e-30), float(args[0].abs().max()))

    layers.run_watching(model, context, [module for module in modules if isinstance(module, nn.Linear)], widen)
    return found


def _round_input(largest: float, dtype: torch.dtype, _: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
    limits = torch.finfo(dtype) if dtype.is_floating_point else torch.iinfo(dtype)
    scale = largest / limits.max
    scaled = (args[0].float() / scale).clamp(limits.min, limits.max)
    rounded = scaled.to(dtype).float() if dtype.is_floating_point else scaled.round()
    return (rounded * scale).to(args[0].dtype), *args[1:]
