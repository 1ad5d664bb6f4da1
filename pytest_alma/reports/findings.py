"""What the gate found besides its verdict on throughput. Nothing here is escaped yet."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from ..results import Comparison, FigureChange, Result
from ..results.gated import GATED, described
from ..results.units import counted

_UNDECIDED = ("inconclusive", "incomparable")
# Worst first.
_NOTABLE = ("worse", *_UNDECIDED, "changed")
_MOST_LIMITS = 3


def figures(result: Result, outcomes: Sequence[str] = _NOTABLE) -> list[FigureChange]:
    found = result.comparison.figures if result.comparison else ()
    return [figure for outcome in outcomes for figure in found if figure.outcome == outcome]


def worse(result: Result) -> list[FigureChange]:
    return figures(result, ["worse"])


def loosened(result: Result) -> tuple[str, ...]:
    return result.comparison.loosened if result.comparison else ()


def accepted_by(result: Result) -> str | None:
    """A pattern such as `*` also matches items with nothing to excuse, and those do not count as accepted."""
    faulted = result.verdict in ("slower", *_UNDECIDED) or figures(result, ["worse", *_UNDECIDED]) or loosened(result)
    return result.comparison.accepted if result.comparison and faulted else None


def names(found: Iterable[FigureChange]) -> str:
    """Only keys that this release knows are spelt out, so the words need no escaping."""
    return ", ".join(dict.fromkeys(figure.name if figure.name in GATED else "another figure" for figure in found))


def lines(result: Result) -> list[str]:
    found = [described(figure) for figure in figures(result)]
    found += [f"loosened {text} ({_under(text, result)[1]})" for text in loosened(result)]
    source = accepted_by(result)
    return [*found, f"accepted by {source}"] if source else found


def clauses(results: Sequence[Result]) -> list[str]:
    """What a count of verdicts would hide, for a headline."""
    # An item that is slower too counts as slower.
    also = [figure for one in results if one.verdict == "slower" and not accepted_by(one) for figure in worse(one)]
    found = ([f"also worse ({names(also)})"] if also else []) + _loosened_limits(results)
    for outcomes, words in ((["changed"], "a change in {}"), (_UNDECIDED, "no decision on {}")):
        if some := [figure for result in results for figure in figures(result, outcomes)]:
            found.append(words.format(names(some)))
    return found


def losses(lost: Mapping[str, bool]) -> Iterator[str]:
    """For a headline. `lost` says of each node id whether its loss is accepted."""
    for is_accepted, suffix in ((False, ""), (True, " (accepted)")):
        if some := [nodeid.partition("[")[0].rpartition("::")[2] for nodeid in lost if lost[nodeid] == is_accepted]:
            others = " and others" if len(set(some)) > 1 else ""
            yield f"lost {counted(len(some), 'benchmark')} of {some[0]}{others}{suffix}"


def _loosened_limits(results: Sequence[Result]) -> list[str]:
    changes: dict[str, list[tuple[float, str]]] = {}
    for result in results:
        for text in loosened(result):
            changes.setdefault(text, []).append(_under(text, result))
    found = []
    for text, seen in sorted(changes.items(), key=lambda each: max(each[1]), reverse=True):
        scope = f"in the worst of {len(seen):,} items, " if len(seen) > 1 else ""
        found.append(f"loosened {text} ({scope}{max(seen)[1]})")
    rest = len(found) - _MOST_LIMITS
    return [*found[:_MOST_LIMITS], f"loosened {counted(rest, 'other limit')}"] if rest > 0 else found


def _under(limit: str, result: Result) -> tuple[float, str]:
    """How much worse the figure got that a loosened limit is about, and the words for that."""
    comparison = result.comparison or Comparison("", 0)
    if limit.startswith("max_regression ") and comparison.change is not None:
        return -comparison.change, f"throughput {comparison.change:+.1%}"
    limit = limit.replace("max_metric_drop", "gate_on metric")
    for figure in comparison.figures:
        if limit.startswith(f"gate_on {figure.name} ") and figure.change is not None:
            return figure.change, described(replace(figure, limit=None, interval=None, reason=None))
    return float("-inf"), "not compared"
