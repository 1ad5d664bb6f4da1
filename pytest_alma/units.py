"""Figures as people read them, in ASCII."""

import math


def number(value: float) -> str:
    """At least three significant digits, without an exponent."""
    decimals = max(0, 2 - math.floor(math.log10(abs(value)))) if value else 0
    return f"{value:,.{decimals}f}"


def duration(seconds: float) -> str:
    unit, scale = next(((u, s) for u, s in (("s", 1), ("ms", 1e-3)) if abs(seconds) >= s), ("us", 1e-6))
    return f"{number(seconds / scale)} {unit}"


def size(count: float) -> str:
    if abs(count) < 1e3:
        return f"{count:.0f} B"
    unit, scale = next(((u, s) for u, s in (("GB", 1e9), ("MB", 1e6)) if abs(count) >= s), ("kB", 1e3))
    return f"{number(count / scale)} {unit}"
