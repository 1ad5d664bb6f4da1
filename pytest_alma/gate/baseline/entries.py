"""Stored results: find an item's entry, and merge a run into the file."""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

from ...results import Result, cautions, results_file, texts
from ...scenarios import DEFAULT
from ...system import atomic
from ...system.machine import device_type
from .. import causes

_STORED = (
    *("nodeid", "test", "conversion", "status", "device", "threads", "callers", "batch_size", "inputs", "machine"),
    *("throughput", "throughput_interval", "speedup", "latency", "machine_speed", "warnings", "output_error"),
    *("total_samples", "total_inference_time", "total_elapsed_time", "conversion_time"),
    *("peak_memory", "peak_device_memory", "verdict", "versions", "source"),
)
# Left out where an item has none.
_OPTIONAL = (
    "model_size",
    "graph_breaks",
    "recompiles",
    "metric",
    "arguments",
    "cold_cache",
    "request_rate",
    "arrivals",
    "scenario",
    "time_to_first_token",
    "time_per_token",
    "token_agreement",
    "processes",
    "eager_threads",
    "scaling_efficiency",
    "probed",
)
_HOST_FIELDS = ("cpu", "architecture", "system")


class Baseline:
    def __init__(self, results: Iterable[Result]) -> None:
        self.entries: dict[str, list[Result]] = defaultdict(list)
        self._failed: list[Result] = []
        for result in filter(is_measured, results):
            (self.entries[result.nodeid] if result.status == "success" else self._failed).append(result)

    def nearest(self, result: Result) -> Result | None:
        """The item's entry that differs least in its conditions; of equals, the last. One that failed comes last."""
        entries = self.entries.get(result.nodeid) or [one for one in self._failed if one.nodeid == result.nodeid]
        return min(reversed(entries), key=lambda entry: _distance(entry, result), default=None)

    def expected_on(self, host: Result) -> dict[str, Result]:
        """An entry for each item that was measured on the same kind of host."""
        return {
            nodeid: entry
            for nodeid, entries in self.entries.items()
            for entry in entries
            if not mismatches(entry, host).keys() & _HOST_FIELDS
        }


def is_measured(result: Result) -> bool:
    """A result that failed its output check has the status `error`. That of AUTO is never gated."""
    return result.status in ("success", "failed") and (result.throughput or 0) > 0 and not result.chosen


def conditions(result: Result) -> dict[str, object]:
    """What has to agree for two figures to be comparable. CI runners change their names, so the host's is left out."""
    return {
        **{name: getattr(result.machine, name, None) for name in (*_HOST_FIELDS, "gpu")},
        "device": device_type(result.device or ""),
        "conversion": result.conversion,
        "scenario": result.scenario,
        "threads": result.threads,
        "callers": result.callers or 1,
        "processes": result.processes or 1,
        "input shapes": "; ".join(result.inputs),
    }


def mismatches(entry: Result, result: Result) -> dict[str, str]:
    stored, now = conditions(entry), conditions(result)
    found = {name: f"{name} is {now[name]}, and was {stored[name]}" for name in now if now[name] != stored[name]}
    stored_arguments = entry.arguments and tuple(map(texts.as_concealed, entry.arguments))
    changed = causes.changed_arguments(stored_arguments, result.arguments)
    return found | ({"arguments": changed} if changed else {})


def update(path: Path, results: Iterable[Result], dropped: Iterable[Result] = ()) -> int:
    """Merge the measured results into the file, remove the `dropped` entries, and return the number merged."""
    fresh = list(filter(is_measured, results))
    if fresh:
        with atomic.exclusive(path.resolve().parent):
            # Read again: another shard of the run may have written since it began.
            merged = _entries_kept(path, fresh)
            for entry in dropped:
                merged.pop(_key(entry), None)
            merged |= {_key(result): _entry(result) for result in fresh}
            entries = ",\n".join(_text(merged[key]) for key in sorted(merged))
            atomic.write_text(path, f'{{"version": {results_file.VERSION}, "results": [\n{entries}\n]}}\n')
    return len(fresh)


def _entries_kept(path: Path, fresh: Iterable[Result]) -> dict[tuple[str, ...], dict[str, Any]]:
    """As they are written, with any field that a later release added."""
    if not path.exists():
        return {}
    # The entry from an earlier search would stay in force, and judge a run whose search ends at its size.
    searched = [result for result in fresh if cautions.of_kind(result.cautions, cautions.SEARCHED_BATCH_SIZE)]
    replaced = {_key(replace(result, inputs=())) for result in searched}
    entries = zip(results_file.read(path), json.loads(path.read_bytes())["results"], strict=True)
    return {_key(result): entry for result, entry in entries if _key(replace(result, inputs=())) not in replaced}


def _entry(result: Result) -> dict[str, Any]:
    fields = json.loads(results_file.encode(result)) | {"verdict": None, "status": "success"}
    if fields["latency"]:
        del fields["latency"]["quantiles"]
    if fields["arrivals"]:
        reported = [run for run in fields["arrivals"]["runs"] if run["rate"] == result.request_rate]
        fields["arrivals"] = _rounded(fields["arrivals"] | {"runs": list(map(_rounded, reported))})
    for name in ("time_to_first_token", "time_per_token"):
        fields[name] = fields[name] and _rounded({part: fields[name][part] for part in ("mean", "p50", "p90", "p99")})
    fields["scenario"] = None if result.scenario == DEFAULT.name else result.scenario
    fields["probed"] = _rounded(result.probed) or None
    exact = {name: fields[name] for name in _OPTIONAL if fields[name] is not None}
    if (found := result.comparison) and found.limits:
        exact["comparison"] = {"reference": "", "max_regression": found.max_regression, "limits": found.limits}
    return {name: _rounded(fields[name]) for name in _STORED} | exact


def _text(entry: dict[str, Any]) -> str:
    """One field on each line, so that a diff shows what moved."""
    lines = (f"    {json.dumps(name)}: {json.dumps(value)}" for name, value in entry.items())
    return "  {\n" + ",\n".join(lines) + "\n  }"


def _rounded(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _rounded(item) for name, item in value.items()}
    return float(f"{value:.5g}") if isinstance(value, float) else value


def _key(result: Result) -> tuple[str, ...]:
    return (result.nodeid, *map(str, conditions(result).values()))


def _distance(entry: Result, result: Result) -> tuple[int, int]:
    differing = mismatches(entry, result).keys()
    return len(differing & {*_HOST_FIELDS, "gpu"}), len(differing)
