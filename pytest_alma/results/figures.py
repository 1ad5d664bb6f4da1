"""Every figure that limits, gates and reports read from a result, defined once."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from . import units
from .result import Interval, Latency, Result


@dataclass(frozen=True)
class Figure:
    """`path` leads from a result to the value, and `show` writes a value with its unit.

    `limit` names the setting that bounds it: from below if higher is better, and otherwise from above.
    """

    name: str
    label: str
    path: str
    show: Callable[[float], str]
    higher_is_better: bool = False
    limit: str | None = None

    def of(self, result: Result) -> float | None:
        value: float | None = follow(result, self.path)  # type: ignore[assignment]
        return value

    def interval_of(self, result: Result) -> Interval | None:
        return getattr(result, f"{self.path}_interval", None)

    def is_worse(self, value: float, than: float) -> bool:
        return value < than if self.higher_is_better else value > than


def follow(result: Result, path: str) -> object:
    """The value at a path such as `latency.p99`. None if a part of the way is missing."""
    value: object = result
    for name in path.split("."):
        value = getattr(value, name) if value is not None else None
    return value


THROUGHPUT = Figure("throughput", "throughput", "throughput", units.rate, True, "min_throughput")
SPEEDUP = Figure("speedup", "the speed-up over eager", "speedup", units.factor, True, "min_speedup")
MEAN_LATENCY = Figure("mean_latency", "mean latency", "latency.mean", units.duration)
P50 = Figure("p50", "median latency", "latency.p50", units.duration)
P99 = Figure("p99", "p99 latency", "latency.p99", units.duration, limit="max_latency")
REQUEST_RATE = Figure("request_rate", "the request rate", "request_rate", units.requests, True)
OUTPUT_ERROR = Figure("output_error", "output error", "output_error", units.error)
METRIC = Figure("metric", "the metric", "metric", "{:.4g}".format, True, "min_metric")
CONVERSION_TIME = Figure("conversion_time", "conversion time", "conversion_time", units.duration)
PEAK_MEMORY = Figure("peak_memory", "peak memory", "peak_memory", units.size, limit="max_memory")
PEAK_DEVICE_MEMORY = Figure(
    "peak_device_memory", "peak device memory", "peak_device_memory", units.size, limit="max_memory"
)
MODEL_SIZE = Figure("model_size", "model size", "model_size", units.size)
GRAPH_BREAKS = Figure("graph_breaks", "graph breaks", "graph_breaks", units.count)
RECOMPILES = Figure("recompiles", "recompiles", "recompiles", units.count)
TIME_TO_FIRST_TOKEN = Figure(
    "time_to_first_token", "time to first token (the prompt)", "time_to_first_token.p50", units.duration
)
P99_TO_FIRST_TOKEN = Figure(
    "p99_to_first_token",
    "p99 time to first token",
    "time_to_first_token.p99",
    units.duration,
    limit="max_time_to_first_token",
)
TIME_PER_TOKEN = Figure("time_per_token", "time per token (decoding)", "time_per_token.p50", units.duration)
TOKEN_AGREEMENT = Figure(
    "token_agreement", "token agreement", "token_agreement", "{:.1%}".format, True, "min_token_agreement"
)
KL_DIVERGENCE = Figure("kl_divergence", "KL divergence", "kl_divergence", units.error)
SCALING_EFFICIENCY = Figure("scaling_efficiency", "scaling efficiency", "scaling_efficiency", units.share, True)
COMMUNICATION_SHARE = Figure("communication_share", "time in communication", "communication_share", units.share)

FIGURES = (
    *(THROUGHPUT, SPEEDUP, MEAN_LATENCY, P50, P99, OUTPUT_ERROR, METRIC, CONVERSION_TIME),
    *(PEAK_MEMORY, PEAK_DEVICE_MEMORY, MODEL_SIZE, GRAPH_BREAKS, RECOMPILES),
    *(TIME_TO_FIRST_TOKEN, P99_TO_FIRST_TOKEN, TIME_PER_TOKEN, TOKEN_AGREEMENT, KL_DIVERGENCE),
    *(SCALING_EFFICIENCY, COMMUNICATION_SHARE),
)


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
