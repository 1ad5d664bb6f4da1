"""The phrases about a whole run and its gate that all reports for people share. Nothing here is escaped yet."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from ..results import Comparison, Machine, OperatorChange, Result, units
from . import findings
from .columns import MISSING, optional

# Worst first.
STANDINGS = ("slower", "worse", "accepted", "inconclusive", "incomparable", "faster", "new", "unchanged")
TROUBLES = ("slower", "worse", "failed", "error")
OUTCOMES = (*TROUBLES, "accepted", "passed", "skipped")
GATE_HEADINGS = ("before", "after", "change", "interval", "verdict")
OPERATOR_HEADINGS = ("before", "after", "change", "calls")


def percent(change: float) -> str:
    return f"{change:+.1%}"


def gate_cells(result: Result) -> list[str]:
    comparison = result.comparison or Comparison("", 0)
    return [
        optional(units.number, comparison.reference_throughput),
        optional(units.number, comparison.throughput or result.throughput),
        optional(percent, comparison.change),
        f"{percent(interval.low)} to {percent(interval.high)}" if (interval := comparison.interval) else MISSING,
        _verdict_cell(result),
    ]


def standing(result: Result) -> str | None:
    """The gate's one word for an item. It is the verdict, unless that would hide a failure or an acceptance."""
    if findings.accepted_by(result):
        return "accepted"
    return "worse" if result.verdict != "slower" and findings.worse(result) else result.verdict


def is_notable(result: Result) -> bool:
    return result.verdict not in ("unchanged", "new") or bool(findings.lines(result))


def _verdict_cell(result: Result) -> str:
    worse = [] if result.verdict == "slower" else findings.worse(result)
    verdict = result.verdict or MISSING
    if findings.accepted_by(result):
        return f"{'worse' if worse else verdict}, accepted"
    if worse:
        return f"worse in {findings.names(worse) if len(worse) == 1 else units.counted(len(worse), 'figure')}"
    if result.comparison and result.comparison.identical:
        verdict = f"{verdict}, identical"
    return f"{verdict}, loosened" if findings.loosened(result) else verdict


def gate_remarks(result: Result) -> list[str]:
    comparison = result.comparison
    if comparison is None:
        return []
    # A slowdown's differences can repeat a figure's line word for word.
    differences = [text for text in comparison.differences if text not in findings.lines(result)]
    return [*filter(None, [comparison.reason]), *differences, *comparison.notes]


def operator_cells(operator: OperatorChange) -> list[str]:
    growth = operator.seconds_after - operator.seconds_before
    return [
        units.duration(operator.seconds_before),
        units.duration(operator.seconds_after),
        f"+{units.duration(growth)}" if growth > 0 else units.duration(growth),
        f"{round(operator.calls_before, 1):g} -> {round(operator.calls_after, 1):g}",
    ]


def references(results: Iterable[Result]) -> str:
    return ", ".join(sorted({r.comparison.reference for r in results if r.comparison})) or "the reference"


def verdict_counts(results: Sequence[Result]) -> str:
    return ", ".join(_tallies(results, standing, STANDINGS))


def gate_summary(results: Sequence[Result]) -> str:
    return "; ".join([verdict_counts(results), *findings.clauses(results)])


def outcome(result: Result) -> str:
    """The one word that every report has for how an item ended. An accepted item can still miss its own limits."""
    word = standing(result)
    if word in ("slower", "worse") or (word == "accepted" and result.status == "success"):
        return word
    return "passed" if result.status == "success" else result.status


def tallies(results: Iterable[Result], outcomes: Iterable[str] = OUTCOMES) -> list[str]:
    return _tallies(results, outcome, outcomes)


def _tallies(results: Iterable[Result], word_for: Callable[[Result], str | None], words: Iterable[str]) -> list[str]:
    groups: dict[str | None, list[Result]] = {}
    for result in results:
        groups.setdefault(word_for(result), []).append(result)
    return [_tally(word, groups[word]) for word in words if word in groups]


def _tally(word: str, results: Sequence[Result]) -> str:
    if word == "worse":
        word = f"worse ({findings.names(figure for result in results for figure in findings.worse(result))})"
    return units.counted(len(results), word) if word == "error" else f"{len(results):,} {word}"


def outcome_counts(results: Iterable[Result]) -> str:
    return ", ".join(tallies(results)) or "no benchmark ran"


def commit(result: Result) -> str:
    source = result.source
    if source is None or source.commit is None:
        return "no commit"
    return f"{source.commit[:8]}+changes" if source.dirty else source.commit[:8]


def sources(results: Iterable[Result]) -> list[str]:
    """Each commit that was measured, with its branch and when."""
    latest = {commit(result): result.source for result in results if result.source}
    return [f"{name}{f' on {s.branch}' if s.branch else ''}, {s.time}" for name, s in latest.items()]


def machines(results: Iterable[Result]) -> list[dict[str, str]]:
    """Labelled facts about each machine. Each result lists only the versions that it used."""
    versions: dict[Machine, dict[str, set[str]]] = {}
    for result in results:
        if result.machine:
            known = versions.setdefault(replace(result.machine, gpu=None), {})
            for name, version in {"GPU": result.machine.gpu, **result.versions}.items():
                known.setdefault(name, set()).update(filter(None, [version]))
    return [
        {
            "Host": machine.host,
            "System": f"{machine.system} {machine.architecture}",
            "CPU": f"{machine.cpu} ({machine.cpus} usable)",
            **({"GPU": ", ".join(sorted(known["GPU"]))} if known["GPU"] else {}),
            "Versions": ", ".join(f"{name} {' / '.join(sorted(known[name]))}" for name in known if name != "GPU"),
        }
        for machine, known in versions.items()
    ]


def by_verdict(results: Iterable[Result]) -> list[Result]:
    """Those that have a verdict, worst first."""

    def badness(result: Result) -> tuple[int, float, str]:
        change = result.comparison.change if result.comparison and result.verdict == "slower" else None
        return gate_order(result), change or 0, result.nodeid

    return sorted((result for result in results if result.verdict), key=badness)


def gate_order(result: Result) -> int:
    """An item that is unchanged, but has something to show, comes before those that are just faster."""
    word = standing(result)
    if word in ("faster", "new", "unchanged") and findings.lines(result):
        word = "incomparable"
    return STANDINGS.index(word)
