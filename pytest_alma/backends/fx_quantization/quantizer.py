"""Static int8 with torch's FX quantisation.

FX cannot trace most real models whole, so this quantises the largest parts that it can trace, down to single layers.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any

import torch
from torch import fx, nn
from torch.ao import quantization
from torch.ao.quantization import quantize_fx

from ...errors import one_line
from ...jobs import trees
from ...jobs.calls import Call
from ...worker import models
from ...worker.context import Context
from ..shared import layers

Prepare = Callable[[nn.Module, tuple[Any, ...]], fx.GraphModule]

_LAYERS = (nn.Linear, *layers.CONVOLUTIONS)
# Around these, activations have outliers that one int8 scale cannot hold.
_KEPT_IN_FLOAT = (nn.LayerNorm, nn.RMSNorm, nn.Embedding, nn.EmbeddingBag, nn.MultiheadAttention, nn.RNNBase)


class Part(nn.Module):
    """Stands in for a module, with its plain attributes, which the code around it may read."""

    def __init__(self, original: nn.Module, graph: fx.GraphModule) -> None:
        super().__init__()
        vars(self).update({name: value for name, value in vars(original).items() if not name.startswith("_")})
        self.graph = graph

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.graph(*args, **kwargs)


class SingleLayer(Part):
    @cached_property
    def weight(self) -> torch.Tensor:
        """For models that look up their type or device on a layer's weight."""
        weight: Any = self.graph.get_submodule("0").weight
        return weight().dequantize() if callable(weight) else weight  # type: ignore[no-any-return]


def convert(model: nn.Module, context: Context) -> nn.Module:
    mapping = quantization.get_default_qconfig_mapping(torch.backends.quantized.engine)
    parts, total = _calibrated(model, context, lambda part, args: quantize_fx.prepare_fx(part, mapping, args))
    for part in parts:
        if isinstance(part, SingleLayer):
            _widen_output(part.graph)
        part.graph = quantize_fx.convert_fx(part.graph)
    kinds = (torch.ao.nn.quantized.Linear, torch.ao.nn.quantized.modules.conv._ConvNd)
    kernels = [module for module in model.modules() if isinstance(module, kinds)]
    _report(model, context, kernels, total, f"run on torch's int8 kernels ({torch.backends.quantized.engine})")
    return model


def simulate(model: nn.Module, context: Context) -> nn.Module:
    # The default observers follow a moving average, in which the first batch would outweigh all others.
    config = quantization.QConfig(
        activation=quantization.FakeQuantize.with_args(observer=quantization.MinMaxObserver),
        weight=quantization.default_per_channel_weight_fake_quant,
    )
    mapping = quantization.get_default_qat_qconfig_mapping().set_global(config)

    def prepare(part: nn.Module, args: tuple[Any, ...]) -> fx.GraphModule:
        graph = quantize_fx.prepare_qat_fx(part, mapping, args).to(context.device).eval()
        return graph.apply(quantization.disable_fake_quant)

    _, total = _calibrated(model, context, prepare)
    model.apply(quantization.disable_observer).apply(quantization.enable_fake_quant)
    context.note("int8 is only simulated: this shows its error, not its speed")
    simulated = [module for module in model.modules() if hasattr(module, "weight_fake_quant")]
    _report(model, context, simulated, total, "round their weights and calibrated inputs to int8")
    return model


def _widen_output(graph: fx.GraphModule) -> None:
    """x86 kernels take only 7 bits, lest they overflow. An output that goes back to float can have all 8."""
    observer: Any = graph.get_submodule(graph.graph.find_nodes(op="output")[0].args[0].target)
    observer.quant_min, observer.quant_max = 0, 255


def _calibrated(model: nn.Module, context: Context, prepare: Prepare) -> tuple[list[Part], int]:
    """Put observed graphs in place of the model's parts and run the workload. Also returns the number of layers."""
    found = layers.survey(model, context)
    total = layers.count(found)
    plain = {layer.module for layer in found if layer.is_plain(*_LAYERS)}
    blocks = _block_calls(model, context)
    parts = list(_parts(model, plain, blocks, prepare))
    layers.run_watching(model, context)
    return parts, total


def _block_calls(model: nn.Module, context: Context) -> dict[nn.Module, list[Call]]:
    """For each module that is worth quantising as a whole, one call of each kind that it gets."""
    seen: dict[nn.Module, dict[Any, Call]] = {}

    def record(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        call = Call(args, kwargs)
        calls = seen.setdefault(module, {})
        if (signature := call.signature()) not in calls:
            calls[signature] = call.clone()

    layers.run_watching(model, context, [module for module in model.modules() if _is_block(module, model)], record)
    return {module: list(calls.values()) for module, calls in seen.items()}


def _is_block(module: nn.Module, model: nn.Module) -> bool:
    """Activations stay int8 inside a block, and normalisations and ReLUs fuse into its layers."""
    inside = list(module.modules())
    if isinstance(module, models.Method | models.Function) or any(isinstance(m, _KEPT_IN_FLOAT) for m in inside):
        return False
    if any(m._forward_hooks or m._forward_pre_hooks for m in inside):
        return False
    whole = module is model or isinstance(module, nn.Sequential)
    return any(isinstance(m, _LAYERS if whole else layers.CONVOLUTIONS) for m in inside[1:])


def _parts(
    module: nn.Module, plain: set[nn.Module], blocks: dict[nn.Module, list[Call]], prepare: Prepare
) -> Iterator[Part]:
    if isinstance(module, Part):  # reached before, under another name
        return
    if module in plain:
        yield _replace(module, SingleLayer(module, prepare(nn.Sequential(_stock_copy(module)).eval(), ())))
    elif module in blocks and (graph := _traced(module, blocks[module], prepare)):
        yield _replace(module, Part(module, graph))
    else:
        for child in list(module.children()):
            yield from _parts(child, plain, blocks, prepare)


def _stock_copy(layer: nn.Module) -> nn.Module:
    """FX matches exact classes, and would trace into a subclass."""
    twin = copy.copy(layer)
    twin.__class__ = next(kind for kind in _LAYERS if isinstance(layer, kind))
    return twin


def _traced(module: nn.Module, calls: list[Call], prepare: Prepare) -> fx.GraphModule | None:
    """None unless FX's graph does what the module does: tracing guesses at optional arguments."""
    try:
        graph = prepare(copy.deepcopy(module), calls[0].args)
        for call in calls:
            _require_same(call.on(graph), call.on(module))
    except Exception as error:
        print(f"FX cannot take {type(module).__name__} whole: {one_line(error)}")
        return None
    return graph


def _require_same(actual: Any, expected: Any) -> None:
    if not isinstance(actual, type(expected)):
        raise TypeError(f"the graph returns a {type(actual).__name__}")
    for ours, theirs in zip(trees.tensors(actual), trees.tensors(expected), strict=True):
        if ours.shape != theirs.shape or (ours.float() - theirs.float()).norm() > 0.01 * theirs.float().norm():
            raise ValueError("the graph's outputs differ")


def _replace(module: Any, part: Part) -> Part:
    layers.become(module, part)
    return module  # type: ignore[no-any-return]


def _report(model: nn.Module, context: Context, quantized: list[Any], total: int, how: str) -> None:
    ran: set[nn.Module] = set()
    layers.run_watching(model, context, quantized, lambda module, *_: ran.add(module))
    layers.require_some(len(ran), total, "a Linear layer or a convolution")
    layers.report(context, len(ran), max(total, len(ran)), how)
