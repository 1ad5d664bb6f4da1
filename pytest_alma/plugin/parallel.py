"""xdist: a worker's timing lock and GPU, and the result of an item whose worker died."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace

import pytest

from ..conversions import selectors
from ..conversions.chain import Conversion
from ..errors import UsageError
from ..processes.timing_lock import SharedTimingLock, TimingLock
from ..results import Result, Source
from ..session import outcome
from ..settings import SWEEP_LABELS, Settings
from ..system import machine

# A process that feeds a GPU needs about this many cores to be undisturbed by the others.
_CORES_PER_GPU = 4
# The controller collects nothing, so all it knows of an item is its id. loadgroup appends `@group`.
_BENCHMARK_ID = re.compile(
    r"(?P<nodeid>(?P<function>.*?::[^\[]*)\[(?:(?P<parameters>.*?)-)??"
    + "".join(rf"(?:{label}(?:(?P<{name}>\d+)|[\d.e+-]+?|auto)-)?" for name, label in SWEEP_LABELS.items())
    + r"(?P<conversion>[A-Z0-9_+]+)\])(?:@[^\]]*)?",
    re.DOTALL,
)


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


def lost_result(nodeid: str, worker: str, source: Source) -> Result | None:
    """None if the id does not end in a conversion's name."""
    found = _BENCHMARK_ID.fullmatch(nodeid)
    try:
        if not found or selectors.parse(found["conversion"]).name != found["conversion"]:
            return None
    except UsageError:
        return None
    test = found["function"] + (f"[{found['parameters']}]" if found["parameters"] else "")
    label = outcome.Label(found["nodeid"], test, {name: int(found[name]) for name in SWEEP_LABELS if found[name]})
    return outcome.lost(label, found["conversion"], source, f"the xdist worker {worker} died while it ran this item")
