"""Start worker processes: by a fork server's fork on Linux, and as fresh interpreters elsewhere."""

from __future__ import annotations

import os
import subprocess
import sys
from collections.abc import Callable, Mapping
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Concatenate, ParamSpec, TypeVar

from ..errors import ConversionError
from .channel import Channel, Request
from .deadline import Deadline
from .fork_server import ForkServer, kill_tree

# macOS cannot fork safely once system frameworks are loaded, and Windows cannot fork.
CAN_FORK = sys.platform == "linux"
_PATIENCE = 600

P = ParamSpec("P")
Answer = TypeVar("Answer")
# Loading by location keeps the packages beside ours, torch above all, off the other interpreter's path.
_SCRIPT = """\
import sys
sys.path[:] = [entry for entry in sys.path if entry]
from importlib import import_module, util
spec = util.spec_from_file_location("pytest_alma", sys.argv[1])
sys.modules["pytest_alma"] = util.module_from_spec(spec)
spec.loader.exec_module(sys.modules["pytest_alma"])
sys.exit(import_module(sys.argv[2]).main(*sys.argv[3:]))
"""


@dataclass(frozen=True)
class Process:
    """`reap` kills it with all that it started, and returns its exit code, negative for a signal."""

    pid: int
    channel: Channel
    reap: Callable[[], int | None]


class ForkServerHandle:
    """The parent's end of a fork server, which removes `scratch` and every worker when the parent goes."""

    def __init__(self, python: str, environment: Mapping[str, str], scratch: Path, log: Path) -> None:
        self._python = python
        self._log = log
        self._unanswered = 0
        arguments = ("pytest_alma.processes.fork_server", str(os.getpid()), str(scratch))
        temporary = {**environment, "TMPDIR": str(scratch)}
        self._process, self._channel = _spawn(bootstrap(python, *arguments), temporary, log)
        if CAN_FORK:
            self._preload(())

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def start_worker(
        self, folder: Path, environment: Mapping[str, str], preload: tuple[str, ...], deadline: Deadline
    ) -> Process:
        if not CAN_FORK:
            command = bootstrap(self._python, "pytest_alma.processes.serving")
            child, channel = _spawn(command, environment, folder / "log")
            self.adopt(child.pid)
            return Process(_interpreter_of(child, channel, deadline), channel, lambda: _kill_and_wait(child))
        # All items share these imports, so they do not count against the timeout of the first.
        with nullcontext() if deadline.counts_start_up else deadline.excused("starting a worker"):
            patience = deadline.beside(_PATIENCE)
            self._await_answers(patience)
            self._preload(preload)
            self._await_answers(patience)
        requests, replies = folder / "requests", folder / "replies"
        os.mkfifo(requests)
        os.mkfifo(replies)
        # Opened in these modes, neither pipe waits for its other end.
        channel = Channel(
            os.fdopen(os.open(replies, os.O_RDONLY | os.O_NONBLOCK), "rb"),
            os.fdopen(os.open(requests, os.O_RDWR), "wb"),
        )
        try:
            pid = self._ask(ForkServer.fork, str(requests), str(replies), str(folder / "log"))
        except BaseException:
            channel.close()
            raise
        os.set_blocking(channel.fileno(), True)
        return Process(pid, channel, lambda: self._reap(pid))

    def adopt(self, pid: int) -> None:
        """Have the fork server kill this process and its descendants when the parent ends."""
        self._ask(ForkServer.adopt, pid)

    def close(self, *, keep_scratch: bool = False) -> None:
        if keep_scratch:
            with suppress(ConversionError):
                self._ask(ForkServer.dismiss)
        elif os.name == "posix":
            self._process.terminate()  # interrupts a long import
        self._channel.close()
        try:
            self._process.wait(30)
        except subprocess.TimeoutExpired:
            _kill_and_wait(self._process)

    def _reap(self, pid: int) -> int | None:
        try:
            return self._ask(ForkServer.reap, pid)
        except ConversionError:
            return None  # the fork server died, and took its workers along

    def _send(self, request: Request) -> None:
        # One request at a time: the fork server waits on the pipe, and would miss one that it had buffered.
        self._await_answers()
        self._unanswered += 1
        self._channel.send(request)

    def _ask(self, method: Callable[Concatenate[ForkServer, P], Answer], *args: P.args, **kwargs: P.kwargs) -> Answer:
        self._send(Request(method.__name__, args, kwargs))
        answer: Answer = self._await_answers()
        return answer

    def _preload(self, modules: tuple[str, ...]) -> None:
        self._send(Request(ForkServer.preload.__name__, (modules,), {}))

    def _await_answers(self, patience: Deadline | None = None) -> Any:
        answer = None
        while self._unanswered:
            try:
                answer = self._channel.wait(patience or Deadline(_PATIENCE))
            except TimeoutError:
                self._process.kill()
                raise ConversionError(f"{self._python} did not start a worker within {_PATIENCE} s") from None
            except EOFError:
                log = self._log.read_text(errors="replace").strip()
                error = ConversionError(f"{self._python} could not start a worker: {log.rpartition(chr(10))[2]}")
                error.log = log
                raise error from None
            self._unanswered -= 1
        return answer


def _spawn(command: list[str], environment: Mapping[str, str], log: Path) -> tuple[subprocess.Popen[bytes], Channel]:
    with log.open("ab") as errors:
        # In a session of its own it survives a signal to pytest's process group, and can clean up.
        process = subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=errors,
            env=environment,
            start_new_session=True,
            creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
        )
    assert process.stdin is not None
    assert process.stdout is not None
    return process, Channel(process.stdout, process.stdin)


def _interpreter_of(child: subprocess.Popen[bytes], channel: Channel, deadline: Deadline) -> int:
    """In a Windows venv, python.exe only launches the interpreter, so the worker says which process it is."""
    try:
        pid: int = channel.wait(deadline)
    except (EOFError, TimeoutError):
        return child.pid  # the first request meets the same end, and reports it with the log
    return pid


def _kill_and_wait(process: subprocess.Popen[bytes]) -> int:
    kill_tree(process.pid)
    return process.wait()


def bootstrap(python: str, module: str, *arguments: str) -> list[str]:
    """The command line that calls `module.main(*arguments)` in this copy of the package, whichever is installed."""
    return [python, "-u", "-c", _SCRIPT, str(Path(__file__).parents[1] / "__init__.py"), module, *arguments]
