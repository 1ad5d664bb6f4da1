"""A model, its batches, a conversion and settings: all that a worker needs, in any checkout."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from ..conversions.step import Spreading
from ..results.cautions import Caution
from ..scenarios import SPECS, Spec
from ..settings import Settings
from ..system import machine

MODEL_FILE, BATCHES_FILE, CONVERSION_FILE = "model.pt", "batches.pt", "conversion.pt"
METRIC_FILE, EXAMPLES_FILE = "metric.pt", "examples.pt"


class Slot(NamedTuple):
    """`owner` is the qualified name of a class in the module, or empty for a global."""

    module: str
    owner: str
    name: str

    def __str__(self) -> str:
        return ".".join(filter(None, self))


@dataclass(frozen=True)
class Carried:
    """A value as the test has it. `file` holds it, unless an `obstacle` kept it from being written."""

    slot: Slot
    fingerprint: str
    file: Path | None
    obstacle: str | None


@dataclass(frozen=True)
class Origin:
    """The state of the process that packed a job, which each of its workers takes on.

    `modules` maps the names of imported modules outside site-packages to their files and package paths.
    `imports` names the modules that the packed objects refer to, and `preload` those among the imported
    ones that workers may inherit ready-made. `prepare` runs in each worker before anything is loaded.
    """

    python: str
    folder: str
    path: tuple[str, ...]
    environment: dict[str, str] = field(repr=False)
    modules: dict[str, tuple[str | None, tuple[str, ...] | None]] = field(repr=False)
    imports: tuple[str, ...]
    preload: tuple[str, ...]
    torch_settings: dict[str, Any]
    compiler_options: str
    prepare: Callable[[], object] | None = None


class Rendezvous(NamedTuple):
    """Which rank a worker is, and the file through which it finds the others."""

    number: int
    meeting_file: Path


@dataclass(frozen=True)
class Job:
    """`folder` holds the packed objects, and what the conversion builds for later workers to reuse.

    `settings.threads` is always set. `environment` holds the defaults that the conversion's steps ask for.
    `scenario` says what a call of the model is. With `unconverted`, the worker leaves the steps out.
    `carried` holds the globals that the model's code names, and `cautions` what no worker can take on.
    Once `reference_metric` is known, the folder also holds examples of the calls that the metric makes.
    `slow_calls` is how many calls an earlier worker needed to reach its speed. With `saves`, each trial also
    writes the converted model's files. Another `build` converts afresh. A job that `is_rough` only guides a search.
    One that `holds_back` leaves every second timed batch out of its check, for a later one.
    A job whose conversion has a `spread` runs on `settings.processes` workers, and each one's copy has its `rank`.
    """

    folder: Path
    conversion: str
    device: str
    settings: Settings
    origin: Origin
    environment: dict[str, str]
    scenario: str
    carried: tuple[Carried, ...] = ()
    cautions: tuple[Caution, ...] = ()
    unconverted: bool = False
    slow_calls: int = 0
    build: int = 0
    has_metric: bool = False
    reference_metric: float | None = None
    saves: bool = False
    is_rough: bool = False
    holds_back: bool = False
    spread: Spreading | None = None
    rank: Rendezvous | None = None

    def with_settings(self, **changes: Any) -> Job:
        return replace(self, settings=replace(self.settings, **changes))

    def as_eager(self) -> Job:
        """The same model without the conversion. XLA's counterpart is torch on the CPU."""
        return replace(self, unconverted=True, device="cpu" if self.device == "xla" else self.device, environment={})

    def on_one_rank(self) -> Job:
        """The same conversion with the resources of one of its ranks. It is only timed."""
        return self.with_settings(processes=1, threads=self.threads_per_process, check=False)

    def for_rank(self, number: int, meeting_file: Path) -> Job:
        # Whether CUDA events will do is found by trials, whose number would differ between the ranks.
        own = self.with_settings(threads=self.threads_per_process, timer="wall")
        return replace(own, rank=Rendezvous(number, meeting_file), device=self.devices[number])

    @property
    def spec(self) -> Spec:
        return SPECS[self.scenario]

    @property
    def asks_for_load_time(self) -> bool:
        return self.settings.max_load_time is not None or "load_time" in (self.settings.gate_on or {})

    @property
    def needs_files(self) -> bool:
        return self.saves or self.asks_for_load_time

    @property
    def has_ranks(self) -> bool:
        return self.spread is not None and not self.unconverted

    @property
    def batches_of_ranks(self) -> list[int]:
        """If several ranks have batches of their own: this worker's rank, or all for the unconverted model."""
        if self.spread != "data" or self.settings.processes == 1:
            return []
        return [self.rank.number] if self.rank else list(range(self.settings.processes))

    @property
    def batches_per_call(self) -> int:
        return len(self.devices) if self.spread == "data" else 1

    @property
    def devices(self) -> list[str]:
        """That of each of its workers."""
        if not self.has_ranks:
            return [self.device]
        kind, _, first = self.device.partition(":")
        return [kind if kind == "cpu" else f"{kind}:{int(first or 0) + n}" for n in range(self.settings.processes)]

    @property
    def threads_per_process(self) -> int:
        """Several ranks divide the CPUs between them."""
        threads, count = self.settings.threads or 1, len(self.devices)
        return threads if count == 1 else max(1, min(threads, machine.allowed_cpus() // count))

    @property
    def metric_limit(self) -> float | None:
        return None if self.reference_metric is None else self.settings.metric_limit(self.reference_metric)

    @property
    def expected_file(self) -> Path:
        return self.folder / f"expected-{self.settings.batch_size}.pt"

    @property
    def built_folder(self) -> Path:
        return self.folder / f"built-{self.settings.batch_size}-{self.build}"

    @property
    def cold_cache_folder(self) -> Path:
        return self.folder / f"cache-{self.build}"
