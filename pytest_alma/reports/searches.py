"""The words for what `AUTO` tried. Nothing here is escaped yet."""

from __future__ import annotations

from ..results import Result, Tried, units
from .text import sentence


def name_of(tried: Tried) -> str:
    return f"{tried.conversion} by parts" if tried.by_parts else tried.conversion


def lines(result: Result) -> list[str]:
    """The choice, why each other candidate lost or was not tried, and how to pin the winner."""
    if result.chosen is None:
        return []
    losers: dict[tuple[bool, str], list[str]] = {}
    for tried in result.trials:
        if tried.reason and tried.conversion != "EAGER":
            losers.setdefault((tried.seconds is None, tried.reason), []).append(name_of(tried))
    reasons = [
        f"{'Not tried:' if untried else 'Not'} {', '.join(names)}: {sentence(reason, 240).removesuffix('.')}."
        for (untried, reason), names in losers.items()
    ]
    if result.status != "success":
        return reasons
    choice = "EAGER, since it found nothing that is good enough and clearly faster"
    if result.chosen != "EAGER":
        by_parts = any(tried.by_parts and not tried.reason for tried in result.trials)
        choice = f"{result.chosen}{' by parts' * by_parts}, at {units.ratio(result.speedup or 1)} eager"
    return [f"AUTO chose {choice}.", *reasons, f"To pin it: {result.pin}"]
