"""Warm a model up, then time it one turn after another."""

from __future__ import annotations

import math
import sys
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import cycle
from statistics import median

from ...system import clock
from ..observations import LEAST_CALLS, CpuUsage, Turn
from . import scheduling
from .timers import Request, Timing, WallTimer

_WINDOW = 0.025
_STILL_IMPROVING = 0.97
# More than the end of a burst of load explains.
_LEAP = 3
# Reading the clock between two calls costs up to a microsecond, which shows in calls shorter than this.
_BRIEF = 250e-6
# As shares of a turn. If all turns were equally long, a regular stall could always fall among the untimed calls.
_LEAD_INS = (0.25, 0.15, 0.35, 0.2, 0.3, 0.15, 0.35)


class Pacer:
    """A turn is made of whole units: one call each, or one pass when the calls differ in cost.

    `slow_calls` counts the calls that were made until the model last became much faster. `agreed` turns each
    figure that decides a number of calls into one that all ranks share, and waits for them.
    """

    def __init__(
        self,
        requests: Sequence[Request],
        samples: Sequence[int],
        timer: WallTimer,
        unit: int,
        callers: int,
        phases: Phases | None = None,
        untimed_work: UntimedWork | None = None,
    ) -> None:
        self.timer = timer
        self.agreed: Callable[[float], float] = float
        self._requests = requests
        self._samples = samples
        self._callers = callers
        self._phases = phases or Phases()
        self._untimed_work = untimed_work
        self.unit = unit * callers
        self._next = 0
        self._lead_ins = cycle(_LEAD_INS)
        self._unit_seconds: float | None = None
        self.calls = 0
        self._best_pace = math.inf
        self.slow_calls = 0

    def warm_up(
        self, least: float, most: float, *, hurried: bool = False, for_calls: float = 0, rough: bool = False
    ) -> bool:
        """Call until two windows in a row are no faster than those before. False if time ran out first.

        A model can be evenly slow for its first calls, so a number of them is made too, for up to `for_calls` seconds.
        For a `rough` figure, one window is enough if it took most of the time.
        """
        start = clock.now()
        best, calm = math.inf, 0
        while True:
            pace = self.agreed(median(self._run(self._units_in(_WINDOW / 3 if hurried else _WINDOW)).latencies))
            calm = 0 if pace < best * _STILL_IMPROVING else calm + 1
            best = min(best, pace)
            elapsed = self.agreed(clock.now() - start)
            # One window of a slow model is long enough to show that it has settled.
            if elapsed >= least and calm >= (1 if pace > 4 * _WINDOW else 2) and self.calls >= LEAST_CALLS:
                return True
            if rough and 2 * (self._unit_seconds or 0) >= most:
                return True
            is_short_of_calls = self.calls < LEAST_CALLS and elapsed < for_calls
            if elapsed >= most and (calm or elapsed >= 2 * most) and not is_short_of_calls:
                return calm > 0

    def make_calls(self, count: int) -> None:
        if count:
            self._run(math.ceil(count / self.unit))

    def call_as_a_program_would(self, count: int) -> None:
        """Untimed, and without the further calls that timing makes."""
        requests = [self._requests[(self._next + step) % len(self._requests)] for step in range(count)]
        self._next += count
        self._time(requests)

    def turn(self, seconds: float, *, lead_in: bool) -> Turn:
        entered, at_entry, calls = self._own_clock(), scheduling.thread_times(), self.calls + self.timer.further_calls
        # The other side has had the caches and our threads have slept. That shows in short calls.
        if lead_in and self._unit_seconds is not None and self._unit_seconds < 5 * seconds:
            self._run(self._units_in(seconds * next(self._lead_ins)))
        start, before = clock.now(), scheduling.thread_times()
        turn = self._run(self._units_in(seconds), brief=(self._unit_seconds or math.inf) < _BRIEF * self.unit)
        waited = max((times.waited for times in scheduling.since(before).values()), default=0)
        end = clock.now()
        in_all = sum(times.waited for times in scheduling.since(at_entry).values())
        cpu_usage = CpuUsage(self.calls + self.timer.further_calls - calls, self._own_clock() - entered, in_all)
        return replace(turn, waited=waited / max(end - start, 1e-9), cpu_usage=cpu_usage)

    def calls_in(self, seconds: float) -> int:
        return self._units_in(seconds) * self.unit

    def _own_clock(self) -> float:
        """It stands still during untimed work, which would look like a stall."""
        return clock.now() - (self._untimed_work.seconds if self._untimed_work else 0)

    def _time(self, requests: list[Request], passes: int = 1, *, brief: bool = False) -> Timing:
        if self._untimed_work:
            return self._untimed_work.time(self.timer, requests * passes, lambda: self.agreed(0))
        return self.timer.time(requests, passes, brief=brief)

    def _units_in(self, seconds: float) -> int:
        return max(1, round(seconds / self._unit_seconds)) if self._unit_seconds else 1

    def _run(self, units: int, *, brief: bool = False) -> Turn:
        count, total = units * self.unit, len(self._requests)
        # Rounding down to whole passes would leave some of several callers without work.
        passes = count // total if self._callers == 1 or count % total == 0 else 0
        positions = [(self._next + step) % total for step in range(total if passes else count)]
        self._next = positions[-1] + 1
        passes = max(passes, 1)
        requests = [self._requests[position] for position in positions]
        self._phases.taken()  # those of untimed calls
        self.agreed(0)  # ranks start together
        start = clock.now()
        with undisturbed():
            seconds, latencies = self._time(requests, passes, brief=brief)
        # Untimed work, such as copying inputs, counts toward the length of a turn.
        self._unit_seconds = max(self.agreed(clock.now() - start), 1e-9) * self.unit / (len(positions) * passes)
        samples = sum(self._samples[position] for position in positions) * passes
        turn = Turn(samples, max(seconds, 1e-9), latencies, phases=self._phases.taken())
        if turn.pace * _LEAP < self._best_pace < math.inf:
            self.slow_calls = self.calls + len(positions) * passes
        self._best_pace = min(self._best_pace, turn.pace)
        self.calls += len(positions) * passes
        return turn


@contextmanager
def undisturbed() -> Iterator[None]:
    """No tracing or profiling by a tool such as coverage."""
    tracer, profiler = sys.gettrace(), sys.getprofile()
    sys.settrace(None)
    if callable(profiler):
        sys.setprofile(None)
    try:
        yield
    finally:
        if callable(profiler):
            sys.setprofile(profiler)
        sys.settrace(tracer)


class Phases:
    """How long the parts of each call took, as the timed callable itself reports them."""

    def __init__(self) -> None:
        self._calls: list[dict[str, float]] = []
        self._by_thread: dict[int, dict[str, float]] = {}

    def record(self, **seconds: float) -> None:
        """Once for each call, from any thread."""
        self._calls.append(seconds)
        self._by_thread[threading.get_ident()] = seconds

    def of_last_call(self) -> dict[str, float]:
        """Of the one that this thread made."""
        return self._by_thread.get(threading.get_ident(), {})

    def taken(self) -> dict[str, list[float]]:
        """Each part's seconds in the calls since this was last asked."""
        calls, self._calls = self._calls, []
        names = dict.fromkeys(name for call in calls for name in call)
        return {name: [call[name] for call in calls if name in call] for name in names}


class UntimedWork(ABC):
    """What a model needs every few calls, and is no part of the figures. `seconds` is how long it has taken."""

    seconds = 0.0

    @abstractmethod
    def before_calls(self) -> int:
        """Do what is due, and say how many calls may follow in one stretch."""

    @abstractmethod
    def after_calls(self) -> None: ...

    def time(self, timer: WallTimer, requests: Sequence[Request], meet: Callable[[], object] = int) -> Timing:
        """What the timer gives for the requests, in as many stretches as it takes. `meet` waits for other ranks."""
        total, latencies, done = 0.0, list[float](), 0
        while done < len(requests):
            entered = clock.now()
            stretch = requests[done : done + self.before_calls()]
            meet()  # or their untimed work would count toward the first call
            started = clock.now()
            seconds, own = timer.time(stretch)
            ended = clock.now()
            self.after_calls()
            self.seconds += started - entered + clock.now() - ended
            total, done = total + seconds, done + len(stretch)
            latencies += own
        return total, latencies
