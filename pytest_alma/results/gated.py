"""The figures that `gate_on` can name, and the words for a change in one."""

from __future__ import annotations

from collections.abc import Iterable

from . import FigureChange, figures, units
from .figures import Figure

# Beyond this growth, the two values say more than a percentage.
_MANYFOLD = 9

GATED = {figure.name: figure for figure in figures.FIGURES if figure.terms}


def decisions(items: int, limits: Iterable[str]) -> int:
    """An item's share of the run's false alarms is divided among all that it could fail by chance."""
    return items * (1 + sum(GATED[name].noise != "none" for name in limits))


def described(figure: FigureChange) -> str:
    """One line, such as `peak memory: 100 MB -> 200 MB (+100%), beyond gate_on's 10%`."""
    gated = GATED.get(figure.name)
    label = gated.label if gated and figure.name != "outputs" else figure.name
    parts = [_movement(figure, gated) if gated else None, _standing(figure, gated), figure.reason]
    return f"{label}: {', '.join(filter(None, parts))}"


def _movement(figure: FigureChange, gated: Figure) -> str | None:
    if figure.name == "outputs":
        return None if figure.change is None else f"differ by {units.error(figure.change)} (relative L2)"
    if figure.before is None or figure.after is None:
        return None
    values = f"{gated.show(figure.before)} -> {gated.show(figure.after)}"
    if gated.terms == "amount" or figure.change is None:
        return values
    if figure.change > _MANYFOLD:
        return values
    interval = f", interval {figure.interval.low:+.0%} to {figure.interval.high:+.0%}" if figure.interval else ""
    return f"{values} ({figure.change:+.1%}{interval})"


def _standing(figure: FigureChange, gated: Figure | None) -> str | None:
    if figure.limit is None:
        return None
    limit = f"{100 * figure.limit:g}%" if gated and gated.terms == "fraction" else f"{figure.limit:g}"
    limit = f"the limit of {limit}" if figure.name == "metric" or (gated and gated.phase) else f"gate_on's {limit}"
    return {
        "within": f"within {limit}",
        "worse": f"beyond {limit}",
        "inconclusive": f"too noisy to hold to {limit}",
    }.get(figure.outcome, "not compared")
