"""What the machine did besides the benchmark."""

from __future__ import annotations

import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from ..processes.workers import Worker
from ..results.cautions import DISTURBED, Caution
from ..system import clock, machine
from ..worker.protocol import Side

_OTHER_LOAD = 0.2
_STOLEN = 0.05
_TICKS = 0.03  # the counters tick every 10 ms


class _Reading(NamedTuple):
    time: float
    busy: float
    stolen: float
    ours: float
    throttled: int


class Conditions:
    """Watches from its creation until `warnings` is called."""

    def __init__(self, workers: Sequence[Worker]) -> None:
        self._workers = workers
        self._start = self._read()

    def foreign_seconds(self) -> float:
        """The CPU time that other processes have taken so far, at least."""
        busy, ours = self._cpu_seconds(_core_times())
        return busy - self._start.busy - (ours - self._start.ours) - _TICKS

    def warnings(self, *, alone: bool, otherwise: Sequence[str] = ()) -> list[Caution]:
        """`alone` says that other tests were waiting. `otherwise` counts if the machine's counters show nothing."""
        found = [f"the GPU was throttled ({reason})" for reason in self._workers[0].ask(Side.throttle_reasons)]
        found += [*(self._by_counters() or otherwise), *([] if alone else ["other tests were running"])]
        return [Caution(DISTURBED, text) for text in found]

    def _by_counters(self) -> list[str]:
        spent = _Reading(*(end - start for start, end in zip(self._start, self._read(), strict=True)))  # type: ignore[arg-type]
        cores = len(machine.allowed_cores())
        found = []
        others = (spent.busy - spent.ours - _TICKS) / spent.time
        if others > max(0, cores - cores_needed(self._workers)) + _OTHER_LOAD:
            found.append(f"other processes used {others:.1f} of the {cores} CPUs")
        if (stolen := (spent.stolen - 0.01) / spent.time / cores) > _STOLEN:
            found.append(f"the hypervisor took {stolen:.0%} of the CPU time")
        if spent.throttled:
            found.append("the CPU was throttled, by the container's quota or by heat")
        return found

    def _read(self) -> _Reading:
        times = _core_times()
        busy, ours = self._cpu_seconds(times)
        stolen = sum(getattr(core, "steal", 0.0) for core in times.values())
        return _Reading(clock.now(), busy, stolen, ours, _throttle_count())

    def _cpu_seconds(self, times: dict[int, tuple[float, ...]]) -> tuple[float, float]:
        """Of all processes, and of ours."""
        return sum(map(_busy, times.values())), clock.cpu_time() + sum(one.cpu_seconds() for one in self._workers)


def cores_needed(workers: Sequence[Worker]) -> int:
    """For the side that needs most."""
    return max(
        len(job.devices) * (job.threads_per_process * job.settings.callers if job.device in ("cpu", "xla") else 1)
        for job in (worker.job for worker in workers)
    )


def idlest_cores(count: int) -> list[int]:
    """Cores to pin to, on different physical cores where possible. Empty if there are too few."""
    cores = machine.allowed_cores()
    if count >= len(cores):
        return cores if count == len(cores) else []
    before = _core_times()
    time.sleep(0.03)
    load = {core: _busy(times) - _busy(before[core]) for core, times in _core_times().items()}
    return sorted(cores, key=lambda core: (_is_second_thread(core), round(load.get(core, 0), 2), -core))[:count]


def _core_times() -> dict[int, tuple[float, ...]]:
    times = psutil.cpu_times(percpu=True)
    return {core: times[core] for core in machine.allowed_cores() if core < len(times)}


def _busy(times: tuple[float, ...]) -> float:
    return float(sum(getattr(times, name, 0.0) for name in ("user", "nice", "system")))


def _is_second_thread(core: int) -> bool:
    with suppress(OSError, ValueError):
        siblings = Path(f"/sys/devices/system/cpu/cpu{core}/topology/thread_siblings_list").read_text()
        return int(siblings.replace("-", ",").split(",")[0]) != core
    return False


def _throttle_count() -> int:
    count = 0
    for group in machine.control_groups():
        with suppress(OSError, IndexError):
            count += int((group / "cpu.stat").read_text().partition("nr_throttled")[2].split()[0])
    for core in machine.allowed_cores():
        with suppress(OSError):
            count += int(Path(f"/sys/devices/system/cpu/cpu{core}/thermal_throttle/core_throttle_count").read_text())
    return count
