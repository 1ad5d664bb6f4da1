"""What the user asked to have measured, and its way into a job."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from .. import scenarios
from ..conversions import availability, parallelism, selectors
from ..conversions.availability import Placement
from ..conversions.chain import Conversion
from ..conversions.step import TOLERANCES
from ..errors import Unavailable, UsageError
from ..jobs import data, packing, pickling
from ..jobs.job import Job
from ..processes.pool import Pool
from ..settings import Settings
from ..system import machine


def placement_of(conversion: Conversion, settings: Settings) -> Placement:
    """Raises Unavailable where the conversion cannot run with these settings."""
    placement = availability.place(conversion, settings.device, settings.allow_device_override)
    parallelism.require_ranks(conversion.steps, settings.processes, placement.device)
    if conversion.spreads and not settings.isolate:
        raise Unavailable("each rank is a process of its own, which isolate=False rules out")
    if conversion.spreads and (settings.callers > 1 or settings.request_rate):
        load = "request_rate" if settings.request_rate else "several callers"
        raise Unavailable(f"ranks make their calls in step with each other, so they cannot serve {load}")
    return placement


class Finding(NamedTuple):
    """A folder's score in a last check, the same in `words`, and why it may not win."""

    score: float
    words: str = ""
    objection: str | None = None


class LastCheck(ABC):
    """It runs in a fresh worker, where the unconverted model would take about its `seconds` over it."""

    seconds: float

    @abstractmethod
    def finding(self, folder: Path, original: Any, seconds_left: float = math.inf) -> Finding: ...

    def early_objection(self, converted: Callable[..., Any], device: str) -> str | None:
        """What a lossy leader shows before it is timed and saved, so that its failure leaves time for the next."""
        return None


@dataclass(frozen=True)
class Experiment:
    """`batches` are checked and timed. They calibrate too, unless the settings have `calibration`.

    The `scenario`'s spec says what it takes for a model and for batches. AUTO tries only conversions that keep the
    precision if it is `lossless_only`, and its winner's folder has to pass any `last_check`.
    """

    conversion: Conversion
    settings: Settings
    model: Any
    batches: Any
    scenario: str = scenarios.DEFAULT.name
    lossless_only: bool = False
    last_check: LastCheck | None = None

    @property
    def spec(self) -> scenarios.Spec:
        return scenarios.SPECS[self.scenario]

    @cached_property
    def placement(self) -> Placement:
        """Raises Unavailable where the conversion cannot run."""
        availability.require_scenario(self.conversion, self.scenario)
        if not self.spec.runs_on_ranks and self.settings.processes > 1:
            raise Unavailable(f"{self.spec.entry} runs in one process, not on {self.settings.processes} ranks")
        placement = placement_of(self.conversion, self.settings)
        for _, own in self._with_parts.of_parts:
            availability.require_scenario(own, self.scenario)
            availability.place(own, placement.device, allow_override=False)
        return placement

    @cached_property
    def _with_parts(self) -> Conversion:
        """The conversion, with those that `parts` gives to some modules."""
        given = self.settings.parts
        if not isinstance(given, Mapping) or self.conversion.is_eager:
            return self.conversion
        return replace(self.conversion, of_parts=tuple((name, selectors.parse(own)) for name, own in given.items()))

    def versions(self) -> dict[str, str]:
        packages = self._with_parts.packages(machine.device_type(self.placement.device))
        return machine.versions(filter(None, map(availability.installed_name, packages)))

    @contextmanager
    def packed(self, pool: Pool) -> Iterator[Job]:
        """The job, whose folder lasts as long as the block."""
        settings = self.settings
        if settings.batch_size == "auto" and settings.samples_per_call:
            raise UsageError("samples_per_call is one number, so it cannot follow batch_size='auto'. Drop one.")
        if settings.metric is None and (settings.max_metric_drop, settings.min_metric) != (None, None):
            raise UsageError("there is a limit on the metric, but no metric. Pass metric=, a function of the model.")
        self.spec.vet(settings)
        limits = [
            name for name in ("max_latency", "max_time_to_first_token") if scenarios.has_limit(self.scenario, name)
        ]
        if settings.request_rate == "auto" and not any(getattr(settings, name) for name in limits):
            within = " or ".join(limits)
            raise UsageError(f"request_rate='auto' finds the highest rate within {within}. Set that limit too.")
        self._require_divisible()
        device = self.placement.device
        calibrates = self._with_parts.calibrates
        model, batches = self.spec.packed(self.model, self.batches, settings, calibrates=calibrates)
        drawn = data.of(batches, settings, calibrates=calibrates)
        with pool.folder("job") as folder:
            try:
                yield packing.pack(folder, model, drawn, self._with_parts, device, settings, self.scenario)
            finally:
                pickling.kept_in_process.clear()

    def repacked(self, job: Job, folder: Path, drawn: data.Data) -> Job:
        """Its job, from that of an experiment which differs only in its conversion and its `parts`."""
        self._require_divisible()
        return packing.repack(job.with_settings(parts=self.settings.parts), folder, drawn, self._with_parts)

    def _require_divisible(self) -> None:
        if not (self.settings.parts or self.settings.keep) or self.conversion.is_eager:
            return
        if not self.spec.converts_parts:
            raise UsageError("parts and keep are for alma and alma.run. Give this test parts=None and keep=None.")
        if self.conversion.spreads:
            raise Unavailable(f"{self.conversion.name} spreads a whole model over ranks, so it takes no parts or keep")
        for name, own in self._with_parts.of_parts:
            if own.spreads or TOLERANCES.get(own.precision or "") == math.inf:
                raise UsageError(f"parts gives {name} {own.name}, which can only be the conversion of the item itself.")
