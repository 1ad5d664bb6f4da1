"""A model's parameters and buffers, by the names that they had before any step wrapped the model."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

Tensors = dict[str, torch.Tensor]


def read(tensor: torch.Tensor) -> torch.Tensor:
    """A copy of the whole of a weight, gradient or buffer, on the CPU. The check sees no tensor in another way."""
    detached: Any = tensor.detach()
    # If each rank holds a share, every rank must ask.
    copy: torch.Tensor = (detached.full_tensor() if _is_shared_out(tensor) else detached).to("cpu", copy=True)
    return copy.coalesce() if copy.is_sparse else copy


def write(tensor: torch.Tensor, value: torch.Tensor) -> None:
    """Fill a tensor with what `read` gave. It keeps its address, which optimizers and CUDA graphs hold on to."""
    with torch.no_grad():
        tensor.copy_(_cut_like(tensor, value))


class Weights:
    """Make it before the steps, to learn the names. Then `follow` what they made, whose values are the first ones."""

    def __init__(self, root: nn.Module) -> None:
        self._parameter_names = list(parameters := _shortened(root.named_parameters()))
        self._buffer_names = list(buffers := _shortened(root.named_buffers()))
        self._originals = {name: weakref.ref(tensor) for name, tensor in (parameters | buffers).items()}
        self._paths: dict[str, str] = {}
        self._original_leaves = {name: weakref.ref(module) for name, module in root.named_modules() if _is_leaf(module)}

    def follow(self, root: nn.Module) -> None:
        """A tensor is known by its identity, or else by its name, which wrappers only add to."""
        self._root = root
        now = dict([*root.named_parameters(remove_duplicate=False), *root.named_buffers(remove_duplicate=False)])
        by_identity = {id(tensor): path for path, tensor in reversed(now.items())}
        by_name = {path.removeprefix("model."): path for path in now}
        for name, original in self._originals.items():
            path = by_identity.get(id(original())) or by_name.get(name)
            if path := path or min((path for path in now if _is_wrapped(name, path)), key=len, default=None):
                self._paths[name] = path
        self.parameters: Tensors = {n: now[self._paths[n]] for n in self._parameter_names if n in self._paths}
        self._first_values: dict[torch.Tensor, torch.Tensor] = {
            parameter: read(parameter) for parameter in root.parameters()
        }
        self._first_buffers = {path: read(buffer) for path, buffer in root.named_buffers()}
        self._attributes = {module: _plain_attributes(module) for module in root.modules()}

    @property
    def kept_bytes(self) -> int:
        """What the copies of the first values take."""
        return dense_bytes([*self._first_values.values(), *self._first_buffers.values()])

    def layers(self) -> list[nn.Module]:
        """The modules that hold parameters themselves."""
        return [module for module in self._root.modules() if list(module.parameters(recurse=False))]

    def leaves(self) -> dict[str, nn.Module]:
        """What stands in the place of each module that had no children."""
        now = dict(self._root.named_modules())
        own = set(now.values())
        found = {name: kept if (kept := old()) in own else now.get(name) for name, old in self._original_leaves.items()}
        return {name: m for name, m in found.items() if m is not None and not isinstance(m, torch.jit.ScriptModule)}

    def buffers(self) -> Tensors:
        """Looked up anew, since a model may assign to them."""
        now = dict(self._root.named_buffers(remove_duplicate=False))
        return {name: now[self._paths[name]] for name in self._buffer_names if self._paths.get(name) in now}

    def values(self) -> Tensors:
        return {name: read(parameter) for name, parameter in self.parameters.items()}

    def first_value(self, name: str) -> torch.Tensor:
        return self._first_values[self.parameters[name]]

    def gradients(self) -> Tensors:
        return {name: read(p.grad) for name, p in self.parameters.items() if p.grad is not None}

    def set_gradients(self, gradients: Mapping[str, torch.Tensor]) -> None:
        for name, parameter in self.parameters.items():
            value = gradients.get(name)
            if value is None or value.is_sparse:
                parameter.grad = None if value is None else value.to(parameter.device, copy=True)
            else:
                parameter.grad = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad.to_dense()
                write(parameter.grad, value)

    def set_values(self, values: Mapping[str, torch.Tensor]) -> None:
        for name, value in values.items():
            write(self.parameters[name], value)

    def restore_parameters(self, *, frozen_too: bool = False) -> None:
        for parameter, first in self._first_values.items():
            if frozen_too or parameter.requires_grad:
                write(parameter, first)

    def restore_state(self) -> None:
        """All else that a call may change: buffers, counters and gradients."""
        self._root.zero_grad()
        for path, buffer in self._root.named_buffers():
            first = self._first_buffers.get(path)
            # An expanded buffer cannot be written to, and so has not changed.
            if first is not None and buffer.shape == first.shape and (buffer.is_sparse or 0 not in buffer.stride()):
                write(buffer, first)
        for module, attributes in self._attributes.items():
            vars(module).update(attributes)


@contextmanager
def left_unchanged(model: nn.Module) -> Iterator[None]:
    """Around a call that only looks at a model. In train mode, a call would move batch norm's statistics."""
    weights = Weights(model)
    weights.follow(model)
    try:
        yield
    finally:
        weights.restore_parameters(frozen_too=True)
        weights.restore_state()


def dense_bytes(tensors: Iterable[torch.Tensor]) -> int:
    return sum(tensor.nbytes for tensor in tensors if tensor.layout is torch.strided)


def _shortened(named: Iterable[tuple[str, torch.Tensor]]) -> Tensors:
    """The user's model is the objective's `model`."""
    return {name.removeprefix("model."): tensor for name, tensor in named}


def _plain_attributes(module: nn.Module) -> dict[str, Any]:
    """Counters of calls, and tensors that are carried from one to the next."""
    return {name: value for name, value in vars(module).items() if type(value) in (int, float, torch.Tensor)}


def _is_leaf(module: nn.Module) -> bool:
    return next(module.children(), None) is None


def _is_wrapped(name: str, path: str) -> bool:
    remaining = iter(path.split("."))
    return all(part in remaining for part in name.split("."))


def _cut_like(tensor: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
    """The whole `value`, which every rank has, in a form that can be copied into `tensor`."""
    if not _is_shared_out(tensor):
        return value
    from torch.distributed.tensor import distribute_tensor

    shared: Any = tensor
    return distribute_tensor(value, shared.device_mesh, shared.placements, src_data_rank=None)


def _is_shared_out(tensor: torch.Tensor) -> bool:
    """DTensor is slow to import, and without that import there is none."""
    return isinstance(tensor, getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ()))
