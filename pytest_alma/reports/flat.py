"""A result as one flat record, for CSV and for JUnit properties."""

from __future__ import annotations

import csv
import io
from itertools import groupby

from ..results import Result, figures
from ..results.gated import described
from ..search.ranking import rankings
from ..search.rows import Row
from . import columns, findings, tables
from .contents import Contents, revision
from .text import printable, sentence

# The columns that come before the rank, and the path to each one's value.
_COLUMNS = {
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
_MAIN = (
    *("conversion", "device", "batch_size", "throughput", "speedup", "latency_p50", "latency_p99", "output_error"),
    *("conversion_time", "peak_memory", "peak_device_memory", "verdict", "reference_throughput", "change"),
    *("change_low", "change_high"),
)
_BLANK = Result("", "", "success")


def main_figures(result: Result) -> dict[str, object]:
    """Those that were measured."""
    values = {name: figures.follow(result, _COLUMNS[name]) for name in _MAIN} | _later_columns(result)
    # These say nothing of a plain item.
    plain = {"scenario": _BLANK.scenario, "processes": None if result.ranks else result.processes}
    left_out = {"worst_output", "inputs", *(name for name in plain if values[name] == plain[name])}
    return {name: value for name, value in values.items() if value is not None and name not in left_out}


def as_csv(contents: Contents) -> str:
    """In the order of the tables, one commit after another. `ranked_throughput` is the figure that gives that order."""
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow([*_COLUMNS, "rank", "ranked_throughput", *_later_columns(_BLANK)])
    earlier = [list(results) for _, results in groupby(contents.earlier, revision)]
    for results in [*earlier, contents.results]:
        writer.writerows(map(_cell, _record(row)) for ranking in rankings(results) for row in ranking.rows)
    return text.getvalue()


def _record(row: Row) -> list[object]:
    first = {name: figures.follow(row.result, path) for name, path in _COLUMNS.items()}
    first["reason"] = sentence(row.result.reason, 2000)
    return [*first.values(), row.rank, row.throughput if row.rank else None, *_later_columns(row.result).values()]


def _later_columns(result: Result) -> dict[str, object]:
    """Readers may go by position, so new columns go at the end."""

    def at(*paths: str) -> dict[str, object]:
        return {path.replace(".", "_"): figures.follow(result, path) for path in paths}

    phases, steps = result.phases, ("forward", "backward", "optimizer")
    return {
        **at("metric", "reference_metric"),
        "metric_change": columns.metric_change(result),
        **at("metric_limit", "worst_output", "inputs"),
        "figures": " | ".join(map(described, findings.figures(result))) or None,
        "loosened": " | ".join(findings.loosened(result)) or None,
        "accepted": findings.accepted_by(result),
        **at("request_rate"),
        "capacity": result.arrivals and result.arrivals.capacity,
        "load": result.arrivals and figures.load(result),
        **at("scenario", "token_agreement", "kl_divergence"),
        **at("time_to_first_token.p50", "time_to_first_token.p99", "time_per_token.p50", "time_per_token.p99"),
        **{f"{name}_p50": phases[name].latency.p50 if name in phases else None for name in steps},
        **{
            f"{name}_speedup": phases[name].speedup if name in phases else None
            for name in ("prompt", "decoding", *steps)
        },
        **at("processes", "scaling_efficiency", "communication_share"),
        "memory_per_rank": " | ".join(map(str, tables.memory_per_rank(result))) or None,
        "parts": " | ".join(f"{one.name} {one.conversion} {one.share:.3f}" for one in result.parts) or None,
        **at("chosen", *figures.PROBED),
    }


def _cell(value: object) -> object:
    if not isinstance(value, str | tuple):
        return value
    text = printable(value if isinstance(value, str) else " | ".join(value))
    # A spreadsheet runs a cell that starts like a formula. Quoting the quote too keeps different texts different.
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@", "'")) else text
