"""This process's threads under Linux's scheduler: what it did with them, and where they may run."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import NamedTuple

from ...system import clock

_THREADS = "/proc/self/task"
_BUSY_SHARE = 0.1


class ThreadTimes(NamedTuple):
    """Seconds on a CPU, and seconds ready to run while every CPU that it may use was taken."""

    ran: float
    waited: float


def thread_times() -> dict[int, ThreadTimes]:
    """Empty on other systems."""
    times = {}
    with suppress(OSError):
        for thread in os.listdir(_THREADS):
            with suppress(OSError, ValueError), open(f"{_THREADS}/{thread}/schedstat", "rb", buffering=0) as file:
                ran, waited, *_ = file.read().split()
                times[int(thread)] = ThreadTimes(int(ran) / 1e9, int(waited) / 1e9)
    return times


def since(before: dict[int, ThreadTimes]) -> dict[int, ThreadTimes]:
    """What each thread that is alive has added to an earlier reading."""
    added = {}
    for thread, now in thread_times().items():
        then = before.get(thread, ThreadTimes(0, 0))
        added[thread] = ThreadTimes(now.ran - then.ran, now.waited - then.waited)
    return added


@contextmanager
def pin_busiest_afterwards(cores: Sequence[int]) -> Iterator[None]:
    """Let the block run, then give each thread that did its work a core, so that both sides meet the same conditions.

    OMP_PROC_BIND would pin the main thread, and every thread of another runtime would inherit that one core.
    """
    before, process_before = thread_times(), _process_seconds()
    yield
    spent = {thread: times.ran for thread, times in since(before).items()}
    if not spent or not cores:
        return
    # In order of creation, so that the main thread gets the same core on both sides.
    busy = sorted(thread for thread, seconds in spent.items() if seconds > _BUSY_SHARE * max(spent.values()))
    # Threads or processes that live for one call would inherit a single core from the caller.
    short_lived = _process_seconds() - process_before > 1.1 * sum(spent.values()) + 0.015
    if len(busy) <= len(cores) and not short_lived:
        for thread, core in zip(busy, cores, strict=False):
            with suppress(OSError):
                os.sched_setaffinity(thread, {core})


def confine(cores: Sequence[int]) -> None:
    """Keep every thread to these cores, also those that start later."""
    for thread in thread_times():
        with suppress(OSError):
            os.sched_setaffinity(thread, cores)


def _process_seconds() -> float:
    times = os.times()
    return clock.cpu_time() + times.children_user + times.children_system
