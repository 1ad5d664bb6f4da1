"""Make both sides of the check draw the same random numbers.

A seed is not enough. Dropout fills its mask in the order and the type of its input, which conversions change, each
attention kernel has a dropout of its own, and inductor has its own generator.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode


def state(device: torch.device) -> list[list[int]]:
    """It changes when torch draws a random number."""
    own = [] if device.type == "cpu" else [getattr(torch, device.type).get_rng_state(device)]
    return [generator.tolist() for generator in (torch.get_rng_state(), *own)]


@contextmanager
def drawn_alike() -> Iterator[None]:
    """torch.compile builds the model once more for this, and keeps the first build for the calls outside."""
    with ExitStack() as stack:
        if config := sys.modules.get("torch._inductor.config"):
            stack.enter_context(config.patch(fallback_random=True))
        stack.enter_context(_PlainDraws())
        yield


class _PlainDraws(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is torch.ops.higher_order.tag_activation_checkpoint:
            # torch.compile traces a checkpointed block within this call, where the mode is off.
            return func(_drawing_plainly(args[0]), *args[1:], **kwargs)
        if func is functional.dropout:
            return _dropout(*args, **kwargs)
        if func is functional.scaled_dot_product_attention:
            attended, rate = _without_dropout(func, args, kwargs, 4)
            return _dropout(attended, rate)
        if func is functional.multi_head_attention_forward and kwargs.get("training", True):
            (attended, scores), rate = _without_dropout(func, args, kwargs, 10)
            return _dropout(attended, rate), scores
        if (func is torch.randn_like or func is torch.rand_like) and len(args) == 1 and not kwargs:
            draw = torch.randn if func is torch.randn_like else torch.rand
            if args[0].is_floating_point():
                return draw(args[0].shape, device=args[0].device).to(args[0].dtype)
        return func(*args, **kwargs)


def _drawing_plainly(block: Callable[..., Any]) -> Callable[..., Any]:
    def run(*args: Any, **kwargs: Any) -> Any:
        with _PlainDraws():
            return block(*args, **kwargs)

    # Entering a mode counts as a side effect, for which dynamo would give up on the block.
    return partial(torch._dynamo.utils._disable_side_effect_safety_checks_for_current_subtracer, run)


def _dropout(input: torch.Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> torch.Tensor:
    if not training or p == 0:
        return input
    factors = (torch.rand(input.shape, device=input.device) >= p) * (1 / (1 - p) if p < 1 else 0.0)
    return input.mul_(factors) if inplace else (input * factors).to(input.dtype)


def _without_dropout(attention: Callable[..., Any], args: Any, kwargs: dict[str, Any], place: int) -> tuple[Any, float]:
    """The attention's result, and the rate that the call had at this place among its arguments."""
    if len(args) > place:
        return attention(*args[:place], 0.0, *args[place + 1 :], **kwargs), args[place]
    return attention(*args, **{**kwargs, "dropout_p": 0.0}), kwargs.get("dropout_p", 0.0)
