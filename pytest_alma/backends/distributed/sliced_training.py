"""What training needs between a layer that gives each rank a slice of the features, and the one that joins them."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable
from contextlib import ExitStack
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from ...errors import Unavailable
from ...scenarios.training import randomness


def require_no_draws(
    layers: dict[str, nn.Module], slicing: Collection[str], call_model: Callable[[], Any], device: torch.device
) -> None:
    """Each rank would draw the same mask for its slice, which is not the dropout of the whole model."""
    since: dict[str, list[list[int]]] = {}
    drew: list[str] = []

    def before_split_layer(*_: Any) -> None:
        drew.extend(name for name, state in since.items() if state != randomness.state(device))
        since.clear()

    with ExitStack() as hooks:
        for name, layer in layers.items():
            hooks.enter_context(layer.register_forward_pre_hook(before_split_layer))
            if name in slicing:
                hooks.enter_context(
                    layer.register_forward_hook(lambda *_, name=name: since.update({name: randomness.state(device)}))
                )
        call_model()
    if drew:
        raise Unavailable(
            f"random numbers are drawn for the output of {drew[0]}, of which each rank has a slice, so the ranks would"
            " not train as one process does. Set that dropout to 0, or use FSDP"
        )


def sum_gradients(layers: Iterable[nn.Module]) -> None:
    """For layers that each rank has whole and applies to its slice, such as a norm of each attention head."""

    def summed(gradient: torch.Tensor) -> torch.Tensor:
        total = gradient.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total)
        return total

    for layer in layers:
        for parameter in layer.parameters():
            if parameter.requires_grad:
                parameter.register_hook(summed)  # type: ignore[no-untyped-call]
