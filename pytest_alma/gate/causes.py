"""Why a model got slower: the operators that grew, and what the conversion does differently."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from ..results import OperatorChange, Result, units
from ..worker.observations import BuildReport, OperatorCost

Profile = Mapping[str, OperatorCost]
Explanation = tuple[tuple[OperatorChange, ...], list[str]]

MOST_OPERATORS = 6
_ABSENT = OperatorCost(0.0, 0.0)
_FACTS = {
    "layers_unconverted": "layers left unconverted",
    "layers_converted": "layers converted",
    "fell_back": "fell back to eager",
    "precision": "precision",
}


def shows_operators(profile: Profile, call_seconds: float) -> bool:
    """Whether torch's own operators account for a call, which they do not inside a runtime or fused kernels."""
    compiled = any(name.startswith(("Torch-Compiled Region", "CompiledFunction")) for name in profile)
    visible = sum(cost.seconds for name, cost in profile.items() if name.startswith(("aten::", "quantized::")))
    return not compiled and visible > call_seconds / 2


def grown(before: Profile, after: Profile) -> tuple[OperatorChange, ...]:
    """The operators that are called more often or take clearly longer, by the time that they added."""
    changes = []
    for name, new in after.items():
        old = before.get(name, _ABSENT)
        changes.append(OperatorChange(name, old.seconds, new.seconds, old.calls, new.calls))
    noise = 0.02 * sum(cost.seconds for cost in before.values())
    suspects = [
        change
        for change in changes
        if change.calls_after > change.calls_before or _added(change) > max(noise, 0.1 * change.seconds_before)
    ]
    suspects.sort(key=lambda change: (-_added(change), change.name))
    # Each real operator brings a train of views and dispatch wrappers, which cost next to nothing.
    weighty = [change for change in suspects if _added(change) >= 0.03 * _added(suspects[0])]
    return tuple((weighty or suspects)[:MOST_OPERATORS])


def explain(before: Profile, after: Profile, then: float, now: float, *, rare: bool = False) -> Explanation:
    """`then` and `now` are the seconds of a call. If the slow calls are `rare`, a profile may hold none of them."""
    operators = grown(before, after)
    (calls_before, seconds_before), (calls_after, seconds_after) = map(_totals, (before, after))
    # Each operator also takes time in Python and in dispatch, which its own time does not show.
    by_count = then * (calls_after / calls_before - 1) if calls_before else calls_after and now
    if (
        rare
        or now <= then
        or max(seconds_after - seconds_before, sum(map(_added, operators)), by_count) >= (now - then) / 3
    ):
        return operators, []
    # What little the others grew may be the profiler's noise.
    return tuple(one for one in operators if one.calls_after > one.calls_before), [
        f"a call went from {units.duration(then)} to {units.duration(now)}, mostly outside torch's operators:"
        " look for Python code, garbage collection, I/O or waiting"
    ]


def explain_by_eager(before: Profile, after: Profile, conversion: str) -> Explanation:
    if operators := grown(before, after):
        return operators, [f"the operators are those of the eager models, since {conversion} hides its own"]
    return (), [f"no operator grew in the eager models, so look at {conversion} itself: its settings and versions"]


def differences(before: BuildReport, after: Result) -> list[str]:
    old, new = ({label: getattr(side, name) for name, label in _FACTS.items()} for side in (before, after))
    return _changed_parts(before, after) + changed_values(old, new)


def _changed_parts(before: BuildReport, after: Result) -> list[str]:
    """A line for the parts that only the ref converted, and one for those that only this commit does."""
    old, new = (
        [f"{part.name} ({part.conversion})" for part in side.parts if part.conversion != "EAGER"] or ["the whole model"]
        for side in (before, after)
    )
    gone, added = [part for part in old if part not in new], [part for part in new if part not in old]
    changes = {"no longer converted in one piece": gone, "newly converted in one piece": added}
    return [f"{label}: {units.listed(parts)}" for label, parts in changes.items() if parts]


def by_phase(seconds: Mapping[str, tuple[float, float]], limit: float) -> list[str]:
    """`seconds` holds each part of a call, before and after. Those within the limit are named as not to blame."""
    slower = [name for name, (before, after) in seconds.items() if after > before * (1 + limit)]
    if not slower:
        return []
    grown = [
        f"{name} went from {units.duration(before)} to {units.duration(after)} ({after / before - 1:+.0%})"
        for name, (before, after) in seconds.items()
        if name in slower
    ]
    others = [f"{name} {after / before - 1:+.0%}" for name, (before, after) in seconds.items() if name not in slower]
    return [f"by phase, {' and '.join(grown)}" + (f", against {' and '.join(others)}" if others else "")]


def changed_arguments(before: Sequence[str] | None, after: Sequence[str] | None) -> str | None:
    """None stands for a stored result that does not have its arguments."""
    if before is None or after is None or set(before) == set(after):
        return None
    gone, added = (", ".join(sorted(set(one) - set(other))[:3]) for one, other in [(before, after), (after, before)])
    return f"the arguments changed from {gone or 'the defaults'} to {added or 'the defaults'}"


def changed_values(before: Mapping[str, object], after: Mapping[str, object]) -> list[str]:
    """A line for each value that both sides have, and that differs."""
    return [
        f"{name}: {before[name]} -> {value}"
        for name, value in after.items()
        if value is not None and before.get(name) not in (None, value)
    ]


def _totals(profile: Profile) -> tuple[float, float]:
    return sum(cost.calls for cost in profile.values()), sum(cost.seconds for cost in profile.values())


def _added(change: OperatorChange) -> float:
    return change.seconds_after - change.seconds_before
