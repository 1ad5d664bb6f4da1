"""What one run of the unconverted model shows that could explain a failure: whom to try first, and what to say.

A clue proves nothing. A module is named only once converting it has brought the failure back.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from ...jobs import trees
from ...parts import names
from ...parts.recording import Site
from ..capture import lines
from ..capture.lines import Line
from .findings import Failure

_OPERATOR = re.compile(r"(?:\b\w+::|\baten\.|\bprims\.)(\w+)")
_READS_VALUES = ("__bool__", "__int__", "__float__", "__index__", "item", "tolist", "numpy")
_QUANTISED = ("linear", "conv1d", "conv2d", "conv3d", "addmm", "matmul", "embedding")
_FLOAT16 = torch.finfo(torch.float16)
# Below this lies a mask, which does its work as minus infinity too.
_MASK = -1e8
_VANISHING = 1e-6
# A value so many times the typical one leaves the others two or three of int8's levels.
_OUTLYING = 50
_SAMPLED = 4096


@dataclass(frozen=True)
class Clue:
    """The higher its `weight`, the sooner it is tried. One that `is_origin` rules out the modules within its site."""

    weight: float
    line: Line | None
    cause: str | None
    is_origin: bool = False


@dataclass(frozen=True)
class Suspicion:
    """What the conversion could trip over."""

    conversion: str
    failure: Failure
    precisions: frozenset[str | None]


def gather(sites: Iterable[Site], run: Callable[[], object], suspicion: Suspicion) -> dict[Site, Clue]:
    """The best clue in each site's own code, in the order in which they first ran an operator."""
    watcher = _Watcher(suspicion)
    with ExitStack() as stack:
        for site in sites:
            stack.enter_context(
                names.method_replaced(site.module, site.method, partial(watcher.within, site, site.function))
            )
        with watcher:
            run()
    return watcher.clues


def in_the_message(failure: Failure) -> str | None:
    """torch refuses a constant that float16 cannot hold, such as the -1e9 of a mask."""
    return "a number in it is beyond float16's range" if "Half without overflow" in failure.message else None


class _Watcher(TorchFunctionMode):
    def __init__(self, suspicion: Suspicion) -> None:
        super().__init__()
        self.clues: dict[Site, Clue] = {}
        self._suspicion, self._failure = suspicion, suspicion.failure
        self._operators = {name.strip("_") for name in _OPERATOR.findall(suspicion.failure.message)}
        self._raised_at = lines.in_traceback(suspicion.failure.log)
        self._running: list[Site] = []

    def within(self, site: Site, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self._running.append(site)
        try:
            return function(*args, **kwargs)
        finally:
            self._running.pop()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        name = getattr(func, "__name__", "").partition(".")[0]
        if self._running and name != "__get__":
            site, line = self._running[-1], lines.running()
            with suppress(RuntimeError, TypeError):  # sparse and nested tensors lack some reductions
                for clue in self._of(name, line, trees.tensors(args), trees.tensors(result)):
                    if site not in self.clues or clue.weight > self.clues[site].weight:
                        self.clues[site] = clue
        return result

    def _of(self, name: str, line: Line | None, given: list[torch.Tensor], made: list[torch.Tensor]) -> Iterator[Clue]:
        suspicion, failure = self._suspicion, self._failure
        is_cited = line is not None and f"{line}:" in failure.message
        is_named = name.strip("_") in self._operators
        yield Clue(2 if is_cited or (line and line == self._raised_at) else 0, line, None)
        if name in _READS_VALUES and is_cited:
            action = "branches on" if name == "__bool__" else "reads"
            yield Clue(5, line, f"it {action} a tensor's values, which one graph cannot", is_origin=True)
        if not failure.is_mismatch and any(tensor.is_complex() for tensor in (*given, *made)):
            if is_named or "complex" in failure.message.lower():
                yield Clue(5, line, f"{suspicion.conversion} cannot take the complex numbers of its {name}", is_named)
            else:
                yield Clue(1, line, None)
        if is_named:
            yield Clue(4, line, f"{suspicion.conversion} cannot take its operator {name}", is_origin=True)
        if failure.is_mismatch and "fp16" in suspicion.precisions:
            yield from _of_range(name, line, given, made)
        if failure.is_mismatch and name in _QUANTISED:
            yield from _of_outliers(name, line, given, suspicion.precisions)


def _of_range(name: str, line: Line | None, given: list[torch.Tensor], made: list[torch.Tensor]) -> Iterator[Clue]:
    taken, result = (max(map(_magnitude, tensors), default=0.0) for tensors in (given, made))
    beyond = f"is beyond float16's range, which ends at {_FLOAT16.max:g}"
    if taken > _FLOAT16.max:
        yield Clue(1, line, f"its {name.strip('_')} takes {taken:.2g}, which {beyond}")
    elif result > _FLOAT16.max:
        yield Clue(4, line, f"its {name.strip('_')} gives {result:.2g}, which {beyond}", is_origin=True)
    elif 0 < result < _VANISHING <= taken:
        yield Clue(3, line, f"its {name.strip('_')} gives at most {result:.2g}, which is below float16's range")


def _magnitude(tensor: torch.Tensor) -> float:
    if not tensor.is_floating_point() or not tensor.numel():
        return 0.0
    low, high = map(float, tensor.aminmax())
    if not (low > _MASK and high < float("inf")):
        return float(tensor.where((tensor > _MASK) & tensor.isfinite(), 0).abs().max())
    return max(-low, high)


def _of_outliers(
    name: str, line: Line | None, given: list[torch.Tensor], precisions: frozenset[str | None]
) -> Iterator[Clue]:
    rounded = next((one for one in ("int8", "int4", "int2", "int8-weights") if one in precisions), None)
    operands = [tensor for tensor in given if tensor.is_floating_point() and tensor.ndim > 1]
    for tensor in operands if rounded else ():
        is_weight = isinstance(tensor, torch.nn.Parameter)
        if not is_weight and rounded != "int8":
            continue
        sample = tensor.flatten()[torch.randint(tensor.numel(), (_SAMPLED,), generator=torch.Generator())].abs()
        typical = float(sample[sample > 0].float().quantile(0.9))
        if (ratio := (largest := _magnitude(tensor)) / typical) > _OUTLYING:
            held, kind = "weight" if is_weight else "input", (rounded or "").removesuffix("-weights")
            cause = f"the {held} of its {name} has an outlier of {largest:.2g} among values of about {typical:.2g}"
            yield Clue(4 - 1 / ratio, line, f"{cause}, and {kind} cannot hold both")
