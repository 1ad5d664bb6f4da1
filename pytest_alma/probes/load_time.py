"""The time from the start of a fresh interpreter to the saved model's first answer."""

from __future__ import annotations

import pickle
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from ..errors import ConversionError
from ..jobs.job import Job
from ..processes.launching import bootstrap
from ..system import clock, machine
from . import Probe, Stage, files

if TYPE_CHECKING:
    from ..processes.workers import Worker
    from ..worker.side import ModelSide


def _applies(job: Job) -> bool:
    return job.needs_files and not job.unconverted


def _take(workers: Sequence[Worker]) -> list[float | None]:
    """A ref is measured for a limit that only the change sets."""
    return [None if one.job.unconverted else one.run(_seconds, machine.allowed_cores()) for one in workers]


def _seconds(side: ModelSide, cores: list[int]) -> float | None:
    from ..jobs import pickling
    from ..saved import loading

    if (folder := files.written(side).folder) is None:
        return None
    needs_original = loading.needs_the_original(folder)
    call = side.runnable.workload.timed[0].to(side.loaded.device)
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "request").write_bytes(pickle.dumps((side.job, folder, needs_original, cores)))
        pickling.save((call.args, call.kwargs), Path(scratch, "call.pt"))
        command = bootstrap(sys.executable, "pytest_alma.processes.first_answer", scratch)
        start = clock.now()
        with subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE) as child:
            # Its exit can take long, and is no part of loading.
            has_answered = child.stdout is not None and child.stdout.read(1) != b""
            seconds = clock.now() - start
    if not has_answered and side.job.asks_for_load_time:
        raise ConversionError("the saved model gave no answer in a fresh interpreter, so it has no load time")
    return seconds if has_answered else None


PROBE = Probe("measuring the load time", _take, Stage.LAST, alone=True, applies=_applies)
