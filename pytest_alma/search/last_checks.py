"""Run an experiment's last check, in a fresh worker each time."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from ..jobs import pickling
from ..jobs.job import Job
from ..measure.measuring import Bench
from ..session.experiment import Finding, LastCheck
from ..worker import models

if TYPE_CHECKING:
    from ..worker.side import ModelSide

_PHASE = "in the last check"


def early_objection(check: LastCheck, built: Job, bench: Bench) -> str | None:
    """To the model that this job has built."""
    with bench.pool.worker(built, bench.deadline) as worker:
        bench.deadline.phase = _PHASE
        return worker.run(_early_objection, _packed(check, built), bench.deadline.left)


def finding(check: LastCheck, folder: Path, job: Job, bench: Bench) -> Finding:
    """Of a folder that was saved from the job's model."""
    with bench.pool.worker(job.as_eager(), bench.deadline) as worker:
        bench.deadline.phase = _PHASE
        return worker.run(_finding, _packed(check, job), folder, bench.deadline.left)


def _packed(check: LastCheck, job: Job) -> Path:
    file = job.folder / "last-check.pt"
    if not file.exists():
        pickling.save(check, file)
    return file


def _early_objection(side: ModelSide, file: Path, seconds_left: float) -> str | None:
    check: LastCheck = pickling.load(file)
    side.convert(seconds_left)
    with side.runnable.guarded():
        return check.early_objection(side.runnable.converted, side.job.device)


def _finding(side: ModelSide, file: Path, folder: Path, seconds_left: float) -> Finding:
    check: LastCheck = pickling.load(file)
    return check.finding(folder, models.unwrapped(side.loaded.model), seconds_left)
