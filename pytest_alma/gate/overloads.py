"""The gate on p99 where a side cannot keep up with the request rate, and so has no latency to compare."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from ..results import FigureChange, FigureOutcome, units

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


def finding(overloaded: tuple[bool, bool], rate: float, limit: float, name: str = "p99") -> FigureChange:
    outcome, reason = _FINDINGS[overloaded]
    return FigureChange(name, outcome, limit, reason=reason.format(units.requests(rate)))


def decide(pairs: Sequence[tuple[bool, bool]], rate: float, limit: float, *, last: bool) -> FigureChange | None:
    """`pairs` says for each pair so far which sides were overloaded. None asks for another."""
    counts = Counter(pair for pair in pairs if any(pair))
    usual, count = counts.most_common(1)[0]
    if count >= _REPEATS and count > len(pairs) / 2:
        return finding(usual, rate, limit)
    if last or counts.total() >= 2 * _REPEATS:
        reason = f"since only some processes kept up with {units.requests(rate)}"
        return FigureChange("p99", "inconclusive", limit, reason=reason)
    return None
