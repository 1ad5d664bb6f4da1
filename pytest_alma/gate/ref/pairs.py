"""Measure a job beside the same job at another commit, in a fresh pair of workers."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from statistics import fmean, median
from typing import Any, NamedTuple

from ...errors import AlmaError
from ...jobs.job import Job
from ...measure import stalls
from ...measure.measurement import Measurement, raise_any_error
from ...measure.measuring import measure
from ...measure.rounds import Until
from ...probes import Probe
from ...probes.files import MODULE_FILES
from ...probes.profiling import OPERATORS
from ...results import Round, statistics
from ...scenarios.generation.token_chunks import CHUNKS, FIRST_TOKENS, WARM_CHUNKS, Progress
from ...session import reference_metric
from ...session.judging import Measured
from .. import causes, reruns
from ..checkout.confinement import Confinement
from . import advice

# Gets the module files of the candidate's worker and of the reference's, and raises if they are the wrong ones.
Vetting = Callable[[Mapping[str, str], Mapping[str, str]], None]

# In their first calls, the two sides' threads fight for the cores. Only a longer conversion makes up for that.
_WORTH_OVERLAPPING = 2.0


class Incomparable(Exception):
    """The other commit has the benchmark, but gives nothing to compare with."""

    def __init__(self, reason: str, fix: str) -> None:
        super().__init__(reason)
        self.advice = fix


@contextmanager
def _blamed_on_the_ref() -> Iterator[None]:
    try:
        yield
    except AlmaError as error:
        raise Incomparable(f"it does not run there: {error}", advice.for_failure(str(error))) from error


class Pair(NamedTuple):
    candidate: Measurement
    reference: Measurement

    def change(self, *, with_stalls: bool = False) -> float:
        """In throughput. Without stalls it is that of the typical round, which the machine's stalls do not move."""
        if not with_stalls:
            rounds = [Round(1, after.seconds, 1, before.seconds) for after, before in self._warm_passes()]
            return statistics.speedup(rounds or self.candidate.rounds(self.reference)) - 1
        after, before = (stalls.overall_pace(side.timing.turns) for side in self if side.timing)
        return before / after - 1

    def seconds_of(self, phase: str) -> tuple[float, float] | tuple[None, None]:
        """A part of a call, after and before. The ref's is its median, and the other follows from the paired rounds."""
        rounds = self.candidate.phase_rounds(phase, self.reference)
        if phase == "prompt" and FIRST_TOKENS.of(self.candidate):
            timed = zip(*(FIRST_TOKENS.of(side) or () for side in self), strict=True)
            rounds = tuple(Round(self._calls, after, self._calls, before) for after, before in timed)
        if phase == "decoding" and (passes := self._warm_passes()):
            tokens = max(passes[0][1].steps - self._calls, 1)
            rounds = tuple(Round(tokens, new.decoding_seconds, tokens, old.decoding_seconds) for new, old in passes)
        if not rounds:
            return None, None
        typical = [one.reference_seconds / one.samples for one in rounds if one.reference_seconds]
        before = median(self.reference.phases().get(phase) or typical)
        return before / statistics.speedup(rounds), before

    def seconds_per_call(self) -> list[float]:
        """After and before."""
        if not self.candidate.timing and (passes := self._warm_passes()):
            return [fmean(one.seconds for one in side) / self._calls for side in zip(*passes, strict=True)]
        return [stalls.overall_pace(side.timing.turns) for side in self if side.timing]

    def cold_bias(self) -> float | None:
        """How much more of a slowdown the first pass in chunks showed than the later ones, as a cache would make it."""
        ratios = [after.seconds / before.seconds for after, before in self._passes()]
        return ratios[0] / fmean(ratios[1:]) - 1 if len(ratios) > 1 else None

    @property
    def _calls(self) -> int:
        return len(self.reference.loaded.labels) if self.reference.loaded else 1

    def _warm_passes(self) -> list[tuple[Progress, Progress]]:
        """The first of several is the warm-up."""
        return self._passes()[1:] or self._passes()

    def _passes(self) -> list[tuple[Progress, Progress]]:
        after, before = (CHUNKS.of(side) or WARM_CHUNKS.of(side) or [] for side in self)
        return list(zip(after, before, strict=True))


class Pairs:
    """The two jobs have folders of their own, so each reuses what it built and never sees the other's."""

    def __init__(self, measured: Measured, reference: Job, vet: Vetting) -> None:
        self._measured = measured
        first = measured.trial.candidate
        # A pair is timed too briefly to outlast a slow start that only the full measurement saw the end of.
        slow_calls = first.timing.slow_calls if first.timing else 0
        own, confinement = first.job, reference.origin.prepare
        if own.origin.prepare is None and isinstance(confinement, Confinement):
            own = replace(own, origin=replace(own.origin, prepare=confinement.idle()))
        # Both build for every figure that is gated, whichever of them set its limit.
        gate_on = measured.experiment.settings.gate_on
        common = {"isolate": True, "n_samples": None, "request_rate": None, "gate_on": gate_on}
        self.jobs = [replace(job.with_settings(**common), slow_calls=slow_calls) for job in (own, reference)]
        self._vet = vet
        self._count = 0
        self._converts_slowly = _took_long(first)
        if measured.experiment.conversion.calibrates or measured.experiment.settings.dynamic_shapes:
            with _blamed_on_the_ref():
                self.jobs[1] = reference_metric.added_to(self.jobs[1], measured.bench)  # it shapes the build

    def take(
        self,
        until: Until | None,
        probes: Collection[Probe[Any]] = (),
        *,
        afresh: bool = False,
        request_rate: float | None = None,
    ) -> Pair:
        """The next timed pair. With `afresh`, both sides convert from nothing, one after the other.

        With a `request_rate`, each side then serves the same requests.
        """
        is_first, self._count = not self._count, self._count + 1
        if afresh:
            self.jobs = [replace(job.with_settings(cold_cache=True), build=self._count) for job in self.jobs]
        # A build that times its kernels would keep what it chose beside the other side's work.
        at_once = self._converts_slowly and not afresh and not (is_first and self._may_time_kernels())
        wanted = [*probes, MODULE_FILES] if is_first else probes
        jobs = [job.with_settings(request_rate=request_rate) for job in self.jobs]
        # The sides take turns at starting and warming up first.
        pair = self._pair(jobs, until, wanted, swapped=self._count % 2 == 0, at_once=at_once)
        self._converts_slowly = all(map(_took_long, pair))
        return pair

    def profiles(self, *, eager: bool) -> list[causes.Profile]:
        jobs = [job.as_eager() if eager else job for job in self.jobs]
        pair = self._pair(jobs, None, [OPERATORS], at_once=self._converts_slowly and not eager)
        return [OPERATORS.of(side) or {} for side in pair]

    def metric_at_reference(self) -> float | None:
        with _blamed_on_the_ref():
            return reruns.score(self.jobs[1], self._measured.bench) if self.jobs[1].has_metric else None

    def _may_time_kernels(self) -> bool:
        steps = self._measured.experiment.conversion.steps
        return self.jobs[0].device != "cpu" or any(one.calibrates or "autotune" in str(one.options) for one in steps)

    def _pair(
        self,
        jobs: Sequence[Job],
        until: Until | None,
        probes: Collection[Probe[Any]],
        *,
        swapped: bool = False,
        at_once: bool,
    ) -> Pair:
        order, bench = -1 if swapped else 1, self._measured.bench
        sides = measure(
            jobs[::order], until, bench, probes, lambda seen: self._approve(*seen[::order]), at_once=at_once
        )
        pair = Pair(*sides[::order])
        if pair.reference.error and pair.reference.facts is None:
            with _blamed_on_the_ref():
                raise pair.reference.error
        raise_any_error(pair)
        return pair

    def _approve(self, candidate: Measurement, reference: Measurement) -> None:
        own, theirs = self._measured.result, reference.loaded
        if reference.job.scenario != candidate.job.scenario:
            change = f"the test changed from {reference.job.scenario} to {candidate.job.scenario}"
            raise Incomparable(change, advice.SAME_TESTS)
        if theirs and theirs.inputs != own.inputs:
            before, after = "; ".join(theirs.inputs), "; ".join(own.inputs)
            raise Incomparable(f"the input shapes changed from {before} to {after}", advice.SAME_TESTS)
        if theirs and (changed := causes.changed_arguments(theirs.arguments, own.arguments)):
            raise Incomparable(changed, advice.SAME_TESTS)
        if (own_files := MODULE_FILES.of(candidate)) and (their_files := MODULE_FILES.of(reference)):
            self._vet(own_files, their_files)


def _took_long(side: Measurement) -> bool:
    return bool(side.facts and (side.facts.conversion_time or 0) > _WORTH_OVERLAPPING)
