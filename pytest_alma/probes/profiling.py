"""Untimed passes under torch's profiler."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import chain
from statistics import fmean, median
from typing import TYPE_CHECKING

import torch
from torch.profiler import ProfilerActivity, profile, record_function

from ..measure.rounds import mirrored
from ..system import private_apis
from ..worker.observations import OperatorCost
from . import Probe

if TYPE_CHECKING:
    from ..processes.workers import Worker
    from ..worker.side import ModelSide

_PASSES = 7
_SECONDS = 8.0


def _chrome_trace(side: ModelSide) -> str:
    file, activities = side.job.folder / f"trace-{os.getpid()}.json", _activities(side.loaded.device)
    # The range keeps the calls visible where a runtime hides its operators.
    with (
        side.runnable.guarded(),
        profile(activities=activities, record_shapes=True) as profiler,
        record_function(side.job.conversion),
    ):
        side.runnable.call_each()
    profiler.export_chrome_trace(str(file))
    return file.read_text(encoding="utf-8", errors="replace")


def _profile(side: ModelSide) -> dict[str, OperatorCost]:
    with side.runnable.guarded():
        return operators(side.runnable.call_each, len(side.runnable.timed), side.loaded.device)


def _profiles(workers: Sequence[Worker]) -> list[dict[str, OperatorCost]]:
    """Each operator's median cost, which leaves out the profiler's own start and bursts of load."""
    found: dict[Worker, list[dict[str, OperatorCost]]] = {worker: [] for worker in workers}
    # Beside a pass that takes all the time, the profiler's own start does not count.
    for worker in chain.from_iterable(mirrored(workers, _SECONDS, most=_PASSES)):
        # The mean of the ranks, since the stages of a pipeline run different operators.
        found[worker].append(combined(worker.run_on_ranks(_profile), fmean))
    return [combined(passes, median) for passes in found.values()]


TRACE = Probe("profiling", lambda workers: workers[0].run_on_ranks(_chrome_trace)[:1])
OPERATORS = Probe("profiling operators", _profiles, alone=True)


def combined(
    profiles: Sequence[Mapping[str, OperatorCost]], average: Callable[[Iterable[float]], float]
) -> dict[str, OperatorCost]:
    """An operator that is missing from a profile cost nothing there."""
    costs = {name: [one.get(name, OperatorCost(0, 0)) for one in profiles] for name in set[str]().union(*profiles)}
    return {
        name: OperatorCost(average(c.seconds for c in own), average(c.calls for c in own))
        for name, own in costs.items()
    }


def operators(run: Callable[[], object], calls: int, device: torch.device) -> dict[str, OperatorCost]:
    """Each operator's own time and count, per call of the model. `run` makes `calls` calls."""
    with profile(activities=_activities(device)) as profiler:
        run()
    if device.type != "cuda":
        return _own_costs(private_apis.profiled_spans(profiler), calls)
    # Only torch's own objects lead from a kernel to its operator.
    return {
        event.key: OperatorCost(
            max(event.self_cpu_time_total, event.self_device_time_total) / 1e6 / calls, event.count / calls
        )
        for event in profiler.key_averages()
        if event.device_type == torch.autograd.DeviceType.CPU
    }


def _own_costs(spans: Iterable[tuple[int, int, int, str]], calls: int) -> dict[str, OperatorCost]:
    nanoseconds, counts = Counter[str](), Counter[str]()
    around: list[tuple[int, int, str]] = []
    for thread, start, end, name in sorted(spans, key=lambda span: (span[0], span[1], -span[2])):
        while around and (around[-1][0] != thread or around[-1][1] < end):
            around.pop()
        parent = around[-1][2] if around else ""
        nanoseconds[name] += end - start
        nanoseconds[parent] -= end - start
        counts[name] += name != parent  # an operator may pass a call on to another form of itself
        around.append((thread, end, name))
    return {
        name: OperatorCost(max(nanoseconds[name], 0) / 1e9 / calls, count / calls)
        for name, count in counts.items()
        if not name.startswith("profiler::")
    }


def _activities(device: torch.device) -> list[ProfilerActivity]:
    return [ProfilerActivity.CPU, ProfilerActivity.CUDA] if device.type == "cuda" else [ProfilerActivity.CPU]
