"""Hold a change to the limits that applied before it, and list those that it loosened."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from ...results import Comparison
from ...results.figures import PROBED
from ...results.gated import GATED
from ...settings import Settings
from .. import metric

if TYPE_CHECKING:
    from ...session.judging import Measured

METRIC_REMOVED = "metric removed"

_STORED = ("max_regression", "max_metric_drop")
# An item's own limits on what the gate does not compare by default, each with the sign of a looser value.
_OWN = {"tolerance": 1, "max_memory": 1, "min_metric": -1, "min_token_agreement": -1}
_OWN |= {one.limit: -1 if one.higher_is_better else 1 for one in PROBED.values() if one.limit}


def under(before: Settings, measured: Measured, blank: Comparison, *, had_metric: bool) -> tuple[Measured, Comparison]:
    own, value = measured.experiment.settings, measured.result.metric
    found = [*loosened(before, own, value if had_metric else None), *_own_limits(before, own)]
    if had_metric and value is None:
        found.append(METRIC_REMOVED)
    held = strictest(before, own)
    measured = replace(measured, experiment=replace(measured.experiment, settings=held))
    return measured, replace(blank, max_regression=held.max_regression, loosened=tuple(found))


def as_stored(settings: Settings, given: Collection[str]) -> dict[str, float]:
    """`given` names the settings that came from the command line, and so belong to one run."""
    found = {name: getattr(settings, name) for name in _STORED if name not in given}
    figures = {} if "gate_on" in given else settings.gate_on or {}
    return {name: limit for name, limit in {**found, **figures}.items() if limit is not None}


def from_stored(stored: Mapping[str, float], own: Settings, given: Collection[str]) -> Settings:
    if not stored:
        return own
    changes: dict[str, Any] = {
        "max_regression": stored.get("max_regression", own.max_regression),
        "max_metric_drop": stored.get("max_metric_drop"),
        "gate_on": {name: limit for name, limit in stored.items() if name in GATED},
    }
    return replace(own, **{name: value for name, value in changes.items() if name not in given})


def strictest(before: Settings, after: Settings) -> Settings:
    named = {**(before.gate_on or {}), **(after.gate_on or {})}
    gate_on = {name: min(_limit(before, name), _limit(after, name)) for name in named}
    limit = min(before.max_regression, after.max_regression)
    return replace(after, max_regression=limit, gate_on=gate_on or after.gate_on)


def loosened(before: Settings, after: Settings, metric_value: float | None = None) -> tuple[str, ...]:
    found = []
    if after.max_regression > before.max_regression:
        found.append(_change("max_regression", before.max_regression, after.max_regression))
    for name in GATED:
        old, new = _limit(before, name), _limit(after, name)
        is_named = any(name in (settings.gate_on or {}) for settings in (before, after))
        if name == "metric" and metric_value is not None:
            old, new = (metric.limit_for(metric_value, settings) for settings in (before, after))
            if new > old and not is_named:
                found.append(_change("max_metric_drop", old, new))
        if is_named and new > old:
            found.append(_change(f"gate_on {name}", old, new))
    return tuple(found)


def _own_limits(before: Settings, after: Settings) -> Iterator[str]:
    if before.check and not after.check:
        yield "check true -> false"
    for name, sign in _OWN.items():
        old, new = getattr(before, name), getattr(after, name)
        # Without a tolerance, that of the precision applies.
        if old is not None and (name != "tolerance" if new is None else sign * (new - old) > 0):
            yield _change(name, old, math.inf if new is None else new)


def _limit(settings: Settings, name: str) -> float:
    return (settings.gate_on or {}).get(name, settings.max_regression if GATED[name].phase else math.inf)


def _change(name: str, old: float, new: float) -> str:
    return f"{name} {old:g} -> {'none' if new == math.inf else format(new, 'g')}"
