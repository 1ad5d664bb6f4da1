"""A result as one flat record, for CSV and for JUnit properties."""

from __future__ import annotations

import csv
import io
from collections.abc import Iterable

from ..results import Result
from .text import printable, sentence

# Each column, and the path to its value.
COLUMNS = {
    **{name: name for name in ("nodeid", "test", "conversion", "status", "device", "threads", "callers")},
    **{name: name for name in ("batch_size", "precision", "throughput")},
    "throughput_low": "throughput_interval.low",
    "throughput_high": "throughput_interval.high",
    "speedup": "speedup",
    "speedup_low": "speedup_interval.low",
    "speedup_high": "speedup_interval.high",
    **{f"latency_{name}": f"latency.{name}" for name in ("mean", "p50", "p90", "p99")},
    **{name: name for name in ("output_error", "conversion_time", "first_call_time", "total_samples")},
    **{name: name for name in ("total_inference_time", "total_elapsed_time", "peak_memory", "peak_device_memory")},
    **{name: name for name in ("model_size", "graph_breaks", "recompiles", "fell_back", "verdict")},
    **{name: f"comparison.{name}" for name in ("reference", "reference_throughput", "change")},
    "change_low": "comparison.interval.low",
    "change_high": "comparison.interval.high",
    **{name: f"machine.{name}" for name in ("host", "cpu", "gpu")},
    **{name: f"source.{name}" for name in ("commit", "branch", "time")},
    **{name: name for name in ("reason", "warnings", "notes")},
}
_MAIN_FIGURES = (
    *("conversion", "device", "batch_size", "throughput", "speedup", "latency_p50", "latency_p99", "output_error"),
    *("conversion_time", "peak_memory", "peak_device_memory", "verdict", "reference_throughput", "change"),
    *("change_low", "change_high"),
)


def main_figures(result: Result) -> dict[str, object]:
    """Those that were measured."""
    return {name: value for name in _MAIN_FIGURES if (value := _value(result, name)) is not None}


def as_csv(results: Iterable[Result]) -> str:
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(COLUMNS)
    writer.writerows([_cell(_value(result, name)) for name in COLUMNS] for result in results)
    return text.getvalue()


def _value(result: Result, column: str) -> object:
    value: object = result
    for name in COLUMNS[column].split("."):
        value = getattr(value, name) if value is not None else None
    return sentence(result.reason, 2000) if column == "reason" else value


def _cell(value: object) -> object:
    if not isinstance(value, str | tuple):
        return value
    text = printable(value if isinstance(value, str) else " | ".join(value))
    # A spreadsheet runs a cell that starts like a formula. Quoting the quote too keeps different texts different.
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@", "'")) else text
