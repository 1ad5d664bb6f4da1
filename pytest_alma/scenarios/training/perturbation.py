"""Disturb a step by about as much as rounding does, to learn how far that moves each gradient."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn

from ...jobs import trees
from .weights import Tensors, Weights


@contextmanager
def nudged(weights: Weights, values: Tensors, share: float) -> Iterator[None]:
    """The weights become `values`, each moved by about this share. The opposite share moves them the other way.

    What flows through each layer is moved too. Terms that cancel leave their rounding behind, as in batch norm or in
    the gradient of a classifier's bias for a balanced batch, and no change of the weights would show that.
    """
    generator = torch.Generator().manual_seed(0)

    def moved(value: torch.Tensor, by: float) -> torch.Tensor:
        if not value.is_floating_point() or value.layout is not torch.strided or value.is_nested:
            return value
        factors = torch.empty(value.shape).normal_(generator=generator).mul_(by).add_(1)
        return (value * factors.to(value.device)).to(value.dtype)

    def on_the_way_back(flow: torch.Tensor | None) -> torch.Tensor | None:
        return None if flow is None else moved(flow, share / 2)

    def watch(_: nn.Module, __: Any, output: Any) -> Any:
        if isinstance(output, torch.Tensor):
            output = moved(output, share / 4)
        for tensor in trees.tensors(output):
            if tensor.grad_fn is not None:
                tensor.register_hook(on_the_way_back)  # type: ignore[no-untyped-call]
        return output

    for name, value in values.items():
        weights.set_values({name: moved(value, share)})
    with ExitStack() as hooks:
        for layer in weights.layers():
            if not isinstance(layer, torch.jit.ScriptModule):
                hooks.enter_context(layer.register_forward_hook(watch))
        yield
