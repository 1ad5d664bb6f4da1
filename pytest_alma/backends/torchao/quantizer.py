"""torchao's quantised Linear layers."""

from __future__ import annotations

import json
import math
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torchao import quantization

from ...errors import ConversionError, Unavailable, UsageError
from ...worker import models
from ...worker.context import Context
from ..pytorch import casts
from ..shared import layers
from . import autoquant as choosing

_INT4_GROUP_SIZES = (128, 64, 32)
_LEAST_CUDA_CAPABILITY = {"int4_weight_only": (8, 0), "float8_dynamic": (8, 9)}
_FITTING_SIZES = {
    "int4_weight_only": " whose input size is a multiple of 32 (and on a CPU, its output size of 16)",
    "int8_dynamic": " (on CUDA, with sizes that are multiples of 8)",
    "float8_dynamic": " whose sizes are multiples of 16, and not both 128",
}


def quantize(model: nn.Module, context: Context, *, scheme: str, group_size: int = 128) -> nn.Module:
    _prepare(model, context, (scheme,), group_size)
    found = layers.survey(model, context)
    changed = [layer for layer in found if layer.is_plain(nn.Linear) and _apply(layer.module, scheme, group_size)]
    layers.require_some(len(changed), layers.count(found), f"a Linear layer{_FITTING_SIZES.get(scheme, '')}")
    context.record_edit("torchao", schemes={layer.name: scheme for layer in changed}, group_size=group_size)
    layers.report(context, len(changed), layers.count(found), f"use torchao's {scheme}")
    if scheme == "int8_dynamic" and context.device.type == "cuda":
        _note_float_fallback(changed, context)
    return model


def autoquant(model: nn.Module, context: Context, *, schemes: tuple[str, ...], group_size: int = 128) -> nn.Module:
    """Give each Linear the scheme that is fastest on its real inputs, or none."""
    _prepare(model, context, schemes, group_size)
    found = layers.survey(model, context)
    linears = {layer.name: layer for layer in found if layer.is_plain(nn.Linear)}
    layers.require_some(len(linears), layers.count(found), "a Linear layer")

    def choose(path: Path) -> None:
        with choosing.compiled_timer(context) as seconds:
            chosen = choosing.fastest(
                linears.values(), schemes, lambda linear, scheme: _apply(linear, scheme, group_size), seconds
            )
        path.write_text(json.dumps(chosen))

    # Timings vary, and every worker of one benchmark has to measure the same model.
    chosen = json.loads(context.artifact("autoquant.json", choose).read_text())
    if not chosen:
        raise ConversionError(
            f"no layer was quantised: for all {len(linears)} Linear layers, floating point is faster than"
            f" {' and '.join(schemes)} at these sizes, or they do not run"
        )
    for name, scheme in chosen.items():
        _apply(linears[name].module, scheme, group_size)
    context.record_edit("torchao", schemes=chosen, group_size=group_size)
    tally = ", ".join(f"{scheme} for {number}" for scheme, number in sorted(Counter(chosen.values()).items()))
    context.note(f"autoquant chose {tally} of {len(linears)} Linear layers")
    layers.report(context, len(chosen), layers.count(found), "use torchao")
    return model


def quantize_layers(model: nn.Module, schemes: Mapping[str, str], group_size: int) -> nn.Module:
    """Give each named layer its scheme again, so that saved weights fit."""
    layers.make_ordinary(model)
    for name, scheme in schemes.items():
        _apply(layers.named(model, name), scheme, group_size)
    return model


def _prepare(model: nn.Module, context: Context, schemes: tuple[str, ...], group_size: int) -> None:
    if group_size not in _INT4_GROUP_SIZES:
        raise UsageError(f"group_size must be 32, 64 or 128, not {group_size!r}.")
    for scheme in schemes:
        least = _LEAST_CUDA_CAPABILITY.get(scheme, (0, 0))
        if context.device.type == "cuda" and torch.cuda.get_device_capability(context.device) < least:
            raise Unavailable(f"torchao's {scheme} needs a GPU of compute capability {least[0]}.{least[1]} or more")
    if "int4_weight_only" in schemes and models.native_precision(model, context.calls[0]) != "bf16":
        casts.cast(model, context, dtype="bfloat16")
        context.note("cast to bfloat16 first, which the int4 kernels need")


def _apply(linear: nn.Linear, scheme: str, group_size: int) -> bool:
    """Whether the layer now has a quantised weight. It is a new parameter, so a tied embedding keeps its own."""
    if config := _config(linear, scheme, group_size):
        quantization.quantize_(linear, config, filter_fn=lambda module, _: module is linear)
    return type(linear.weight) is not nn.Parameter


def _config(linear: nn.Linear, scheme: str, group_size: int) -> Any:
    """None if the layer's sizes do not fit the scheme's kernel."""
    if scheme == "int4_weight_only":
        return _int4_config(linear, group_size)
    # With other sizes, torchao copies every input to the CPU and multiplies there.
    if scheme == "int8_dynamic" and linear.weight.is_cuda and any(size % 8 for size in linear.weight.shape):
        return None
    # torchao takes the one scale of such a weight for that of a block, and then rejects every input.
    if scheme == "float8_dynamic" and linear.weight.shape == (128, 128):
        return None
    configs = {
        "int8_weight_only": quantization.Int8WeightOnlyConfig,
        "int8_dynamic": quantization.Int8DynamicActivationInt8WeightConfig,
        "float8_weight_only": quantization.Float8WeightOnlyConfig,
        "float8_dynamic": quantization.Float8DynamicActivationFloat8WeightConfig,
    }
    if scheme not in configs:
        raise UsageError(f"a torchao scheme is int4_weight_only, {', '.join(configs)}; not {scheme!r}.")
    return configs[scheme](set_inductor_config=False)


def _int4_config(linear: nn.Linear, largest_group: int) -> Any:
    group = math.gcd(linear.in_features, largest_group)
    if group not in _INT4_GROUP_SIZES:
        return None
    if linear.weight.is_cuda:
        # The default format needs a library that torchao does not install.
        return quantization.Int4WeightOnlyConfig(
            group_size=group, int4_packing_format="tile_packed_to_4d", set_inductor_config=False
        )
    from torchao.prototype.quantization.int4 import PrototypeInt4WeightOnlyConfig

    if linear.out_features % 16:
        return None
    return PrototypeInt4WeightOnlyConfig(group_size=group, set_inductor_config=False)


def _note_float_fallback(changed: list[layers.Layer], context: Context) -> None:
    small = sum(any(math.prod(shape[:-1]) <= 16 for shape in layer.shapes) for layer in changed)
    if small:
        context.note(f"int8 is only simulated in {small} of the layers: CUDA's kernel needs more than 16 rows")
