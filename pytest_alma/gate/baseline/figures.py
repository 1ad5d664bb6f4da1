"""The figures other than throughput, against their stored values."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from statistics import median

from ...results import FigureChange, Result, units
from ...results.figures import load
from ...results.gated import GATED
from .. import figures
from . import verdicts

# One timing of the tail or of a conversion decides nothing, unless it is this many times what is allowed.
_BEYOND_CHANCE = 3


def judge(
    entry: Result, runs: Sequence[Result], limits: Mapping[str, float], decisions: int
) -> tuple[FigureChange, ...]:
    """`runs` are measurements of one item, each in a fresh worker."""
    return tuple(filter(None, (_figure(name, entry, runs, limits.get(name), decisions) for name in GATED)))


def suspects(found: Sequence[FigureChange]) -> list[str]:
    """The noisy figures that a further measurement could clear."""
    return [one.name for one in found if one.outcome in ("worse", "inconclusive") and GATED[one.name].noise != "none"]


def _figure(
    name: str, entry: Result, runs: Sequence[Result], limit: float | None, decisions: int
) -> FigureChange | None:
    if name == "outputs":
        reason = "a baseline holds no outputs, so use --alma-against"
        return None if limit is None else FigureChange(name, "incomparable", limit, reason=reason)
    if name in figures.UNDER_LOAD and limit is not None and (found := _at_unlike_loads(name, entry, runs, limit)):
        return found
    before = figures.value_of(name, entry)
    values = [value for run in runs if (value := figures.value_of(name, run)) is not None]
    if name == "conversion_time" and limit is not None and before and not (entry.cold_cache and runs[0].cold_cache):
        reason = "a compile cache may have helped one side, so store the baseline with the same gate_on"
        return FigureChange(name, "incomparable", limit, reason=reason)
    # Noise only ever adds time or memory, so the best measurement speaks for the code.
    best = figures.from_values(name, before, min(values, default=None), limit)
    if best is None or best.outcome != "worse" or GATED[name].noise == "none":
        return best
    assert before is not None
    assert limit is not None
    typical = figures.from_values(name, before, median(values), limit) or best
    logs = [math.log(value / max(before, GATED[name].floor, 1e-9)) for value in values]
    # A queue multiplies what a slower machine adds to each call.
    leverage = 1 / (1 - min(load(entry), 0.9)) if name in figures.UNDER_LOAD else 1
    doubt = _doubt(GATED[name].noise, entry, runs, logs, math.log1p(limit), decisions, leverage)
    return replace(typical, outcome="inconclusive", reason=doubt) if doubt else typical


def _at_unlike_loads(name: str, entry: Result, runs: Sequence[Result], limit: float) -> FigureChange | None:
    """Throughput does not depend on the request rate, so only these figures are lost when the rate changes."""
    then, now = entry.request_rate, runs[-1].request_rate
    if then != now:
        rates = [units.requests(rate) if rate else "none" for rate in (now, then)]
        return FigureChange(name, "incomparable", limit, reason="the request rate is {}, and was {}".format(*rates))
    if now is None or entry.latency is None or any(run.latency for run in runs):
        return None
    found = figures.of_overload((True, False), now, limit, name)
    has_slower_machine = load(entry) * math.exp(-_BEYOND_CHANCE * verdicts.machine_shift(entry, runs)) >= 1
    if min(map(load, runs)) < _BEYOND_CHANCE and (has_slower_machine or verdicts.disturbances_of(runs)):
        return replace(found, outcome="inconclusive", reason=f"{found.reason}, on a machine that is slower or busy")
    return found


def _doubt(
    noise: str,
    entry: Result,
    runs: Sequence[Result],
    logs: Sequence[float],
    limit: float,
    decisions: int,
    leverage: float,
) -> str | None:
    if noise == "high" and (disturbances := verdicts.disturbances_of(runs)):
        return disturbances[0]
    if min(logs) > limit + math.log(_BEYOND_CHANCE):
        return None
    if (
        noise == "high"
        and median(logs) + _BEYOND_CHANCE * leverage * min(0, verdicts.machine_shift(entry, runs)) <= limit
    ):
        return "the machine itself is slower than when the baseline was stored"
    if len(logs) == 1:
        return "it was measured only once" if noise == "high" else None
    return "fresh workers differ too much" if median(logs) <= verdicts.scatter(logs, decisions) else None
