"""Half-precision weights and inputs."""

from typing import Any

import torch
from torch import nn

from .. import trees
from ..calls import Call
from ..errors import ConversionError
from ..worker.context import Context


def cast(model: nn.Module, context: Context, *, dtype: str) -> nn.Module:
    target = getattr(torch, dtype)

    def cast_leaf(leaf: Any) -> Any:
        if isinstance(leaf, torch.Tensor | torch.dtype) and _is_floating(leaf):
            # A KV cache keeps its type beside its tensors.
            return leaf.to(target) if isinstance(leaf, torch.Tensor) else target
        return leaf

    model = model.to(target)
    context.calls = [Call(*trees.map_leaves(cast_leaf, (call.args, call.kwargs))) for call in context.calls]
    count = sum(t.dtype is target for t in (*model.parameters(), *model.buffers(), *context.calls[0].tensors()))
    if not count:
        raise ConversionError(f"the model has no floating weights or inputs to cast to {dtype}")
    context.verify(lambda _: f"{count} weights and inputs are {dtype}")
    return model


def _is_floating(leaf: torch.Tensor | torch.dtype) -> bool:
    return (leaf.dtype if isinstance(leaf, torch.Tensor) else leaf).is_floating_point
