"""optimum-quanto."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack
from functools import cache
from typing import Any

import torch
from optimum import quanto
from torch import nn

from ...system import machine
from ...worker.context import Context
from ..shared import layers
from . import extensions


def quantize(model: nn.Module, context: Context, *, weights: str, activations: str | None = None) -> nn.Module:
    context.keep(extensions.redirected(context.store.cache("quanto")))
    found = layers.survey(model, context)
    plain = {layer.name: layer.module for layer in found if layer.is_plain(nn.Linear, nn.Conv2d)}
    chosen = list(plain.values())
    layers.require_some(len(chosen), layers.count(found), "a Linear or Conv2d layer")
    scales = _input_scales(model, context, chosen, activations) if activations else {}
    for module in chosen:
        layers.become(module, _frozen(module, weights, activations))
    context.record_edit("quanto", names=list(plain), weights=weights, activations=activations)
    if activations:
        for module, scale in scales.items():
            module.input_scale = scale
        if any(isinstance(module, nn.Conv2d) for module in chosen):
            context.note("quanto quantises only the weights of convolutions, and computes them in floating point")
        if weights != "qint8":
            context.note("int8 activations are only simulated: with these weights, quanto computes in floating point")
    context.calls[0].on(model)  # builds the extension, if these weights need it
    how = f"have quanto's {weights} weights" + (f", calibrated for {activations} activations" if activations else "")
    layers.report(context, len(chosen), layers.count(found), how)
    return model


def quantize_layers(model: nn.Module, names: Sequence[str], weights: str, activations: str | None) -> nn.Module:
    """Quantise the named layers again, so that saved weights and scales fit."""
    _redirect_for_good()
    layers.make_ordinary(model)
    for module in (layers.named(model, name) for name in names):
        layers.become(module, _frozen(module, weights, activations))
    return model


@cache
def _redirect_for_good() -> ExitStack:
    """A loaded model may first need an extension at any later time."""
    stack, folder = ExitStack(), machine.cache_folder() / "quanto"
    folder.mkdir(parents=True, exist_ok=True)
    stack.enter_context(extensions.redirected(folder))
    return stack


def _input_scales(
    model: nn.Module, context: Context, modules: list[nn.Module], activations: str
) -> dict[nn.Module, torch.Tensor]:
    """Scales that hold every batch. quanto's own calibration is a moving average, which clips the later ones."""
    scales: dict[nn.Module, torch.Tensor] = {}

    def widen(module: nn.Module, args: tuple[Any, ...], _: dict[str, Any]) -> None:
        if args and args[0].numel():
            scale = quanto.absmax_scale(args[0], quanto.qtypes[activations])
            scale = scale.clamp(min=torch.finfo(scale.dtype).tiny)
            scales[module] = torch.maximum(scale, scales.get(module, scale))

    layers.run_watching(model, context, modules, widen)
    return scales


def _frozen(module: nn.Module, weights: str, activations: str | None) -> nn.Module:
    quantized = quanto.quantize_module(module, weights=weights, activations=activations)
    quantized.freeze()
    # The next layer rounds its own input. quanto's calibration switches this off too.
    quantized.disable_output_quantization()
    return quantized.eval().requires_grad_(False)  # type: ignore[no-any-return]
