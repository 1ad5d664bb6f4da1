"""What tuning aims at: the limit on the user's metric, or else the error budget."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from statistics import fmean
from typing import Any, TypeVar

from ....checking.outputs import comparing, padding
from ....checking.outputs.selection import Selection
from ....conversions.step import TOLERANCES
from ....errors import UsageError
from ....jobs import fingerprints
from ....jobs.calls import Call
from ....parts.part import WholeCall
from ....results import DEFAULT_ERROR_BUDGET
from ....results.cautions import OPTIMISTIC, Caution
from ....worker.context import Context, Quality
from ....worker.models import without_fused_attention
from ....worker.observations import Check
from .. import graphs
from ..graphs import Graph, Runner
from .search import Target, Verdict

Item = TypeVar("Item")

_CALLS_TO_JUDGE = 32
_CALLS_TO_RANK = 8
# The check is on other batches than the calibration's, where the error may be a little larger.
_MARGIN = 0.9


def target_of(graph: Graph, context: Context) -> Target:
    errors = _Errors(graph, context)
    quality = context.inputs.quality
    return _MetricLimit(errors, context, quality) if quality else _ErrorBudget(errors, context)


def metric_of(context: Context, candidate: Callable[..., Any]) -> float:
    """The user's metric for a model that takes calls as the context's are now."""
    assert context.inputs.quality is not None
    note_tuned_on_the_metric(context)
    return context.inputs.quality.score(_answering(context, candidate))


def _answering(context: Context, candidate: Callable[..., Any]) -> Callable[[Call], Any]:
    def answer(call: Call) -> Any:
        if call.signature(sizes=False) != context.inputs.calls[0].signature(sizes=False):
            raise UsageError("to tune by the metric, it must pass the model the same arguments as the batches do.")
        return context.adapter.restore(context.adapter.adapt(call).on(candidate))

    return answer


def note_tuned_on_the_metric(context: Context) -> None:
    text = "the metric is optimistic, as it decided when to stop tuning; confirm it on other data"
    context.report.cautions.append(Caution(OPTIMISTIC, text))


class _Errors:
    """The output check, on calibration data and against the float graph. A part is judged by the whole call."""

    def __init__(self, graph: Graph, context: Context) -> None:
        self._context, self._module = context, graph.module
        self._calls = _spread(context.calibration, _CALLS_TO_JUDGE)
        self._selection = Selection(context.settings.outputs, TOLERANCES["int8"])
        self._named = [Call((), dict(zip(context.adapter.input_names, one.args, strict=True))) for one in self._calls]
        self._masks = padding.masks_of(self._named, graph.module)

    @cached_property
    def _expected(self) -> list[comparing.Snapshot]:
        """A first draft that meets the metric's limit never needs these."""
        with without_fused_attention():
            expected = [self._snapshot(self._module, call) for call in self._calls]
            self._selection.require_matches(expected)
            answer = partial(self._snapshot, self._module)
            self._selection.axes = padding.axes_of(self._named, self._module, dict(enumerate(expected)), answer)
        return expected

    def harm(self, candidate: Runner) -> float:
        pairs = (self._pair(candidate, index) for index in _spread(range(len(self._calls)), _CALLS_TO_RANK))
        return fmean(_size(comparing.compare([pair], math.inf)) ** 2 for pair in pairs)

    def check(self, candidate: Runner, tolerance: float) -> Check:
        if whole := self._context.brief(WholeCall):
            return whole.check(
                _answering(self._context, lambda *given: candidate(*graphs.as_float32(given))), tolerance
            )
        return comparing.compare((self._pair(candidate, index) for index in range(len(self._calls))), tolerance)

    def _pair(self, candidate: Runner, index: int) -> tuple[comparing.Snapshot, comparing.Snapshot]:
        actual = self._snapshot(candidate, self._calls[index])
        return self._selection.of(actual, self._expected[index], self._masks.get(index))

    def _snapshot(self, model: Runner, call: Call) -> comparing.Snapshot:
        return comparing.snapshot(self._context.adapter.restore(model(*graphs.as_float32(call.clone().tensors()))))


class _ErrorBudget:
    advice = "Raise tolerance, or give a metric and max_metric_drop"

    def __init__(self, errors: _Errors, context: Context) -> None:
        given = context.settings.tolerance
        budget = DEFAULT_ERROR_BUDGET if given is None else given
        self.name = f"the error budget of {budget:g}"
        self.harm = errors.harm
        self._errors = errors
        self._tolerance = TOLERANCES["int8"] if given is None else given
        is_apart = fingerprints.of(context.calls[0]) not in map(fingerprints.of, context.calibration)
        whole = context.brief(WholeCall)
        self._aim = budget * (_MARGIN if is_apart else 1) * (whole.share if whole else 1)

    def verdict(self, candidate: Runner) -> Verdict:
        check = self._errors.check(candidate, self._tolerance)
        passed = not check.mismatch and _size(check) <= self._aim
        text = f"the error on the calibration data is {_size(check):.3g} and the aim {self._aim:.3g}"
        return Verdict(passed, (_size(check),), check.mismatch or text)


class _MetricLimit:
    def __init__(self, errors: _Errors, context: Context, quality: Quality) -> None:
        self.name = f"the metric's limit of {quality.limit:.4g}"
        self.advice = f"The unconverted model has {quality.reference:.4g}. Allow a lower value"
        self.harm = errors.harm
        self._errors, self._context, self._limit = errors, context, quality.limit

    def verdict(self, candidate: Runner) -> Verdict:
        tolerance = self._context.settings.tolerance
        if tolerance is not None and (check := self._errors.check(candidate, tolerance)).mismatch:
            return Verdict(False, (math.inf, _size(check)), check.mismatch)
        value = metric_of(self._context, lambda *tensors: candidate(*graphs.as_float32(tensors)))
        return Verdict(value >= self._limit, (self._limit - value,), f"the metric is {value:.4g}")


def _size(check: Check) -> float:
    return math.inf if check.error is None else check.error


def _spread(items: Sequence[Item], most: int) -> Sequence[Item]:
    return items[:: math.ceil(len(items) / most)]
