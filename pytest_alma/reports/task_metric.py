"""The user's own metric, beside the unconverted model's."""

from __future__ import annotations

import math
from collections.abc import Iterable

from ..results import Result
from .columns import MISSING

_DIGITS = 4


def is_any_measured(results: Iterable[Result]) -> bool:
    return any(result.metric is not None for result in results)


def change(result: Result) -> float | None:
    """In the metric's own units."""
    if result.metric is None or result.reference_metric is None:
        return None
    difference = result.metric - result.reference_metric
    return difference if math.isfinite(difference) else None


def cells(result: Result) -> list[str]:
    """The value and its change, with the decimals that suit the unconverted model's, so that a column lines up."""
    if result.metric is None:
        return [MISSING, MISSING]
    scale = abs(result.reference_metric or result.metric or 1)
    form = f".{max(0, _DIGITS - 1 - math.floor(math.log10(scale)))}f" if 1e-4 <= scale < 1e9 else f".{_DIGITS}g"
    difference = change(result)
    moved = MISSING if difference is None else f"{difference:+{form}}" if difference else "0"
    return [f"{result.metric:{form}}", moved]


def text(result: Result) -> str | None:
    """Such as `0.9071 (-0.0035)`. Eager's own has no change."""
    if result.metric is None:
        return None
    value, moved = cells(result)
    if change(result) is None or result.conversion == "EAGER":
        return value
    return f"{value} ({moved if change(result) else 'unchanged'})"
