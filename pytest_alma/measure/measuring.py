"""The one way to measure: a fresh worker for each job, all taken through the same stages together.

A speed-up, a gate and a search differ only in the jobs that they pass, and in when they stop.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from copy import copy
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from ..errors import AlmaError, OutputMismatch, UsageError
from ..jobs.job import Job
from ..probes import Probe, Stage
from ..processes.deadline import Deadline
from ..processes.pool import Pool
from ..processes.timing_lock import TimingLock
from ..processes.workers import Worker
from ..results.cautions import NOTE, UNSTABLE, Caution
from ..worker.observations import LEAST_CALLS, Turn
from ..worker.protocol import Side
from .arrivals import serving
from .conditions import Conditions, cores_needed, idlest_cores
from .measurement import Measurement, Timing
from .rounds import Until, take_rounds
from .stability import unsteadiness

Vet = Callable[[Sequence[Measurement]], None]
TURN_SECONDS = 0.01
# Long enough that filling the device's queue hardly counts.
DEVICE_TURN_SECONDS = 0.03
# Long enough that the last calls of a turn, when some callers have run out of work, hardly count.
LOADED_TURN_SECONDS = 0.2
# Long enough that the ranks' uneven start hardly counts.
RANKS_TURN_SECONDS = 0.05


@dataclass(frozen=True)
class Bench:
    """Where one item's measurements are taken, and how long they may last."""

    pool: Pool
    deadline: Deadline


def measure(
    jobs: Sequence[Job],
    until: Until | None,
    bench: Bench,
    probes: Collection[Probe[Any]] = (),
    vet: Vet | None = None,
    *,
    checked: bool = False,
    at_once: bool = False,
    beside: Participant | None = None,
) -> list[Measurement]:
    """A measurement of each job, timed in turns until the rule is met, or not timed without one.

    A side's failure ends the measurement and is returned in it. Outputs are `checked` against the unconverted job, if
    there is one. `vet` sees the sides once they are loaded and again once they are converted, and may raise.
    With `at_once`, they convert at the same time, which is quicker and spoils their conversion times.
    They can be measured `beside` a resident, whose measurement then comes last.
    """
    vet = vet or (lambda _: None)
    with ExitStack() as stack:
        bench.deadline.phase = "loading the model"
        witness = bench.pool.witness
        workers = (bench.pool.worker(witness.traced(job) if witness else job, bench.deadline) for job in jobs)
        sides = [Participant(job, stack.enter_context(worker)) for job, worker in zip(jobs, workers, strict=True)]
        sides += [copy(beside)] if beside else []
        try:
            _load(sides, checked)
            vet([side.seen for side in sides])
            _take(probes, Stage.LOADED, sides, bench)
            if at_once:
                _convert_at_once(sides, bench.deadline)
            _convert(sides, bench.deadline, checked)
            _take(probes, Stage.CONVERTED, sides, bench)
            vet([side.seen for side in sides])
            if until:
                timings = time_in_turns([side.worker for side in sides], until, bench.pool.timing_lock, bench.deadline)
                for side, timing in zip(sides, timings, strict=True):
                    side.add(timing=timing)
                _serve_requests(sides, bench)
            elif warm_up := next((probe.warm_up for probe in probes if probe.warm_up), None):
                _warm_up([side.worker for side in sides], warm_up, bench)
            for stage in (Stage.TIMED, Stage.WARM, Stage.MEASURED, Stage.LAST):
                _take(probes, stage, sides, bench)
            if witness:
                for side in sides:
                    witness.question(side.worker)
        except AlmaError as error:
            culprit = next((side for side in sides if side.worker.failure is error), None)
            if culprit is None:
                raise
            culprit.add(error=error)
        return [side.seen for side in sides]


@contextmanager
def resident(job: Job, bench: Bench) -> Iterator[Participant]:
    """An unconverted model that stays loaded for several measurements. Its outputs are stored once, here."""
    with bench.pool.worker(job, bench.deadline) as worker:
        side = Participant(job, worker)
        _load([side], checked=False)
        _convert([side], bench.deadline, checked=False)
        worker.ask(Side.expect)
        side.has_stored_outputs = True
        yield side


class Participant:
    """A worker, and what it has shown so far."""

    def __init__(self, job: Job, worker: Worker) -> None:
        self.worker = worker
        self.has_stored_outputs = False
        self.seen = Measurement(job)

    def add(self, **found: Any) -> None:
        self.seen = replace(self.seen, **found)


def _load(sides: Sequence[Participant], checked: bool) -> None:
    for side, answer in [(side, side.worker.start(Side.load)) for side in sides if side.seen.loaded is None]:
        side.add(loaded=answer())
    if checked and len({side.seen.loaded.weights for side in sides if side.seen.loaded}) > 1:
        sides[0].worker.fail(
            UsageError(
                "lazyload's factory builds other weights each time, so no outputs can be compared."
                " Seed its random generator, or load stored weights."
            )
        )


def _convert_at_once(sides: Sequence[Participant], deadline: Deadline) -> None:
    deadline.phase = "converting"
    for side, answer in [(side, side.worker.start(Side.convert, deadline.left)) for side in sides]:
        side.add(facts=answer())
        side.worker.pause()


def _convert(sides: Sequence[Participant], deadline: Deadline, checked: bool) -> None:
    # The unconverted model goes first: inputs that it rejects are the user's error, and no backend's.
    reference = next((side for side in sides if side.worker.job.unconverted), None)
    for side in sorted(sides, key=lambda side: side is not reference):
        deadline.phase = "running the unconverted model" if side.worker.job.unconverted else "converting"
        if side.seen.facts is None:
            side.add(facts=side.worker.ask(Side.convert, deadline.left))
        if checked and side is reference and len(sides) > 1:
            if not side.has_stored_outputs:
                side.worker.ask(Side.expect)
        elif checked and side.worker.job.settings.check:
            deadline.phase = "checking outputs"
            check = side.worker.ask(Side.check_alone if reference in (None, side) else Side.check)
            side.add(check=check)
            if check.mismatch:
                side.worker.fail(OutputMismatch(check.mismatch))


def _serve_requests(sides: Sequence[Participant], bench: Bench) -> None:
    for side in sides:
        if side.worker.job.settings.request_rate and not side.worker.job.unconverted:
            side.add(traffic=serving.serve(side.worker, side.seen, bench.pool.timing_lock, bench.deadline))


def _warm_up(workers: Sequence[Worker], warm_up: Callable[[Worker, list[int]], object], bench: Bench) -> None:
    with bench.pool.timing_lock.alone(workers[0].job.device, bench.deadline):
        bench.deadline.phase = "warming up"
        cores = cores_to_pin(workers)
        for worker in workers:
            warm_up(worker, cores)


def _take(probes: Collection[Probe[Any]], stage: Stage, sides: Sequence[Participant], bench: Bench) -> None:
    workers = [side.worker for side in sides]
    # The caller's order may be that of a set, and each run should take them alike.
    due = (one for one in probes if one.stage is stage and any(one.applies(worker.job) for worker in workers))
    for probe in sorted(due, key=lambda one: one.phase):
        with bench.pool.timing_lock.alone(workers[0].job.device, bench.deadline) if probe.alone else nullcontext():
            bench.deadline.phase = probe.phase
            for side, found in zip(sides, probe.take(workers), strict=False):
                side.add(found={**side.seen.found, probe: found})


def time_in_turns(workers: Sequence[Worker], until: Until, lock: TimingLock, deadline: Deadline) -> list[Timing]:
    """Warm them all up and time them, by the first one's settings."""
    first = workers[0]
    job, settings = first.job, first.job.settings
    with lock.alone(job.device, deadline) as alone:
        deadline.phase = "warming up"
        cores = cores_to_pin(workers)
        warm_ups = [worker.ask(Side.warm_up, cores, until.hurried) for worker in workers]
        deadline.phase = "timing"
        conditions = Conditions(workers)
        seconds = TURN_SECONDS if job.device == "cpu" else DEVICE_TURN_SECONDS
        seconds = RANKS_TURN_SECONDS if len(job.devices) > 1 else seconds
        seconds = seconds if settings.callers == 1 else LOADED_TURN_SECONDS
        all_turns: list[list[Turn]] = [[] for _ in workers]
        sides = [partial(_turn, worker, seconds, own) for worker, own in zip(workers, all_turns, strict=True)]
        turns = take_rounds(sides, until, conditions.foreign_seconds, still_warming=settings.warmup == "auto")
        disturbances = conditions.warnings(alone=alone)
        slow_calls = [worker.ask(Side.slow_calls) for worker in workers]
        machine_speed = first.ask(Side.machine_speed)
    timings = []
    for own, every, warm_up, slow in zip(turns, all_turns, warm_ups, slow_calls, strict=True):
        found = [*warm_up.cautions, *unsteadiness(own), *disturbances]
        if not warm_up.settled:
            found.append(Caution(UNSTABLE, "unstable: still getting faster when the warm-up ended"))
        calls = warm_up.calls + sum(turn.cpu_usage.calls for turn in every)
        if calls < LEAST_CALLS and settings.warmup == "auto" and not job.spec.generates:
            found.append(Caution(NOTE, "the model made few calls, so a slow start may be unseen; raise max_time"))
        timings.append(Timing(tuple(own), warm_up.timer, machine_speed, tuple(found), slow, tuple(every)))
    return timings


def cores_to_pin(workers: Sequence[Worker]) -> list[int]:
    job = workers[0].job
    pins = job.device == "cpu" and job.settings.isolate and job.settings.callers == 1
    return idlest_cores(cores_needed(workers)) if pins else []


def _turn(worker: Worker, seconds: float, so_far: list[Turn]) -> Turn:
    so_far.append(worker.ask(Side.turn, seconds))
    return so_far[-1]
