"""Find the largest modules that convert rightly, going down from the outermost."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from hashlib import sha256
from typing import Any

import torch

from .. import results
from ..checking import coarse
from ..checking.outputs import snapshots
from ..checking.outputs.reference import Reference, badness
from ..conversions.chain import Conversion
from ..conversions.step import TOLERANCES
from ..errors import ConversionError, OutputMismatch, UsageError, one_line, ran_out_of_memory
from ..jobs.calls import Call
from ..probes.metric.examples import Examples
from ..system import clock
from ..worker import binding, converting, models, workload
from ..worker.context import BuildInputs
from ..worker.observations import Check
from . import caches, magnifying, names, obstacles, sizes
from .part import Part, Plan, WholeCall, in_one_form
from .recording import Recording, Site, record
from .selection import Selection, below

# Crossing into another runtime costs more than such a module can gain.
_LEAST_SHARE = 0.01
# Of the item's time, for the check, the timing and the metric.
_TIME_KEPT_BACK = 0.35
_CALLS_RECORDED, _CALLS_CHECKED, _CALLS_TO_CALIBRATE, _CALLS_TO_TUNE = 16, 4, 32, 8
_KEPT = "keep leaves it as it is"
_NAME_IT = "Name it in parts if that size never changes"


@dataclass(frozen=True)
class Chosen:
    """`error` is that of the part's own outputs, and `tolerance` what its precision allows."""

    site: Site
    plan: Plan
    part: Part
    error: float | None
    tolerance: float


@dataclass(frozen=True)
class Scope:
    """The user's callable and its tolerance.

    The check adds `probes` to the `timed` calls, and it is known to get the `further` ones.
    """

    function: Callable[..., Any]
    timed: Sequence[Call]
    probes: Sequence[Call]
    further: Sequence[Call]
    tolerance: float


class Chooser:
    """It leaves the model as it is. A site that is in `failures` beforehand is not tried again.

    Afterwards, `magnifies` says that the whole call is beyond its tolerance by the rounding of sound parts alone.
    """

    def __init__(self, scope: Scope, survey: Recording, selection: Selection, inputs: BuildInputs) -> None:
        self.chosen: dict[str, Chosen] = {}
        self.failures: dict[str, ConversionError | OutputMismatch] = {}
        self.magnifies = False
        self._scope, self._survey, self._selection, self._inputs = scope, survey, selection, inputs
        self._reasons: dict[str, str] = {}
        self._waiting: list[Site] = []
        self._seen: set[Site] = set()
        self._calibration: dict[str, list[Call]] = {}
        self._end = inputs.deadline - _TIME_KEPT_BACK * min(inputs.seconds_left(), 1e9)

    def choose(self) -> None:
        self._consider(self._survey.outermost.values())
        while self._waiting or self._withdraw_the_coarsest() or self._withdraw_the_unsteady():
            if self._waiting:
                # What only leads to other sites goes first, so that one recording serves all that lie below.
                self._waiting.sort(
                    key=lambda one: (obstacles.generates(one) or obstacles.wraps_a_decoder(one), one.share)
                )
                self._try(self._waiting.pop())

    def require_some(self, conversion: Conversion) -> None:
        """A row must not bear a backend's name, nor a setting pass, if nothing came of it."""
        for pattern in self._selection.patterns():
            if not any(self._selection.pattern_of(one.site) == pattern for one in self.chosen.values()):
                own = [
                    row for row in self.rows() if self._selection.pattern_of(self._survey.sites[row.name]) == pattern
                ]
                raise ConversionError(f"nothing of {pattern!r} could be converted{_listed(own)}")
        if self.chosen:
            return
        text = f"{conversion.name} could convert no part of this call{_listed(self.rows())}"
        if self.failures:
            first = next(iter(self.failures.values()))
            raise type(first)(text) from first
        raise ConversionError(text)

    def rows(self) -> list[results.Part]:
        return list({row.name: row for row in self._rows(self._survey.outermost.values(), ())}.values())

    @contextmanager
    def in_place(self, others: Iterable[tuple[Site, Callable[..., Any]]] = ()) -> Iterator[Callable[..., Any]]:
        """The user's callable, with the parts that were chosen so far."""
        parts: dict[Site, Callable[..., Any]] = {one.site: one.part for one in self.chosen.values()}
        with ExitStack() as replaced:
            for site, part in (parts | dict(others)).items():
                replaced.enter_context(names.method_replaced(site.module, site.method, part))
            yield names.looked_up_again(self._scope.function)

    def _consider(self, sites: Iterable[Site]) -> None:
        selection, new = self._selection, [site for site in sites if site not in self._seen]
        # Many equal layers are each small, and together all of the work.
        least = min(_LEAST_SHARE, max((site.share for site in new), default=0) / 10)
        for site in new:
            self._seen.add(site)
            if selection.keeps(site):
                self._reasons[site.name] = _KEPT
            elif selection.divides(site) or site.name in self.failures:
                self._consider(site.inner.values())
            elif selection.conversion_of(site) is None:
                self._reasons[site.name] = "parts does not name it"
            elif selection.is_named(site):
                self._waiting.append(site)
            elif not any(True for one in (site, *below(site)) for _ in one.module.parameters()):
                self._reasons[site.name] = "it has no weights"
            elif site.share < least:
                self._reasons[site.name] = f"it takes under {_LEAST_SHARE:.0%} of the time"
            else:
                self._waiting.append(site)

    def _try(self, site: Site) -> None:
        may_give_way = self._may_give_way(site)
        if may_give_way and self.chosen and clock.now() > self._end:
            self._reasons[site.name] = "there was no time to convert it; raise timeout"
        elif obstacles.generates(site):
            self._descend(site, "it generates in a loop, which no graph can hold")
        elif obstacles.wraps_a_decoder(site):
            self._descend(site, "it only leads to the decoder")
        elif site.has_cache and (reason := self._against_its_cache(site)):
            # Inside it there are only single layers, which a step is too short to cross into.
            self._reasons[site.name] = reason
        elif not site.has_cache and (reason := obstacles.first(self._with_calls(site))):
            self._descend(site, reason)
        elif self._must_take_any_size(site) and obstacles.takes_a_size(site):
            self._descend(site, f"it takes a whole number, which a graph would fix. {_NAME_IT}")
        else:
            try:
                self.chosen[site.name] = self._converted(site, must_be_right=may_give_way)
            except (ConversionError, OutputMismatch) as error:
                if not may_give_way or ran_out_of_memory(error):
                    error.args = (f"{site.name}: {error}",)
                    raise
                self._give_way(site, error)
        site.calls = []

    def _against_its_cache(self, site: Site) -> str | None:
        conversion = self._selection.conversion_of(site)
        if conversion and (static := converting.without_dynamic_shapes(conversion.steps)):
            return f"its key-value cache grows, and {static[0]} has no dynamic shapes"
        return obstacles.first(self._with_calls(site))

    def _may_give_way(self, site: Site) -> bool:
        return self._selection.is_auto and self._selection.pattern_of(site) is None

    def _has_dynamic_graph(self, site: Site) -> bool:
        steps = conversion.steps if (conversion := self._selection.conversion_of(site)) else ()
        return any(step.fixes_shapes for step in steps) and not converting.without_dynamic_shapes(steps)

    def _must_take_any_size(self, site: Site) -> bool:
        """A decoder has nothing to give way to."""
        return self._may_give_way(site) and not site.has_cache and self._has_dynamic_graph(site)

    def _give_way(self, site: Site, failure: ConversionError | OutputMismatch) -> None:
        self.failures[site.name] = failure
        if not site.has_cache:
            self._consider(site.inner.values())

    def _descend(self, site: Site, reason: str) -> None:
        self._reasons[site.name] = reason
        self._consider(site.inner.values())

    def _withdraw_the_coarsest(self) -> bool:
        """Parts that are each within their precision may still be too much for the whole call."""
        rounded = [one for one in self.chosen.values() if (one.error or 0) > TOLERANCES["fp32"]]
        rounded = [one for one in rounded if self._may_give_way(one.site)]
        if not rounded or not self._inputs.settings.check or clock.now() > self._end:
            return False
        tolerance = self._scope.tolerance
        if self._inputs.settings.tolerance is None:
            tolerance = max(tolerance, *(one.tolerance for one in self.chosen.values()))
        reference = self._whole
        with self.in_place() as hybrid:
            mismatch = reference.check(hybrid, tolerance).mismatch
        if mismatch:
            site = self.chosen.pop(max(rounded, key=lambda one: one.error or 0).site.name).site
            self._give_way(site, OutputMismatch(f"with it converted, the whole call's {mismatch}"))
        return bool(mismatch)

    def _withdraw_the_unsteady(self) -> bool:
        """At a near tie, a float32 part or the code after it may decide otherwise. Only the first can be helped."""
        settings, tolerance = self._inputs.settings, self._scope.tolerance
        loosest = max([tolerance, *(one.tolerance for one in self.chosen.values())])
        is_exact = settings.check and settings.tolerance is None and loosest <= TOLERANCES["fp32"]
        if not (self.chosen and is_exact) or clock.now() > self._end:
            return False
        whole, shadows = self._whole, magnifying.Shadows((one.site, one.part) for one in self.chosen.values())
        with self.in_place() as hybrid:
            if not whole.check(hybrid, tolerance).mismatch:
                return False
            of_parts = Reference(hybrid, whole.calls, settings.outputs)
        with self.in_place(shadows.stand_ins) as shadowed:
            is_explained = not of_parts.check(shadowed, tolerance).mismatch
        self.magnifies = is_explained and not shadows.wrong
        wrong = [site for site in shadows.wrong if self._may_give_way(site)]
        for site in wrong:
            del self.chosen[site.name]
            self._give_way(site, OutputMismatch(f"in the converted call, its {shadows.wrong[site]}"))
        return bool(wrong)

    def _converted(self, site: Site, *, must_be_right: bool) -> Chosen:
        conversion = self._selection.conversion_of(site)
        assert conversion is not None
        calibration = _uniform(site, self._calibration_of(site)) if conversion.calibrates else []
        recorded = _uniform(site, site.calls)
        function = caches.around(caches.as_graph(site.module, site.method)) if site.has_cache else site.function
        if self._has_dynamic_graph(site):
            calls = Examples([*recorded, *calibration]).calls()
            invented = sizes.others(function, calls, is_decoder=site.has_cache)
        else:
            calls, invented = list({call.signature(): call for call in recorded[::-1]}.values())[::-1], []
        is_steady = sizes.are_steady([*recorded, *calibration])
        plan = Plan(site.name, site.path, site.method, conversion, "", calls, calibration, site.has_cache, is_steady)
        real = [*calls[:_CALLS_CHECKED], *_of_each_kind(recorded[1:], _CALLS_CHECKED)]
        reference, wanted = Reference(function, [*real, *invented]), list(invented)
        while True:
            try:
                chosen, checks = self._built(site, replace(plan, calls=[*calls, *invented]), reference, len(real))
            except ConversionError as error:
                if not invented or ran_out_of_memory(error):
                    raise
                invented = []
                continue
            worst = max(checks[: len(real)], key=badness)
            if worst.mismatch and worst.error is None and invented:  # the graph may have fixed one of our sizes
                invented = []
                continue
            if worst.mismatch and self._inputs.settings.check and (must_be_right or self._gives_only_labels):
                mismatch = OutputMismatch(f"its {worst.mismatch}")
                mismatch.part = site.name
                raise mismatch
            right = [call for call, one in zip(wanted, checks[len(real) :], strict=True) if not one.mismatch]
            if not worst.mismatch and len(right) < len(wanted) and self._must_take_any_size(site):
                raise ConversionError(f"its graph would fix a size that the module lets vary. {_NAME_IT}")
            if worst.mismatch or all(call in right for call in invented):
                if len(invented) < len(wanted) or (self._has_dynamic_graph(site) and obstacles.takes_a_size(site)):
                    chosen.part.report.notes.append("some sizes are fixed as recorded, since its graph takes no others")
                return replace(chosen, error=worst.error)
            invented = [call for call in invented if call in right]

    def _built(self, site: Site, plan: Plan, reference: Reference, real: int) -> tuple[Chosen, list[Check]]:
        """With a check for each of the reference's calls. Those after the `real` ones may fail."""
        described = repr((plan.name, plan.conversion.name, [call.signature() for call in plan.calls]))
        plan = replace(plan, folder=f"part-{sha256(described.encode()).hexdigest()[:16]}")
        part = plan.build(site.module, self._inputs, **self._tuning(site))
        precisions = (part.report.precision, plan.conversion.precision, models.native_precision(site.module, ()))
        tolerance = max(TOLERANCES.get(one or "", TOLERANCES["fp32"]) for one in (*precisions, "fp32"))
        allowed = max(tolerance, self._inputs.settings.tolerance or 0)
        if self._inputs.quality and tolerance > TOLERANCES["fp32"]:
            allowed = max(allowed, coarse.AS_GOOD_AS_LOST)
        checks = []
        for position in range(len(reference.calls)):
            try:
                checks.append(reference.check_one(part, position, allowed))
            except Exception as error:
                if position < real:
                    raise ConversionError(f"a call of it failed: {one_line(error)}") from error
                checks.append(Check(None, "failed"))
        return Chosen(site, plan, part, None, tolerance), checks

    def _tuning(self, site: Site) -> dict[str, Any]:
        """Each part may use up as much of the limit as it and those before it have of the converted time."""
        so_far = site.share + sum(one.site.share for one in self.chosen.values())
        to_come = sum(one.share for one in self._waiting)
        share = so_far / (so_far + to_come) if to_come else 1.0
        parameters = binding.parameters_of(site.function)

        def with_candidate(answer: Callable[[Call], Any]) -> Any:
            original = site.function

            def graph(*args: Any, **kwargs: Any) -> Any:
                return answer(in_one_form(Call(args, kwargs), parameters))

            def part(*args: Any, **kwargs: Any) -> Any:
                with suppress(UsageError):  # another kind of call, which has a graph of its own
                    return (caches.around(graph) if site.has_cache else graph)(*args, **kwargs)
                return original(*args, **kwargs)

            return self.in_place([(site, part)])

        def check(answer: Callable[[Call], Any], tolerance: float) -> Check:
            reference = self._whole_to_tune
            with with_candidate(answer) as hybrid:
                return reference.check(hybrid, tolerance)

        def score(whole: Callable[[Callable[[Call], Any]], float], answer: Callable[[Call], Any]) -> float:
            with with_candidate(answer) as hybrid:
                return whole(lambda call: hybrid(*call.args, **call.kwargs))

        if quality := self._inputs.quality:
            limit = quality.limit + (1 - share) * max(quality.reference - quality.limit, 0)
            quality = replace(quality, limit=limit, score=partial(score, quality.score))
        seconds = self._inputs.seconds_left() * site.share / ((site.share + to_come) or 1)
        once_a_token = any(one.has_cache and one.count <= site.count for one in self._survey.sites.values())
        return {"quality": quality, "brief": WholeCall(check, share, once_a_token), "deadline": clock.now() + seconds}

    @cached_property
    def _whole(self) -> Reference:
        return Reference(self._scope.function, [*self._scope.timed, *self._scope.probes], self._inputs.settings.outputs)

    @cached_property
    def _gives_only_labels(self) -> bool:
        """A few labels or texts can stay the same around a broken part, so the whole call cannot judge it."""
        outputs = snapshots.answer(self._scope.function, self._scope.timed[0])
        tensors = {name: one for name, one in outputs.items() if isinstance(one, torch.Tensor)}
        return not any(one.is_floating_point() or name.endswith(snapshots.PIXELS) for name, one in tensors.items())

    @cached_property
    def _whole_to_tune(self) -> Reference:
        return Reference(self._scope.function, self._calibration_calls(_CALLS_TO_TUNE), self._inputs.settings.outputs)

    def _calibration_calls(self, most: int) -> list[Call]:
        return [call.to(self._inputs.device) for call in _spread(self._inputs.calibration, most)]

    def _with_calls(self, site: Site) -> Site:
        if not site.calls:
            calls = [*self._scope.timed, *self._scope.probes, *self._scope.further]
            for name, found in self._recorded(site, calls, _CALLS_RECORDED).items():
                self._survey.sites[name].calls = found
        if not site.calls:
            raise ConversionError(f"{site.name} ran in one pass over the batches and not in the next. Seed the call")
        return site

    def _calibration_of(self, site: Site) -> list[Call]:
        if site.name not in self._calibration:
            self._calibration = self._recorded(site, self._calibration_calls(128), _CALLS_TO_CALIBRATE)
        return _of_each_kind(self._calibration.get(site.name, []), _CALLS_TO_CALIBRATE) or site.calls

    def _recorded(self, site: Site, calls: Sequence[Call], most: int) -> dict[str, list[Call]]:
        """One pass also serves the sites that are likely to be next, if their calls fit into memory."""
        heavy = (inner for inner in below(site) if inner.share > site.share / 2)
        for wanted in ({one.name for one in (site, *heavy, *self._waiting)}, {site.name}):
            found = record(self._scope.function, calls, only=wanted, most_calls=most)
            if found.is_complete:
                break
        return {name: one.calls for name, one in found.sites.items()}

    def _rows(self, sites: Iterable[Site], above: tuple[Site, ...]) -> Iterator[results.Part]:
        for site in (site for site in sites if site in self._seen and site not in above):
            if chosen := self.chosen.get(site.name):
                yield results.Part(site.name, chosen.plan.conversion.name, site.share, output_error=chosen.error)
                continue
            inner = list(self._rows(site.inner.values(), (*above, site)))
            failure = self.failures.get(site.name)
            reason = self._reason(site)
            # Where nothing inside came out better, one row says it all.
            if reason and not any(map(self._stands_out, inner)):
                share, inner, is_notable = site.share, [], bool(failure) or reason == _KEPT
                if not failure:  # it only led to those that failed
                    reason = next((self._reason(one) for one in below(site) if one.name in self.failures), reason)
            else:
                share = max(site.share - sum(one.share for one in site.inner.values()), 0)
                is_notable = bool(failure) and not any(one.name in self.failures for one in below(site))
                reason = None if failure and not is_notable else reason
            if reason and (is_notable or share >= _LEAST_SHARE):
                yield results.Part(site.name, "EAGER", share, reason=reason)
            yield from inner

    def _stands_out(self, row: results.Part) -> bool:
        return row.conversion != "EAGER" or row.reason == _KEPT or self._survey.sites[row.name].has_cache

    def _reason(self, site: Site) -> str | None:
        failure = self.failures.get(site.name)
        return str(failure).partition("\n")[0] if failure else self._reasons.get(site.name)


def _uniform(site: Site, calls: Sequence[Call]) -> list[Call]:
    """Contiguous too, so that no step takes the strides of one call for those of all."""
    parameters = binding.parameters_of(site.function)
    copies = (caches.as_tensors(caches.kept(call)) for call in calls)
    return [in_one_form(call.map_tensors(torch.Tensor.contiguous), parameters) for call in copies]


def _of_each_kind(calls: Sequence[Call], most: int) -> list[Call]:
    kinds = workload.group(calls, lambda call: call.signature(sizes=False))
    return [call for kind in kinds for call in _spread([calls[position] for position in kind], most)]


def _spread(calls: Sequence[Call], most: int) -> list[Call]:
    return list(calls[:: 1 + max(len(calls) - 1, 0) // most])


def _listed(rows: Sequence[results.Part]) -> str:
    largest = sorted(rows, key=lambda row: -row.share)[:3]
    return "".join(f". {row.name}: {(row.reason or '').removesuffix('.')}" for row in largest)
