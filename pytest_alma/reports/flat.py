"""A result as one flat record, for CSV and for JUnit properties."""

from __future__ import annotations

import csv
import io
from itertools import groupby

from ..results import Result, figures
from ..results.gated import described
from . import findings, phases, request_rates, task_metric
from .contents import Contents
from .merging import revision
from .ranking import rankings
from .rows import Row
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
_METRIC_FIGURES = ("metric", "reference_metric", "metric_change", "metric_limit")
# Readers may go by position, so new columns go at the end.
_LAST_COLUMNS = ("worst_output", "inputs")
_GATE_COLUMNS = ("figures", "loosened", "accepted")
_ARRIVAL_COLUMNS = tuple(request_rates.flat_values(Result("", "", "success")))
_SCENARIO_COLUMNS = ("scenario", *phases.flat_values(Result("", "", "success")))
_RANK_COLUMNS = ("processes", "scaling_efficiency", "communication_share", "memory_per_rank")


def main_figures(result: Result) -> dict[str, object]:
    """Those that were measured."""
    values = {name: _value(result, name) for name in _MAIN_FIGURES} | _metric_figures(result) | _gate_findings(result)
    values |= request_rates.flat_values(result)
    values["scenario"] = None if result.scenario == "inference" else result.scenario
    values |= phases.flat_values(result)
    values |= _rank_figures(result) if result.ranks else {}
    return {name: value for name, value in values.items() if value is not None}


def as_csv(contents: Contents) -> str:
    """In the order of the tables, one commit after another. `ranked_throughput` is the figure that gives that order."""
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(
        [
            *COLUMNS,
            "rank",
            "ranked_throughput",
            *_METRIC_FIGURES,
            *_LAST_COLUMNS,
            *_GATE_COLUMNS,
            *_ARRIVAL_COLUMNS,
            *_SCENARIO_COLUMNS,
            *_RANK_COLUMNS,
        ]
    )
    earlier = [list(results) for _, results in groupby(contents.earlier, revision)]
    for results in [*earlier, contents.results]:
        writer.writerows(_record(row) for ranking in rankings(results) for row in ranking.rows)
    return text.getvalue()


def _record(row: Row) -> list[object]:
    measured = [_cell(_value(row.result, name)) for name in COLUMNS]
    last = [_cell(getattr(row.result, name)) for name in _LAST_COLUMNS]
    last += map(_cell, _gate_findings(row.result).values())
    last += request_rates.flat_values(row.result).values()
    last += [_cell(row.result.scenario), *phases.flat_values(row.result).values()]
    last += _rank_figures(row.result).values()
    return [*measured, row.rank, row.throughput if row.rank else None, *_metric_figures(row.result).values(), *last]


def _metric_figures(result: Result) -> dict[str, object]:
    values = (result.metric, result.reference_metric, task_metric.change(result), result.metric_limit)
    return dict(zip(_METRIC_FIGURES, values, strict=True))


def _rank_figures(result: Result) -> dict[str, object]:
    sizes = (getattr(rank, figures.memory_on(result.device).path) for rank in result.ranks)
    values = (
        result.processes,
        result.scaling_efficiency,
        result.communication_share,
        " | ".join(map(str, sizes)) or None,
    )
    return dict(zip(_RANK_COLUMNS, values, strict=True))


def _gate_findings(result: Result) -> dict[str, object]:
    values = " | ".join(map(described, findings.figures(result)))
    values = (values or None, " | ".join(findings.loosened(result)) or None, findings.accepted_by(result))
    return dict(zip(_GATE_COLUMNS, values, strict=True))


def _value(result: Result, column: str) -> object:
    return sentence(result.reason, 2000) if column == "reason" else figures.follow(result, COLUMNS[column])


def _cell(value: object) -> object:
    if not isinstance(value, str | tuple):
        return value
    text = printable(value if isinstance(value, str) else " | ".join(value))
    # A spreadsheet runs a cell that starts like a formula. Quoting the quote too keeps different texts different.
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@", "'")) else text
