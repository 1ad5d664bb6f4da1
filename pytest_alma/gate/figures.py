"""Judge the figures other than throughput, wherever the earlier value comes from."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING

from ..conversions.step import TOLERANCES
from ..results import FigureChange, FigureOutcome, Result, units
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
# The stored figures that depend on the request rate.
UNDER_LOAD = frozenset({"p99", "time_to_first_token", "time_per_token"})
# A slow spell of the machine can overload a side once or twice.
_REPEATS = 3
# By whether the commit, and whether its reference, was overloaded.
_FINDINGS: dict[tuple[bool, bool], tuple[FigureOutcome, str]] = {
    (True, False): ("worse", "since the model can no longer keep up with {}"),
    (False, True): ("within", "since the model could not keep up with {} before"),
    (True, True): ("incomparable", "since neither side can keep up with {}"),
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


def of_overload(overloaded: tuple[bool, bool], rate: float, limit: float, name: str = "p99") -> FigureChange:
    """A side that cannot keep up with the request rate has no latency to compare."""
    outcome, reason = _FINDINGS[overloaded]
    return FigureChange(name, outcome, limit, reason=reason.format(units.requests(rate)))


def from_overloads(pairs: Sequence[tuple[bool, bool]], rate: float, limit: float, *, last: bool) -> FigureChange | None:
    """`pairs` says for each pair so far which sides were overloaded. None asks for another."""
    counts = Counter(pair for pair in pairs if any(pair))
    usual, count = counts.most_common(1)[0]
    if count >= _REPEATS and count > len(pairs) / 2:
        return of_overload(usual, rate, limit)
    if last or counts.total() >= 2 * _REPEATS:
        reason = f"since only some processes kept up with {units.requests(rate)}"
        return FigureChange("p99", "inconclusive", limit, reason=reason)
    return None
