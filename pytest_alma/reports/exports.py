"""Timed results in the formats of two tracking services."""

from __future__ import annotations

import hashlib
import json
from collections import Counter
from collections.abc import Sequence

from ..results import Result, counted_in, figures, units
from ..search.places import hardware, placement
from ..search.rows import is_timed
from . import columns, tables
from .text import ascii_only

_BENCHER_NAME_LENGTH = 1024
_NANOSECONDS = 1e9  # the unit of Bencher's built-in latency measure
# Each of Bencher's measures, its figure, and what the value is multiplied by.
_MEASURES = {
    "throughput": (figures.THROUGHPUT, 1),
    "latency": (figures.MEAN_LATENCY, _NANOSECONDS),
    "speedup": (figures.SPEEDUP, 1),
    "output-error": (figures.OUTPUT_ERROR, 1),
    "conversion-time": (figures.CONVERSION_TIME, 1),
    "peak-memory": (figures.PEAK_MEMORY, 1),
    "peak-device-memory": (figures.PEAK_DEVICE_MEMORY, 1),
    "metric": (figures.METRIC, 1),
    "token-agreement": (figures.TOKEN_AGREEMENT, 1),
    "kl-divergence": (figures.KL_DIVERGENCE, 1),
    "request-rate": (figures.REQUEST_RATE, 1),
    "scaling-efficiency": (figures.SCALING_EFFICIENCY, 1),
    "communication-share": (figures.COMMUNICATION_SHARE, 1),
}


def bencher(results: Sequence[Result]) -> str:
    """Bencher Metric Format: each measure has one value and its bounds."""
    document = {}
    for name, result in _named(results):
        measures = _measures(result)
        if result.latency:
            measures["latency-p99"] = {"value": result.latency.p99 * _NANOSECONDS}
        document[_shortened(name)] = measures
    return _dumps(document)


def bencher_v1(results: Sequence[Result]) -> str:
    """Version 1: a test is one benchmark, whose items are told apart by parameters."""
    document: dict[str, list[object]] = {}
    for name, result in _named(results):
        measures = _measures(result)
        if result.latency:
            measures["latency"] |= {p: getattr(result.latency, p) * _NANOSECONDS for p in ("p50", "p90", "p99")}
        parameters = {key: getattr(result, key) for key in ("conversion", "batch_size", "callers")}
        # A rate that was searched for differs from run to run, and would start a new series each time.
        parameters["request_rate"] = "auto" if result.arrivals and result.arrivals.searched else result.request_rate
        parameters["processes"] = result.processes if result.ranks else None
        parameters["machine"] = name.removeprefix(ascii_only(result.nodeid)).strip(" ()") or None
        entry = {"parameters": {k: v for k, v in parameters.items() if v is not None}, "measures": measures}
        document.setdefault(_shortened(ascii_only(result.test or result.nodeid)), []).append(entry)
    return _dumps(document)


def github_action_benchmark(results: Sequence[Result]) -> str:
    """For the action's `customBiggerIsBetter` tool."""
    entries = []
    for name, result in _named(results):
        entry = {"name": _without_markup(name), "unit": f"{counted_in(result)}/s", "value": result.throughput}
        if interval := result.throughput_interval:
            entry["range"] = f"\N{PLUS-MINUS SIGN} {units.number(interval.high / 2 - interval.low / 2)}"
        extra = [
            f"speed-up {columns.speedup_with_bounds(result)}",
            f"{result.device}, {hardware(result)}",
            *result.warnings,
        ]
        extra += [f"{name} {units.duration(phase.latency.p50)}" for name, phase in result.phases.items()]
        extra += map(" ".join, tables.scaling(result).items())
        if metric := columns.metric_text(result):
            extra.append(f"metric {metric}")
        entries.append({**entry, "extra": "\n".join(_without_markup(ascii_only(line)) for line in extra)})
    return _dumps(entries)


def _named(results: Sequence[Result]) -> list[tuple[str, Result]]:
    timed = sorted(filter(is_timed, results), key=lambda result: result.nodeid)
    counts = Counter(result.nodeid for result in timed)
    return [(ascii_only(r.nodeid if counts[r.nodeid] == 1 else f"{r.nodeid} ({placement(r)})"), r) for r in timed]


def _measures(result: Result) -> dict[str, dict[str, float]]:
    measures = {}
    for name, (figure, scale) in _MEASURES.items():
        if (value := figure.of(result)) is not None:
            measures[name] = {"value": value * scale}
            if bounds := figure.interval_of(result):
                measures[name] |= {"lower_value": bounds.low * scale, "upper_value": bounds.high * scale}
    measures |= {name.replace("_", "-"): {"value": value} for name, value in result.probed.items()}
    for name, phase in result.phases.items():
        measures[f"latency-{name}"] = {"value": phase.latency.p50 * _NANOSECONDS}
    if (change := columns.metric_change(result)) is not None:
        measures["metric-change"] = {"value": change}
    return measures


def _shortened(name: str) -> str:
    if len(name) <= _BENCHER_NAME_LENGTH:
        return name
    return f"{name[: _BENCHER_NAME_LENGTH - 17]}~{hashlib.sha256(name.encode()).hexdigest()[:16]}"


def _without_markup(name: str) -> str:
    """The action puts names into code spans in Markdown tables."""
    return name.translate({ord(character): f"\\u{{{ord(character):x}}}" for character in "`|<>"})


def _dumps(document: object) -> str:
    return json.dumps(document, indent=1, allow_nan=False) + "\n"
