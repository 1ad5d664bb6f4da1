"""The original's weights once parts stand in for its modules: which are needless, and whether they are the same."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from ..errors import UnsupportedInput
from ..jobs import trees
from ..jobs.calls import Call
from ..worker.finishing import finished
from . import names

FREED = "freed"
# In inference mode, these also show where a module is moved to the device that it is on.
_MOVES = (torch.ops.aten.to, torch.ops.aten._has_compatible_shallow_copy_type)


class Freed(torch.Tensor):
    """Has a weight's shape, type and device, which pipelines read, and no memory. Computing with it is refused."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    label: str

    @staticmethod
    def __new__(cls, like: torch.Tensor, label: str) -> Freed:
        freed: Freed = cls._make_wrapper_subclass(cls, like.shape, dtype=like.dtype, device=like.device)
        vars(freed).update(label=label, _is_param=True)
        return freed

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        freed = next(tensor for tensor in trees.tensors((args, kwargs)) if isinstance(tensor, Freed))
        if func is torch.ops.aten.detach.default:
            return Freed(freed, freed.label)
        if func.overloadpacket in _MOVES:
            return func.decompose(*args, **(kwargs or {})) if func.overloadpacket is torch.ops.aten.to else True
        raise UnsupportedInput(
            f"this needs the weight {freed.label}, which was freed when a converted part took its place."
            " Only calls like the measured ones work, and the parts cannot be moved or cast."
        )

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<freed weight {self.label}>"


def needless(function: Callable[..., Any], calls: Iterable[Call], parts: Iterable[tuple[nn.Module, str]]) -> list[str]:
    """The parameters that these calls use only within these methods. The function must be unconverted."""
    uses = _Uses()
    with ExitStack() as watching:
        for module, method in parts:
            watching.enter_context(names.method_replaced(module, method, partial(uses.within, getattr(module, method))))
        for call in calls:
            with uses:
                finished(call.on(names.looked_up_again(function)))
    return [name for name, _, _, weight in _parameters(function) if id(weight) in uses.inside - uses.outside]


def free(function: Callable[..., Any], chosen: Collection[str]) -> None:
    wanted = set(chosen)
    for name, module, key, weight in list(_parameters(function)):
        if name in wanted and not isinstance(module, torch.jit.ScriptModule):
            module._parameters[key] = Freed(weight, name)  # type: ignore[assignment]


def size_in_use(function: Callable[..., Any], freed: Collection[str]) -> int:
    wanted = set(freed)
    return sum({id(one): one.nbytes for name, _, _, one in _parameters(function) if name not in wanted}.values())


def checksums(function: Callable[..., Any]) -> dict[str, str]:
    """Without the buffers that a module computes for itself, which another processor may round otherwise."""
    found = {name: weight for name, _, _, weight in _parameters(function)}
    for path, module in names.modules_of(function).items():
        own = (one for one in module.named_buffers(recurse=False) if one[0] not in module._non_persistent_buffers_set)
        found |= {names.joined(path, key): buffer for key, buffer in own}
    return {name: _checksum(tensor) for name, tensor in found.items()}


def _checksum(tensor: torch.Tensor) -> str:
    if isinstance(tensor, Freed):
        return FREED
    if type(tensor) not in (torch.Tensor, nn.Parameter) or tensor.layout is not torch.strided or tensor.is_meta:
        return type(tensor).__name__
    values = (tensor.int_repr() if tensor.is_quantized else tensor.detach()).cpu().contiguous().view(-1)
    return f"{list(tensor.shape)} {tensor.dtype} {zlib.crc32(values.view(torch.uint8).numpy().data):08x}"


def _parameters(function: Callable[..., Any]) -> Iterator[tuple[str, nn.Module, str, torch.Tensor]]:
    """A tied weight comes once for each module that holds it."""
    for path, module in names.modules_of(function).items():
        for key, weight in module.named_parameters(recurse=False, remove_duplicate=False):
            yield names.joined(path, key), module, key, weight


class _Uses(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.inside, self.outside = set[int](), set[int]()
        self._depth = 0

    def within(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self._depth += 1
        try:
            return function(*args, **kwargs)
        finally:
            self._depth -= 1

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func.overloadpacket not in _MOVES or (isinstance(result, torch.Tensor) and result is not args[0]):
            weights = (id(tensor) for tensor in trees.tensors((args, kwargs)) if isinstance(tensor, nn.Parameter))
            (self.inside if self._depth else self.outside).update(weights)
        return result
