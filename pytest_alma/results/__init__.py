"""What was measured. Times are seconds, sizes are bytes, and what was not measured is None."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal

from ..scenarios import spec_of
from . import figures
from .cautions import WARNINGS, Caution, from_words

Status = Literal["success", "failed", "error", "skipped"]
Verdict = Literal["unchanged", "faster", "slower", "inconclusive", "new", "incomparable"]
FigureOutcome = Literal["within", "worse", "inconclusive", "incomparable", "inapplicable", "changed"]

DEFAULT_ERROR_BUDGET = 0.05


@dataclass(frozen=True)
class Interval:
    low: float
    high: float


@dataclass(frozen=True)
class Latency:
    """Seconds per call. `quantiles` holds the 0th, 5th, ... 100th percentile."""

    mean: float
    p50: float
    p90: float
    p99: float
    quantiles: tuple[float, ...] = ()


@dataclass(frozen=True)
class Phase:
    """A part of each call, such as the backward pass, and its own speed-up over eager."""

    latency: Latency
    speedup: float | None = None
    speedup_interval: Interval | None = None


@dataclass(frozen=True)
class Part:
    """A module of a model that was not converted whole. One that was left has `EAGER` and a `reason`.

    `share` is of the unconverted call's time. `speedup` and `output_error` are those of the module alone.
    """

    name: str
    conversion: str
    share: float
    speedup: float | None = None
    output_error: float | None = None
    reason: str | None = None


@dataclass(frozen=True)
class Tried:
    """A candidate of AUTO. All but the winner have a `reason`, and one that was not tried has no `seconds`."""

    conversion: str
    speedup: float | None = None
    output_error: float | None = None
    metric: float | None = None
    seconds: float | None = None
    reason: str | None = None
    token_agreement: float | None = None
    by_parts: bool = False


@dataclass(frozen=True)
class RateRun:
    """Requests that arrived at one rate. `load` is the share of the callers' time that they ask for.

    There is no `latency` beyond capacity. `stood_still` is the seconds of our own delays, which are not in it.
    """

    rate: float
    calls: int
    load: float
    latency: Latency | None = None
    stood_still: float = 0.0


@dataclass(frozen=True)
class Arrivals:
    """`capacity`, in calls per second, and `time_per_call` are those of calls that follow each other without a gap.

    `runs` has each rate that was tried, from the lowest. The rate was `searched` for if the setting was `auto`.
    After a run with too few calls, `expected` has the 99th percentiles of a long, simulated one.
    """

    capacity: float
    time_per_call: Latency
    runs: tuple[RateRun, ...] = ()
    searched: bool = False
    max_latency: float | None = None
    expected: dict[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class Rank:
    """One of the processes that ran a model together."""

    device: str
    peak_memory: int | None = None
    peak_device_memory: int | None = None
    communication_share: float | None = None


@dataclass(frozen=True)
class Round:
    """One timed turn, and the reference's turn next to it."""

    samples: float
    seconds: float
    reference_samples: float | None = None
    reference_seconds: float | None = None


@dataclass(frozen=True)
class Machine:
    """`cpus` counts those that the process may use. `gpu` is set when the model ran on one."""

    host: str
    system: str
    architecture: str
    cpu: str
    cpus: int
    gpu: str | None = None


@dataclass(frozen=True)
class Source:
    """The code that was measured, and when (ISO 8601, UTC). `dirty` means uncommitted changes."""

    time: str
    commit: str | None = None
    branch: str | None = None
    dirty: bool | None = None


@dataclass(frozen=True)
class OperatorChange:
    """An operator's own time and its call count, per model call, before and after."""

    name: str
    seconds_before: float
    seconds_after: float
    calls_before: float
    calls_after: float


@dataclass(frozen=True)
class FigureChange:
    """What became of a figure other than throughput. `name` is a key of `gate_on`.

    `change` and `interval` are in the terms of that key's limit, and positive where the figure got worse.
    A figure without a `limit` is not gated, and is here because it clearly `changed`.
    """

    name: str
    outcome: FigureOutcome
    limit: float | None = None
    before: float | None = None
    after: float | None = None
    change: float | None = None
    interval: Interval | None = None
    reason: str | None = None


@dataclass(frozen=True)
class Comparison:
    """How a verdict came about.

    `reference` names the git ref or the baseline file. `change` is in throughput, so -0.1 is a 10% drop.
    `reason` explains an `inconclusive`, `new` or `incomparable` verdict. `pairs` holds the change seen in
    each pair of processes. `operators` and `differences` say why a model got slower.

    `loosened` lists the limits that are looser than the ref's. `accepted` names the flag or commit that kept
    the item from failing. `advice` says how to get a comparison. `shared` lists the files that hold code of
    the model, and that both sides took from the work tree. A stall rarer than one in `watched_calls` is unseen.
    `counted` is what the throughputs count.

    An item is `identical` if nothing that it used differs from the ref. It is then `unchanged`, without pairs.
    Otherwise `timed_because` names a difference or a doubt. `limits` are those that the project's own files set.
    """

    reference: str
    max_regression: float
    throughput: float | None = None
    reference_throughput: float | None = None
    change: float | None = None
    interval: Interval | None = None
    pairs: tuple[float, ...] = ()
    reason: str | None = None
    notes: tuple[str, ...] = ()
    operators: tuple[OperatorChange, ...] = ()
    differences: tuple[str, ...] = ()
    figures: tuple[FigureChange, ...] = ()
    loosened: tuple[str, ...] = ()
    accepted: str | None = None
    advice: str | None = None
    shared: tuple[str, ...] = ()
    watched_calls: int | None = None
    counted: str = "samples"
    identical: bool = False
    timed_because: str | None = None
    limits: dict[str, float] = field(default_factory=dict)


@dataclass(frozen=True, repr=False)
class Result:
    """One conversion of one model on one machine. docs/reference/results.md describes each field."""

    nodeid: str
    conversion: str
    status: Status
    test: str | None = None
    reason: str | None = None
    log: str | None = None

    device: str | None = None
    threads: int | None = None
    callers: int | None = None
    batch_size: int | None = None
    inputs: tuple[str, ...] = ()
    arguments: tuple[str, ...] | None = None
    data_dtype: str | None = None

    throughput: float | None = None
    throughput_interval: Interval | None = None
    speedup: float | None = None
    speedup_interval: Interval | None = None
    latency: Latency | None = None
    latency_by_shape: dict[str, Latency] = field(default_factory=dict)
    timer: str | None = None
    total_samples: int | None = None
    total_inference_time: float | None = None
    total_elapsed_time: float | None = None
    conversion_time: float | None = None
    cold_cache: bool | None = None
    first_call_time: float | None = None

    peak_memory: int | None = None
    peak_device_memory: int | None = None
    eager_peak_memory: int | None = None
    eager_peak_device_memory: int | None = None
    conversion_peak_memory: int | None = None
    model_size: int | None = None

    output_error: float | None = None
    worst_output: str | None = None
    error_budget: float | None = None
    metric: float | None = None
    reference_metric: float | None = None
    metric_limit: float | None = None
    precision: str | None = None
    graph_breaks: int | None = None
    recompiles: int | None = None
    layers_converted: int | None = None
    layers_unconverted: int | None = None
    fell_back: bool = False
    evidence: tuple[str, ...] = ()
    notes: tuple[str, ...] = field(default=(), init=False)
    warnings: tuple[str, ...] = field(default=(), init=False)
    cautions: tuple[Caution, ...] = ()
    recipe: str | None = None
    artifact: str | None = None
    snippet: str | None = None

    verdict: Verdict | None = None
    comparison: Comparison | None = None

    machine: Machine | None = None
    machine_speed: float | None = None
    versions: dict[str, str] = field(default_factory=dict)
    source: Source | None = None
    rounds: tuple[Round, ...] | None = None

    scenario: str = "inference"
    phases: dict[str, Phase] = field(default_factory=dict)

    time_to_first_token: Latency | None = None
    time_per_token: Latency | None = None
    token_agreement: float | None = None
    agreement_limit: float | None = None
    kl_divergence: float | None = None

    request_rate: float | None = None
    arrivals: Arrivals | None = None

    processes: int | None = None
    eager_threads: int | None = None
    scaling_efficiency: float | None = None
    scaling_efficiency_interval: Interval | None = None
    communication_share: float | None = None
    ranks: tuple[Rank, ...] = ()

    parts: tuple[Part, ...] = ()

    chosen: str | None = None
    trials: tuple[Tried, ...] = ()
    pin: str | None = None

    probed: dict[str, float] = field(default_factory=dict)

    def __post_init__(self) -> None:
        """`notes` and `warnings` are the words of `cautions`. Baselines and the first release stored only those."""
        found = tuple(dict.fromkeys(self.cautions)) or from_words(self.warnings, self.notes)
        object.__setattr__(self, "cautions", found)
        object.__setattr__(self, "warnings", tuple(one.text for one in found if one.kind in WARNINGS))
        object.__setattr__(self, "notes", tuple(one.text for one in found if one.kind not in WARNINGS))

    if not TYPE_CHECKING:  # or any misspelt field would pass

        def __getattr__(self, name: str) -> float | None:
            if name not in figures.PROBED:
                raise AttributeError(f"'Result' object has no attribute {name!r}")
            return self.probed.get(name)

    @property
    def ran(self) -> str:
        """The conversion that the figures are of."""
        return self.chosen or self.conversion

    def __repr__(self) -> str:
        figure = "" if self.throughput is None else f", {self.throughput:.4g} {counted_in(self)}/s"
        return f"<Result {self.conversion} on {self.device}: {self.status}{figure}>"


def counted_in(*results: Result) -> str:
    """What their throughput counts."""
    kinds = {spec_of(result.scenario).counted for result in results}
    return " or ".join(sorted(kinds)) or "samples"
