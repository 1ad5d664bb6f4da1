"""What the items of one process share: a scratch folder, keepers, and the quiet lock."""

from __future__ import annotations

import os
import shutil
import sys
import tempfile
from collections.abc import Hashable, Iterator, Mapping
from contextlib import contextmanager
from itertools import count
from pathlib import Path

from ..job import Job
from . import environment
from .processes import KeeperHandle
from .quiet import QuietLock
from .watch import Watch
from .workers import IsolatedWorker, LocalWorker, Worker

_MAX_KEEPERS = 3


class Workshop:
    """Nothing is created until it is needed, and nothing outlives this process."""

    def __init__(self, quiet: QuietLock | None = None) -> None:
        self.quiet = quiet or QuietLock()
        self._scratch: Path | None = None
        self._keepers: dict[Hashable, KeeperHandle] = {}
        self._numbers = count()

    def keeper(self, python: str = sys.executable, variables: Mapping[str, str] = os.environ) -> KeeperHandle:
        """The keeper for this interpreter and environment. A new one imports torch in the background."""
        key = (python, environment.start_up_state(variables))
        keeper = self._keepers.get(key)
        if keeper is None or not keeper.alive:
            if keeper is None and len(self._keepers) >= _MAX_KEEPERS:
                # The first one stays, since it answers for adopted processes.
                self._keepers.pop(list(self._keepers)[1]).close(keep_scratch=True)
            log = self._scratch_folder() / f"keeper-{next(self._numbers)}.log"
            keeper = KeeperHandle(python, environment.for_keeper(variables), self._scratch_folder(), log)
        self._keepers[key] = keeper
        return keeper

    def adopt(self, pid: int) -> None:
        """Kill this process and its descendants when the workshop closes or its own process dies."""
        self._guardian().adopt(pid)

    def new_folder(self, purpose: str) -> Path:
        """A folder that lasts until the workshop closes."""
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
    def worker(self, job: Job, watch: Watch) -> Iterator[Worker]:
        with self.folder("worker") as folder:
            worker = self._isolated(job, folder, watch) if job.settings.isolate else LocalWorker(job)
            try:
                yield worker
            finally:
                worker.close()

    def close(self) -> None:
        while self._keepers:
            self._keepers.popitem()[1].close()
        if self._scratch:
            shutil.rmtree(self._scratch, ignore_errors=True)
            self._scratch = None

    def _isolated(self, job: Job, folder: Path, watch: Watch) -> Worker:
        variables = environment.for_worker(job, folder)
        keeper = self.keeper(job.origin.python, job.origin.environment)
        process = keeper.start_worker(folder, variables, job.origin.preload, watch)
        return IsolatedWorker(job, process, folder, variables, watch)

    def _guardian(self) -> KeeperHandle:
        return next((keeper for keeper in self._keepers.values() if keeper.alive), None) or self.keeper()

    def _scratch_folder(self) -> Path:
        self._scratch = self._scratch or Path(tempfile.mkdtemp(prefix="alma-")).resolve()
        self._scratch.mkdir(mode=0o700, exist_ok=True)  # a keeper that was terminated removes it
        return self._scratch
