"""The tensors that a model keeps in ordinary attributes, which its state_dict leaves out."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from ...jobs import trees

_OF_EVERY_MODULE = frozenset(vars(nn.Module()))


def held_by(model: nn.Module, *, nested: bool = True) -> dict[str, list[torch.Tensor]]:
    """By the attribute's dotted name. `nested` looks into containers, and into modules that were not registered."""
    registered = set(model.modules())
    weights = {id(tensor) for tensor in (*model.parameters(), *model.buffers())}

    def within(value: Any) -> Iterator[torch.Tensor]:
        for _, leaf in trees.leaves(value) if nested else [("", value)]:
            if nested and isinstance(leaf, nn.Module) and leaf not in registered:
                yield from (*leaf.parameters(), *leaf.buffers())
            elif type(leaf) in (torch.Tensor, nn.Parameter) and id(leaf) not in weights and not leaf.is_meta:
                yield leaf

    found = {
        f"{path}.{name}".removeprefix("."): [one for one in within(value) if one.layout is torch.strided]
        for path, module in model.named_modules()
        for name, value in vars(module).items()
        if name not in _OF_EVERY_MODULE
    }
    return {name: tensors for name, tensors in found.items() if tensors}


def lasting(model: nn.Module, call: Callable[[], object]) -> dict[str, list[torch.Tensor]]:
    """Without those that a call replaces, such as the last attention weights, which come from the user's data."""
    if before := held_by(model):
        call()
    after = held_by(model) if before else {}
    return {name: held for name, held in after.items() if list(map(id, held)) == list(map(id, before.get(name, ())))}


def by_key(model: nn.Module, held: Mapping[str, Sequence[torch.Tensor]]) -> dict[str, torch.Tensor]:
    """Those in a container go by their position, since its keys may be the user's data."""
    direct = held_by(model, nested=False)
    return {
        name if name in direct else f"{name}#{position}/{len(tensors)}": tensor
        for name, tensors in held.items()
        for position, tensor in enumerate(tensors)
    }


def fill(model: nn.Module, stored: Mapping[str, torch.Tensor], device: torch.device) -> None:
    """A container with another number of tensors is a cache, and stays as it is."""
    own, modules = by_key(model, held_by(model)), dict(model.named_modules())
    for key, tensor in stored.items():
        path, _, name = key.rpartition(".")
        if key in own:
            own[key].data = tensor.to(own[key].device, copy=True)
        elif "#" not in name and path in modules:  # the model makes it in its first call
            setattr(modules[path], name, tensor.to(device, copy=True))
