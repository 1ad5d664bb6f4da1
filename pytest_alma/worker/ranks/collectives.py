"""What passes between the ranks, as torch's profiler sees it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence

import torch
from torch.profiler import ProfilerActivity, profile, record_function

from ...system import private_apis
from ..timing.timers import Request, Timing, WallTimer
from .team import Team

# By the start of an operator's name, less the namespace and underscores.
_KINDS = {
    "allreduce": "all-reduce",
    "allgather": "all-gather",
    "reducescatter": "reduce-scatter",
    "alltoall": "all-to-all",
    "broadcast": "broadcast",
    "send": "send",
    "recv": "receive",
    "barrier": "barrier",
}
_STRETCH = "pytest-alma: calls"


class MarkingTimer(WallTimer):
    """Tells the calls apart from the untimed work between them, in a profile."""

    def time(self, requests: Sequence[Request], passes: int = 1, *, brief: bool = False) -> Timing:
        thunks = [request.ready() for request in list(requests) * passes]
        with record_function(_STRETCH):
            return self.stretch(thunks), []


def counted(events: Mapping[str, int]) -> Counter[str]:
    """How many of each kind there are among a call's profiler events."""
    found: Counter[str] = Counter()
    for name, count in events.items():
        namespace, _, operator = name.partition("::")
        if namespace == "c10d":
            plain = operator.replace("_", "")
            found[next((kind for start, kind in _KINDS.items() if plain.startswith(start)), plain)] += count
    return found


def share_of_time(run: Callable[[], object], team: Team) -> float:
    """How much of the calls that `run` gives a MarkingTimer has a collective under way, or waits for a slower rank."""
    on_gpu = team.device.type == "cuda"
    activities = [ProfilerActivity.CPU, ProfilerActivity.CUDA] if on_gpu else [ProfilerActivity.CPU]
    # Recording each operator would lengthen the computing, and so shrink the share.
    with private_apis.profiler_without_operators(), profile(activities=activities) as profiler:
        team.largest(0)  # the profilers do not start at once
        run()
    host, gpu = torch.autograd.DeviceType.CPU, torch.autograd.DeviceType.CUDA
    events = profiler.events()
    stretches = [event.time_range for event in events if event.name == _STRETCH and event.device_type == host]
    if on_gpu:
        # NCCL's events on the host end as soon as the kernel is queued.
        ours = [event for event in events if event.device_type == gpu and event.name.lower().startswith("nccl")]
    else:
        # A send's event lasts until the sender asks about it, which may be long after it has arrived.
        ours = [event for event in events if event.name.startswith("gloo:") and event.name != "gloo:send"]
    spans = [event.time_range for event in ours]
    busy = sum(covered(((span.start, min(span.end, one.end)) for span in spans), one.start) for one in stretches)
    return busy / max(float(sum(one.elapsed_us() for one in stretches)), 1e-9)


def covered(spans: Iterable[tuple[float, float]], since: float) -> float:
    """The length of their union."""
    total, reached = 0.0, since
    for start, end in sorted(spans):
        total += max(0, end - max(start, reached))
        reached = max(reached, end)
    return total
