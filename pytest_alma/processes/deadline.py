"""One item's deadline and progress."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from ..errors import ConversionError
from ..system import clock

Progress = Callable[[str, float], None]


class Deadline:
    """`progress(phase, seconds)` is called a few times a second while the parent waits.

    The imports that all items share count against it only if it `counts_start_up`.
    """

    def __init__(self, timeout: float, progress: Progress | None = None, *, counts_start_up: bool = False) -> None:
        self.timeout = timeout
        self.counts_start_up = counts_start_up
        self.phase = "starting"
        self._progress = progress
        self._start = clock.now()
        self._excused = 0.0

    @property
    def elapsed(self) -> float:
        """Seconds so far, less those spent waiting for other tests."""
        return clock.now() - self._start - self._excused

    @property
    def left(self) -> float:
        return self.timeout - self.elapsed

    @property
    def expired(self) -> bool:
        return self.elapsed > self.timeout

    def error(self, detail: str = "") -> ConversionError:
        text = f"timed out after {self.timeout:g} s while {self.phase}{detail}"
        return ConversionError(f"{text}. The timeout setting raises that limit")

    def tick(self) -> None:
        if self._progress:
            self._progress(self.phase, clock.now() - self._start)

    def beside(self, timeout: float) -> Deadline:
        """A time limit of its own for one wait, during which this deadline's progress still shows."""
        return Deadline(timeout, lambda *_: self.tick())

    @contextmanager
    def excused(self, phase: str) -> Iterator[None]:
        start, self.phase, earlier = clock.now(), phase, self.phase
        try:
            yield
        finally:
            self._excused += clock.now() - start
            self.phase = earlier
