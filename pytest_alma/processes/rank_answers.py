"""One answer from those of all the ranks."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any

from ..errors import UsageError
from ..jobs.job import Job
from ..worker.observations import BuildReport, Check, Loaded, Turn
from ..worker.protocol import Side

_SLOWEST = ("conversion_time", "first_call_time", "conversion_peak_memory", "graph_breaks", "recompiles")


def merged(method: str, by_rank: Mapping[int, Any], job: Job) -> Any:
    """Where no rule is given, the ranks agree, or the first speaks for all."""
    answers = list(by_rank.values())
    if method in (Side.check.__name__, Side.check_alone.__name__):
        return _check(by_rank, job.settings.processes)
    if method == Side.turn.__name__:
        return _turn(answers, has_own_batches=job.spread == "data")
    return _RULES[method](answers) if method in _RULES else answers[0]


def _loaded(answers: Sequence[Loaded]) -> Loaded:
    if len({loaded.weights for loaded in answers}) > 1:
        raise UsageError(
            "lazyload's factory builds other weights on each rank. Seed its random generator, or load stored weights."
        )
    return answers[0]


def _facts(answers: Sequence[BuildReport]) -> BuildReport:
    worst: dict[str, Any] = {name: _largest(getattr(facts, name) for facts in answers) for name in _SLOWEST}
    return replace(
        answers[0],
        **worst,
        fell_back=any(facts.fell_back for facts in answers),
        evidence=_evidence([facts.evidence for facts in answers]),
        notes=list(dict.fromkeys(text for facts in answers for text in facts.notes)),
        cautions=list(dict.fromkeys(caution for facts in answers for caution in facts.cautions)),
    )


def _evidence(by_rank: Sequence[list[str]]) -> list[str]:
    shared = [text for text in by_rank[0] if all(text in own for own in by_rank)]
    return shared + [f"rank {rank}: {text}" for rank, own in enumerate(by_rank) for text in own if text not in shared]


def _check(by_rank: Mapping[int, Check], count: int) -> Check:
    rank, worst = max(by_rank.items(), key=lambda entry: (bool(entry[1].mismatch), entry[1].error or 0))
    if worst.mismatch and sum(bool(check.mismatch) for check in by_rank.values()) < count:
        return replace(worst, mismatch=f"on rank {rank} of {count}, {worst.mismatch}")
    return worst


def _turn(answers: Sequence[Turn], *, has_own_batches: bool) -> Turn:
    """The ranks start together and make the same number of calls, so the slowest one's times are the group's."""
    slowest = max(answers, key=lambda turn: turn.seconds)
    samples = sum(turn.samples for turn in answers) if has_own_batches else slowest.samples
    cpu_usage = replace(slowest.cpu_usage, waited=max(turn.cpu_usage.waited for turn in answers))
    # Training ranks wait for each other in the backward pass, where a slow phase of another would show.
    phases = min(answers, key=lambda turn: (sum(turn.phases.get("backward", ())), turn is not slowest)).phases
    return replace(
        slowest, samples=samples, waited=max(turn.waited for turn in answers), cpu_usage=cpu_usage, phases=phases
    )


def _largest(values: Iterable[Any]) -> Any:
    return max((value for value in values if value is not None), default=None)


_RULES: dict[str, Callable[[Sequence[Any]], Any]] = {
    Side.load.__name__: _loaded,
    Side.convert.__name__: _facts,
    Side.slow_calls.__name__: max,
    Side.throttle_reasons.__name__: lambda answers: list(dict.fromkeys(chain.from_iterable(answers))),
}
