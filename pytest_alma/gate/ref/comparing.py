"""Take pairs of processes until throughput and every gated figure are decided."""

from __future__ import annotations

from dataclasses import replace
from statistics import fmean, geometric_mean, median
from typing import Any

from ...errors import AlmaError
from ...jobs.job import Job
from ...measure import stalls
from ...measure.stalls import Stalls
from ...probes import Probe
from ...probes.memory import MEMORY
from ...results import Comparison, Verdict, units
from ...scenarios.generation.token_chunks import CHUNKS, WARM_CHUNKS
from ...session.judging import Measured
from .. import causes, stopping
from ..stopping import UntilPrecise
from . import verdicts
from .figures import Earlier, OtherFigures
from .pairs import Incomparable, Pair, Pairs, Vetting

_STALLS_PER_PAIR = 3
# As a share of the limit.
_COLD_BIAS = 0.4


class PairedComparison:
    """`items` counts those that share the run's false alarms."""

    def __init__(
        self, measured: Measured, reference: Job, vet: Vetting, items: int, earlier: Earlier | None = None
    ) -> None:
        self._measured = measured
        self._settings = measured.experiment.settings
        self._pairs = Pairs(measured, reference, vet)
        self._others = OtherFigures(measured, self._pairs, items, earlier)
        timing = measured.trial.candidate.timing
        self._watched = stalls.found_in(timing.all_turns if timing else ())
        self._stalls = self._watched if stopping.matter(self._watched, self._settings.max_regression) else None
        self._timed: list[Pair] = []
        self._cold_biases: list[float] = []

    def run(self, blank: Comparison) -> tuple[Verdict, Comparison]:
        deadline, verdict, taken = self._measured.bench.deadline, None, 0
        while verdict is None or self._others.undecided:
            start, taken = deadline.elapsed, taken + 1
            others = self._others
            pair = self._pairs.take(
                *self._plan(verdict), afresh=others.need_fresh_builds, request_rate=others.request_rate
            )
            if (bias := pair.cold_bias()) is not None:
                self._cold_biases.append(bias)
            # The first pair includes the reference's conversion, so it says little about the next.
            out_of_time = taken > 1 and deadline.elapsed + 3 * (deadline.elapsed - start) > deadline.timeout
            others.add(pair, last=out_of_time)
            if verdict is None:
                self._timed.append(pair)
                verdict = self._verdict(blank.max_regression, last=out_of_time)
            # Throughput and its phases time the same calls. Once one has failed the item, no pair is spent on the rest.
            if self._timed and (verdict == "slower" or others.has_slower_phase):
                others.settle_phases()
                verdict = verdict or self._verdict(blank.max_regression, last=True)
        comparison = replace(
            self._with_change(blank), figures=self._others.conclude(), watched_calls=self._watched.calls
        )
        if verdict == "inconclusive":
            count = len(self._timed)
            budget = "all that the timeout setting allows" if count < verdicts.MOST_PAIRS else "the most that are taken"
            budget = "enough to fail it by a phase" if self._others.has_slower_phase else budget
            reason = f"{count} pairs of processes, {budget}, did not show which side of the limit it is on"
            comparison = replace(comparison, reason=reason)
        return verdict, comparison

    def with_causes(self, comparison: Comparison) -> Comparison:
        """Why the model got slower."""
        facts = self._timed[0].reference.facts
        assert facts is not None
        differences = causes.differences(facts, self._measured.result)
        differences += causes.changed_values(*(job.origin.torch_settings for job in self._pairs.jobs[::-1]))
        differences += self._changes_by_phase()
        after, before = self._stalls_of_each_side()
        if self._stalls and after.count and after.share - before.share > -(comparison.change or 0) / 3:
            length = units.duration(after.seconds / after.count)
            differences.append(f"about one call in {after.period:,} stalls, for {length}")
        try:
            operators, remarks = self._operators()
        except (AlmaError, Incomparable) as error:
            operators, remarks = (), [f"the operators could not be profiled: {error}"]
        return replace(comparison, operators=operators, differences=(*differences, *remarks))

    def _changes_by_phase(self) -> list[str]:
        seconds = {}
        for name in self._measured.result.phases:
            if known := [
                (after, before) for after, before in (p.seconds_of(name) for p in self._timed) if after and before
            ]:
                before = median(before for _, before in known)
                seconds[name] = before, before * median(after / before for after, before in known)
        return causes.by_phase(seconds, self._settings.max_regression)

    def _plan(self, verdict: Verdict | None) -> tuple[UntilPrecise | None, set[Probe[Any]]]:
        """A generation that is timed in chunks makes no call that decides nothing, since each takes seconds."""
        others, probes = self._others, set(self._others.probes())
        if CHUNKS not in probes or self._stalls or others.is_open("p99"):
            return self._until(verdict), probes
        if not others.is_open("peak_memory", "peak_device_memory"):
            probes.discard(MEMORY)
        if verdict is not None and not others.is_open("time_per_token"):
            probes.discard(CHUNKS)
        # A pass without a warm-up counts only once the pairs have shown that it gives the same change.
        if not self._cold_biases or abs(fmean(self._cold_biases)) > _COLD_BIAS * self._settings.max_regression:
            probes = {WARM_CHUNKS if probe is CHUNKS else probe for probe in probes}
        return None, probes

    def _until(self, verdict: Verdict | None) -> UntilPrecise:
        max_time = self._settings.max_time
        if verdict is None and self._stalls:
            # Each side must get as far as the item's own measurement, where a fresh process stalled.
            until = UntilPrecise(2.5 * max_time, least_calls=_STALLS_PER_PAIR * self._stalls.period)
        elif verdict is None and len(self._timed) >= 2:
            until = UntilPrecise(max_time)
        else:
            until = UntilPrecise.at_first(max_time, self._settings.max_regression)
        return replace(until, least_latencies=self._others.least_latencies)

    def _verdict(self, limit: float, *, last: bool) -> Verdict | None:
        if self._stalls and self._stall_alike(limit):
            self._stalls = None
        verdict = verdicts.decide(
            self._changes(), limit, self._others.decisions, last=last, scattered=bool(self._stalls)
        )
        if verdict == "slower" and not self._stalls and not last:
            # A commit that removes stalls may be faster in all, although its typical call is slower.
            after, before = self._stalls_of_each_side()
            if before.count >= _STALLS_PER_PAIR and before.share - after.share > max(limit, 0.05):
                self._stalls, self._timed = before, []
                return None
        return verdict

    def _stall_alike(self, limit: float) -> bool:
        """Then the stalls are the machine's, or older than the change, and counting them would only add noise."""
        after, before = self._stalls_of_each_side()
        return abs(after.share - before.share) < limit / 2

    def _changes(self) -> list[float]:
        return [pair.change(with_stalls=bool(self._stalls)) for pair in self._timed]

    def _stalls_of_each_side(self) -> list[Stalls]:
        sides = zip(*self._timed, strict=True)
        return [stalls.found_in([t for one in side if one.timing for t in one.timing.all_turns]) for side in sides]

    def _with_change(self, blank: Comparison) -> Comparison:
        changes = self._changes()
        found = verdicts.estimate(changes) if len(changes) > 1 else None
        change = found.change if found else changes[0]
        # The item's own figure, so that it has only one. The ref's follows from the paired change.
        throughput = self._measured.result.throughput
        assert throughput is not None
        return replace(
            blank,
            throughput=throughput,
            reference_throughput=throughput / (1 + change),
            change=change,
            interval=found.interval if found else None,
            pairs=tuple(changes),
        )

    def _operators(self) -> causes.Explanation:
        result = self._measured.result
        # From the pairs alone: a figure that was taken at another moment may not fit theirs.
        now, then = map(geometric_mean, zip(*(pair.seconds_per_call() for pair in self._timed), strict=True))
        after, before = self._pairs.profiles(eager=False)
        if self._measured.experiment.conversion.is_eager or causes.shows_operators(after, now):
            return causes.explain(before, after, then, now, rare=bool(self._stalls))
        after, before = self._pairs.profiles(eager=True)
        return causes.explain_by_eager(before, after, result.conversion)
