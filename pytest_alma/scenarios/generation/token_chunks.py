"""Time a generation's prompts alone, and its calls in chunks of a few tokens, between which another worker runs.

A call can last for seconds, and a shared machine's speed changes sooner than that.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from statistics import stdev
from typing import TYPE_CHECKING, cast

from ...measure.rounds import LEAST_ROUNDS, mirrored
from ...probes import Probe, Stage
from ...system import clock
from ...worker.protocol import Side
from ...worker.timing.timers import WallTimer

if TYPE_CHECKING:
    from ...processes.workers import Worker
    from ...worker.side import ModelSide
    from .requests import RunnableEngine

# Long enough that the caches which the other side took hardly count.
_CHUNK_SECONDS = 0.05
_PASSES_SECONDS = 6.0
_FIRST_TOKEN_ROUNDS = 20
_FIRST_TOKEN_SECONDS = 8.0
_FIRST_TOKEN_PRECISION = 0.007


@dataclass(frozen=True)
class Progress:
    """How far a pass through a generation's calls has come. A step makes one token for each row."""

    steps: int = 0
    seconds: float = 0.0
    decoding_seconds: float = 0.0
    is_finished: bool = False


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
        if self._progress.seconds - self._handed_over_at >= _CHUNK_SECONDS:
            self._handed_over_at = self._progress.seconds
            self._hand_over(self._progress)
        self._is_decoding, self._start = True, clock.now()

    def finished(self) -> Progress:
        return replace(self._progress, is_finished=True)

    def _count(self, steps: int) -> None:
        seconds, so_far = clock.now() - self._start, self._progress
        decoding = so_far.decoding_seconds + (seconds if self._is_decoding else 0)
        self._progress = Progress(so_far.steps + steps, so_far.seconds + seconds, decoding)


def _first_token(side: ModelSide) -> float:
    """The seconds of the calls, if each ends at its first token."""
    with side.runnable.guarded():
        return WallTimer(None).stretch([side.runnable.shortened(request).ready() for request in side.runnable.timed])


def _next_chunk(side: ModelSide) -> Progress:
    """Go on with a pass through the calls, for a few tokens. Nothing else may be asked until it ends."""
    chunks, runnable = TokenChunks(side.answer_early), cast("RunnableEngine", side.runnable)
    with runnable.guarded():
        for request in runnable.timed:
            chunks.time(runnable.in_steps(request, chunks.step).ready())
    return chunks.finished()


def _warm_up_on_prompts(side: ModelSide, cores: list[int]) -> None:
    with side.warming_up(cores):
        for request in side.runnable.timed:
            side.runnable.shortened(request).ready()()


def _warm_up(worker: Worker, cores: list[int]) -> None:
    """A pass in chunks warms a model as a whole call does, so one is only made where it is asked for or needed."""
    if worker.job.settings.warmup == "auto" and not worker.job.slow_calls:
        worker.run(_warm_up_on_prompts, cores)
    else:
        worker.ask(Side.warm_up, cores, True)


def _first_tokens(workers: Sequence[Worker]) -> list[list[float]]:
    seconds: dict[Worker, list[float]] = {worker: [] for worker in workers}
    for order in mirrored(workers, _FIRST_TOKEN_SECONDS, least=2, most=_FIRST_TOKEN_ROUNDS):
        for worker in order:
            seconds[worker].append(worker.run(_first_token))
        ratios = [math.log(a / b) for a, b in zip(seconds[workers[0]], seconds[workers[-1]], strict=True)]
        if len(ratios) >= LEAST_ROUNDS and stdev(ratios) <= _FIRST_TOKEN_PRECISION * math.sqrt(len(ratios)):
            break
    return list(seconds.values())


def _passes(workers: Sequence[Worker], least: int) -> list[list[Progress]]:
    """The side that is behind goes on, so that all make the same tokens at about the same time."""
    passes: dict[Worker, list[Progress]] = {worker: [] for worker in workers}
    for order in mirrored(workers, min(_PASSES_SECONDS, workers[0].job.settings.max_time), least=least):
        running = dict.fromkeys(order, Progress())
        while running:
            worker = min(running, key=lambda worker: running[worker].steps)
            running[worker] = worker.run(_next_chunk)
            if running[worker].is_finished:
                passes[worker].append(running.pop(worker))
    return list(passes.values())


FIRST_TOKENS = Probe("timing prompts", _first_tokens, Stage.TIMED, alone=True, warm_up=_warm_up)
CHUNKS = Probe("timing tokens", partial(_passes, least=1), Stage.TIMED, alone=True, warm_up=_warm_up)
# It makes a second pass, however long the first took.
WARM_CHUNKS = replace(CHUNKS, take=partial(_passes, least=2))
