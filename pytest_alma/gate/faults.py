"""Whether a comparison fails its item, and the message if it does."""

from __future__ import annotations

from collections.abc import Collection

from ..errors import LimitExceeded, ThroughputRegression
from ..results import Comparison, OperatorChange, Verdict, units
from ..results.gated import described

_UNDECIDED = ("inconclusive", "incomparable")


def fault(verdict: Verdict, comparison: Comparison, strict_about: Collection[Verdict]) -> LimitExceeded | None:
    """`strict_about` has the verdicts that fail in strict mode, and is empty otherwise."""
    if comparison.accepted:
        return None
    changes = [described(one) for one in comparison.figures if one.outcome == "changed"]
    worse = [described(one) for one in comparison.figures if one.outcome == "worse"]
    if verdict == "slower":
        return ThroughputRegression("\n".join([*_regression(comparison), *worse, *changes]))
    if worse:
        first = f"worse than {comparison.reference}: {worse[0]}"
        return LimitExceeded("\n".join([first, *worse[1:], *changes, *comparison.notes]))
    if not strict_about:
        return None
    doubts = [described(one) for one in comparison.figures if one.outcome in _UNDECIDED]
    if comparison.loosened:
        doubts.insert(
            0,
            f"this change loosens its own limit ({', '.join(comparison.loosened)}), and has"
            f" {_throughputs(comparison) or 'no comparison'}. If that is meant, accept it with --alma-accept",
        )
    if verdict in strict_about:
        details = "; ".join(filter(None, [_throughputs(comparison), comparison.reason]))
        doubts.insert(0, ". ".join(filter(None, [f"the verdict is {verdict}: {details}", comparison.advice])))
    return LimitExceeded("--alma-strict: " + "\n".join(doubts)) if doubts else None


def label(verdict: Verdict, comparison: Comparison) -> str:
    """A word or two for an item that has a fault."""
    worse = [one.name for one in comparison.figures if one.outcome == "worse"]
    if verdict != "slower" and worse:
        return f"worse in {', '.join(worse)}"
    return "in doubt" if verdict in ("unchanged", "faster") else verdict


def _throughputs(comparison: Comparison) -> str:
    if comparison.change is None or comparison.interval is None:
        return ""
    now, before = (units.number(value or 0) for value in (comparison.throughput, comparison.reference_throughput))
    return f"{now} {comparison.counted}/s against {before} at {comparison.reference}: {change_of(comparison)}"


def change_of(comparison: Comparison) -> str:
    change, interval = f"{comparison.change:+.1%}", comparison.interval
    return f"{change} (interval {interval.low:+.1%} to {interval.high:+.1%})" if interval else change


def _regression(comparison: Comparison) -> list[str]:
    lines = [f"slower: {_throughputs(comparison)}, beyond max_regression={comparison.max_regression:g}"]
    return [*lines, *cause_lines(comparison), *comparison.notes]


def cause_lines(comparison: Comparison) -> list[str]:
    heading = ["operators that grew most, per call of the model:"] if comparison.operators else []
    return [*heading, *map(_operator_line, comparison.operators), *comparison.differences]


def _operator_line(change: OperatorChange) -> str:
    after = units.duration(change.seconds_after)
    if not change.calls_before:
        return f"  {change.name}: new, {after}, calls 0 -> {change.calls_after:g}"
    before = units.duration(change.seconds_before)
    return f"  {change.name}: {before} -> {after}, calls {change.calls_before:g} -> {change.calls_after:g}"
