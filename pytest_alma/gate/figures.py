"""Judge the figures other than throughput, wherever the earlier value comes from."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ..conversions.step import TOLERANCES
from ..results import FigureChange, Result
from ..results.gated import GATED

if TYPE_CHECKING:
    from .outputs.examples import Drift

# Without a limit, a figure is shown if it moved by this fraction and by this amount.
_CLEAR = {
    "model_size": (0.02, 1),
    "peak_memory": (0.1, 10e6),
    "peak_device_memory": (0.1, 10e6),
    "graph_breaks": (0, 1),
    "recompiles": (0, 1),
    "metric": (0, 1e-6),
}


def value_of(name: str, result: Result) -> float | None:
    if name == "conversion_time":
        return result.conversion_time or None  # eager converts nothing
    return GATED[name].of(result)


def from_values(name: str, before: float | None, after: float | None, limit: float | None) -> FigureChange | None:
    """Judge two values as if they were exact. None if there is nothing to say."""
    if before is None or after is None:
        return None if limit is None else _missing(name, before, after, limit)
    gated = GATED[name]
    change = gated.worsening(before, after)
    if limit is not None:
        outcome = "worse" if gated.exceeds(before, after, limit) else "within"
        return FigureChange(name, outcome, limit, before, after, change)  # type: ignore[arg-type]
    if name in _CLEAR and abs(after - before) >= max(_CLEAR[name][0] * min(before, after), _CLEAR[name][1]):
        return FigureChange(name, "changed", None, before, after, change)
    return None


def from_drift(drift: Drift, limit: float | None, precision: str | None) -> FigureChange | None:
    """`precision` is the unconverted model's, whose rounding is no clear change."""
    if not drift.comparable:
        return None if limit is None else FigureChange("outputs", "incomparable", limit, reason=drift.remark)
    remarks = [drift.remark, "with this commit's random weights on both sides" if drift.borrowed else None]
    bound = TOLERANCES.get(precision or "", TOLERANCES["fp32"]) if limit is None else limit
    if drift.error is not None and drift.error <= bound:
        return (
            None if limit is None else FigureChange("outputs", "within", limit, change=drift.error, reason=remarks[1])
        )
    reason = ", ".join(filter(None, remarks)) or None
    return FigureChange("outputs", "changed" if limit is None else "worse", limit, change=drift.error, reason=reason)


def _missing(name: str, before: float | None, after: float | None, limit: float) -> FigureChange:
    if before is None and after is None:
        return FigureChange(name, "inapplicable", limit, reason="the item has no such figure")
    reason = "there is no earlier figure" if before is None else "the item no longer has this figure"
    return FigureChange(name, "incomparable", limit, before, after, reason=reason)
