"""What a worker reports back. Plain data, so that it crosses between interpreters."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path

from ..results import Part
from ..results.cautions import Caution

# A model can be evenly slow for its first calls. After fewer than these, it may still be.
LEAST_CALLS = 32


@dataclass(frozen=True)
class Loaded:
    """`weights` is a fingerprint, which shows when a factory builds another model each time.

    `labels` describes each timed call, and `arguments` what they hold besides arrays. `binding` says what became
    of the batches' parts, which may explain an error. `code_files` define the model's layers.
    """

    batch_size: int | None
    labels: tuple[str, ...]
    data_dtype: str | None
    weights: str | None
    gpu: str | None
    is_module: bool
    cautions: tuple[Caution, ...]
    binding: tuple[str, ...]
    arguments: tuple[str, ...] = ()
    code_files: tuple[str, ...] = ()
    samples_per_call: float = 1.0

    @property
    def inputs(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(self.labels))


@dataclass
class BuildReport:
    """What the steps found out. Each field that the Result has too goes into it.

    `device_allocator` is set by a runtime that takes GPU memory behind torch's back, and `device` by one
    that cannot use the job's. A runtime that `exceeds_threads` would keep more cores busy than it is told to, so it
    is timed on only that many. One that `restarts_threads` is not pinned, as each would share its starter's core.
    """

    device: str | None = None
    precision: str | None = None
    conversion_time: float | None = None
    first_call_time: float | None = None
    conversion_peak_memory: int | None = None
    model_size: int | None = None
    graph_breaks: int | None = None
    recompiles: int | None = None
    layers_converted: int | None = None
    layers_unconverted: int | None = None
    fell_back: bool = False
    device_allocator: bool = False
    exceeds_threads: bool = False
    restarts_threads: bool = False
    evidence: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    cautions: list[Caution] = field(default_factory=list)
    parts: tuple[Part, ...] = ()


@dataclass(frozen=True)
class Check:
    """The worst output's error and name. `mismatch` describes the failure, if there is one."""

    error: float | None
    mismatch: str | None = None
    notes: tuple[str, ...] = ()
    worst_output: str | None = None
    token_agreement: float | None = None
    kl_divergence: float | None = None


@dataclass(frozen=True)
class WarmUp:
    timer: str
    settled: bool
    calls: int
    cautions: tuple[Caution, ...] = ()


@dataclass(frozen=True)
class CpuUsage:
    """All that a worker did in one turn, with the calls around the timed ones, where a stall could hide.

    `waited` adds up the seconds that its threads went without a CPU.
    """

    calls: int = 0
    seconds: float = 0.0
    waited: float = 0.0


@dataclass(frozen=True)
class Turn:
    """`waited` is the longest that a thread went without a CPU, as a share of the timed part.

    `phases` holds the seconds of each part of each call, in a scenario whose calls have parts.
    """

    samples: int
    seconds: float
    latencies: list[float]
    waited: float = 0.0
    cpu_usage: CpuUsage = CpuUsage()
    phases: dict[str, list[float]] = field(default_factory=dict)

    @property
    def pace(self) -> float:
        """Seconds per sample, without the wait for a CPU."""
        return self.seconds * max(1 - self.waited, 0.1) / self.samples


@dataclass(frozen=True)
class Served:
    """A run of requests that arrived on their own. `load` is the share of the callers' time that they ask for.

    `latencies` count from each arrival, and there are none beyond capacity. `services` count from each call's start,
    and `phases` are their parts, in the same order. Of the run's `seconds`, the schedule `stood_still` for some.
    `held_up` adds up how late free callers started while another call ran, and `waited` is the longest that a thread
    went without a CPU.
    """

    rate: float
    calls: int
    load: float
    latencies: list[float] = field(default_factory=list)
    services: list[float] = field(default_factory=list)
    phases: dict[str, list[float]] = field(default_factory=dict)
    seconds: float = 0.0
    stood_still: float = 0.0
    held_up: float = 0.0
    waited: float = 0.0

    def since_arrival(self, since_start: list[float]) -> list[float]:
        """A moment in each call, with that call's wait in the queue added."""
        waits = (latency - service for latency, service in zip(self.latencies, self.services, strict=True))
        return [wait + seconds for wait, seconds in zip(waits, since_start, strict=True)]


@dataclass(frozen=True)
class ModelFiles:
    """The converted model's files, in the job's folder, or the reason why there are none."""

    folder: Path | None
    reason: str = ""


@dataclass(frozen=True)
class OperatorCost:
    seconds: float
    calls: float
