"""Further pytest processes at one commit, which show what differs between two of its runs."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from ...jobs.job import Job
from ...processes.deadline import Deadline
from ...processes.pool import Pool
from .client import RefProcess
from .protocol import Plan

if TYPE_CHECKING:
    from ...measure.measuring import Bench
    from ..reruns import Reruns


class Twins:
    def __init__(self, pool: Pool, python: str, plan: Plan, variables: Mapping[str, str], timeout: float) -> None:
        plan = replace(plan, arguments=("-p", f"{__package__}.reseed", *plan.arguments))
        self._start = lambda: RefProcess(pool, python, plan, variables, Deadline(timeout))
        self._lasting: RefProcess | None = None

    @property
    def lasting(self) -> RefProcess:
        self._lasting = self._lasting or self._start()
        return self._lasting

    def reruns(self, nodeid: str, settings: dict[str, Any], bench: Bench) -> Reruns:
        from ..reruns import Reruns

        return Reruns(partial(self._job, nodeid, settings, bench.deadline), bench)

    def finish(self) -> None:
        if self._lasting:
            self._lasting.finish()

    def kill(self) -> None:
        if self._lasting:
            self._lasting.kill()

    @contextmanager
    def _job(self, nodeid: str, settings: dict[str, Any], deadline: Deadline, fresh: bool) -> Iterator[Job | None]:
        process = self._start() if fresh else self.lasting
        try:
            with process.offer(nodeid, settings, deadline.beside(deadline.timeout)) as offer:
                yield None if isinstance(offer, str) else offer.job
            if fresh:
                process.finish()
        finally:
            if fresh:
                process.kill()
