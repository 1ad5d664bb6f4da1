"""What the items of one process share: a scratch folder, fork servers, the timing lock and known metrics."""

from __future__ import annotations

import os
import shutil
import sys
import tempfile
from collections.abc import Hashable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from itertools import count
from pathlib import Path
from typing import Protocol

from ..jobs.job import Job
from . import environment
from .deadline import Deadline
from .launching import ForkServerHandle
from .ranks import RankGroup
from .timing_lock import TimingLock
from .workers import IsolatedWorker, LocalWorker, Worker

_MAX_FORK_SERVERS = 3


class Witness(Protocol):
    """Learns what the workers of a measurement use."""

    def traced(self, job: Job) -> Job:
        """The job as a worker is to get it."""

    def question(self, worker: Worker) -> None:
        """Once the worker has done all its work."""


class Pool:
    """Nothing is created until it is needed, and nothing outlives this process."""

    def __init__(self, timing_lock: TimingLock | None = None) -> None:
        self.timing_lock = timing_lock or TimingLock()
        self.reference_metrics: dict[str | None, tuple[float, Path]] = {}
        self.witness: Witness | None = None
        self._scratch: Path | None = None
        self._fork_servers: dict[Hashable, ForkServerHandle] = {}
        self._numbers = count()

    def fork_server(self, python: str = sys.executable, variables: Mapping[str, str] = os.environ) -> ForkServerHandle:
        """The fork server for this interpreter and environment. A new one imports torch in the background."""
        key = (python, environment.start_up_state(variables))
        fork_server = self._fork_servers.get(key)
        if fork_server is None or not fork_server.alive:
            if fork_server is None and len(self._fork_servers) >= _MAX_FORK_SERVERS:
                # The first one stays, since it answers for adopted processes.
                self._fork_servers.pop(list(self._fork_servers)[1]).close(keep_scratch=True)
            log = self._scratch_folder() / f"fork-server-{next(self._numbers)}.log"
            fork_server = ForkServerHandle(python, environment.for_fork_server(variables), self._scratch_folder(), log)
        self._fork_servers[key] = fork_server
        return fork_server

    def adopt(self, pid: int) -> None:
        """Kill this process and its descendants when the pool closes or its own process dies."""
        self._guardian().adopt(pid)

    def new_folder(self, purpose: str) -> Path:
        """A folder that lasts until the pool closes."""
        self._guardian()
        folder = self._scratch_folder() / f"{purpose}-{next(self._numbers)}"
        folder.mkdir()
        return folder

    @contextmanager
    def folder(self, purpose: str) -> Iterator[Path]:
        folder = self.new_folder(purpose)
        try:
            yield folder
        finally:
            shutil.rmtree(folder, ignore_errors=True)

    @contextmanager
    def worker(self, job: Job, deadline: Deadline) -> Iterator[Worker]:
        with self.folder("worker") as folder, ExitStack() as started:
            if job.has_ranks:
                worker: Worker = RankGroup(job, list(self._ranks(job, folder, deadline, started)), deadline)
            else:
                worker = self._isolated(job, folder, deadline) if job.settings.isolate else LocalWorker(job)
            with closing(worker):
                yield worker

    def close(self) -> None:
        self.reference_metrics.clear()
        while self._fork_servers:
            self._fork_servers.popitem()[1].close()
        if self._scratch:
            shutil.rmtree(self._scratch, ignore_errors=True)
            self._scratch = None

    def _ranks(self, job: Job, folder: Path, deadline: Deadline, started: ExitStack) -> Iterator[IsolatedWorker]:
        for number in range(job.settings.processes):
            own = folder / f"rank-{number}"
            own.mkdir()
            # No other group has this folder, so no port is needed and none can be taken.
            yield started.enter_context(closing(self._isolated(job.for_rank(number, folder / "store"), own, deadline)))

    def _isolated(self, job: Job, folder: Path, deadline: Deadline) -> IsolatedWorker:
        variables = environment.for_worker(job, folder)
        fork_server = self.fork_server(job.origin.python, job.origin.environment)
        process = fork_server.start_worker(folder, variables, job.origin.preload, deadline)
        return IsolatedWorker(job, process, folder, variables, deadline)

    def _guardian(self) -> ForkServerHandle:
        return (
            next((fork_server for fork_server in self._fork_servers.values() if fork_server.alive), None)
            or self.fork_server()
        )

    def _scratch_folder(self) -> Path:
        self._scratch = self._scratch or Path(tempfile.mkdtemp(prefix="alma-")).resolve()
        self._scratch.mkdir(mode=0o700, exist_ok=True)  # a fork server that was terminated removes it
        return self._scratch
