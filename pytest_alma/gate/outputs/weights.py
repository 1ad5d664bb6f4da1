"""Tell the weights that each side drew at random from those that a commit changed."""

from __future__ import annotations

import inspect
import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn

from ...system.source import library_folders
from ...worker import models

_SAMPLED = 4096
# In fewer values, chance alone gives any spread.
_TELLING = 64
# As a multiple of the distance between two runs of one commit.
_FARTHEST = 5
_LIBRARIES = library_folders()


@dataclass(frozen=True)
class WeightSample:
    """`values` are float64s, spread evenly over the tensor. `again` has those from a second run of the commit."""

    shape: tuple[int, ...]
    values: bytes
    again: bytes | None = None


def tensors(model: nn.Module) -> dict[str, torch.Tensor]:
    """Parameters, buffers, plain attributes, and the tensors that the user's code names, also in lists."""
    found: dict[str, Any] = {}
    for prefix, module in model.named_modules():
        held = [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False), *vars(module).items()]
        found |= {f"{prefix}.{name}": value for name, value in held}
    forwards = dict.fromkeys(getattr(type(module), "forward", None) for module in model.modules())
    for function in (models.unwrapped(model), *forwards):
        found |= _named_by(function)
    found |= {f"{name}[{key}]": one for name, value in found.items() for key, one in _tensors_in(value).items()}
    distinct = {id(value): (name, value) for name, value in reversed(found.items()) if _is_plain(value)}
    return dict(reversed(distinct.values()))


def samples(model: nn.Module) -> dict[str, WeightSample]:
    try:
        return {name: WeightSample(tuple(one.shape), _sample(one).tobytes()) for name, one in tensors(model).items()}
    except Exception:  # the timing can do without these
        return {}


def are_partly_packed(model: nn.Module) -> bool:
    """Whether it has quantised weights, which cannot be lent."""
    subclassed = (type(one) not in (torch.Tensor, nn.Parameter) for one in model.parameters())
    return any(subclassed) or any(hasattr(module, "_packed_params") for module in model.modules())


def drawn_otherwise(model: nn.Module, theirs: Mapping[str, WeightSample]) -> dict[str, torch.Tensor]:
    """Our tensors that could be one more draw of the other side's random ones, under that side's names."""
    if all(one.again is None for one in theirs.values()):
        return {}
    return {
        name: tensor.detach().cpu()
        for name, tensor in _matched(tensors(model), theirs).items()
        if _is_another_draw(_sample(tensor), theirs[name])
    }


@contextmanager
def replaced(model: nn.Module, others: Mapping[str, torch.Tensor]) -> Iterator[None]:
    ours = tensors(model)
    kept = {name: ours[name].data for name in others}
    try:
        for name, other in others.items():
            ours[name].data = other.to(kept[name].device, kept[name].dtype)
        yield
    finally:
        for name, data in kept.items():
            ours[name].data = data


def _matched(ours: Mapping[str, torch.Tensor], theirs: Mapping[str, WeightSample]) -> dict[str, torch.Tensor]:
    """By name, and then in their order, since a commit may rename layers."""
    found = {name: ours[name] for name in theirs if name in ours and ours[name].shape == theirs[name].shape}
    spare = [name for name in theirs if name not in found]
    for tensor in [tensor for name, tensor in ours.items() if name not in found]:
        if name := next((name for name in spare if theirs[name].shape == tensor.shape), None):
            spare.remove(name)
            found[name] = tensor
    return found


def _is_another_draw(mine: np.ndarray[Any, Any], theirs: WeightSample) -> bool:
    if theirs.again is None or theirs.again == theirs.values or len(theirs.again) != len(theirs.values):
        return False
    first, second = np.frombuffer(theirs.values), np.frombuffer(theirs.again)
    if len(mine) < _TELLING or not np.isfinite([mine, first, second]).all():
        return True
    # Another initialisation has another spread, and a little noise on a checkpoint does not excuse a new checkpoint.
    chance = max(0.2, 5 / math.sqrt(len(mine)))
    spreads = np.log(np.maximum([mine.std(), first.std(), second.std()], 1e-300))
    is_alike = abs(spreads[0] - spreads[1]) < chance + 3 * abs(spreads[1] - spreads[2])
    return bool(is_alike and np.linalg.norm(mine - first) <= _FARTHEST * np.linalg.norm(second - first))


def _sample(tensor: torch.Tensor) -> np.ndarray[Any, Any]:
    # An odd step does not stay in one column.
    return tensor.detach().reshape(-1)[:: tensor.numel() // _SAMPLED | 1].real.cpu().double().numpy()


def _tensors_in(value: Any) -> dict[Any, Any]:
    entries = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list | tuple) else ()
    return {key: one for key, one in entries if isinstance(key, int | str) and isinstance(one, torch.Tensor)}


def _is_plain(value: Any) -> bool:
    if type(value) not in (torch.Tensor, nn.Parameter):
        return False
    return (
        value.layout is torch.strided
        and value.numel() > 0
        and not (value.is_quantized or value.is_nested or value.is_meta)
    )


def _named_by(function: Any) -> dict[str, Any]:
    if isinstance(function, partial):
        bound: dict[str, Any] = {**{str(place): one for place, one in enumerate(function.args)}, **function.keywords}
        return {f"partial:{key}": value for key, value in bound.items()} | _named_by(function.func)
    if inspect.isfunction(function) and not function.__code__.co_filename.startswith(_LIBRARIES):
        with suppress(ValueError):  # a cell that is still empty
            named = inspect.getclosurevars(function)
            return {
                f"{function.__qualname__}:{key}": value for key, value in {**named.globals, **named.nonlocals}.items()
            }
    elif not isinstance(function, nn.Module):
        owner = function.__self__ if inspect.ismethod(function) else function
        return {f"self:{key}": value for key, value in getattr(owner, "__dict__", {}).items()}
    return {}
