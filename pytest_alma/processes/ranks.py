"""Several workers that run one model together, and that a measurement takes for one side."""

from __future__ import annotations

import os
import re
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import chain
from typing import TYPE_CHECKING, Any, Concatenate, NamedTuple, NoReturn

from ..errors import AlmaError, UsageError
from ..jobs.job import Job
from ..system import clock, source
from ..worker.observations import BuildReport, Check, Loaded, Turn
from ..worker.protocol import Side
from .channel import Request
from .deadline import Deadline
from .workers import Answer, IsolatedWorker, P, Worker

if TYPE_CHECKING:
    from ..worker.side import ModelSide

# These need no other rank.
_FOR_THE_FIRST_RANK = {Side.machine_speed.__name__, Side.run.__name__}
_POLL_SECONDS = 0.1
# A rank's death reaches the others as an error of their own, which may arrive first.
_GRACE_SECONDS = 0.5
_SLOWEST = ("conversion_time", "first_call_time", "conversion_peak_memory", "graph_breaks", "recompiles")
_FRAME = re.compile(r'^  File "(.*)", line (\d+) in (.*)$', re.MULTILINE)
_OURS = os.path.dirname(os.path.dirname(__file__))
# Where a rank blocks until the others come. DDP waits at the end of the backward pass.
_WAITING = re.compile(r"[/\\]torch[/\\](distributed|nn[/\\]parallel|autograd|cuda|_ops\.py)")


class RankGroup(Worker):
    """Each request goes to all ranks. The first failure ends them all, since the others may wait for it forever."""

    def __init__(self, job: Job, ranks: Sequence[IsolatedWorker], deadline: Deadline) -> None:
        super().__init__(job)
        self._ranks = ranks
        self._deadline = deadline
        self._culprit = 0
        self._method, self._asked = "", range(0)

    def run_on_ranks(
        self, function: Callable[Concatenate[ModelSide, P], Answer], *args: P.args, **kwargs: P.kwargs
    ) -> list[Answer]:
        self._send_to(len(self._ranks), Request(Side.run.__name__, (function, *args), kwargs))
        answers = self._answers()
        self.pause()
        return list(answers.values())

    def pause(self) -> None:
        for rank in self._ranks:
            rank.pause()

    def cpu_seconds(self) -> float:
        return sum(rank.cpu_seconds() for rank in self._ranks)

    def log(self) -> str:
        """The rank at fault comes last, since reports show the end."""
        order = sorted(range(len(self._ranks)), key=lambda index: index == self._culprit)
        texts = ((index, self._ranks[index].log().rstrip()) for index in order)
        return "".join(f"[rank {index}]\n{text}\n" for index, text in texts if text)

    def close(self) -> None:
        # Stopped first, so that none logs the loss of another.
        self.pause()
        for rank in self._ranks:
            rank.close()

    def _send(self, request: Request) -> None:
        self._send_to(1 if request.method in _FOR_THE_FIRST_RANK else len(self._ranks), request)

    def _send_to(self, count: int, request: Request) -> None:
        self._method, self._asked = request.method, range(count)
        for index in self._asked:
            self._ranks[index]._send(self._with_own_cores(request, index))

    def _with_own_cores(self, request: Request, index: int) -> Request:
        if request.method != Side.warm_up.__name__:
            return request
        (cores, *others), each = request.args, self.job.threads_per_process
        return request._replace(args=(cores[index * each : (index + 1) * each], *others))

    def _receive(self) -> Any:
        answers = self._answers()
        try:
            return merged(self._method, answers, self.job)
        except AlmaError as error:
            self._end_with(error)

    def _answers(self) -> dict[int, Any]:
        answers: dict[int, Any] = {}
        errors: dict[int, AlmaError] = {}
        give_up = None
        while waiting := [index for index in self._asked if index not in answers and index not in errors]:
            if give_up and clock.now() > give_up:
                break
            if self._deadline.expired and not give_up:
                self._time_out(waiting)
            for index in waiting:
                if self._ranks[index].has_news(_POLL_SECONDS if index == waiting[0] else 0):
                    try:
                        answers[index] = self._ranks[index].news()
                    except AlmaError as error:
                        errors[index] = error
                elif index == waiting[0]:
                    self._deadline.tick()
            # A rank stops calling the model at its first wrong output.
            if errors or any(isinstance(answer, Check) and answer.mismatch for answer in answers.values()):
                give_up = give_up or clock.now() + _GRACE_SECONDS
        if errors:
            self._blame(errors)
        return dict(sorted(answers.items()))

    def _blame(self, errors: dict[int, AlmaError]) -> NoReturn:
        dead = [index for index in errors if self._ranks[index].has_ended]
        self._culprit = (dead or list(errors))[0]
        error = errors[self._culprit]
        is_unanimous = len(errors) == len(self._asked) and len(set(map(str, errors.values()))) == 1
        if not dead and not is_unanimous:
            error.args = (f"on {self._ranks[self._culprit].name}, {error}",)
        self._end_with(error)

    def _time_out(self, waiting: list[int]) -> NoReturn:
        for index in waiting:
            self._ranks[index].log_stacks()
        time.sleep(0.3)
        places = {index: last_place(self._ranks[index].log()) for index in waiting}
        late = [index for index, place in places.items() if not place.is_waiting]
        self._culprit = (late or waiting)[0]
        found = [f"{self._ranks[index].name} was still {places[index].words}" for index in late or waiting]
        text = "; ".join(found) + ("" if late else ", waiting for another rank")
        self._end_with(self._deadline.error(f": {text}"))

    def _end_with(self, error: AlmaError) -> NoReturn:
        self.close()
        self.fail(error)


def merged(method: str, by_rank: Mapping[int, Any], job: Job) -> Any:
    """One answer from those of all ranks. Where no rule is given, the ranks agree, or the first speaks for all."""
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


class Place(NamedTuple):
    words: str
    is_waiting: bool


def last_place(log: str) -> Place:
    """Where the main thread was, whose stack is logged last. A process that is stopped logs nothing."""
    _, found, stack = log.rpartition("(most recent call first):\n")
    frames = _FRAME.findall(stack) if found else []
    if not frames:
        return Place("silent", is_waiting=False)
    others = (_OURS, *source.library_folders())
    file, line, function = next((frame for frame in frames if not frame[0].startswith(others)), frames[0])
    return Place(f"in {function} at {os.path.basename(file)}:{line}", bool(_WAITING.search(frames[0][0])))
