"""What the gate says about a whole run, and which items may get worse in this one change."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase

from ..results import Comparison, Result
from ..results.units import listed
from .baseline.verdicts import staleness
from .stopping import WATCHED_CALLS

COMPARED = ("unchanged", "faster", "slower", "inconclusive")
ACCEPT = "If that is meant, accept it with --alma-accept=PATTERN, or with `Alma-Accept: PATTERN` in a commit message."
_DECIDED = ("within", "worse", "inconclusive")
_MOST_REASONS = 3
# Anywhere in the message, since squashing commits moves their trailers to its middle.
_TRAILER = re.compile(r"^[ \t]*Alma-Accept:[ \t]*(\S.*?)\s*$", re.MULTILINE | re.IGNORECASE)


@dataclass(frozen=True)
class Acceptance:
    """`source` names the flag or the commit that has the pattern."""

    pattern: str
    source: str

    def covers(self, nodeid: str) -> bool:
        # Node ids are full of brackets, so those stand for themselves, whether or not they are escaped.
        glob = self.pattern.replace("[[]", "[").replace("[]]", "]").replace("[", "[[]")
        return fnmatchcase(nodeid, glob) or fnmatchcase(nodeid.partition("[")[0], glob)


@dataclass
class Outcome:
    """`failures` fail the run, whatever its items did. `lost` says of each lost benchmark whether it is accepted."""

    strict: bool = False
    acceptances: Sequence[Acceptance] = ()
    notices: list[str] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)
    lost: dict[str, bool] = field(default_factory=dict)

    def acceptance_of(self, nodeid: str) -> str | None:
        return next((one.source for one in self.acceptances if one.covers(nodeid)), None)

    def add_lost(self, lost: Mapping[str, str], reference: str, fix: str | None) -> None:
        """Without a `fix`, they fail the run only in strict mode."""
        for nodeid, how in sorted(lost.items()):
            self.lost[nodeid] = bool(self._excuse(nodeid))
            self.notices.append(f"lost: {reference} has {nodeid}, which {how}{self._excuse(nodeid)}")
        if (fix or self.strict) and (count := sum(not self._excuse(nodeid) for nodeid in lost)):
            text = f"{count} of the benchmarks in {reference} did not run here, or could not fail."
            self.failures.append(f"{text} {fix}" if fix else f"strict mode: {text}")

    def add_caught(self, caught: Mapping[str, str], rewritten: Sequence[str] = ()) -> None:
        """`caught` has the verdict of each item that would have failed, had its test let it."""
        self.notices += [
            f"caught: {nodeid} is {how}, but its test did not fail" for nodeid, how in sorted(caught.items())
        ]
        if caught and self.strict:
            self.failures.append(f"strict mode: {len(caught)} of the tests caught the gate's failure.")
        elif rewritten:
            self.failures.append(f"this change rewrote {listed(rewritten)}, which caught the gate's failure. {ACCEPT}")

    def add_stale(self, results: Sequence[Result]) -> None:
        for result in results:
            if result.comparison and (note := staleness(result.comparison)):
                self.notices.append(f"{result.nodeid}: {note}")

    def add_blind_spots(self, results: Sequence[Result], lost: Mapping[str, str]) -> None:
        """What a reader could take for checked, and was not."""
        comparisons = [result.comparison for result in results if result.comparison]
        self._add_idle_limits(comparisons)
        if shared := sorted({name for one in comparisons for name in one.shared}):
            self.notices.append(
                f"both sides ran the work tree's {listed(shared)}, so a change in that code was not compared"
            )
        if few := [one.watched_calls for one in comparisons if 0 < (one.watched_calls or 0) < WATCHED_CALLS]:
            self.notices.append(
                f"{len(few)} of {len(comparisons)} items made under {WATCHED_CALLS} calls, so a stall that comes less"
                f" than once in {min(filter(None, few))} calls may be unseen. A higher max_time looks for longer."
            )
        nodeids = [*(result.nodeid for result in results), *lost]
        for one in self.acceptances:
            if not any(map(one.covers, nodeids)):
                self.notices.append(f"{one.source} matches no item. It is a glob on the whole node id, like *test_x*.")

    def add_advice(self, results: Sequence[Result]) -> None:
        advised = Counter(r.comparison.advice for r in results if r.comparison and r.comparison.advice)
        self.notices += [f"for {count} of {len(results)} items: {advice}" for advice, count in advised.items()]

    def require_comparison(self, results: Sequence[Result], lost: Mapping[str, str], reference: str, fix: str) -> None:
        if any(result.verdict in COMPARED and result.nodeid not in lost for result in results):
            return
        if not results:
            fix = "Select at least one test that uses the alma fixture, or run without the comparison."
        text = f"nothing was compared with {reference}: {_why_none(results, lost)}."
        nodeids = [*(result.nodeid for result in results if result.verdict), *lost]
        if nodeids and all(map(self._excuse, nodeids)):
            self.notices.append(f"{text} That is accepted.")
        else:
            self.failures.append(f"{text} {fix}")

    def _add_idle_limits(self, comparisons: Sequence[Comparison]) -> None:
        gated = [figure for one in comparisons for figure in one.figures if figure.limit is not None]
        applied = {figure.name for figure in gated if figure.outcome in _DECIDED}
        for name, reason in {figure.name: figure.reason for figure in gated if figure.name not in applied}.items():
            text = f"gate_on's limit for {name} was applied to no item: {reason}"
            fails = self.strict and not all(one.accepted for one in comparisons)
            (self.failures if fails else self.notices).append(text)

    def _excuse(self, nodeid: str) -> str:
        source = self.acceptance_of(nodeid)
        return f" (accepted by {source})" if source else ""


def _why_none(results: Sequence[Result], lost: Mapping[str, str]) -> str:
    reasons = Counter(map(_why_not, results))
    parts = [f"{count} {reason}" for reason, count in reasons.most_common(_MOST_REASONS)] or ["no benchmark ran"]
    if lost:
        parts.append(f"{len(lost)} lost")
    return "; ".join(parts)


def _why_not(result: Result) -> str:
    reason = result.comparison.reason if result.comparison else result.reason
    label = result.verdict or {"success": "not timed"}.get(result.status, result.status)
    return f"{label} ({reason.partition(chr(10))[0].rstrip('.')})" if reason else label


def from_flags(patterns: Iterable[str]) -> Iterator[Acceptance]:
    return (Acceptance(pattern, f"--alma-accept={pattern}") for pattern in patterns if pattern)


def from_messages(messages: Mapping[str, str]) -> Iterator[Acceptance]:
    for commit, message in messages.items():
        for pattern in _TRAILER.findall(message):
            yield Acceptance(pattern.strip("'\"`"), f"Alma-Accept: {pattern} in commit {commit}")
