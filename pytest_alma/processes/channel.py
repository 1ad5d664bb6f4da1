"""Pickled messages between our own processes, over a pair of pipes."""

from __future__ import annotations

import io
import os
import pickle
import queue
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import IO, Any, NamedTuple

from .deadline import Deadline

_POLL_SECONDS = 0.2


class Request(NamedTuple):
    """A call of a method at the other end. Senders name it by the method itself, so that mypy checks the call."""

    method: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def on(self, server: object) -> Any:
        return getattr(server, self.method)(*self.args, **self.kwargs)


class _Pickler(pickle.Pickler):
    def reducer_override(self, item: Any) -> Any:
        # The two ends can be different Pythons, and 3.13 keeps Path in a module that the others lack.
        return (_path, (str(item),)) if isinstance(item, Path) else NotImplemented


def _path(text: str) -> Path:
    return Path(text)


class Channel:
    def __init__(self, incoming: IO[bytes], outgoing: IO[bytes]) -> None:
        self._incoming = incoming
        self._outgoing = outgoing
        self._inbox: queue.SimpleQueue[Any] | None = None
        self._held: list[Any] = []

    @classmethod
    def from_standard_streams(cls) -> Channel:
        """Take over stdin and stdout, so that what the process prints or reads stays off the protocol."""
        channel = cls(os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb"))
        with open(os.devnull, "rb") as nothing:
            os.dup2(nothing.fileno(), 0)
        os.dup2(2, 1)
        return channel

    def fileno(self) -> int:
        return self._incoming.fileno()

    def send(self, message: Any) -> None:
        _Pickler(data := io.BytesIO(), protocol=5).dump(message)
        # A reader that has gone shows as the end of its replies.
        with suppress(OSError):
            self._outgoing.write(data.getbuffer())
            self._outgoing.flush()

    def receive(self) -> Any:
        """The next message, or EOFError."""
        try:
            return pickle.load(self._incoming)
        except (OSError, pickle.UnpicklingError) as error:
            raise EOFError from error

    def wait(self, deadline: Deadline, alive: Callable[[], bool] = lambda: True) -> Any:
        """The next message, EOFError or TimeoutError. Do not mix with `receive`."""
        ended = False
        while not deadline.expired:
            if not self.has_message(_POLL_SECONDS):
                # A child of the other process can hold the pipe open after that has died.
                if ended:
                    raise EOFError from None
                ended = not alive()
                deadline.tick()
                continue
            return self.take()
        raise TimeoutError

    def has_message(self, seconds: float) -> bool:
        """Whether there is one to `take`, or the end of them, within this time."""
        if self._inbox is None:
            # Windows cannot wait on a pipe with a time limit, so a thread reads.
            self._inbox = queue.SimpleQueue()
            threading.Thread(target=self._forward, args=(self._inbox,), daemon=True).start()
        if not self._held:
            with suppress(queue.Empty):
                self._held.append(self._inbox.get(timeout=seconds))
        return bool(self._held)

    def take(self) -> Any:
        """The message that `has_message` found, or else EOFError."""
        if not self._held or self._held[0] is EOFError:
            raise EOFError
        return self._held.pop()

    def close(self) -> None:
        with suppress(OSError):
            self._outgoing.close()
        if self._inbox is None:
            self._incoming.close()

    def _forward(self, inbox: queue.SimpleQueue[Any]) -> None:
        with self._incoming, suppress(Exception):
            while True:
                inbox.put(self.receive())
        inbox.put(EOFError)
