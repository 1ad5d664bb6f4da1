"""Carry out the parent's requests as one of several ranks, all of which get each of them."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace

from ...jobs.job import Job
from ..observations import Turn
from ..side import ModelSide
from ..timing import scheduling
from ..timing.pacing import Pacer
from ..timing.timers import Thunk, WallTimer
from ..workload import group
from .team import Team


class RankSide(ModelSide):
    """A collective needs every rank, so none may decide alone how many calls to make."""

    def __init__(self, job: Job, resources: ExitStack, answer_early: Callable[[object], None]) -> None:
        self.team = Team(job)
        super().__init__(job, resources, answer_early)

    def turn(self, seconds: float) -> Turn:
        before = scheduling.thread_times()
        turn = super().turn(seconds)
        by_work, count = sorted(scheduling.since(before).values(), reverse=True), self._settings.threads or 1
        # The threads that communicate share the cores with those that compute. That is no outside disturbance.
        own_doing = sum(self.team.each(sum(thread.ran for thread in by_work[count:])))
        waited = max(0.0, max((thread.waited for thread in by_work[:count]), default=0) - own_doing)
        return replace(turn, waited=waited / turn.cpu_usage.seconds, cpu_usage=replace(turn.cpu_usage, waited=waited))

    @contextmanager
    def untimed_calls(self) -> Iterator[Callable[[int], object]]:
        """A rank that has had enough goes on until all have."""
        with super().untimed_calls() as make_calls:

            def shared(count: int) -> int:
                if count := round(self.team.largest(count)):
                    make_calls(count)
                return count

            yield shared
            while shared(0):
                pass

    def _trial_timer(self) -> WallTimer:
        return _SharedTimer(self.runnable.synchronize, self.team)

    def _make_pacer(self) -> Pacer:
        requests = self.runnable.timed
        if self.job.spread == "data":
            # Among those of one shape, so that a step is as long on one rank as on another.
            for members in group(self.loaded.workload.timed):
                own = [requests[members[(index + self.team.rank) % len(members)]] for index in range(len(members))]
                for position, request in zip(members, own, strict=True):
                    requests[position] = request
        # It changes how calls are timed, and in a pipeline only one stage may see it.
        if self.team.largest(any(request.writes_input for request in requests)):
            requests[:] = [replace(request, writes_input=True) for request in requests]
        pacer = super()._make_pacer()
        pacer.agreed = self.team.largest
        return pacer


class _SharedTimer(WallTimer):
    """A stretch takes as long as on the slowest rank, and fails on all if it fails on one."""

    def __init__(self, synchronize: Callable[[], None] | None, team: Team) -> None:
        super().__init__(synchronize)
        self._team = team

    def stretch(self, thunks: Sequence[Thunk]) -> float:
        seconds = math.inf
        self._team.largest(0)
        try:
            seconds = super().stretch(thunks)
        finally:
            seconds = self._team.largest(seconds)
        if seconds == math.inf:
            raise RuntimeError("the call failed on another rank")
        return seconds
