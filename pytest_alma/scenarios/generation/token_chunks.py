"""Time a generation in legs of a few tokens, between which another worker runs.

A call can last for seconds, and a shared machine's speed changes sooner than that.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from ...system import clock
from ...worker.observations import Progress

# Long enough that the caches which the other side took hardly count.
_LEG_SECONDS = 0.05


class TokenChunks:
    """`hand_over` returns when it is this side's turn again. The time until then is left out."""

    def __init__(self, hand_over: Callable[[Progress], object]) -> None:
        self._hand_over = hand_over
        self._progress = Progress()
        self._handed_over_at = 0.0
        self._start = 0.0
        self._is_decoding = False

    def time(self, call: Callable[[], object]) -> None:
        """The call must invoke `step` for each token."""
        self._is_decoding, self._start = False, clock.now()
        call()
        self._count(steps=0)

    def step(self) -> None:
        self._count(steps=1)
        if self._progress.seconds - self._handed_over_at >= _LEG_SECONDS:
            self._handed_over_at = self._progress.seconds
            self._hand_over(self._progress)
        self._is_decoding, self._start = True, clock.now()

    def finished(self) -> Progress:
        return replace(self._progress, is_finished=True)

    def _count(self, steps: int) -> None:
        seconds, so_far = clock.now() - self._start, self._progress
        decoding = so_far.decoding_seconds + (seconds if self._is_decoding else 0)
        self._progress = Progress(so_far.steps + steps, so_far.seconds + seconds, decoding)
