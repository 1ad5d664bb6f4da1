"""The figures that `gate_on` can name, and the words for a change in one."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from . import figures, units
from .figures import Figure
from .result import FigureChange


@dataclass(frozen=True)
class Gated:
    """A limit is a `fraction` of the earlier value, or an `amount` in the figure's own units.

    `noise` says how much the figure varies between processes. A difference below `floor` is within the
    resolution of the measurement, and never counts. The time of a `phase` is as steady as throughput, and
    against a ref it is held to `max_regression` unless `gate_on` names it.
    """

    figure: Figure
    terms: Literal["fraction", "amount"]
    noise: Literal["none", "slight", "high"] = "none"
    floor: float = 0
    phase: str | None = None

    def worsening(self, before: float, after: float) -> float:
        """In the terms of the limit."""
        if self.terms == "fraction":
            return (after - before) / max(before, self.floor or 1e-9)
        return before - after if self.figure.higher_is_better else after - before

    def exceeds(self, before: float, after: float, limit: float) -> bool:
        if abs(after - before) < self.floor:
            return False
        # A change of exactly the limit passes, also between rounded float32 values.
        return self.worsening(before, after) > limit + (2e-7 * abs(before) if self.terms == "amount" else 1e-9)


# Beyond this growth, the two values say more than a percentage.
_MANYFOLD = 9

GATED = {
    "p99": Gated(figures.P99, "fraction", "high"),
    "peak_memory": Gated(figures.PEAK_MEMORY, "fraction", "slight", floor=2e6),
    "peak_device_memory": Gated(figures.PEAK_DEVICE_MEMORY, "fraction", "slight"),
    "conversion_time": Gated(figures.CONVERSION_TIME, "fraction", "high", floor=0.05),
    "model_size": Gated(figures.MODEL_SIZE, "fraction"),
    "graph_breaks": Gated(figures.GRAPH_BREAKS, "amount"),
    "recompiles": Gated(figures.RECOMPILES, "amount"),
    "outputs": Gated(figures.OUTPUT_ERROR, "amount"),
    "metric": Gated(figures.METRIC, "amount"),
    "time_to_first_token": Gated(figures.TIME_TO_FIRST_TOKEN, "fraction", "high", phase="prompt"),
    "time_per_token": Gated(figures.TIME_PER_TOKEN, "fraction", "high", phase="decoding"),
}


def decisions(items: int, limits: Iterable[str]) -> int:
    """An item's share of the run's false alarms is divided among all that it could fail by chance."""
    return items * (1 + sum(GATED[name].noise != "none" for name in limits))


def described(figure: FigureChange) -> str:
    """One line, such as `peak memory: 100 MB -> 200 MB (+100%), beyond gate_on's 10%`."""
    gated = GATED.get(figure.name)
    label = gated.figure.label if gated and figure.name != "outputs" else figure.name
    parts = [_movement(figure, gated) if gated else None, _standing(figure, gated), figure.reason]
    return f"{label}: {', '.join(filter(None, parts))}"


def _movement(figure: FigureChange, gated: Gated) -> str | None:
    if figure.name == "outputs":
        return None if figure.change is None else f"differ by {units.error(figure.change)} (relative L2)"
    if figure.before is None or figure.after is None:
        return None
    values = f"{gated.figure.show(figure.before)} -> {gated.figure.show(figure.after)}"
    if gated.terms == "amount" or figure.change is None:
        return values
    if figure.change > _MANYFOLD:
        return values
    interval = f", interval {figure.interval.low:+.0%} to {figure.interval.high:+.0%}" if figure.interval else ""
    return f"{values} ({figure.change:+.1%}{interval})"


def _standing(figure: FigureChange, gated: Gated | None) -> str | None:
    if figure.limit is None:
        return None
    limit = f"{100 * figure.limit:g}%" if gated and gated.terms == "fraction" else f"{figure.limit:g}"
    limit = f"the limit of {limit}" if figure.name == "metric" or (gated and gated.phase) else f"gate_on's {limit}"
    return {
        "within": f"within {limit}",
        "worse": f"beyond {limit}",
        "inconclusive": f"too noisy to hold to {limit}",
    }.get(figure.outcome, "not compared")
