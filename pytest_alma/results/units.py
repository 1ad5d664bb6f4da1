"""Figures as people read them, in ASCII."""

from collections.abc import Sequence

# An interval is a ratio each way, so a wider one than this is too lopsided for a plus or minus.
WIDEST_PERCENTAGE = 0.25


def number(value: float) -> str:
    """At least three significant digits, without an exponent."""
    exponent = int(f"{value:.2e}".partition("e")[2])  # of the rounded value, or 99.97 would be 100.0
    decimals = max(0, 2 - exponent) if value else 0
    return f"{value:,.{decimals}f}"


def duration(seconds: float) -> str:
    unit, scale = next(((u, s) for u, s in (("s", 1), ("ms", 1e-3)) if abs(seconds) >= s), ("us", 1e-6))
    return f"{number(seconds / scale)} {unit}"


def size(amount: float) -> str:
    if abs(amount) < 1e3:
        return f"{amount:.0f} B"
    unit, scale = next(((u, s) for u, s in (("GB", 1e9), ("MB", 1e6)) if abs(amount) >= s), ("kB", 1e3))
    return f"{number(amount / scale)} {unit}"


def rate(per_second: float, counted: str = "samples") -> str:
    return f"{number(per_second)} {counted}/s"


def requests(per_second: float) -> str:
    return f"{number(per_second)} requests/s"


def factor(value: float) -> str:
    return f"{value:.3g}x"


def ratio(value: float) -> str:
    """A factor that keeps its trailing zeros, so that a column of them lines up."""
    return f"{number(value)}x"


def count(value: float) -> str:
    return f"{value:,.0f}"


def counted(amount: int, noun: str) -> str:
    return f"1 {noun}" if amount == 1 else f"{amount:,} {noun}s"


def share(fraction: float) -> str:
    return f"{fraction:.0%}" if abs(fraction) < 100 else f"{100 * fraction:.3g}%"


def error(value: float) -> str:
    if value == 0:
        return "0"
    return f"{value:.2g}" if 1e-3 <= value < 100 else f"{value:.0e}"


def listed(names: Sequence[str], most: int = 3) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")
