"""Every figure that limits, gates and reports read from a result, defined once."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Literal

from . import units

if TYPE_CHECKING:
    from . import Interval, Latency, Result


@dataclass(frozen=True)
class Figure:
    """`show` writes a value with its unit. `path` leads from a result to the value, if the name does not.

    `limit` names the setting that bounds it: from below if higher is better, and otherwise from above.
    A figure that `is_probed` comes from the `PROBE` of the module of its name in `probes/`.

    With `terms`, `gate_on` takes a `fraction` of the earlier value for it, or an `amount` in its own units. `noise`
    says how much it varies between processes. A difference below `floor` is within the resolution of the measurement,
    and never counts. The time of a `phase` is as steady as throughput, and against a ref it is held to
    `max_regression` unless `gate_on` names it.
    """

    name: str
    label: str
    show: Callable[[float], str]
    path: str | None = None
    higher_is_better: bool = False
    limit: str | None = None
    is_probed: bool = False
    terms: Literal["fraction", "amount"] | None = None
    noise: Literal["none", "slight", "high"] = "none"
    floor: float = 0
    phase: str | None = None

    def of(self, result: Result) -> float | None:
        value: float | None = follow(result, self.path or self.name)  # type: ignore[assignment]
        return value

    def interval_of(self, result: Result) -> Interval | None:
        return getattr(result, f"{self.name}_interval", None)

    def is_worse(self, value: float, than: float) -> bool:
        return value < than if self.higher_is_better else value > than

    def worsening(self, before: float, after: float) -> float:
        """In the `terms` of the gate's limit."""
        change = before - after if self.higher_is_better else after - before
        return change / max(before, self.floor or 1e-9) if self.terms == "fraction" else change

    def exceeds(self, before: float, after: float, limit: float) -> bool:
        if abs(after - before) < self.floor:
            return False
        # A change of exactly the limit passes, also between rounded float32 values.
        return self.worsening(before, after) > limit + (2e-7 * abs(before) if self.terms == "amount" else 1e-9)


def follow(result: Result, path: str) -> object:
    """The value at a path such as `latency.p99`. None if a part of the way is missing."""
    value: object = result
    for name in path.split("."):
        value = getattr(value, name) if value is not None else None
    return value


_gain = partial(Figure, higher_is_better=True)
_time = partial(Figure, show=units.duration)
_gated_time = partial(_time, terms="fraction", noise="high")
_gated_memory = partial(Figure, show=units.size, limit="max_memory", terms="fraction", noise="slight")

FIGURES = (
    THROUGHPUT := _gain("throughput", "throughput", units.rate, limit="min_throughput"),
    SPEEDUP := _gain("speedup", "the speed-up over eager", units.factor, limit="min_speedup"),
    MEAN_LATENCY := _time("mean_latency", "mean latency", path="latency.mean"),
    P50 := _time("p50", "median latency", path="latency.p50"),
    P99 := _gated_time("p99", "p99 latency", path="latency.p99", limit="max_latency"),
    REQUEST_RATE := _gain("request_rate", "the request rate", units.requests),
    PEAK_MEMORY := _gated_memory("peak_memory", "peak memory", floor=2e6),
    PEAK_DEVICE_MEMORY := _gated_memory("peak_device_memory", "peak device memory"),
    CONVERSION_TIME := _gated_time("conversion_time", "conversion time", floor=0.05),
    LOAD_TIME := _gated_time("load_time", "load time", limit="max_load_time", is_probed=True, floor=0.05),
    MODEL_SIZE := Figure("model_size", "model size", units.size, terms="fraction"),
    GRAPH_BREAKS := Figure("graph_breaks", "graph breaks", units.count, terms="amount"),
    RECOMPILES := Figure("recompiles", "recompiles", units.count, terms="amount"),
    OUTPUT_ERROR := Figure("outputs", "output error", units.error, "output_error", terms="amount"),
    METRIC := _gain("metric", "the metric", "{:.4g}".format, limit="min_metric", terms="amount"),
    TIME_TO_FIRST_TOKEN := _gated_time(
        "time_to_first_token", "time to first token (the prompt)", path="time_to_first_token.p50", phase="prompt"
    ),
    P99_TO_FIRST_TOKEN := _time(
        "p99_to_first_token", "p99 time to first token", path="time_to_first_token.p99", limit="max_time_to_first_token"
    ),
    TIME_PER_TOKEN := _gated_time(
        "time_per_token", "time per token (decoding)", path="time_per_token.p50", phase="decoding"
    ),
    TOKEN_AGREEMENT := _gain("token_agreement", "token agreement", "{:.1%}".format, limit="min_token_agreement"),
    KL_DIVERGENCE := Figure("kl_divergence", "KL divergence", units.error),
    SCALING_EFFICIENCY := _gain("scaling_efficiency", "scaling efficiency", units.share),
    COMMUNICATION_SHARE := Figure("communication_share", "time in communication", units.share),
)
PROBED = {figure.name: figure for figure in FIGURES if figure.is_probed}


def time_per_call(result: Result) -> Latency | None:
    """The latency without any wait in a queue."""
    return result.arrivals.time_per_call if result.arrivals else result.latency


def load(result: Result) -> float:
    """The share of the callers' time that the reported request rate asks for. 0 without one."""
    runs = result.arrivals.runs if result.arrivals else ()
    return next((run.load for run in runs if run.rate == result.request_rate), 0.0)


def memory_on(device: str | None) -> Figure:
    """The memory that holds the model."""
    return PEAK_MEMORY if device in ("cpu", "xla") else PEAK_DEVICE_MEMORY
