"""Take a step in which every module gets the inputs that it had in the unconverted model.

Rounding in a deep network flips ReLUs, and each flip changes all gradients before it. With recorded values pinned at
each module's inputs and outputs, no rounding is passed on, and gradients agree as closely as one module's do.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from .weights import read

# For each module's name, and each position among its arguments or for its output, the value in each of its calls.
Activations = dict[str, dict[int, list[torch.Tensor]]]
_Replace = Callable[[torch.Tensor], torch.Tensor]

_OUTPUT = -1
_POSITIONS = (_OUTPUT, *range(4))
# A call finds its own value among all of the module's, so a recurrent cell would take quadratic time.
_MOST_CALLS = 8


class Recorder:
    """It stores nothing beyond `most` bytes, and goes on counting them in `size`."""

    def __init__(self, most: int) -> None:
        self.size = 0
        self._most = most
        self._found: Activations = {}
        # One module's output is the next one's input. The tensor is held so that no other can get its id.
        self._copies: dict[tuple[int, int], tuple[torch.Tensor, torch.Tensor]] = {}

    @contextmanager
    def watching(self, modules: Mapping[str, nn.Module]) -> Iterator[None]:
        with _hooked({module: {at: self._keeper(name, at) for at in _POSITIONS} for name, module in modules.items()}):
            yield
        self._copies.clear()

    def activations(self) -> Activations:
        return {
            name: {position: values for position, values in places.items() if len(values) <= _MOST_CALLS}
            for name, places in self._found.items()
        }

    def _keeper(self, name: str, position: int) -> _Replace:
        def keep(value: torch.Tensor) -> torch.Tensor:
            key = id(value), value._version
            if key not in self._copies:
                self.size += value.nbytes
                self._copies[key] = value, read(value) if self.size <= self._most else torch.empty(0)
            self._found.setdefault(name, {}).setdefault(position, []).append(self._copies[key][1])
            return value

        return keep


class Pins:
    """`noise` moves each recorded value by about that share, as rounding would, which keeps its sign."""

    def __init__(self, activations: Activations, device: torch.device, noise: float = 0) -> None:
        generator = torch.Generator().manual_seed(0)

        def placed(value: torch.Tensor) -> torch.Tensor:
            if noise:
                value = value * torch.empty(value.shape).normal_(generator=generator).mul_(noise).add_(1)
            return value.to(device)

        self._gauges: list[torch.Tensor] = []
        self._pins = {
            name: {position: self._pin(list(map(placed, values))) for position, values in places.items()}
            for name, places in activations.items()
        }

    @contextmanager
    def placed(self, modules: Mapping[str, nn.Module]) -> Iterator[None]:
        with _hooked({modules[name]: pins for name, pins in self._pins.items() if name in modules}), _Recompiled():
            yield

    def distances(self) -> list[float | None]:
        """After the backward pass, how far each value was from its record. None for one that the pass did not reach."""
        return [None if gauge.grad is None else float(gauge.grad) for gauge in self._gauges]

    def _pin(self, recorded: list[torch.Tensor]) -> _Replace:
        """It keeps no count of calls, since a checkpoint runs them again and torch.compile takes no side effect."""
        gauge = torch.zeros((), device=recorded[0].device, requires_grad=True)
        self._gauges.append(gauge)

        def pin(value: torch.Tensor) -> torch.Tensor:
            alike = [one for one in recorded if one.shape == value.shape]
            if not alike:
                return value
            nearest, least = alike[0], _distance(value, alike[0])
            for other in alike[1:]:
                distance = _distance(value, other)
                nearest, least = torch.where(distance < least, other, nearest), torch.minimum(distance, least)
            pinned: torch.Tensor = _Pin.apply(value, nearest, gauge, least)  # type: ignore[no-untyped-call]
            return pinned

        return pin


class _Pin(torch.autograd.Function):
    """Gives the recorded value, and passes the gradient on. The distance comes out as the gauge's gradient."""

    @staticmethod
    def forward(
        ctx: Any, value: torch.Tensor, recorded: torch.Tensor, gauge: torch.Tensor, distance: torch.Tensor
    ) -> torch.Tensor:
        ctx.save_for_backward(distance)
        return torch.empty_like(value).copy_(recorded)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        return gradient, None, ctx.saved_tensors[0].clone(), None


class _Recompiled(TorchFunctionMode):
    """torch.compile overlooks a new hook, but builds the model once more under a new mode."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return func(*args, **(kwargs or {}))


def _distance(value: torch.Tensor, recorded: torch.Tensor) -> torch.Tensor:
    """Relative, and without the infinities of a mask."""
    difference, size = ((one.float().nan_to_num(0, 0, 0)).norm() for one in (value.detach() - recorded, recorded))
    distance: torch.Tensor = difference / size.clamp(min=1e-30)
    return distance


@contextmanager
def _hooked(replacements: Mapping[nn.Module, Mapping[int, _Replace]]) -> Iterator[None]:
    with ExitStack() as hooks:
        for module, by_position in replacements.items():
            before, after = _hooks(by_position)
            hooks.enter_context(module.register_forward_pre_hook(before))
            hooks.enter_context(module.register_forward_hook(after))
        yield


def _hooks(by_position: Mapping[int, _Replace]) -> tuple[Callable[..., Any], Callable[..., Any]]:
    def replaced(position: int, value: Any) -> Any:
        is_plain = isinstance(value, torch.Tensor) and value.layout == torch.strided and not value.is_nested
        if is_plain and position in by_position and value.requires_grad and value.is_floating_point():
            return by_position[position](value)
        return value

    def before(_: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
        return tuple(replaced(position, value) for position, value in enumerate(args))

    def after(_: nn.Module, __: Any, output: Any) -> Any:
        return replaced(_OUTPUT, output)

    return before, after
