"""Several workers that run one model together, and that a measurement takes for one side."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Concatenate, NoReturn

from ..errors import AlmaError, ConversionError
from ..jobs.job import Job
from ..system import clock
from ..worker.observations import Check
from ..worker.protocol import Side
from . import rank_answers, stacks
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
            return rank_answers.merged(self._method, answers, self.job)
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
        places = {index: stacks.last_place(self._ranks[index].log()) for index in waiting}
        late = [index for index, place in places.items() if not place.is_waiting]
        self._culprit = (late or waiting)[0]
        found = [f"{self._ranks[index].name} was still {places[index].words}" for index in late or waiting]
        text = "; ".join(found) + ("" if late else ", waiting for another rank")
        deadline = self._deadline
        self._end_with(
            ConversionError(
                f"timed out after {deadline.timeout:g} s while {deadline.phase}: {text}."
                " The timeout setting raises that limit"
            )
        )

    def _end_with(self, error: AlmaError) -> NoReturn:
        self.close()
        self.fail(error)
