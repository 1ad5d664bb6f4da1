"""This end of the pytest processes that run a commit's tests."""

from __future__ import annotations

import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cached_property
from typing import Any

import pytest

from ...jobs.job import Job
from ...processes import launching
from ...processes.channel import Channel
from ...processes.deadline import Deadline
from ...processes.fork_server import kill_tree
from ...processes.pool import Pool
from .protocol import Inventory, Offer, Plan, Request, function_of

_TEARDOWN_SECONDS = 60


class _Gone(Exception):
    """The process died or hung."""


class RefProcess:
    """It is started once, and again only if it dies."""

    _process: subprocess.Popen[bytes]
    _channel: Channel
    _killed: bool

    def __init__(self, pool: Pool, python: str, plan: Plan, environment: Mapping[str, str], patience: Deadline) -> None:
        self._pool = pool
        self._python = python
        self._plan = plan
        self._environment = {name: value for name, value in environment.items() if name != "PYTEST_ADDOPTS"}
        self._patience = patience
        self._start()

    @cached_property
    def inventory(self) -> Inventory:
        try:
            found: Inventory = self._receive(self._patience)
        except _Gone as error:
            return Inventory(broken={"": f"pytest did not start with {self._python}: {error}"})
        return found

    def lacks(self, nodeid: str) -> bool:
        return nodeid not in self.inventory.benchmarks and self._breakage(nodeid) is None

    def mentions(self, file: str, pattern: str) -> bool:
        """Whether the ref has this Python file, and the pattern is in it outside comments."""
        path = self._plan.root / file
        return path.is_file() and bool(re.search(rf"(?m)^[^#\n]*{pattern}", path.read_text(errors="replace")))

    @contextmanager
    def offer(self, request: Request, deadline: Deadline) -> Iterator[Offer | str]:
        """The ref's job, or why there is none. Its test waits inside the `alma` call until the block ends."""
        if request.nodeid not in self.inventory.benchmarks:
            yield self._breakage(request.nodeid) or "there is no such benchmark"
            return
        try:
            yield self._ask(request, deadline)
        except Exception:
            self._release(deadline)
            raise
        except BaseException:
            self.kill()  # it may be in mid-answer, and Ctrl-C should not wait for its teardown
            raise
        self._release(deadline)

    def finish(self) -> None:
        """Let it tear its session's fixtures down."""
        if self._process.poll() is None:
            self._channel.send(None)
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(_TEARDOWN_SECONDS)
        self.kill()

    def kill(self) -> None:
        # Also after it has ended, for what its fixtures started; but only once, since its id is then reused.
        if not self._killed:
            self._killed = True
            kill_tree(self._process.pid)
            self._process.wait()
            self._channel.close()

    def _breakage(self, nodeid: str) -> str | None:
        for name, reason in self.inventory.broken.items():
            if name in ("", ".") or nodeid.startswith((f"{name}::", f"{name}/")):
                return reason
        file = nodeid.partition("::")[0]
        if file not in self.inventory.opened and (self._plan.root / file).is_file():
            return f"{file} exists, but pytest leaves it out (see its conftest files, testpaths and python_files)"
        function = function_of(nodeid)
        if function not in self.inventory.functions and self.mentions(file, rf"def {re.escape(function[1])}\("):
            return f"{file} defines {function[1]}, but pytest does not collect it"
        return None

    def _ask(self, request: Request, deadline: Deadline) -> Offer | str:
        self._holding = False
        # Like the candidate's fixtures, the ref's take nothing from the item's time.
        with deadline.excused("running the ref's test"):
            patience = deadline.beside(deadline.timeout)
            try:
                if self._process.poll() is not None:
                    self.kill()
                    self._start()
                    self._receive(patience)
                self._channel.send(request)
                answer: Offer | str = self._receive(patience)
            except _Gone as error:
                return f"pytest ended in this test: {error}"
        self._holding = isinstance(answer, Offer)
        return answer

    def _release(self, deadline: Deadline) -> None:
        if self._holding:
            self._channel.send(None)
            with suppress(_Gone), deadline.excused("ending the ref's test"):
                self._receive(Deadline(deadline.timeout))

    def _start(self) -> None:
        folder = self._pool.new_folder("ref-pytest")
        self._log = folder / "log"
        self._holding = self._killed = False
        with self._log.open("wb") as log:
            self._process = subprocess.Popen(
                launching.bootstrap(self._python, f"{__package__}.server", str(folder)),
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                cwd=self._plan.folder,
                env={**self._environment, "PWD": str(self._plan.folder)},
                start_new_session=True,
            )
        assert self._process.stdin is not None
        assert self._process.stdout is not None
        self._channel = Channel(self._process.stdout, self._process.stdin)
        self._channel.send(self._plan)
        self._pool.adopt(self._process.pid)

    def _receive(self, deadline: Deadline) -> Any:
        try:
            return self._channel.wait(deadline, lambda: self._process.poll() is None)
        except EOFError:
            raise _Gone(self._last_words()) from None
        except TimeoutError:
            self.kill()
            raise _Gone(f"timed out after {deadline.timeout:g} s. The timeout setting raises that limit") from None

    def _last_words(self) -> str:
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(5)
        self.kill()
        lines = map(str.strip, self._log.read_text(errors="replace").splitlines())
        errors = [line for line in lines if "error" in line.lower()]
        cause = (errors or ["it gave no reason"])[-1].removeprefix("E ").strip()
        hint = ". Install pytest-alma and the tests' packages for it" if "No module named" in cause else ""
        return f"{cause} (exit code {self._process.returncode}){hint}"


class Rerunner:
    """Further pytest processes at one commit, which show what differs between two of its runs."""

    def __init__(self, pool: Pool, python: str, plan: Plan, variables: Mapping[str, str], timeout: float) -> None:
        plan = replace(plan, reseeds=True)
        self._start = lambda: RefProcess(pool, python, plan, variables, Deadline(timeout))
        self._lasting: RefProcess | None = None

    @contextmanager
    def job(self, request: Request, deadline: Deadline, *, fresh: bool) -> Iterator[Job | None]:
        """From a process that lasts, or from a `fresh` one. None means that the test failed."""
        process = self._start() if fresh or self._lasting is None else self._lasting
        if not fresh:
            self._lasting = process
        try:
            with process.offer(request, deadline.beside(deadline.timeout)) as offer:
                yield None if isinstance(offer, str) else offer.job
            if fresh:
                process.finish()
        finally:
            if fresh:
                process.kill()

    def finish(self) -> None:
        if self._lasting:
            self._lasting.finish()

    def kill(self) -> None:
        if self._lasting:
            self._lasting.kill()


def is_this_environment(python: str) -> bool:
    """One environment has several names for its interpreter, and one prefix may hold several Pythons."""
    if python == sys.executable:
        return True
    script = "import os, sys; print(ascii((os.path.realpath(sys.prefix), sys.version)))"
    try:
        done = subprocess.run([python, "-c", script], stdin=subprocess.DEVNULL, capture_output=True, timeout=60)
    except (OSError, subprocess.TimeoutExpired):
        return False
    return ascii((os.path.realpath(sys.prefix), sys.version)).encode() in done.stdout


def interpreter_named(given: str | None) -> str:
    if given is None:
        return sys.executable
    found = shutil.which(os.path.expanduser(given))
    if found is None:
        raise pytest.UsageError(
            f"--alma-against-python: {given!r} is not a program. Name an interpreter, such as .venv-old/bin/python."
        )
    # Not resolved: an environment's interpreter is a link, and its place selects the packages.
    return os.path.abspath(found)
