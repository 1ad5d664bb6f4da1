"""One page that needs no network. Its script draws only what is in view, so any number of results stays usable."""

from __future__ import annotations

import base64
import hashlib
import html
import json
from collections.abc import Iterable
from importlib import resources
from string import Template
from typing import Any

from ..gate.trends import Trend, explanation
from ..results import Interval, Result, counted_in, figures
from ..search import fitness
from ..search.places import placement
from ..search.ranking import Ranking, best_trade_offs, rankings
from ..search.rows import Row
from . import columns, findings, recommendation, remarks, request_rates, shapes, tables, terminal, wording
from .contents import Contents
from .text import block, printable, sentence

_SCRIPTS = ("elements", "charts", "crowds", "trade_offs", "tests", "request_rates", "table", "page")

Data = dict[str, Any]

# The script's name for each figure of a row.
_FIGURES = {
    "throughput": figures.THROUGHPUT,
    "speedup": figures.SPEEDUP,
    "requestRate": figures.REQUEST_RATE,
    "p50": figures.P50,
    "p99": figures.P99,
    "error": figures.OUTPUT_ERROR,
    "metric": figures.METRIC,
    "conversionTime": figures.CONVERSION_TIME,
    "memory": figures.PEAK_MEMORY,
    "deviceMemory": figures.PEAK_DEVICE_MEMORY,
}


def render(contents: Contents) -> str:
    style, script = _asset("page.css"), '"use strict";\n' + "\n".join(_asset(f"{name}.js") for name in _SCRIPTS)
    data = json.dumps(page_data(contents), separators=(",", ":"))
    as_text = [*map(printable, contents.notices), *terminal.render_comparison(contents.results, 100), ""]
    return Template(_asset("page.html")).substitute(
        policy=f"default-src 'none'; img-src data:; style-src '{_hash(style)}'; script-src '{_hash(script)}'",
        style=style,
        script=script,
        data=data.replace("<", "\\u003c"),
        text=html.escape("\n".join(as_text + terminal.render(contents.results, 100))),
    )


def _asset(name: str) -> str:
    return (resources.files(__package__) / "page" / name).read_text(encoding="utf-8")


def _hash(text: str) -> str:
    return "sha256-" + base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()


def page_data(contents: Contents) -> Data:
    """What the script is given. Every judgement is made here, so that the script only draws."""
    results = contents.results
    return {
        "headline": printable(contents.headline),
        "bad": contents.is_red,
        "sources": _lines(wording.sources(results)),
        "notices": list(map(block, contents.notices)),
        "reference": printable(wording.references(results)),
        "verdictCounts": wording.verdict_counts(results),
        "verdicts": list(map(_verdict, wording.by_verdict(results))),
        "tests": list(map(_test, rankings(results))),
        "legends": {"commonSpeed": remarks.COMMON_SPEED, "requestRate": request_rates.LEGEND},
        "trends": list(map(_trend, sorted(contents.trends, key=_depth))),
        "machines": [[_lines(fact) for fact in facts.items() if fact[1]] for facts in wording.machines(results)],
    }


def _verdict(result: Result) -> Data:
    comparison = result.comparison
    operators = comparison.operators if comparison else ()
    return {
        "id": printable(result.nodeid),
        "cells": wording.gate_cells(result),
        "counted": counted_in(result),
        "verdict": result.verdict,
        "standing": wording.standing(result),
        "identical": bool(comparison and comparison.identical),
        "timedBecause": printable(sentence(comparison.timed_because)) if comparison else "",
        "findings": _lines(map(sentence, findings.lines(result))),
        "change": comparison and comparison.change,
        "interval": _bounds(comparison.interval if comparison else None),
        "limit": comparison and comparison.max_regression,
        "remarks": _lines(map(sentence, wording.gate_remarks(result))),
        "operators": [[printable(operator.name), *wording.operator_cells(operator)] for operator in operators],
    }


def _test(ranking: Ranking) -> Data:
    frontier = {row.rank for row in best_trade_offs(ranking)}
    metric_frontier = {row.rank for row in best_trade_offs(ranking, figures.METRIC)}
    return {
        "id": printable(ranking.test),
        "setting": printable(remarks.setting(ranking)),
        "counted": counted_in(*(row.result for row in ranking.rows)),
        "tables": list(map(_table, tables.below(ranking))),
        "best": _rank_to_ship(ranking),
        "choice": printable(recommendation.choice(ranking) or ""),
        "caveats": _lines(recommendation.caveats(ranking)),
        "code": block(recommendation.code(ranking) or ""),
        "saved": bool(ranking.best and ranking.best.result.snippet),
        "troubles": wording.tallies((row.result for row in ranking.rows), wording.TROUBLES),
        "inputs": list(map(_inputs, shapes.inputs(ranking))),
        "requestRates": request_rates.curves(ranking.timed),
        "notes": [_lines([each.about, "; ".join(map(sentence, each.notes))]) for each in remarks.below_table(ranking)],
        "rows": [
            {**_row(row), "frontier": row.rank in frontier, "metricFrontier": row.rank in metric_frontier}
            for row in ranking.rows
        ],
    }


def _rank_to_ship(ranking: Ranking) -> int | None:
    """None if the original is to be kept, and has no row."""
    best = ranking.best
    return best.rank if best and (best.result.conversion == "EAGER" or not ranking.keeps_original) else None


def _table(table: tables.Table) -> Data:
    return {**table._asdict(), "headings": _lines(table.headings), "rows": list(map(_lines, table.rows))}


def _inputs(inputs: shapes.Inputs) -> Data:
    def latencies(row: Row) -> list[list[float] | None]:
        return [[each.p50, each.p99] if each else None for each in map(row.shown.latency_by_shape.get, inputs.shapes)]

    return {
        "title": printable(inputs.title),
        "shapes": _lines(inputs.shapes),
        "latencies": [[printable(row.label), latencies(row)] for row in inputs.timed_by_shape],
    }


def _row(row: Row) -> Data:
    result, latency = row.result, row.shown.latency
    fields = {
        "id": printable(result.nodeid),
        "label": printable(row.label),
        "conversion": printable(result.conversion),
        "rank": row.rank,
        "status": result.status,
        "outcome": wording.outcome(result),
        "verdict": result.verdict,
        "change": result.comparison and result.comparison.change,
        "identical": bool(result.comparison and result.comparison.identical) or None,
        "device": result.device and printable(result.device),
        "batchSize": result.batch_size,
        "callers": result.callers,
        "processes": result.processes,
        **{name: figure.of(row.shown) for name, figure in _FIGURES.items()},
        "measured": result.throughput if row.is_rescaled else None,
        "speedupInterval": _bounds(result.speedup_interval),
        "quantiles": latency and [float(f"{quantile:.4g}") for quantile in latency.quantiles],
        "budget": fitness.error_budget(result),
        "worstOutput": printable(fitness.in_worst_output(result)) or None,
        "metricText": columns.metric_text(result),
        "referenceMetric": result.reference_metric,
        "metricLimit": result.metric_limit,
        "doubts": sorted({doubt.kind for doubt in remarks.doubts(result)}) or None,
        "noisy": bool(result.warnings) or None,
        "fellBack": result.fell_back or None,
        "reason": result.reason and block(result.reason),
        "log": result.log and block(result.log),
    }
    return {name: value for name, value in fields.items() if value is not None}


def _depth(trend: Trend) -> tuple[float, float]:
    """What the headline speaks of comes first."""
    return drop.change if (drop := trend.drop) else 0, trend.unconfirmed_drop or 0


def _trend(trend: Trend) -> Data:
    return {
        "id": printable(trend.points[0].nodeid),
        "setting": printable(placement(trend.points[-1], with_host=False)),
        "points": [
            {"commit": printable(wording.commit(p)), "value": p.throughput, "interval": _bounds(p.throughput_interval)}
            for p in trend.points
        ],
        "counted": counted_in(trend.points[-1]),
        "doubtful": trend.doubtful,
        "judged": trend.quiet_runs > 1,
        "unconfirmed": trend.unconfirmed_drop,
        "explanation": explanation(trend),
        "steps": [{"index": step.index, "change": step.change} for step in trend.steps],
    }


def _bounds(interval: Interval | None) -> list[float] | None:
    return [interval.low, interval.high] if interval else None


def _lines(texts: Iterable[str]) -> list[str]:
    return list(map(printable, texts))
