"""Apply a conversion's steps, once for each input shape where they fix shapes."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import nn

from ..conversions.chain import coarsest
from ..conversions.step import Step
from ..errors import AlmaError, ConversionError, one_line
from ..jobs.calls import Call
from ..results.cautions import OPTIMISTIC, Caution
from ..saved.engine import Engine
from . import binding, finishing, models, workload
from .context import BuildInputs, Context
from .observations import BuildReport
from .workload import Kind


@dataclass(frozen=True)
class Variant:
    """A converted model, and the positions in the workload of the calls that it serves."""

    model: Callable[..., Any]
    context: Context
    positions: list[int]


class Converted:
    """The converted model, which is called as the original is and returns the same structure.

    `report` says what the steps did. The checks in each variant's context add to it after the first calls.
    Its outputs may be off by `least_tolerance`, whatever its precision.
    """

    least_tolerance = 0.0

    def __init__(self, variants: Sequence[Variant], inputs: BuildInputs, report: BuildReport, kind: Kind) -> None:
        self.variants, self.inputs, self.report = variants, inputs, report
        self.is_eager = not inputs.steps
        self._kind = kind
        self._by_kind = {kind(call): variant for variant in variants for call in variant.context.inputs.calls}

    def suits(self, call: Call) -> bool:
        """Whether it takes the call as it is, and without compiling again."""
        variant = self._by_kind.get(self._kind(call))
        if variant is None:
            return False
        own = variant.context.inputs.calls
        if any(call.signature() == one.signature() for one in own):
            return True
        if self._kind is any_call:
            return variant.context.settings.dynamic_shapes or not variant.context.guards
        sizes = ([size for array in one.arrays() for size in array.shape] for one in (call, *own))
        return all(new in known or len(set(known)) > 1 for new, *known in zip(*sizes, strict=True))

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        call = Call(args, kwargs)
        variant = self._by_kind.get(self._kind(call))
        if variant is None:
            raise ConversionError(f"the conversion was not built for inputs of the shapes {call.shapes()}")
        adapted = variant.context.adapter.adapt(call)
        try:
            outputs = variant.model(*adapted.args, **adapted.kwargs)
        except Exception as error:
            if refusal := variant.context.store.record.refusal(error):
                raise refusal from error
            raise
        return variant.context.adapter.restore(
            outputs if finishing.unfinished_part(outputs) is None else finishing.finished(outputs)
        )


def convert(model: nn.Module, inputs: BuildInputs) -> Converted:
    """The steps may change `model` in place."""
    steps, given, dynamic = inputs.steps, inputs.calls, inputs.settings.dynamic_shapes
    report = BuildReport()
    report.precision = coarsest(step.precision for step in steps) or models.native_precision(model, given[0])
    context = Context(inputs, report, binding.parameters_of(models.unwrapped(model)))
    split = next((index for index, step in enumerate(steps) if step.fixes_shapes), len(steps))
    shared, per_shape = steps[:split], steps[split:]
    if steps and finishing.is_lazy(model):
        model = finishing.Finishing(model)
    model = _apply(model, shared, context)
    static = without_dynamic_shapes(per_shape)
    kind: Kind = partial(Call.signature, sizes=bool(static) or not dynamic) if per_shape else any_call
    groups = workload.group(given, kind)
    if len(groups) > 1:
        cause = f", as {static[0]} has no dynamic shapes" if static and dynamic else ""
        context.note(f"converted once for each of {len(groups)} input shapes{cause}")
    variants = []
    for number, positions in enumerate(groups, start=1):
        branch = context.branch(f"shape-{number}", positions, kind)
        if inputs.calibration and not branch.inputs.calibration and any(step.calibrates for step in per_shape):
            text = f"no calibration batch fits the inputs {given[positions[0]].shapes()}, so they calibrated themselves"
            report.cautions.append(Caution(OPTIMISTIC, f"{text}, which is optimistic"))
        # Later steps may change weights in place.
        source = copy.deepcopy(model) if len(per_shape) > 1 and number < len(groups) else model
        variants.append(Variant(_apply(source, per_shape, branch), branch, positions))
    report.model_size = report.model_size or models.weights_size(variants[0].model)
    if per_shape:
        report.recompiles = len(groups) - 1
    unwrapped = [Variant(models.unwrapped(v.model), v.context, v.positions) for v in variants]
    return Converted(unwrapped, inputs, report, kind)


def without_dynamic_shapes(steps: Sequence[Step]) -> list[str]:
    """The names of the steps that need a build for each shape."""
    return [step.name for step in steps if step.fixes_shapes and not step.supports_dynamic_shapes]


def any_call(_: Call) -> None:
    """Where no step fixes shapes, one model serves every call."""


def _apply(model: Any, steps: Sequence[Step], context: Context) -> Any:
    for step in steps:
        try:
            function = step.function()
            converted = function(_as_module(model), context, **step.options) if function else model
        except AlmaError:
            raise
        except Exception as error:
            refusal = context.store.record.refusal(error)  # of a batch that calibrates
            raise refusal or ConversionError(f"{step.name} failed: {one_line(error)}") from error
        if not (callable(converted) or isinstance(converted, Engine)):
            raise ConversionError(f"{step.name} must return the converted model, and returned {converted!r:.80}")
        model = converted
    return model


def _as_module(model: Any) -> nn.Module:
    """A step may return any callable, and the next one needs a module."""
    module, _ = models.as_module(model)
    if module is not model:
        module.training = False
    return module
