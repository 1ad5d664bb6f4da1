"""Looks at the sides of a measurement, beside their timed turns. This file needs no torch."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import IntEnum, auto
from importlib import import_module
from typing import TYPE_CHECKING, Generic, TypeVar

if TYPE_CHECKING:
    from ..jobs.job import Job
    from ..measure.measurement import Measurement
    from ..processes.workers import Worker

Found = TypeVar("Found")


class Stage(IntEnum):
    """When a probe is taken. Those from `TIMED` on follow the timed turns."""

    LOADED = auto()
    CONVERTED = auto()
    # Further timing.
    TIMED = auto()
    # The model is as timing left it.
    WARM = auto()
    # Memory is known by now, so a probe may leave things behind.
    MEASURED = auto()
    # The probe may change the model.
    LAST = auto()


@dataclass(frozen=True, eq=False)
class Probe(Generic[Found]):
    """`take` has functions run in the sides' workers, and returns what it found for each side, or for the first ones.

    `phase` is what the progress line and a timeout call it. A probe that runs `alone` waits for other tests.
    Where there are no timed turns, `warm_up` gets each worker and the cores to pin it to.
    It is left out unless it `applies` to the job of some side.
    """

    phase: str
    take: Callable[[Sequence[Worker]], Sequence[Found | None]]
    stage: Stage = Stage.MEASURED
    alone: bool = False
    warm_up: Callable[[Worker, list[int]], object] | None = None
    applies: Callable[[Job], bool] = lambda _: True

    def of(self, side: Measurement) -> Found | None:
        return side.found.get(self)


def of_figure(name: str) -> Probe[float]:
    """That of a figure which `is_probed`."""
    probe: Probe[float] = import_module(f".{name}", __package__).PROBE
    return probe
