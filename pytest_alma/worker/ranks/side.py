"""Carry out the parent's requests as one of several ranks, all of which get each of them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from unittest.mock import patch

from ..observations import Loaded, Memory, ModelFiles, Turn
from ..side import ModelSide
from ..timing import scheduling
from ..timing.pacing import Pacer
from ..timing.timers import WallTimer
from ..workload import group
from . import collectives, lockstep
from .team import Team

# Long enough that the ranks' uneven start hardly counts as communication.
_PROFILED_SECONDS = 0.3


class RankSide(ModelSide):
    """A collective needs every rank, so none may decide alone how many calls to make."""

    def load(self) -> Loaded:
        self._team = Team(self._job)
        return super().load()

    def turn(self, seconds: float) -> Turn:
        before = scheduling.thread_times()
        turn = super().turn(seconds)
        by_work, count = sorted(scheduling.since(before).values(), reverse=True), self._settings.threads or 1
        # The threads that communicate share the cores with those that compute. That is no outside disturbance.
        own_doing = sum(self._team.each(sum(thread.ran for thread in by_work[count:])))
        waited = max(0.0, max((thread.waited for thread in by_work[:count]), default=0) - own_doing)
        return replace(turn, waited=waited / turn.cpu_usage.seconds, cpu_usage=replace(turn.cpu_usage, waited=waited))

    def communication(self) -> list[float]:
        with self._runnable.guarded():
            count = self._pacer.calls_in(min(_PROFILED_SECONDS, self._settings.max_time))
            self._pacer.make_calls(1)  # this worker was stopped
            with patch.object(self._pacer, "timer", collectives.MarkingTimer(self._runnable.synchronize)):
                return [collectives.share_of_time(lambda: self._pacer.call_as_a_program_would(count), self._team)]

    def draft(self) -> ModelFiles:
        return ModelFiles(None, "not saved: a model that is spread over ranks has no file form")

    def _memory_during(self, make_calls: Callable[[int], object]) -> Memory:
        with lockstep.calls_for_all(make_calls, self._team) as shared:
            return super()._memory_during(shared)

    def _trial_timer(self) -> WallTimer:
        return lockstep.SharedTimer(self._runnable.synchronize, self._team)

    def _make_pacer(self) -> Pacer:
        requests = self._timed
        if self._job.spread == "data":
            # Among those of one shape, so that a step is as long on one rank as on another.
            for members in group(self._workload.timed):
                own = [requests[members[(index + self._team.rank) % len(members)]] for index in range(len(members))]
                for position, request in zip(members, own, strict=True):
                    requests[position] = request
        if self._job.scenario == "training" and self._job.batches_of_ranks and len(requests) == 1:
            self._facts.notes.append(
                "all ranks had the same batch, so the check cannot show that gradients are averaged"
            )
        # It changes how calls are timed, and in a pipeline only one stage may see it.
        if self._team.largest(any(request.writes_input for request in requests)):
            requests[:] = [replace(request, writes_input=True) for request in requests]
        pacer = super()._make_pacer()
        pacer.agreed = self._team.largest
        return pacer
