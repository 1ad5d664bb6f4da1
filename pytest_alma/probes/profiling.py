"""Untimed passes under torch's profiler."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable
from pathlib import Path

import torch
from torch.profiler import ProfilerActivity, profile, record_function

from ..system import private_apis
from ..worker.observations import OperatorCost


def chrome_trace(run: Callable[[], object], device: torch.device, label: str, draft: Path) -> str:
    # The range keeps the calls visible where a runtime hides its operators.
    with profile(activities=_activities(device), record_shapes=True) as profiler, record_function(label):
        run()
    profiler.export_chrome_trace(str(draft))
    return draft.read_text(encoding="utf-8", errors="replace")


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
