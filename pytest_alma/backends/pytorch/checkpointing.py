"""Activation checkpointing: a block keeps only its input, and runs once more in the backward pass."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.module_tracker import ModuleTracker

from ...errors import ConversionError, Unavailable
from ...results import units
from ...scenarios.training.objective import Objective
from ...worker.context import Context

_COMPILED_REGION = "tag_activation_checkpoint"


def checkpointed(model: nn.Module, context: Context) -> nn.Module:
    trained = next(part.model for part in model.modules() if isinstance(part, Objective))
    if any(getattr(part, "gradient_checkpointing", False) is True for part in trained.modules()):
        raise Unavailable("the model has checkpointing turned on already, so EAGER times it")
    if not (_within(trained) or _each(list(filter(_is_composite, trained.children())))):
        raise Unavailable("the model has no blocks or nn.Sequential of layers, so checkpointing would save nothing")

    def verify(call_model: Callable[[], Any]) -> str:
        if regions := context.compiled_operators[_COMPILED_REGION]:
            return f"torch.compile took in {units.counted(regions, 'checkpointed block')}"
        again = _run_in_backward(trained, call_model)
        if not again:
            raise ConversionError("no layer ran again in the backward pass, so checkpointing had no effect")
        if any(getattr(layer, "track_running_stats", False) and layer.training for layer in again):
            context.note("batch norm's running statistics take in each batch twice, as always under checkpointing")
        return f"{units.counted(len(again), 'layer')} ran again in the backward pass"

    context.verify(verify)
    return model


def _within(module: Any) -> bool:
    """Checkpoint the outermost blocks that repeat, and say whether there were any."""
    if isinstance(module, torch.jit.ScriptModule):
        return False
    if getattr(module, "supports_gradient_checkpointing", False):
        return _by_transformers(module)
    blocks = list(filter(_is_composite, module.children()))
    if isinstance(module, nn.Sequential | nn.ModuleList) and len(blocks) > 1:
        return _each(blocks)
    found = [_within(block) for block in blocks]
    if any(found):
        return True
    if type(module).forward is nn.Sequential.forward and _in_segments(module):
        return True
    return isinstance(module, nn.Sequential | nn.ModuleList) and _each(blocks)


def _each(blocks: Sequence[Any]) -> bool:
    found = []
    for block in blocks:
        is_container = isinstance(block, nn.ModuleList | nn.ModuleDict | torch.jit.ScriptModule)
        if is_container or getattr(block, "supports_gradient_checkpointing", False):
            found.append(_within(block))
        else:
            # On the block itself, so that its name and its place in the model stay as they are.
            block.forward = partial(checkpoint, block.forward, use_reentrant=False)
            found.append(True)
    return any(found)


def _by_transformers(model: Any) -> bool:
    """It knows its layers, and turns off the key-value cache, which a second run would fill twice."""
    enable = getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable
    enable({"use_reentrant": False})
    # Only the reentrant kind needs these gradients, which would take the backward pass through frozen layers.
    model.disable_input_require_grads()
    return True


def _in_segments(stack: nn.Sequential) -> bool:
    """Of n layers with weights, each segment gets about the root of n, which keeps the least in memory.

    It starts at such a layer, since an activation may write to its input.
    """
    layers = list(stack)
    weighted = [place for place, layer in enumerate(layers) if any(p.ndim > 1 for p in layer.parameters())]
    if len(weighted) < 2:
        return False
    starts = weighted[:: math.ceil(math.sqrt(len(weighted)))]
    segments = [layers[start:end] for start, end in zip(starts, [*starts[1:], None], strict=True)]

    def forward(input: Any) -> Any:
        input = _through(layers[: starts[0]], input)
        for segment in segments:
            input = checkpoint(partial(_through, segment), input, use_reentrant=False)
        return input

    stack.forward = forward  # type: ignore[method-assign]
    return True


def _through(layers: Sequence[nn.Module], value: Any) -> Any:
    for layer in layers:
        value = layer(value)
    return value


def _is_composite(module: nn.Module) -> bool:
    return any(next(child.parameters(), None) is not None for child in module.children())


def _run_in_backward(model: nn.Module, call_model: Callable[[], Any]) -> set[nn.Module]:
    tracker, found = ModuleTracker(), set[nn.Module]()

    def watch(layer: nn.Module, _: Any) -> None:
        if tracker.is_bw:
            found.add(layer)

    with ExitStack() as hooks:
        for layer in model.modules():
            if not _is_composite(layer) and not isinstance(layer, torch.jit.ScriptModule):
                hooks.enter_context(layer.register_forward_pre_hook(watch))
        call_model()
    return found
