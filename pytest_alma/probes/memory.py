"""The memory that a model needs: what the worker holds beyond what it held before the model came."""

from __future__ import annotations

import ctypes
import gc
import os
import re
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import psutil
import torch

from ..results import units
from ..results.cautions import QUESTIONABLE, Caution
from ..system import clock
from . import Probe, Stage, nvml

if TYPE_CHECKING:
    from ..worker.side import ModelSide

_SMALL = 128 * 1024
_SMALL_PER_CALL = 8 * 1024
_MOST_LEVEL_CALLS = 512
# Python collects young garbage after 700 to 2,000 new objects, and a call may leave only one.
_MOST_GROWING_CALLS = 8192
_LEVEL_SECONDS = 0.025
_MAPPED_FILE = re.compile(r" (/.*)\n(?:.*\n)*?Rss: +(\d+) kB\n(?:.*\n)*?Anonymous: +(\d+)")


@dataclass(frozen=True)
class Memory:
    """The figures are the largest among the `ranks`, which has each one's."""

    host: int | None
    device: int | None
    cautions: tuple[Caution, ...] = ()
    ranks: tuple[Memory, ...] = ()


@dataclass
class Peak:
    size: int = 0


class MemoryMeter:
    def __init__(self, device: torch.device, own_folder: Path) -> None:
        self._device = device
        self._own_folder = str(own_folder)
        self._process = psutil.Process()
        # The bytes that the worker keeps for its own work, and that a user's program would not.
        self.left_out: Callable[[], int] = lambda: 0
        _release_free_memory()
        self._host_before = self._process.memory_info().rss - self._library_code()
        self._allocator = getattr(torch, device.type) if device.type in ("cuda", "xpu") else None
        self._device_before = self._allocator.memory_allocated(device) if self._allocator else 0
        self._foreign_before = self._foreign_device_memory()

    @contextmanager
    def host_peak(self) -> Iterator[Peak]:
        peak = Peak()
        with _high_water_mark() if _reset_high_water_mark() else _sampled(self._resident) as resident:
            yield peak
        peak.size = max(0, resident.size - self._library_code() - self._host_before - self.left_out())

    def during(
        self, make_calls: Callable[[int], object], unit: int, max_time: float, *, device_allocator: bool
    ) -> Memory:
        """`unit` calls cover every input shape. While memory grows, calls go on for about `max_time`."""
        _release_free_memory()
        if self._allocator:
            self._allocator.reset_peak_memory_stats(self._device)
        with self.host_peak() as host:
            cautions = self._until_level(make_calls, unit, max_time)
        return Memory(host.size, self._device_peak(lambda: make_calls(2 * unit), device_allocator), cautions)

    def _until_level(self, make_calls: Callable[[int], object], unit: int, max_time: float) -> tuple[Caution, ...]:
        """Garbage with cycles piles up over hundreds of calls before it is collected, and a leak never ends."""
        start = clock.now()
        make_calls(unit)
        made, held, grew = unit, self._held(), False
        while True:
            make_calls(made)
            growth, grew_before = self._held() - held, grew
            grew = growth > max(_SMALL, _SMALL_PER_CALL * made, (held - self._host_before) / 1000)
            per_call, made, held = growth // made, 2 * made, held + growth
            elapsed = clock.now() - start
            if not grew and (elapsed >= min(_LEVEL_SECONDS, max_time / 10) or made >= _MOST_LEVEL_CALLS):
                return ()
            no_room = 4 * growth > psutil.virtual_memory().available
            if grew and grew_before and (elapsed >= max(1, max_time) or made >= _MOST_GROWING_CALLS or no_room):
                text = f"memory was still growing by {units.size(per_call)} per call, so a longer run needs more"
                return (Caution(QUESTIONABLE, text),)

    def _held(self) -> int:
        return self._resident() + (self._allocator.memory_allocated(self._device) if self._allocator else 0)

    def _device_peak(self, run: Callable[[], object], device_allocator: bool) -> int | None:
        if self._device.type == "mps":
            return int(torch.mps.driver_allocated_memory())
        if self._allocator is None:
            return None
        peak: int = self._allocator.max_memory_allocated(self._device) - self._device_before
        peak += self._idle_graph_pools()
        if not device_allocator:
            return peak
        if self._foreign_before is None:
            return None
        with _sampled(lambda: self._foreign_device_memory() or 0) as foreign:
            run()
        return peak + max(0, foreign.size - self._foreign_before)

    def _idle_graph_pools(self) -> int:
        """A CUDA graph replays in memory that it reserved, and that the allocator counts as free."""
        segments = torch.cuda.memory_snapshot() if self._device.type == "cuda" else []
        return sum(s["total_size"] - s["allocated_size"] for s in segments if any(s.get("segment_pool_id", ())))

    def _foreign_device_memory(self) -> int | None:
        used = nvml.process_memory(self._device) if self._device.type == "cuda" else None
        return None if used is None else used - torch.cuda.memory_reserved(self._device)

    def _resident(self) -> int:
        return int(self._process.memory_info().rss)

    def _library_code(self) -> int:
        """Shared libraries page in as they run. That is not the model's memory, unless it was built from it."""
        if sys.platform != "linux":
            return 0
        # Each worker asks several times, and psutil is slow to parse every field of thousands of mappings.
        mappings = _MAPPED_FILE.findall(os.fsdecode(Path("/proc/self/smaps").read_bytes()))
        return 1024 * sum(
            int(resident) - int(anonymous)
            for path, resident, anonymous in mappings
            if re.search(r"\.so(\.| \(deleted|$)", path) and not path.startswith(self._own_folder)
        )


def _peaks(side: ModelSide) -> Memory:
    meter, max_time = side.loaded.meter, side.job.settings.max_time
    with side.untimed_calls() as make_calls:
        return meter.during(
            make_calls, side.pacer.unit, max_time, device_allocator=side.converted.report.device_allocator
        )


def of_ranks(ranks: Sequence[Memory]) -> Memory:
    host = max((one.host for one in ranks if one.host is not None), default=None)
    device = max((one.device for one in ranks if one.device is not None), default=None)
    return Memory(host, device, next((one.cautions for one in ranks if one.cautions), ()), tuple(ranks))


MEMORY = Probe("measuring memory", lambda workers: [of_ranks(one.run_on_ranks(_peaks)) for one in workers], Stage.WARM)


def _release_free_memory() -> None:
    gc.collect()
    if sys.platform == "linux":
        with suppress(AttributeError):  # only glibc has it
            ctypes.CDLL(None).malloc_trim(0)


def _reset_high_water_mark() -> bool:
    try:
        Path("/proc/self/clear_refs").write_text("5")
    except OSError:
        return False
    return True


@contextmanager
def _high_water_mark() -> Iterator[Peak]:
    peak = Peak()
    yield peak
    peak.size = 1024 * int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])


@contextmanager
def _sampled(read: Callable[[], int]) -> Iterator[Peak]:
    peak, done = Peak(read()), threading.Event()

    def sample() -> None:
        while not done.wait(0.001):
            peak.size = max(peak.size, read())

    sampler = threading.Thread(target=sample, daemon=True)
    sampler.start()
    try:
        yield peak
    finally:
        done.set()
        sampler.join()
        peak.size = max(peak.size, read())
