"""The one way to measure: a fresh worker for each job, all taken through the same stages together.

A speed-up, a gate and a search differ only in the jobs that they pass, and in when they stop.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from enum import Enum, auto
from itertools import chain
from statistics import stdev
from typing import Any

from ..errors import AlmaError, OutputMismatch, UsageError
from ..jobs.job import Job
from ..processes.deadline import Deadline
from ..processes.pool import Pool
from ..processes.workers import Worker
from ..system import clock
from ..worker.observations import Progress
from ..worker.protocol import Side
from .arrivals import serving
from .disturbances import LEAST_ROUNDS
from .measurement import Measurement
from .rounds import Until
from .turns import time_in_turns, warm_up_for_legs

_PROFILED_PASSES = 7
_PROFILING_SECONDS = 3.0
_FIRST_TOKEN_ROUNDS = 20
_FIRST_TOKEN_SECONDS = 5.0
_FIRST_TOKEN_PRECISION = 0.007
# A process's own bias outweighs what further passes would add, so the time goes into further pairs.
_LEGS_SECONDS = 2.0

Vet = Callable[[Sequence[Measurement]], None]


@dataclass(frozen=True)
class Bench:
    """Where one item's measurements are taken, and how long they may last."""

    pool: Pool
    deadline: Deadline


class Probe(Enum):
    """The untimed looks that a caller can ask for."""

    OUTPUTS = auto()
    MODULES = auto()
    MEMORY = auto()
    OPERATORS = auto()
    TRACE = auto()
    COMMUNICATION = auto()
    FILES = auto()
    METRIC = auto()
    # Calls of a generation that end at the first token, timed in turns.
    FIRST_TOKENS = auto()
    # Whole calls of a generation, during which the sides take turns every few tokens.
    LEGS = auto()
    # A second such pass, however long the first took.
    WARM_LEGS = auto()
    # For two sides with the same model at two commits. The second side gets the answer.
    DRIFT = auto()


def measure(
    jobs: Sequence[Job],
    until: Until | None,
    bench: Bench,
    probes: Collection[Probe] = (),
    vet: Vet = lambda _: None,
    *,
    at_once: bool = False,
) -> list[Measurement]:
    """A measurement of each job, timed in turns until the rule is met, or not timed without one.

    A side's failure ends the measurement and is returned in it. Outputs are checked against the unconverted job, if
    there is one. `vet` sees the sides once they are loaded and again once they are converted, and may raise.
    With `at_once`, they convert at the same time, which is quicker and spoils their conversion times.
    """
    with ExitStack() as stack:
        bench.deadline.phase = "loading the model"
        witness = bench.pool.witness
        workers = (bench.pool.worker(witness.traced(job) if witness else job, bench.deadline) for job in jobs)
        sides = [_Side(job, stack.enter_context(worker)) for job, worker in zip(jobs, workers, strict=True)]
        try:
            _load(sides, Probe.OUTPUTS in probes)
            vet([side.seen for side in sides])
            if Probe.DRIFT in probes:
                _compare_commits(sides[0], sides[1], bench.deadline)
            if at_once:
                _convert_at_once(sides, bench.deadline)
            _convert(sides, bench.deadline, probes)
            vet([side.seen for side in sides])
            if until:
                timings = time_in_turns([side.worker for side in sides], until, bench.pool.timing_lock, bench.deadline)
                for side, timing in zip(sides, timings, strict=True):
                    side.add(timing=timing)
                _serve_requests(sides, bench)
            elif Probe.LEGS in probes or Probe.FIRST_TOKENS in probes:
                warm_up_for_legs([side.worker for side in sides], bench.pool.timing_lock, bench.deadline)
            _probe(sides, bench, probes)
            if witness:
                for side in sides:
                    witness.question(side.worker)
        except AlmaError as error:
            culprit = next((side for side in sides if side.worker.failure is error), None)
            if culprit is None:
                raise
            culprit.add(error=error)
        return [side.seen for side in sides]


class _Side:
    def __init__(self, job: Job, worker: Worker) -> None:
        self.worker = worker
        self.seen = Measurement(job)

    def add(self, **found: Any) -> None:
        self.seen = replace(self.seen, **found)


def _load(sides: Sequence[_Side], checked: bool) -> None:
    for side, answer in [(side, side.worker.start(Side.load)) for side in sides]:
        side.add(loaded=answer())
    if checked and len({side.seen.loaded.weights for side in sides if side.seen.loaded}) > 1:
        sides[0].worker.fail(
            UsageError(
                "lazyload's factory builds other weights each time, so no outputs can be compared."
                " Seed its random generator, or load stored weights."
            )
        )


def _compare_commits(first: _Side, second: _Side, deadline: Deadline) -> None:
    deadline.phase = "comparing the outputs of the two commits"
    file = first.worker.ask(Side.leave_example, second.worker.ask(Side.weight_samples))
    second.add(drift=second.worker.ask(Side.follow_example, file))


def _convert_at_once(sides: Sequence[_Side], deadline: Deadline) -> None:
    deadline.phase = "converting"
    left = deadline.timeout - deadline.elapsed
    for side, answer in [(side, side.worker.start(Side.convert, left)) for side in sides]:
        side.add(facts=answer())
        side.worker.pause()


def _convert(sides: Sequence[_Side], deadline: Deadline, probes: Collection[Probe]) -> None:
    # The unconverted model goes first: inputs that it rejects are the user's error, and no backend's.
    reference = next((side for side in sides if side.worker.job.unconverted), None)
    for side in sorted(sides, key=lambda side: side is not reference):
        deadline.phase = "running the unconverted model" if side.worker.job.unconverted else "converting"
        if side.seen.facts is None:
            side.add(facts=side.worker.ask(Side.convert, deadline.timeout - deadline.elapsed))
        if Probe.OUTPUTS in probes and side is reference and len(sides) > 1:
            side.worker.ask(Side.expect)
        elif Probe.OUTPUTS in probes and side.worker.job.settings.check:
            deadline.phase = "checking outputs"
            check = side.worker.ask(Side.check_alone if reference in (None, side) else Side.check)
            side.add(check=check)
            if check.mismatch:
                side.worker.fail(OutputMismatch(check.mismatch))
        if Probe.MODULES in probes:
            side.add(module_files=side.worker.ask(Side.module_files))


def _serve_requests(sides: Sequence[_Side], bench: Bench) -> None:
    for side in sides:
        if side.worker.job.settings.request_rate and not side.worker.job.unconverted:
            side.add(traffic=serving.serve(side.worker, side.seen, bench.pool.timing_lock, bench.deadline))


def _rounds(sides: Sequence[_Side], most: int, seconds: float, *, least: int) -> Iterator[Sequence[_Side]]:
    """The sides in mirrored order."""
    start = clock.now()
    for number in range(most):
        if number >= least and clock.now() - start > seconds:
            return
        yield sides[::-1] if number % 2 else sides


def _time_first_tokens(sides: Sequence[_Side]) -> None:
    for order in _rounds(sides, _FIRST_TOKEN_ROUNDS, _FIRST_TOKEN_SECONDS, least=2):
        for side in order:
            side.add(first_tokens=(*side.seen.first_tokens, side.worker.ask(Side.first_token)))
        ratios = [math.log(a / b) for a, b in zip(sides[0].seen.first_tokens, sides[-1].seen.first_tokens, strict=True)]
        if len(ratios) >= LEAST_ROUNDS and stdev(ratios) <= _FIRST_TOKEN_PRECISION * math.sqrt(len(ratios)):
            return


def _pass_in_legs(sides: Sequence[_Side]) -> None:
    """The side that is behind goes on, so that all make the same tokens at about the same time."""
    running = dict.fromkeys(sides, Progress())
    while running:
        side = min(running, key=lambda side: running[side].steps)
        running[side] = side.worker.ask(Side.leg)
        if running[side].is_finished:
            side.add(passes_in_legs=(*side.seen.passes_in_legs, running.pop(side)))


def _probe(sides: Sequence[_Side], bench: Bench, probes: Collection[Probe]) -> None:
    deadline = bench.deadline
    if Probe.FIRST_TOKENS in probes:
        with bench.pool.timing_lock.alone(sides[0].worker.job.device, deadline):
            deadline.phase = "timing prompts"
            _time_first_tokens(sides)
    if Probe.LEGS in probes:
        with bench.pool.timing_lock.alone(sides[0].worker.job.device, deadline):
            deadline.phase = "timing tokens"
            seconds = min(_LEGS_SECONDS, sides[0].worker.job.settings.max_time)
            for order in _rounds(sides, sys.maxsize, seconds, least=2 if Probe.WARM_LEGS in probes else 1):
                _pass_in_legs(order)
    if Probe.MEMORY in probes:
        deadline.phase = "measuring memory"
        for side in sides:
            side.add(memory=side.worker.ask(Side.memory))
    if Probe.COMMUNICATION in probes:
        with bench.pool.timing_lock.alone(sides[0].worker.job.device, deadline):
            deadline.phase = "profiling communication"
            sides[0].add(communication=tuple(sides[0].worker.ask(Side.communication)))
    if Probe.OPERATORS in probes:
        with bench.pool.timing_lock.alone(sides[0].worker.job.device, deadline):
            deadline.phase = "profiling operators"
            # Beside a pass that takes all the time, the profiler's own start does not count.
            for side in chain.from_iterable(_rounds(sides, _PROFILED_PASSES, _PROFILING_SECONDS, least=1)):
                side.add(profiles=(*side.seen.profiles, side.worker.ask(Side.operators)))
    if Probe.TRACE in probes:
        deadline.phase = "profiling"
        sides[0].add(trace=sides[0].worker.ask(Side.chrome_trace))
    if Probe.FILES in probes:
        deadline.phase = "saving"
        sides[0].add(draft=sides[0].worker.ask(Side.draft))
    # Last, since the metric's data and shapes would show in the memory and could change a compiled model.
    if Probe.METRIC in probes:
        deadline.phase = "running the metric"
        sides[0].add(score=sides[0].worker.ask(Side.score))
