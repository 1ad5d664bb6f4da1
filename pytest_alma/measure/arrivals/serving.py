"""Have a warm worker serve its job's request rate, or find the highest rate that it can serve."""

from __future__ import annotations

import math
from dataclasses import replace
from statistics import median

from ...errors import UsageError
from ...processes.deadline import Deadline
from ...processes.timing_lock import TimingLock
from ...processes.workers import Worker
from ...results import cautions, figures, queueing, statistics, units
from ...results.cautions import DISTURBED, NOTE, QUESTIONABLE, Caution
from ...search import rate_search
from ...worker.observations import Served
from ...worker.protocol import Side
from ..conditions import Conditions
from ..measurement import Measurement, Traffic
from .figures import ends, long_run, long_run_misses

_LEAST_CALLS, _MOST_CALLS = 10, 200_000
_PROBE_CALLS = 5000
# Of the calls' own time. Less is the usual cost of waking a thread.
_KEPT_WAITING = 0.05
# As a share of the latency.
_NOTABLE = 0.1


def serve(worker: Worker, timed: Measurement, lock: TimingLock, deadline: Deadline) -> Traffic:
    """Each run is unbroken, since a turn would end with an empty queue. The other sides stay stopped."""
    job = worker.job
    with lock.alone(job.device, deadline) as alone:
        deadline.phase = "serving requests"
        conditions = Conditions([worker])
        runs = _Runs(worker, timed, deadline)
        traffic = runs.searched() if job.settings.request_rate == "auto" else runs.as_set()
        if not traffic.reported.calls:
            return traffic
        kept_waiting = _taken_by_others(traffic.reported, conditions.foreign_seconds())
        disturbances = conditions.warnings(alone=alone, otherwise=kept_waiting)
    if timed.timing and cautions.of_kind(timed.timing.cautions, DISTURBED):
        return traffic  # the result says so already
    return replace(traffic, cautions=(*traffic.cautions, *disturbances))


class _Runs:
    def __init__(self, worker: Worker, timed: Measurement, deadline: Deadline) -> None:
        assert timed.loaded
        assert timed.timing
        self._worker, self._settings, self._deadline = worker, worker.job.settings, deadline
        self._capacity = statistics.throughput(timed.rounds()) / timed.loaded.samples_per_call
        self._time_per_call = statistics.latency([one for turn in timed.timing.turns for one in turn.latencies])
        self._prompts = timed.phases().get("prompt", [])
        self._least_calls = math.ceil((self._settings.n_samples or 0) / timed.loaded.samples_per_call)
        self._by_rate: dict[float, Served] = {}

    def as_set(self) -> Traffic:
        rate = float(self._settings.request_rate or 0)
        if rate < self._capacity and (seconds := self._count(rate) / rate) > self._deadline.left:
            raise UsageError(
                f"at request_rate={rate:g}, {units.counted(self._count(rate), 'request')} take"
                f" {units.duration(seconds)} to arrive, which is more than timeout leaves. Raise one of the two."
            )
        return self._traffic(self._run(rate, self._count(rate)))

    def searched(self) -> Traffic:
        if hopeless := self._beyond_any_rate():
            rate = rate_search.first_rate(self._capacity)
            self._run(rate, self._count(rate, in_full=False))
            reason = f"no request rate can be within the limit: {hopeless}"
        else:
            rate, reason = rate_search.search(self._miss, self._capacity, self._has_time_for)
        return self._traffic(self._by_rate[rate], Caution(NOTE, reason))

    def _beyond_any_rate(self) -> str | None:
        for name, limit, seconds in (
            ("a call", self._settings.max_latency, [self._time_per_call.p50]),
            ("the first token", self._settings.max_time_to_first_token, self._prompts),
        ):
            if limit and seconds and median(seconds) > limit:
                return f"{name} alone takes {units.duration(median(seconds))}"
        return None

    def _miss(self, rate: float, in_full: bool) -> str | None:
        served, settings = self._run(rate, self._count(rate, in_full=in_full)), self._settings
        if not served.latencies:
            return "the queue kept growing"
        for figure, until in ends(served).items():
            limit = getattr(settings, str(figure.limit))
            if limit and (p99 := statistics.latency(served.since_arrival(until)).p99) > limit:
                return f"{figure.label} is {figure.show(p99)}"
        return next(iter(long_run_misses(long_run(served, settings.callers), settings)), None)

    def _run(self, rate: float, count: int) -> Served:
        if rate < self._capacity:
            self._by_rate[rate] = self._worker.ask(Side.serve, rate, count)
        else:
            self._by_rate[rate] = Served(rate, 0, rate / self._capacity)
        return self._by_rate[rate]

    def _count(self, rate: float, *, in_full: bool = True) -> int:
        in_time = rate * self._settings.max_time
        count = max(self._least_calls, min(in_time, _MOST_CALLS)) if in_full else min(in_time / 2, _PROBE_CALLS)
        return max(_LEAST_CALLS, round(count))

    def _has_time_for(self, rate: float) -> bool:
        """For a probe and a full run, and as much again for what follows the search."""
        return 4 * self._count(rate) / rate < self._deadline.left

    def _traffic(self, reported: Served, *said: Caution) -> Traffic:
        runs = tuple(self._by_rate[rate] for rate in sorted(self._by_rate))
        expected = long_run(reported, self._settings.callers)
        found = (*said, *doubts(reported, expected.get(figures.P99.name)))
        return Traffic(self._capacity, self._time_per_call, reported, runs, expected, found)


def _taken_by_others(served: Served, foreign_seconds: float) -> list[str]:
    """A machine with cores to spare can still run another process on the model's own."""
    if served.waited > _KEPT_WAITING * sum(served.services) and foreign_seconds >= served.waited / 2:
        return ["other processes kept the requests waiting for a CPU"]
    return []


def doubts(served: Served, expected_p99: float | None) -> list[Caution]:
    """What the reader of its latency should know. A run has an `expected_p99` if it was too short."""
    if not served.latencies:
        return []
    found, in_all = [], sum(served.latencies)
    if expected_p99:
        found.append(Caution(QUESTIONABLE, _too_few(served, expected_p99)))
    if served.stood_still > _NOTABLE * in_all:
        delay = units.duration(served.stood_still / served.calls)
        found.append(Caution(NOTE, f"latency leaves out {delay} per call for waking a caller and preparing its input"))
    if served.held_up > _NOTABLE * in_all:
        delay = units.duration(served.held_up / served.calls)
        text = (
            f"latency includes {delay} per call in which a free caller waited for the GIL or a core, while others ran"
        )
        found.append(Caution(NOTE, text))
    return found


def _too_few(served: Served, expected: float) -> str:
    text = f"{served.calls:,} calls are too few for a 99th percentile"
    if served.load > rate_search.HIGHEST:
        return f"{text} at {served.load:.0%} load, and too few to rule out an overload: lower request_rate"
    needed = queueing.calls_needed(served.load)
    seconds = math.ceil(1.05 * needed / served.rate)
    text += f", which needs {needed:,} at {served.load:.0%} load: raise max_time to {seconds:,} s"
    if expected > (1 + _NOTABLE) * statistics.latency(served.latencies).p99:
        return f"{text}, and expect about {units.duration(expected)}"
    return text
