"""Work that a model needs every few calls, and that is no part of the figures."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

from ...system import clock
from .timers import Request, Timing, WallTimer


class UntimedWork(ABC):
    """`seconds` is how long it has taken so far."""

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
            meet()  # or their upkeep would count toward the first call
            started = clock.now()
            seconds, own = timer.time(stretch)
            ended = clock.now()
            self.after_calls()
            self.seconds += started - entered + clock.now() - ended
            total, done = total + seconds, done + len(stretch)
            latencies += own
        return total, latencies
