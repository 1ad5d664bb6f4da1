"""One method of one module, converted on the calls that the pipeline made."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import nn

from ..conversions.chain import Conversion
from ..conversions.step import Form
from ..errors import ConversionError, one_line
from ..jobs import trees
from ..jobs.calls import Call
from ..worker import binding, converting, models, saving
from ..worker.context import BuildInputs
from ..worker.observations import BuildReport, Check
from ..worker.runnable import verified
from ..worker.timing.timers import Request
from . import caches, stand_ins

_Parameter = inspect.Parameter


class Part(Protocol):
    """What a hybrid needs of a converted part. It is called as the module's method is.

    `returns` are the floating types that its outputs are cast back to, if they need that.
    """

    report: BuildReport
    guards: list[Callable[[], AbstractContextManager[Any]]]
    waits: list[Callable[[], None]]
    returns: tuple[torch.dtype, ...]

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any: ...

    def save(self, folder: Path, module: nn.Module) -> None:
        """Write a folder that `load` opens. `module` is unconverted, and stays so."""


@dataclass(frozen=True)
class Plan:
    """How the first worker converted a part, so that later ones do the same and find its builds in `folder`.

    If it `has_cache`, the `calls` hold the cache as tensors. `is_steady` is as in `BuildInputs`.
    """

    name: str
    path: str
    method: str
    conversion: Conversion
    folder: str
    calls: Sequence[Call]
    calibration: Sequence[Call] = ()
    has_cache: bool = False
    is_steady: bool = False

    def build(self, module: nn.Module, whole: BuildInputs, **tuning: Any) -> Part:
        """`module` stays as it is. `tuning` are further fields of the part's `BuildInputs`."""
        return _ConvertedPart(self, module, whole, tuning)


@dataclass(frozen=True)
class WholeCall:
    """Tells a step that tunes a part how the user's call fares with it. It may use `share` of the error budget.

    A part that runs `once_a_token` spends its time on reading its weights, and not on arithmetic.
    """

    check: Callable[[Callable[[Call], Any], float], Check]
    share: float
    once_a_token: bool


class _ConvertedPart:
    def __init__(self, plan: Plan, module: nn.Module, whole: BuildInputs, tuning: dict[str, Any]) -> None:
        self._plan, self._parameters = plan, binding.parameters_of(getattr(module, plan.method))
        self._suitable = {call.signature() for call in plan.calls}
        model, form = models.as_module(self._method_of(module))
        if reason := plan.conversion.refusal(form):
            raise ConversionError(reason)
        types = _floating_types(plan.calls[0].on(model))
        with ExitStack() as resources:
            self._converted = converting.convert(model, self._inputs(whole, resources, tuning))
            contexts = [variant.context for variant in self._converted.variants]
            self.report = self._converted.report
            self.returns = () if set(self._verified_types()) <= set(types) else types
            whole.resources.push(resources.pop_all())
        self.guards = [guard for context in contexts for guard in context.guards]
        self.waits = [context.synchronize for context in contexts if context.synchronize]
        self._run = stand_ins.with_outputs_in(self.returns, self._converted)
        if any(step.produces is Form.FINISHED and not step.fixes_shapes for step in plan.conversion.steps):
            self._run = _outside_inference_mode(self._run)
        self._call = caches.around(self._on_tensors) if plan.has_cache else self._on_tensors

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._call(*args, **kwargs)

    def _on_tensors(self, /, *args: Any, **kwargs: Any) -> Any:
        call = in_one_form(Call(args, kwargs), self._parameters)
        if (signature := call.signature()) not in self._suitable:
            self._require_suitable(call, signature)
        return self._run(*call.args, **call.kwargs)

    def save(self, folder: Path, module: nn.Module) -> None:
        def original(device: torch.device) -> nn.Module:
            return models.as_module(self._method_of(module))[0].to(device)

        saving.write(self._plan.conversion, original, self._converted, self._plan.calls, folder)

    def _method_of(self, module: nn.Module) -> Any:
        twin = stand_ins.own_copy(module)
        if self._plan.has_cache:
            return caches.as_graph(twin, self._plan.method)
        return twin if self._plan.method == "forward" else getattr(twin, self._plan.method)

    def _inputs(self, whole: BuildInputs, resources: ExitStack, tuning: dict[str, Any]) -> BuildInputs:
        plan = self._plan
        dynamic = whole.settings.dynamic_shapes or len({call.signature() for call in plan.calls}) > 1
        own = {"steps": plan.conversion.steps, "calibration": plan.calibration, "resources": resources, **tuning}
        own |= {"is_part": True, "is_steady": plan.is_steady}
        inputs = whole.for_calls(plan.folder, plan.calls, dynamic=dynamic, saves=whole.saves, **own)
        return replace(inputs, settings=replace(inputs.settings, outputs=None))

    def _verified_types(self) -> list[torch.dtype]:
        """Make each build's first call, and gather its evidence."""
        types: list[torch.dtype] = []
        for variant in self._converted.variants:
            try:
                types += _floating_types(self._plan.calls[variant.positions[0]].on(self._converted))
            except ConversionError:
                raise
            except Exception as error:
                raise ConversionError(f"a call of it failed: {one_line(error)}") from error
            request = Request(variant.model, variant.context.calls[0])
            self.report.evidence += filter(None, (verified(one, request) for one in variant.context.verifications))
        return types

    def _require_suitable(self, call: Call, signature: Hashable) -> None:
        if not self._converted.suits(call) and any(step.fixes_shapes for step in self._plan.conversion.steps):
            static = converting.without_dynamic_shapes(self._plan.conversion.steps)
            fix = f"{static[0]} has no dynamic shapes" if static else "add a batch that leads to such a call"
            raise ConversionError(f"{self._plan.name} was not built for this call on {call.shapes()}: {fix}")
        self._suitable.add(signature)


def in_one_form(call: Call, parameters: Sequence[inspect.Parameter]) -> Call:
    """Required arguments by position, others by name, and no defaults: one graph serves each way to spell a call."""
    positional = [one for one in parameters if one.kind <= _Parameter.POSITIONAL_OR_KEYWORD]
    if len(call.args) > len(positional) or any(one.kind is _Parameter.POSITIONAL_ONLY for one in positional):
        return call
    given = {one.name: value for one, value in zip(positional, call.args, strict=False)} | call.kwargs
    args = tuple(given.pop(one.name) for one in positional if one.default is one.empty and one.name in given)
    declared = {one.name: given.pop(one.name) for one in parameters if one.name in given}
    defaults = {one.name: one.default for one in parameters}
    return Call(args, {name: one for name, one in declared.items() if not _is_same(one, defaults[name])} | given)


def _outside_inference_mode(compiled: Callable[..., Any]) -> Callable[..., Any]:
    """For a pipeline's inference tensors, torch.compile would make other code than the one that was checked."""

    def call(*args: Any, **kwargs: Any) -> Any:
        with torch.inference_mode(False), torch.no_grad():
            args, kwargs = trees.map_tensors(lambda one: one.clone() if one.is_inference() else one, (args, kwargs))
            return compiled(*args, **kwargs)

    return call


def _is_same(value: Any, default: Any) -> bool:
    return type(value) is type(default) and isinstance(value, bool | int | float | str | None) and value == default


def _floating_types(outputs: Any) -> tuple[torch.dtype, ...]:
    return tuple(dict.fromkeys(tensor.dtype for tensor in trees.tensors(outputs) if tensor.is_floating_point()))
