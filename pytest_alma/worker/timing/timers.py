"""Ways to time a stretch of calls. Each returns the seconds in all, and the latencies of single calls."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from statistics import median
from typing import Any, TypeVar

import torch

from ...jobs.calls import Call
from ...jobs.variation import varied
from ...system import clock

Timing = tuple[float, list[float]]
Thunk = Callable[[], Any]

# Waiting for a GPU that is idle takes less than this.
_IDLE_WAIT = 100e-6
Answer = TypeVar("Answer")


@dataclass(frozen=True)
class Request:
    """One call of a converted model."""

    model: Callable[..., Any]
    call: Call
    writes_input: bool = False
    remembers_input: bool = False

    @property
    def needs_own_input(self) -> bool:
        return self.writes_input or self.remembers_input

    def ready(self) -> Thunk:
        """The call with its arguments bound, to fresh ones if the model writes to them or remembers them."""
        call = varied(self.call) if self.remembers_input else self.call.clone() if self.writes_input else self.call
        return partial(self.model, *call.args, **call.kwargs)


class WallTimer:
    """`synchronize` waits for the device, and is None where a call returns with its work done.

    `further_calls` counts the calls that were made for their latencies alone.
    """

    name = "wall"
    further_calls = 0

    def __init__(self, synchronize: Callable[[], None] | None) -> None:
        self.synchronize = synchronize

    def time(self, requests: Sequence[Request], passes: int = 1, *, brief: bool = False) -> Timing:
        """`brief` calls are those that a reading of the clock after each would slow down."""
        if any(request.needs_own_input for request in requests):
            latencies = [self.stretch([request.ready()]) for request in list(requests) * passes]
            return sum(latencies), latencies
        thunks = [request.ready() for request in requests]
        if self.synchronize is None and not brief:
            return _back_to_back(thunks * passes)
        # Latency gets calls of its own. On a device, a wait after each call would stall the queue.
        counted, further = thunks * passes, thunks * -(-passes // 3)
        self.further_calls += len(further) + (self.synchronize is None)
        if self.synchronize:
            return self._queued(counted, further)
        # The first call pays for the caches that our own code has just used, which can double a brief one.
        _, latencies = _back_to_back([thunks[-1], *further])
        return self.stretch(counted), latencies[1:]

    def stretch(self, thunks: Sequence[Thunk]) -> float:
        wait = self.synchronize or (lambda: None)
        wait()
        start = clock.now()
        for thunk in thunks:
            thunk()
        wait()
        return clock.now() - start

    def _queued(self, counted: Sequence[Thunk], single: Sequence[Thunk]) -> Timing:
        return self.stretch(counted), [self.stretch([thunk]) for thunk in single]


class CudaEventTimer(WallTimer):
    """Events time one stream. Work that goes on after it, on another, is added by the wall clock."""

    name = "cuda-events"

    def __init__(self) -> None:
        super().__init__(torch.cuda.synchronize)
        self._events = [torch.cuda.Event(enable_timing=True) for _ in range(3)]

    def stretch(self, thunks: Sequence[Thunk]) -> float:
        (seen,), unseen = self._marked(thunks)
        return seen + unseen

    def sees_all_work(self, request: Request) -> bool:
        """Ask a warm model. In a cold one, the host may be so slow that the other streams end before ours."""
        count = 1 if request.needs_own_input or self.stretch([request.ready()]) > 0.01 else 5
        trials = [self._marked([request.ready()] * count) for _ in range(3)]
        return median(unseen / max(seen, 1e-9) for (seen,), unseen in trials) < 0.1

    def _queued(self, counted: Sequence[Thunk], single: Sequence[Thunk]) -> Timing:
        """An idle GPU waits for the start of a call, which a long loop pays only once.

        So the counted calls queue up behind the last single one.
        """
        latencies = [self.stretch([thunk]) for thunk in single[:-1]]
        (last, seconds), unseen = self._marked(single[-1:], counted)
        if unseen:  # it could belong to either
            return self.stretch(counted), [*latencies, self.stretch(single[-1:])]
        return seconds, [*latencies, last]

    def _marked(self, *groups: Sequence[Thunk]) -> tuple[list[float], float]:
        """The seconds of each group, with no wait between them, and how long the GPU was busy after the last."""
        events = self._events[: len(groups) + 1]
        torch.cuda.synchronize()
        events[0].record()
        for thunks, end in zip(groups, events[1:], strict=True):
            for thunk in thunks:
                thunk()
            end.record()
        events[-1].synchronize()
        ended = clock.now()
        torch.cuda.synchronize()
        unseen = clock.now() - ended
        return [start.elapsed_time(end) / 1000 for start, end in pairwise(events)], unseen * (unseen > _IDLE_WAIT)


def _back_to_back(thunks: Sequence[Thunk]) -> Timing:
    now = clock.now
    stamps = [now()]
    stamp = stamps.append
    for thunk in thunks:
        thunk()
        stamp(now())
    return stamps[-1] - stamps[0], [end - start for start, end in pairwise(stamps)]


class Callers(WallTimer):
    """Threads that call one model at once. The same ones serve every turn, since runtimes keep state for each."""

    def __init__(self, count: int, device: torch.device, synchronize: Callable[[], None] | None) -> None:
        super().__init__(synchronize)
        self.count = count
        self._device = device
        self._pool = ThreadPoolExecutor(count, thread_name_prefix="alma-caller")

    def close(self) -> None:
        self._pool.shutdown(wait=False)

    def time(self, requests: Sequence[Request], passes: int = 1, *, brief: bool = False) -> Timing:
        thunks = [request.ready() for request in list(requests) * passes]
        waiting = iter(thunks)  # shared, as a server's queue is
        wait = self.synchronize or (lambda: None)

        def serve(_: int) -> list[tuple[float, float]]:
            spans = []
            for thunk in waiting:
                start = clock.now()
                thunk()
                wait()
                spans.append((start, clock.now()))
            return spans

        starts, ends = zip(*(span for spans in self.together(serve) for span in spans), strict=True)
        return max(ends) - min(starts), [end - start for start, end in zip(starts, ends, strict=True)]

    def together(self, task: Callable[[int], Answer]) -> list[Answer]:
        """Run `task(caller)` in every thread, starting at the same moment."""
        barrier = threading.Barrier(self.count)

        def run(caller: int) -> Any:
            if self._device.type == "cuda" and self._device.index is not None:
                torch.cuda.set_device(self._device)
            with torch.no_grad():
                barrier.wait()
                return task(caller)

        return list(self._pool.map(run, range(self.count)))
