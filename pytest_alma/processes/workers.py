"""The parent's end of one side of a measurement."""

from __future__ import annotations

import os
import signal
import time
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Concatenate, NoReturn, ParamSpec, TypeVar

import psutil

from ..errors import AlmaError, ConversionError, one_line
from ..jobs.job import Job
from ..worker.protocol import Side
from .channel import Request
from .deadline import Deadline
from .environment import NO_TELEMETRY
from .launching import Process
from .log import Log

if TYPE_CHECKING:
    from ..worker.side import ModelSide

P = ParamSpec("P")
Answer = TypeVar("Answer")


class Worker(ABC):
    """Takes requests for the methods of a `Side`. `failure` is the error that one of them ended in."""

    def __init__(self, job: Job) -> None:
        self.job = job
        self.failure: AlmaError | None = None

    def start(
        self, method: Callable[Concatenate[Side, P], Answer], *args: P.args, **kwargs: P.kwargs
    ) -> Callable[[], Answer]:
        """Make a request, and return the function that waits for its answer. Meanwhile another worker can start."""
        self._send(Request(method.__name__, args, kwargs))
        return self._receive

    def ask(self, method: Callable[Concatenate[Side, P], Answer], *args: P.args, **kwargs: P.kwargs) -> Answer:
        """Make a request, wait for the answer, and pause."""
        answer = self.start(method, *args, **kwargs)()
        self.pause()
        return answer

    def run(self, function: Callable[Concatenate[ModelSide, P], Answer], *args: P.args, **kwargs: P.kwargs) -> Answer:
        """Have a function of a module called with the worker's side, and pause. Of several ranks, the first calls it.

        Arguments and answers are plain data, since the worker may be another Python.
        """
        answer: Answer = self.ask(Side.run, function, *args, **kwargs)
        return answer

    def run_on_ranks(
        self, function: Callable[Concatenate[ModelSide, P], Answer], *args: P.args, **kwargs: P.kwargs
    ) -> list[Answer]:
        """As `run`, with the answer of each rank. All must join in where the function calls the converted model."""
        return [self.run(function, *args, **kwargs)]

    def fail(self, error: AlmaError) -> NoReturn:
        """Raise the error as this worker's, with what it printed."""
        error.log = self.log()
        self.failure = error
        raise error from error.__cause__

    @abstractmethod
    def close(self) -> None: ...

    def pause(self) -> None:  # noqa: B027
        """Stop until the next request, so that spinning threads take no time from the other side."""

    def cpu_seconds(self) -> float:
        return 0.0

    def log(self) -> str:
        return ""

    @abstractmethod
    def _send(self, request: Request) -> None: ...

    @abstractmethod
    def _receive(self) -> Any: ...


class IsolatedWorker(Worker):
    def __init__(
        self, job: Job, process: Process, folder: Path, environment: dict[str, str], deadline: Deadline
    ) -> None:
        super().__init__(job)
        self.name = f"rank {job.rank.number} of {job.settings.processes}" if job.rank else "the worker"
        self.has_ended = False
        self._process = process
        self._log = Log(folder / "log")
        self._deadline = deadline
        self._paused = False
        process.channel.send((job, environment))

    def _send(self, request: Request) -> None:
        self._log.trim()
        if self._paused:
            self._paused = False
            self._signal("SIGCONT", psutil.Process.resume)
        self._process.channel.send(request)

    def _receive(self) -> Any:
        return self._answer(partial(self._process.channel.wait, self._deadline, self._alive))

    def has_news(self, seconds: float) -> bool:
        """Whether it answers or dies within this time. If so, `news` returns that answer or raises."""
        return self._process.channel.has_message(seconds) or not self._alive()

    def news(self) -> Any:
        return self._answer(self._process.channel.take)

    def log_stacks(self) -> None:
        """Have it log where each of its threads is, which takes a moment."""
        if hasattr(signal, "SIGUSR1"):
            with suppress(OSError):
                os.kill(self._process.pid, signal.SIGUSR1)

    def _answer(self, receive: Callable[[], Any]) -> Any:
        try:
            answer, error = receive()
        except TimeoutError:
            self._time_out()
        except EOFError:
            self._crash()
        if error:
            self.fail(error)
        return answer

    def pause(self) -> None:
        if self.has_ended:
            return  # its id may be another process's by now
        self._paused = True
        self._signal("SIGSTOP", psutil.Process.suspend)

    def cpu_seconds(self) -> float:
        with suppress(psutil.Error):
            return float(sum(psutil.Process(self._process.pid).cpu_times()[:4]))
        return 0.0

    def log(self) -> str:
        return self._log.text()

    def close(self) -> None:
        self._end()

    def _end(self) -> int | None:
        if self.has_ended:
            return None
        self.has_ended = True
        try:
            return self._process.reap()
        finally:
            self._process.channel.close()
            self._log.close()

    def _signal(self, name: str, portable: Any) -> None:
        with suppress(OSError, psutil.Error):
            if hasattr(os, "killpg"):
                os.killpg(os.getpgid(self._process.pid), getattr(signal, name))
            else:
                portable(psutil.Process(self._process.pid))

    def _alive(self) -> bool:
        with suppress(psutil.Error):
            return psutil.Process(self._process.pid).status() != psutil.STATUS_ZOMBIE
        return False

    def _crash(self) -> NoReturn:
        # The pipe closes a moment before the exit status is settled, and our kill must not replace it.
        for _ in range(100):
            if self._alive():
                time.sleep(0.01)
        code = self._end()
        if code is None:
            cause = "died"
        elif code >= 0:
            cause = f"exited with code {code}"
        else:
            name = next((known.name for known in signal.Signals if known == -code), f"signal {-code}")
            cause = "was killed by SIGKILL (often for lack of memory)" if name == "SIGKILL" else f"was killed by {name}"
        self.fail(ConversionError(f"{self.name} {cause} while {self._deadline.phase}"))

    def _time_out(self) -> NoReturn:
        self.log_stacks()
        time.sleep(0.2)
        self._end()
        self.fail(self._deadline.error())


class LocalWorker(Worker):
    """Runs in this process, where a debugger can reach it. It cannot be paused, pinned or timed out."""

    def __init__(self, job: Job) -> None:
        from ..worker.side import ModelSide

        super().__init__(job)
        self._resources = ExitStack()
        self._side = cache(partial(ModelSide, job, self._resources))
        os.environ.update(NO_TELEMETRY)
        self._added = {name: value for name, value in job.environment.items() if name not in os.environ}
        os.environ.update(self._added)

    def _send(self, request: Request) -> None:
        self._request = request

    def _receive(self) -> Any:
        try:
            # The backends' deprecation warnings are not the user's to fix.
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                return self._request.on(self._side())
        except AlmaError as error:
            self.fail(error)
        except Exception as error:
            failure = ConversionError(one_line(error))
            failure.__cause__ = error
            self.fail(failure)

    def close(self) -> None:
        self._resources.close()
        for name in self._added:
            os.environ.pop(name, None)
