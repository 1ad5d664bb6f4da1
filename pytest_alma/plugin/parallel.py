"""This process's place in an xdist run: its timing lock and its GPU."""

from __future__ import annotations

from dataclasses import dataclass, replace

import pytest

from ..conversions.chain import Conversion
from ..processes.timing_lock import SharedTimingLock, TimingLock
from ..settings import Settings
from ..system import machine

# A process that feeds a GPU needs about this many cores to be undisturbed by the others.
_CORES_PER_GPU = 4


@dataclass(frozen=True)
class XdistWorker:
    run: str
    number: int
    count: int

    def lock(self) -> TimingLock:
        return SharedTimingLock(machine.cache_folder() / "quiet.lock", self.run, self.number)

    def gpu(self) -> str | None:
        """This worker's own GPU, on a machine that has several."""
        gpus = machine.device_count("cuda")
        return f"cuda:{self.number % gpus}" if gpus > 1 else None

    def on_own_gpu(self, settings: Settings, conversion: Conversion) -> Settings:
        wants_any_gpu = settings.device in (None, "cuda") and "cuda" in conversion.devices and settings.processes == 1
        gpu = self.gpu() if wants_any_gpu else None
        return replace(settings, device=gpu) if gpu else settings

    def gpus_time_in_parallel(self) -> list[str]:
        """The GPUs that can each be timed while the others work; empty if timing needs the whole host."""
        gpus = machine.device_count("cuda")
        spare = gpus > 1 and machine.allowed_cpus() >= _CORES_PER_GPU * self.count
        return [f"cuda:{index}" for index in range(gpus)] if spare else []


def xdist_worker(config: pytest.Config) -> XdistWorker | None:
    given = getattr(config, "workerinput", None)
    if given is None:
        return None
    digits = "".join(filter(str.isdigit, given["workerid"]))
    number = int(digits) if digits else sum(given["workerid"].encode())
    return XdistWorker(given["testrunuid"], number, given["workercount"])
