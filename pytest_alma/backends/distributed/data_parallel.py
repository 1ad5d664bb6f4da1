"""Each rank gets batches of its own."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from types import FunctionType
from typing import Any

import torch
import torch._dynamo  # both wrappers import it when they are built, which would count as the model's memory
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard

from ...errors import Unavailable
from ...scenarios.training.objective import Objective, TrainingBrief
from ...scenarios.training.weights import left_unchanged
from ...system import torch_state
from ...worker import models
from ...worker.context import Context
from ...worker.ranks.shard import Spread
from .evidence import count_collectives

_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)


class DataParallel(Spread):
    """`entries` are the modules that torch's wrapper calls, after hooks of its own which break a compiler's graph."""

    def __init__(self, part: nn.Module, whole_size: int | None, entries: Sequence[nn.Module]) -> None:
        super().__init__(part, whole_size)
        self._entries = entries

    def compile_part(self, compiler: Callable[[nn.Module], Any]) -> None:
        # After a break, dynamo starts no graph in torch's own code, so a Sequential would silently run eagerly.
        for module in self._entries:
            if type(module).forward.__module__.startswith("torch."):
                # Each gets code of its own, since dynamo gives up on a piece of code for all its callers.
                module.forward = partial(FunctionType(_called.__code__.replace(), globals()), module.forward)
        super().compile_part(compiler)


def _called(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return forward(*args, **kwargs)


def replicate(model: nn.Module, context: Context, *, find_unused_parameters: bool | None) -> nn.Module:
    count_collectives(context, "DDP", ["all-reduce"] if context.brief(TrainingBrief) else [])
    if not any(parameter.requires_grad for parameter in model.parameters()):
        return model  # torch refuses to wrap it, and each rank's copy is all that there is to it
    trains = context.brief(TrainingBrief) is not None
    if find_unused_parameters is None and trains and (unused := _first_unused(model, context)):
        find_unused_parameters = True
        context.note(f"DDP searches each step for unused parameters, which takes time, as {unused} gets no gradient")
    devices = [context.device] if context.device.type == "cuda" else None
    wrapped = nn.parallel.DistributedDataParallel(model, devices, find_unused_parameters=bool(find_unused_parameters))
    return DataParallel(wrapped, models.weights_size(model), [model])


def _first_unused(model: nn.Module, context: Context) -> str | None:
    """DDP would wait for its gradient. Every rank tries all the batches, so they agree."""
    objective = next((part for part in model.modules() if isinstance(part, Objective)), model)
    with left_unchanged(model), torch_state.random_state_kept():
        for call in context.calls:
            model.zero_grad()
            call.on(model).backward()
            for name, parameter in objective.named_parameters():
                if parameter.requires_grad and parameter.grad is None:
                    return name.removeprefix("model.")
    return None


def shard(model: nn.Module, context: Context) -> nn.Module:
    if next(model.parameters(), None) is None:
        raise Unavailable("FSDP shares out a model's weights, and this one has none; DDP runs it on each rank")
    size = models.weights_size(model)
    mesh = dist.init_device_mesh(context.device.type, (dist.get_world_size(),))
    users = Counter(id(parameter) for _, parameter in model.named_parameters(remove_duplicate=False))
    blocks = list(_blocks(model, users))
    for block in blocks:
        fully_shard(block, mesh=mesh)
    # The outermost weights stay gathered for a backward pass. Without one, they would stay so forever.
    fully_shard(model, mesh=mesh, reshard_after_forward=not torch.is_grad_enabled())
    count_collectives(context, "FSDP", ["reduce-scatter" if context.brief(TrainingBrief) else "all-gather"])
    return DataParallel(model, size, [model, *blocks])


def _blocks(module: nn.Module, users: Counter[int]) -> Iterator[nn.Module]:
    """The outermost repeated parts, which are gathered one at a time. A weight that two of them share is in none."""
    named = getattr(module, "_no_split_modules", None) or ()
    if found := [part for part in module.modules() if type(part).__name__ in named and part is not module]:
        candidates = [part for part in found if not any(part is not one and part in one.modules() for one in found)]
    elif isinstance(module, _CONTAINERS):
        candidates = [part for part in module.children() if not isinstance(part, nn.ModuleList | nn.ModuleDict)]
    else:
        candidates = []
    for part in candidates:
        own = Counter(id(parameter) for _, parameter in part.named_parameters(remove_duplicate=False))
        if own and all(users[key] == count for key, count in own.items()):
            yield part
    for child in () if found else module.children():
        if child not in candidates:
            yield from _blocks(child, users)
