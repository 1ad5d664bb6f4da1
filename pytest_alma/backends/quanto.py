"""optimum-quanto."""

from __future__ import annotations

from optimum import quanto
from torch import nn

from ..worker.context import Context
from . import layers, quanto_build


def quantize(model: nn.Module, context: Context, *, weights: str, activations: str | None = None) -> nn.Module:
    context.keep(quanto_build.redirected(context.cache("quanto")))
    found = layers.survey(model, context)
    chosen = [layer.module for layer in found if layer.is_plain(nn.Linear, nn.Conv2d)]
    layers.require_some(len(chosen), layers.count(found), "a Linear or Conv2d layer")
    for module in chosen:
        layers.become(module, _frozen(module, weights, activations))
    if activations:
        with quanto.Calibration(streamline=False):
            layers.run_watching(model, context)
        if any(isinstance(module, nn.Conv2d) for module in chosen):
            context.note("quanto quantises only the weights of convolutions, and computes them in floating point")
        if weights != "qint8":
            context.note("int8 activations are only simulated: with these weights, quanto computes in floating point")
    else:
        context.calls[0].on(model)  # builds the extension, if these weights need it
    how = f"have quanto's {weights} weights" + (f", calibrated for {activations} activations" if activations else "")
    layers.report(context, len(chosen), layers.count(found), how)
    return model


def _frozen(module: nn.Module, weights: str, activations: str | None) -> nn.Module:
    quantized = quanto.quantize_module(module, weights=weights, activations=activations)
    quantized.freeze()
    # quanto's calibration does this too, but misses a root layer and those in a ModuleList or ModuleDict.
    quantized.disable_output_quantization()
    return quantized.eval().requires_grad_(False)
