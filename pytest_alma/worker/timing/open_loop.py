"""Serve requests that arrive on a schedule, whether or not the earlier ones have ended.

No thread hands requests out, since it would compete with the model for the GIL. The callers take turns at waiting for
the next one. If a request is due and no call is running, the delay is ours or the system's and cannot be the model's,
so the schedule's clock stands still. That only lengthens a gap, and leaves each queue as it would have been.
"""

from __future__ import annotations

import math
import threading
from collections.abc import Callable, Sequence
from statistics import median

from ...results import queueing
from ...system import clock
from ..observations import Served
from . import scheduling
from .pacing import Phases, undisturbed
from .timers import Callers, Request

# A backlog ends the run once it has lasted for this many seconds and calls, and is this clearly growing.
_PATIENCE, _BACKLOG_CALLS, _STANDARD_ERRORS = 1.0, 8, 4
_NAP = 200e-6


class OpenLoop:
    """One run of `count` requests. Its times are on the schedule's clock. Without `callers`, this thread serves."""

    def __init__(
        self,
        requests: Sequence[Request],
        rate: float,
        count: int,
        callers: Callers | None,
        synchronize: Callable[[], None] | None,
        phases: Phases,
    ) -> None:
        self._phases = phases
        self._rate = rate
        self._callers = callers
        self._caller_count = callers.count if callers else 1
        self._finish = synchronize or (lambda: None)
        self._requests = iter([requests[index] for index in queueing.mix(len(requests), count)])
        self._arrivals = iter(queueing.schedule(rate, count))
        self._door, self._books = threading.Lock(), threading.Lock()
        self._running = 0
        self._is_over = False
        self._last_end = self._stood_still = self._held_up = self._occupied = 0.0
        self._latencies: list[float] = []
        self._services: list[float] = []
        self._parts: dict[str, list[float]] = {}
        self._backlog = _Backlog(0.0)

    def run(self) -> Served:
        self._oversleep = _usual_oversleep()
        before = scheduling.thread_times()
        start = self._origin = clock.now()
        try:
            with undisturbed():
                self._callers.together(self._serve) if self._callers else self._serve(0)
            was_cut_off = self._is_over
        finally:
            self._is_over = True
        waited = max((times.waited for times in scheduling.since(before).values()), default=0)
        calls = len(self._latencies)
        load = self._as_load(self._backlog.mean if was_cut_off else self._occupied / calls)
        return Served(
            self._rate,
            calls,
            load,
            # An endless queue has no latency. Any figure would only say when the run ended.
            self._latencies if load < 1 else [],
            self._services,
            self._parts,
            seconds=clock.now() - start,
            stood_still=self._stood_still,
            held_up=self._held_up,
            waited=waited,
        )

    def _serve(self, _: int) -> None:
        free = 0.0
        try:
            for request in self._requests:
                call = request.ready()
                with self._door:
                    if self._is_over:
                        return
                    due = next(self._arrivals)
                    self._wait_until(due)
                    start, free = self._begin(due, free)
                call()
                self._finish()
                free = self._end(due, free, start, clock.now())
        except BaseException:
            self._is_over = True
            raise

    def _wait_until(self, due: float) -> None:
        while (left := self._origin + due - clock.now()) > 0:
            if left > self._oversleep:
                clock.sleep(left - self._oversleep)
            elif self._running:
                clock.sleep(0)  # that call may need the GIL

    def _begin(self, due: float, free: float) -> tuple[float, float]:
        """When the call starts, and since when its caller has had work to do."""
        with self._books:
            self._running += 1
            start, ready = clock.now() - self._origin, max(due, free)
            if self._running == 1:
                stood = max(0.0, start - max(due, self._last_end))
                self._origin += stood
                self._stood_still += stood
                start -= stood
            self._held_up += max(0.0, start - ready)
        return start, ready

    def _end(self, due: float, ready: float, start: float, now: float) -> float:
        with self._books:
            self._running -= 1
            end = now - self._origin
            self._last_end = max(self._last_end, end)
            self._latencies.append(end - due)
            self._services.append(end - start)
            for name, seconds in self._phases.of_last_call().items():
                self._parts.setdefault(name, []).append(seconds)
            # Not from the start: a caller that cannot start, since another call holds the GIL, is not free either.
            self._occupied += end - ready
            if not self._is_over:
                self._watch_backlog(end, end - ready, had_to_queue=ready > due)
        return end

    def _watch_backlog(self, now: float, occupied: float, *, had_to_queue: bool) -> None:
        if not had_to_queue:
            self._backlog.restart(now)
            return
        self._backlog.add(occupied)
        has_lasted = now - self._backlog.since >= _PATIENCE and self._backlog.calls >= _BACKLOG_CALLS
        if has_lasted and self._as_load(self._backlog.least_mean) > 1:
            self._is_over = True

    def _as_load(self, seconds_per_call: float) -> float:
        return self._rate * seconds_per_call / self._caller_count


class _Backlog:
    """How long the calls took since the queue was last empty."""

    def __init__(self, now: float) -> None:
        self.restart(now)

    def restart(self, now: float) -> None:
        self.since, self.calls, self._sum, self._squares = now, 0, 0.0, 0.0

    def add(self, seconds: float) -> None:
        self.calls += 1
        self._sum += seconds
        self._squares += seconds**2

    @property
    def mean(self) -> float:
        return self._sum / self.calls

    @property
    def least_mean(self) -> float:
        """What chance cannot explain. One stall raises the mean and its error alike, so it is no overload."""
        variance = max(0.0, self._squares / self.calls - self.mean**2)
        return self.mean - _STANDARD_ERRORS * math.sqrt(variance / (self.calls - 1))


def _usual_oversleep() -> float:
    """Waking this much early, and spinning for the rest, starts most calls on time."""
    naps = []
    for _ in range(9):
        start = clock.now()
        clock.sleep(_NAP)
        naps.append(clock.now() - start - _NAP)
    return min(max(median(naps), 0.0), _NAP)
