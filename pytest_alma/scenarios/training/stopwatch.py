"""Time the parts of a step without waiting for the device between them."""

from __future__ import annotations

from itertools import pairwise
from typing import Any

import torch

from ...system import clock


class Stopwatch:
    def __init__(self) -> None:
        self._marks: list[Any] = []

    def mark(self) -> None:
        self._marks.append(clock.now())

    def taken(self) -> list[float]:
        """The seconds from each mark to the next, for all marks since the last time."""
        marks, self._marks = self._marks, []
        return [end - start for start, end in pairwise(marks)]


class DeviceStopwatch(Stopwatch):
    """The host runs ahead of an accelerator, so the marks go into its queue."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._backend = getattr(torch, device.type)
        self._spare: list[Any] = []

    def mark(self) -> None:
        event = self._spare.pop() if self._spare else self._backend.Event(enable_timing=True)
        event.record()
        self._marks.append(event)

    def taken(self) -> list[float]:
        self._backend.synchronize()
        marks, self._marks = self._marks, []
        self._spare += marks
        return [start.elapsed_time(end) / 1000 for start, end in pairwise(marks)]


def for_device(device: torch.device) -> Stopwatch:
    return Stopwatch() if device.type == "cpu" else DeviceStopwatch(device)
