"""Time workers in turns, so that whatever the machine does, it does to all of them."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from ..processes.deadline import Deadline
from ..processes.timing_lock import TimingLock
from ..processes.workers import Worker
from ..results.cautions import NOTE, UNSTABLE, Caution
from ..worker.observations import LEAST_CALLS, Turn
from ..worker.protocol import Side
from .conditions import Conditions, cores_needed, idlest_cores
from .measurement import Timing
from .rounds import Until, take_rounds
from .stability import unsteadiness

TURN_SECONDS = 0.01
# Long enough that filling the device's queue hardly counts.
DEVICE_TURN_SECONDS = 0.03
# Long enough that the last calls of a turn, when some callers have run out of work, hardly count.
LOADED_TURN_SECONDS = 0.2
# Long enough that the ranks' uneven start hardly counts.
RANKS_TURN_SECONDS = 0.05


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
