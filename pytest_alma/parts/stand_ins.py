"""What a converted part needs in order to take a module's place, in a worker and in a loaded pipeline alike."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn

from ..jobs import trees
from ..jobs.packing import copied


def own_copy(module: nn.Module) -> nn.Module:
    """One that a conversion may change. The module's own hooks stay behind, where they run around its stand-in."""
    twin: nn.Module = copied(module)
    twin._forward_hooks.clear()
    twin._forward_pre_hooks.clear()
    return twin


def with_outputs_in(types: Sequence[torch.dtype], part: Callable[..., Any]) -> Callable[..., Any]:
    """The code around a part goes on in the floating types that the module gave it."""

    def restored(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to(types[0]) if tensor.is_floating_point() and tensor.dtype not in types else tensor

    return (lambda *args, **kwargs: trees.map_tensors(restored, part(*args, **kwargs))) if types else part
