"""What a converted part needs in order to take a module's place, in a worker and in a loaded pipeline alike."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn

from ..errors import UnsupportedInput
from ..jobs import trees
from ..jobs.calls import Call
from ..jobs.packing import copied
from ..system import torch_state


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


def answered_by(part: Callable[..., Any], original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """The original runs too, for what it does to its arguments, such as filling a cache."""
    with torch_state.random_state_kept():
        given = trees.tensors(Call(args, kwargs).on(part))
    right = original(*args, **kwargs)
    pairs = zip(given, trees.tensors(right), strict=True)
    return trees.with_tensors(right, [got.to(wanted, copy=True) for got, wanted in pairs])


def to_differentiate(arguments: Any) -> list[torch.Tensor]:
    """The tensors whose gradients the caller may ask for, as guidance by a classifier does."""
    return [one for one in trees.tensors(arguments) if one.requires_grad] if torch.is_grad_enabled() else []


def refusing_gradients(name: str, outputs: Any, arguments: Any) -> Any:
    """A part has no gradient. Without this, a backward pass would silently leave its share out."""
    if not (given := to_differentiate(arguments)):
        return outputs
    return trees.map_tensors(lambda output: _NoGradient.apply(name, output, *given), outputs)  # type: ignore[no-untyped-call]


class _NoGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, name: str, output: torch.Tensor, *_: torch.Tensor) -> torch.Tensor:
        ctx.part = name
        return output.clone()

    @staticmethod
    def backward(ctx: Any, *_: torch.Tensor) -> None:
        raise UnsupportedInput(f"{ctx.part}: a converted part has no gradient. Name it in keep=, and save again.")
