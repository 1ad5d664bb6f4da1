"""A callable that runs as it always did, with converted parts in place of some of its modules."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from torch import nn

from .. import results
from ..checking.capture import frozen
from ..checking.outputs import padding, snapshots
from ..checking.outputs.reference import Reference
from ..conversions.chain import Conversion, coarsest
from ..errors import ConversionError, OutputMismatch, ran_out_of_memory
from ..jobs import pickling, sampling, trees
from ..jobs.calls import Call
from ..results import units
from ..results.cautions import PARTIAL, Caution
from ..scenarios import GENERATION
from ..system import clock, torch_state
from ..worker import converting, finishing, models
from ..worker.context import BuildInputs, Context
from ..worker.converting import Converted, Variant
from ..worker.observations import BuildReport
from ..worker.runnable import Runnable
from ..worker.workload import Workload
from . import magnifying, names, obstacles, setups, weights
from .choosing import Chooser, Scope
from .part import Part, Plan
from .recording import Recording, record
from .selection import Selection
from .setups import Setup

_METRICS_CALLS = 4
_LEAST_HONEST_SHARE = 0.5
_PASSES, _SECONDS_FOR_PASSES = 5, 1.0


@dataclass(frozen=True)
class Subject:
    """What the worker knows of the user's model. `fresh` loads it anew, and `examples` gives the metric's calls.

    `remarks` become part of the report, whichever way it is converted.
    """

    model: nn.Module
    conversion: Conversion
    workload: Workload
    tolerance: float
    fresh: Callable[[], nn.Module]
    examples: Callable[[], Sequence[Call]]
    remarks: BuildReport


@dataclass(frozen=True)
class _Choice:
    """What the first worker found. Without `plans`, the model is converted whole.

    `share` is that of the call's time which the item's conversion takes over.
    """

    share: float = 1.0
    plans: Sequence[Plan] = ()
    rows: Sequence[results.Part] = ()
    freed: Sequence[str] = ()
    setups: Sequence[Setup] = ()
    magnifies: bool = False


class Hybrid(Converted):
    """`parts` are in place for as long as the inputs' resources last. `freed` names the weights that they replace."""

    def __init__(
        self, function: Callable[..., Any], choice: _Choice, parts: Sequence[Part], whole: BuildInputs
    ) -> None:
        self.parts, self.freed = list(zip(choice.plans, parts, strict=True)), choice.freed
        self.setups = choice.setups
        modules = names.modules_of(function)
        for plan, part in self.parts:
            whole.resources.enter_context(names.method_replaced(modules[plan.path], plan.method, part))
        report = _report(self.parts, choice.rows, weights.size_in_use(function, choice.freed))
        if choice.magnifies:
            self.least_tolerance = magnifying.MOST_ERROR
            report.notes.append(
                f"the tolerance is {magnifying.MOST_ERROR:g}, since the pipeline's own code magnifies rounding:"
                " each part is within float32's in every call"
            )
        if whole.settings.isolate:  # otherwise they may be the user's own
            weights.free(function, choice.freed)
        inputs = replace(whole, settings=replace(whole.settings, dynamic_shapes=True))
        context = Context(inputs, report)
        context.guards = [guard for part in parts for guard in part.guards]
        if waits := [wait for part in parts for wait in part.waits]:
            context.synchronize = partial(_call_each, waits)
        for text in _by_text(self.parts, lambda one: one.evidence):
            context.verify(lambda _, text=text: text)  # type: ignore[misc]
        variant = Variant(names.looked_up_again(function), context, list(range(len(inputs.calls))))
        super().__init__([variant], inputs, report, converting.any_call)


def convert(subject: Subject, inputs: BuildInputs) -> Converted | None:
    """None if the model is to be converted whole, in the usual way."""
    settings, function = inputs.settings, models.unwrapped(subject.model)
    # A search's rough probes share the folder, and choose without a check.
    file = "parts.pt" if settings.check else "unchecked-parts.pt"
    if (stored := inputs.store.folder / file / file).exists():
        choice: _Choice = pickling.load(stored, inputs.device)
        modules = names.modules_of(function)
        parts = [plan.build(modules[plan.path], inputs) for plan in choice.plans]
        return _assembled(subject, choice, parts, inputs)
    is_pipeline = _is_pipeline(subject, inputs)
    if not (is_pipeline or settings.parts or settings.keep):
        return None
    choice, parts = _chosen(subject, inputs, is_pipeline=is_pipeline)
    inputs.store.artifact(file, partial(pickling.save, choice))
    return _assembled(subject, choice, parts, inputs)


def _assembled(subject: Subject, choice: _Choice, parts: Sequence[Part], inputs: BuildInputs) -> Converted | None:
    if choice.share < _LEAST_HONEST_SHARE:
        runs = f"{subject.conversion.name} runs only {units.share(choice.share)}"
        subject.remarks.cautions.append(Caution(PARTIAL, f"{runs} of the call's work, by the unconverted call's time"))
    return Hybrid(models.unwrapped(subject.model), choice, parts, inputs) if parts else None


def _is_pipeline(subject: Subject, inputs: BuildInputs) -> bool:
    """Only a conversion that captures a graph pays a call to find out."""
    model, call = subject.model, subject.workload.calls[0].to(inputs.device)
    if subject.conversion.spreads or next(model.parameters(), None) is None:
        return False
    return is_no_graph(model, call) if any(step.fixes_shapes for step in inputs.steps) else not call.tensors()


def is_no_graph(model: nn.Module, call: Call) -> bool:
    """Whether it takes or returns something else than tensors, or generates."""
    if not call.tensors() or (isinstance(model, models.Method) and model.name == "generate"):
        return True
    with torch_state.random_state_kept(), suppress(Exception):  # it comes again at the first call, which explains it
        try:
            frozen.require_tensor_inputs(model, call)
        except ConversionError:
            return True
        return not trees.tensors(finishing.finished(call.on(model)))
    return False


def _chosen(subject: Subject, inputs: BuildInputs, *, is_pipeline: bool) -> tuple[_Choice, list[Part]]:
    function, conversion = models.unwrapped(subject.model), subject.conversion
    selection = Selection(inputs.settings, conversion, is_pipeline=is_pipeline)
    timed = [call.to(inputs.device) for call in subject.workload.timed]
    survey = _survey(function, timed)
    selection.require_matches(names.modules_of(function), survey.sites)
    # Weights can be changed where they are, and then the loop's cache needs no crossing.
    edits_in_place = selection.is_open and not any(step.fixes_shapes for step in inputs.steps)
    if edits_in_place and conversion.suits(GENERATION) and any(map(obstacles.generates, survey.sites.values())):
        return _Choice(sum(site.share for site in survey.outermost.values())), []
    probes = _taken(subject.model, subject.workload.calls[len(timed) :], inputs)
    scope = Scope(function, timed, probes, _further_calls(subject, inputs), subject.tolerance)
    chooser = Chooser(scope, survey, selection, inputs)
    if selection.is_open and not is_pipeline:
        try:
            _require_right_as_a_whole(subject, inputs)
            return _Choice(), []
        except (ConversionError, OutputMismatch) as error:
            if ran_out_of_memory(error) or not any(site.path for site in survey.sites.values()):
                raise
            chooser.failures |= {name: error for name, site in survey.outermost.items() if not site.path}
    chooser.choose()
    if edits_in_place and is_pipeline and not (chooser.chosen or chooser.failures):
        return _Choice(), []
    chooser.require_some(conversion)
    chosen = list(chooser.chosen.values())
    methods = [(one.site.module, one.site.method) for one in chosen]
    with setups.noted(methods) as read:
        freed = weights.needless(function, timed, methods)
    rows = _timed_rows(chooser, scope, survey.seconds)
    share = sum(row.share for row in rows if row.conversion == conversion.name)
    choice = _Choice(share, [one.plan for one in chosen], rows, freed, read, chooser.magnifies)
    return choice, [one.part for one in chosen]


def _survey(function: Callable[..., Any], calls: Sequence[Call]) -> Recording:
    """With shares by each site's quickest pass, so that neither a first call nor a stall decides what is converted."""
    passes = [record(function, calls, wanted=lambda _: False) for _ in _few_passes()]
    whole = min(one.seconds for one in passes) or 1
    for name, site in passes[-1].sites.items():
        site.share = min(whole, *(one.sites[name].seconds for one in passes if name in one.sites)) / whole
    return passes[-1]


def _few_passes() -> Iterator[None]:
    end = clock.now() + _SECONDS_FOR_PASSES
    for number in range(_PASSES):
        if number < 2 or clock.now() < end:
            yield


def _require_right_as_a_whole(subject: Subject, inputs: BuildInputs) -> None:
    """On a copy. What it builds is reused."""
    fresh = subject.fresh()
    if reason := subject.conversion.refusal(models.as_module(models.unwrapped(fresh))[1]):
        raise ConversionError(reason)
    calls = _taken(subject.model, subject.workload.calls, inputs)
    with ExitStack() as resources:
        runnable = Runnable(converting.convert(fresh, replace(inputs, resources=resources)), subject.workload)
        runnable.evidence()
        if inputs.settings.check:
            reference = Reference(models.unwrapped(subject.model), calls, inputs.settings.outputs)
            with runnable.explained():
                if mismatch := reference.check(runnable.converted, subject.tolerance).mismatch:
                    raise OutputMismatch(f"its {mismatch}")


def _further_calls(subject: Subject, inputs: BuildInputs) -> list[Call]:
    """Some of the metric's, and ours with other rows or padding, for which a part may get another kind of call."""
    examples, first = subject.examples(), subject.workload.calls[0]
    found = [examples[at] for at in sampling.spread(list(map(sampling.size_of, examples)), _METRICS_CALLS)]
    ours = []
    if (rows := first.batch_size()) and not first.has_sound():
        ours.append(_with_unequal_texts(first.take(np.zeros(1 if rows > 1 else 2, int))))
    ours += filter(None, [padding.with_other_mask(first, models.unwrapped(subject.model))])
    return [*(call.to(inputs.device) for call in found), *_taken(subject.model, ours, inputs)]


def _with_unequal_texts(call: Call) -> Call:
    """transformers passes a mask on only where something is padded."""

    def unequal(value: Any) -> Any:
        is_pair = isinstance(value, list) and len(value) == 2 and isinstance(value[0], str)
        return [value[0], " ".join(value)] if is_pair and value[0] == value[1] else value

    return Call(tuple(map(unequal, call.args)), {name: unequal(value) for name, value in call.kwargs.items()})


def _taken(model: nn.Module, calls: Sequence[Call], inputs: BuildInputs) -> list[Call]:
    """A call of our own making need not suit the model."""
    found = []
    for call in calls:
        with suppress(Exception):
            snapshots.answer(model, placed := call.to(inputs.device))
            found.append(placed)
    return found


def _timed_rows(chooser: Chooser, scope: Scope, seconds_for_all: float) -> list[results.Part]:
    """Each part's speed-up in its place, from the quickest of a few passes with and without the parts, in turns.

    A module may also run inside another part. That time is the other's, and must not count twice.
    """
    seconds: dict[tuple[str, bool], float] = {}
    watch = partial(record, scope.function, only=chooser.chosen, wanted=lambda _: False)
    # Of slow calls a few are enough, if they reach every part.
    calls = scope.timed[:: 1 + int(seconds_for_all / _SECONDS_FOR_PASSES)]
    if len(calls) < len(scope.timed) and chooser.chosen.keys() - watch(calls).sites.keys():
        calls = scope.timed
    for _ in _few_passes():
        with chooser.in_place():
            after = watch(calls)
        before = watch(calls)
        for name in chooser.chosen:
            if name not in after.sites:
                raise ConversionError(f"the whole call did not run the converted {name}")
            for key, site in (((name, True), after.sites[name]), ((name, False), before.sites[name])):
                seconds[key] = min(site.outermost_seconds, seconds.get(key, site.outermost_seconds))

    def timed(row: results.Part) -> results.Part:
        site, speedup = before.sites[row.name], seconds[row.name, False] / (seconds[row.name, True] or math.inf)
        return replace(row, share=row.share * site.outermost_seconds / site.seconds, speedup=speedup)

    return [timed(row) if row.name in chooser.chosen else row for row in chooser.rows()]


def _report(parts: Sequence[tuple[Plan, Part]], rows: Sequence[results.Part], other_bytes: int) -> BuildReport:
    reports = [part.report for _, part in parts]
    joined = BuildReport(precision=coarsest(report.precision for report in reports), parts=tuple(rows))
    for name in ("model_size", "graph_breaks", "recompiles", "layers_converted", "layers_unconverted"):
        known = [getattr(report, name) for report in reports if getattr(report, name) is not None]
        setattr(joined, name, sum(known) if known else None)
    for name in ("fell_back", "device_allocator", "exceeds_threads", "restarts_threads"):
        setattr(joined, name, any(getattr(report, name) for report in reports))
    joined.model_size = joined.model_size and joined.model_size + other_bytes
    joined.notes = _by_text(parts, lambda report: report.notes)
    joined.cautions = [caution for report in reports for caution in report.cautions]
    return joined


def _by_text(parts: Sequence[tuple[Plan, Part]], said: Callable[[BuildReport], Iterable[str]]) -> list[str]:
    """Each text once, after the parts that it is about."""
    about: dict[str, list[str]] = {}
    for plan, part in parts:
        for text in dict.fromkeys(said(part.report)):
            about.setdefault(text, []).append(plan.name)
    return [f"{units.listed(those)}: {text}" for text, those in about.items()]


def _call_each(functions: Iterable[Callable[[], None]]) -> None:
    for function in functions:
        function()
