"""Notice what the Python code of this process does with the project's files."""

from __future__ import annotations

import json
import os
import pathlib
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from importlib import import_module
from pathlib import Path
from types import FrameType
from typing import Any, Literal, NamedTuple

from ...system.source import library_folders

_LOOKUPS = ("stat", "lstat", "access", "readlink")
_LAUNCHES = ("subprocess.Popen", "os.system", "os.exec", "os.spawn", "os.posix_spawn", "os.forkpty")
# These search the whole project for tests, modules and source lines, whichever of them an item needs.
_SEARCHERS = (
    *("_pytest.", "pytest_alma.", "xdist.", "coverage.", "inspect.", "linecache."),
    *("importlib._bootstrap", "_frozen_importlib", "importlib.metadata.", "importlib_metadata."),
)
# These read code, and do not run it. Other modules of the gate call the user's model and tests.
_SOURCE_READERS = ("linecache.", "pytest_alma.gate.ref.renames.", "pytest_alma.gate.identity.ledger.")
# Their processes look at the machine, or compile what they were handed.
_KNOWN_LAUNCHERS = ("_pytest.", "pytest_alma.", "torch._inductor.", "torch._dynamo.")


class Use(NamedTuple):
    """`subject` is a path in the work tree. For a `doubt`, it says what cannot be traced."""

    kind: Literal["read", "written", "listed", "sought", "doubt"]
    subject: str


# Also gets the project's modules that are being imported at that moment.
Report = Callable[[Use, Sequence[str]], object]


class Tracer:
    """Python cannot remove an audit hook, so that of a stopped tracer stays, and does nothing."""

    def __init__(self, root: Path, report: Report) -> None:
        self._root = os.path.join(root, "")
        self._report = report
        self._libraries = library_folders()
        self._thread = threading.local()
        self._handlers: dict[str, Callable[..., None]] = {}
        self._replaced: list[tuple[object, str, object]] = []

    def start(self) -> None:
        handlers = self._handlers
        handlers.update(dict.fromkeys(_LAUNCHES, self._launched))
        handlers.update(dict.fromkeys(("os.listdir", "os.scandir"), self._listed))
        handlers["os.fork"] = self._forked
        handlers.update({"open": self._opened, "exec": self._executed, "socket.connect": self._connected})

        def hear(event: str, arguments: tuple[Any, ...]) -> None:
            if event in handlers:
                self._handle(handlers[event], *arguments)

        sys.addaudithook(hear)
        sys.meta_path.insert(0, self)
        # Looking a file up raises no audit event. Python 3.10's pathlib keeps the functions for itself.
        for owner in (os, getattr(pathlib, "_normal_accessor", None)):
            for name in filter(lambda name: hasattr(owner, name), _LOOKUPS):
                self._replace(owner, name, self._looked_up)
        # Nor does multiprocessing, when it starts an interpreter.
        self._replace(import_module("_posixsubprocess"), "fork_exec", self._launched)

    def stop(self) -> None:
        self._handlers.clear()
        sys.meta_path[:] = [finder for finder in sys.meta_path if finder is not self]
        while self._replaced:
            setattr(*self._replaced.pop())

    def find_spec(self, name: str, path: Sequence[str] | None = None, target: object = None) -> None:
        self._handle(self._imported, name, path)

    def in_project(self, path: Any) -> str | None:
        if not isinstance(path, str | bytes | os.PathLike):
            return None
        given = os.path.abspath(os.fsdecode(path))
        if given.startswith(self._libraries):
            return None
        place = given if given.startswith(self._root) else os.path.realpath(given)
        return place if os.path.join(place, "").startswith(self._root) else None

    def _replace(self, owner: object, name: str, handler: Callable[[Any], None]) -> None:
        self._replaced.append((owner, name, original := getattr(owner, name)))
        setattr(owner, name, _Noticed(original, partial(self._handle, handler)))

    def _handle(self, handler: Callable[..., None], *arguments: Any) -> None:
        if getattr(self._thread, "is_busy", False):
            return
        self._thread.is_busy = True
        try:
            handler(*arguments)
        except Exception as error:  # it must not reach the code that is traced
            self._report(Use("doubt", f"a use of a file could not be traced ({type(error).__name__})"), ())
        finally:
            self._thread.is_busy = False

    def _opened(self, path: Any, mode: object, flags: int) -> None:
        if (file := self.in_project(path)) and not any(_is_in(frame, _SOURCE_READERS) for frame in _nearest()):
            self._note(Use("written", file) if flags & os.O_WRONLY else Use("read", source_of(file)))

    def _executed(self, code: Any) -> None:
        name = getattr(code, "co_filename", "")
        if os.path.isabs(name) and (file := self.in_project(name)):
            self._note(Use("read", file))

    def _listed(self, path: Any) -> None:
        if (folder := self.in_project("." if path is None else path)) and not _is_a_search():
            self._note(Use("listed", folder))

    def _looked_up(self, path: Any) -> None:
        # The answer holds the file's size too.
        if (file := self.in_project(path)) and not _is_a_search():
            self._note(Use("read", file))

    def _imported(self, name: str, path: Sequence[str] | None) -> None:
        """The ref may have a module that is not found here, or that is found further down the path."""
        last = name.rpartition(".")[2]
        for folder in filter(None, map(self.in_project, sys.path if path is None else path)):
            for entry in (f"{last}.py", last, os.path.join(last, "__init__.py")):
                self._note(Use("sought", os.path.join(folder, entry)))

    def _forked(self) -> None:
        """A DataLoader's forks go on being traced."""
        if not any(_is_in(frame, ("torch.utils.data.",)) for frame in _nearest()):
            self._launched()

    def _launched(self, *_: Any) -> None:
        for frame in _callers():
            file = frame.f_code.co_filename
            if _is_in(frame, _KNOWN_LAUNCHERS):
                return
            if not file.startswith((*self._libraries, "<")):
                self._note(Use("doubt", f"{file.removeprefix(self._root)} starts a subprocess"))
                return
            if frame.f_code.co_name == "<module>":
                return  # a library looks at the machine as it is imported
        self._note(Use("doubt", "a thread starts a subprocess"))

    def _connected(self, _: object, address: Any) -> None:
        """A server on this machine may run the project's code."""
        is_local = not isinstance(address, tuple) or str(address[0]).startswith(("localhost", "127.", "::1"))
        if is_local and not any(_is_in(frame, ("torch.", "pytest_rerunfailures.")) for frame in _nearest()):
            self._note(Use("doubt", "it connects to a server on this machine"))

    def _note(self, use: Use) -> None:
        files = (frame.f_code.co_filename for frame in _callers() if frame.f_code.co_name == "<module>")
        self._report(use, [file for file in files if file.startswith(self._root)])


class _Noticed:
    """It equals the function that it stands for, which sets such as `os.supports_fd` hold."""

    def __init__(self, original: Callable[..., Any], notice: Callable[[Any], None]) -> None:
        self.__wrapped__ = original
        self.__name__ = original.__name__
        self._notice = notice

    def __call__(self, path: Any, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        self._notice(path)
        return self.__wrapped__(path, *args, **kwargs)

    def __eq__(self, other: object) -> bool:
        return other is self or other == self.__wrapped__

    def __hash__(self) -> int:
        return hash(self.__wrapped__)

    def __reduce__(self) -> tuple[Any, ...]:
        return next, (iter([self.__wrapped__]),)


def trace_worker(root: Path, log: Path) -> None:
    """From now on, this process and its forks note what they use in the log."""
    descriptor, seen = os.open(log, os.O_WRONLY | os.O_APPEND | os.O_CREAT), set[Use]()

    def report(use: Use, _: Sequence[str]) -> None:
        if use not in seen:
            seen.add(use)
            os.write(descriptor, f"{json.dumps(use)}\n".encode())

    Tracer(root, report).start()


def source_of(file: str) -> str:
    """Python imports a module from its cached bytecode, without opening the source."""
    folder, name = os.path.split(file)
    is_cached = os.path.basename(folder) == "__pycache__" and name.endswith(".pyc")
    return os.path.join(os.path.dirname(folder), f"{name.partition('.')[0]}.py") if is_cached else file


def _callers() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(1)
    while frame:
        if frame.f_globals is not globals():
            yield frame
        frame = frame.f_back


def _nearest() -> Iterator[FrameType]:
    """The frames of the standard library, and that of the code which called it."""
    for frame in _callers():
        yield frame
        if str(frame.f_globals.get("__name__")).partition(".")[0] not in sys.stdlib_module_names:
            return


def _is_a_search() -> bool:
    return any(_is_in(frame, _SEARCHERS) for frame in _nearest())


def _is_in(frame: FrameType, packages: tuple[str, ...]) -> bool:
    return f"{frame.f_globals.get('__name__')}.".startswith(packages)
