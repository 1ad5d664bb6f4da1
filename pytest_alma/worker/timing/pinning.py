"""Give each busy thread a core of its own, so that both sides of a pair meet the same conditions.

OMP_PROC_BIND would pin the main thread, and every thread of another runtime would inherit that one core.
"""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

from ...system import clock
from . import scheduling

_BUSY_SHARE = 0.1


@contextmanager
def pin_busiest_afterwards(cores: Sequence[int]) -> Iterator[None]:
    """Let the block run, then pin the threads that did its work."""
    before, process_before = scheduling.thread_times(), _process_seconds()
    yield
    spent = {thread: times.ran for thread, times in scheduling.since(before).items()}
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
    for thread in scheduling.thread_times():
        with suppress(OSError):
            os.sched_setaffinity(thread, cores)


def _process_seconds() -> float:
    times = os.times()
    return clock.cpu_time() + times.children_user + times.children_system
