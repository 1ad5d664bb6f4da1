"""What a worker prints, in a file of bounded size.

A pipe would make the model wait for its reader. The worker appends to a plain file, which the parent empties.
"""

from __future__ import annotations

import os
import re
import threading
from contextlib import suppress
from pathlib import Path

KEPT_BYTES = 64 * 1024
# Emptying the file holds up a writer, so it is done between requests, and within one only as a last resort.
MOST_BETWEEN_REQUESTS = 2**20
MOST_WITHIN_A_REQUEST = 64 * 2**20
_POLL_SECONDS = 0.2
_SHOWN_LINES = 40
# The lines of TorchScript's graphs and of torch.fx's, which exporters print when they fail.
_OF_A_GRAPH = re.compile(
    r"""\s*(%\S+ [:=]|return \(%|-> \(|block\d+\(|# File: .* code:|# No stacktrace found|\w+: "\S+[\[(].*" = |$)"""
    r"""|.*(\bgraph\((%|\):)|= torch\.ops\.\w+\..*; +\w+ = |def forward\(self, \w+: ")"""
)


def abridged(log: str) -> tuple[list[str], int]:
    """Its last lines without any graph, and how many lines that leaves out."""
    lines = log.rstrip().splitlines()
    shown = [line for line in lines if not _OF_A_GRAPH.match(line)][-_SHOWN_LINES:]
    return shown, sum(bool(line.strip()) for line in lines) - len(shown)


class Log:
    def __init__(self, file: Path) -> None:
        self._file = file
        self._kept = b""
        self._emptied = 0
        self._lock = threading.Lock()
        self._closed = threading.Event()
        # The parent may be waiting for another worker while this one prints.
        threading.Thread(target=self._watch, daemon=True).start()

    def text(self) -> str:
        """The end of what was printed."""
        with self._lock:
            end, size = self._end()
            left_out = self._emptied + size - len(end)
        text = end.decode(errors="replace")
        return f"[{left_out} earlier bytes left out]\n{text}" if left_out else text

    def trim(self, most: int = MOST_BETWEEN_REQUESTS) -> None:
        with self._lock, suppress(OSError):
            if self._file.stat().st_size > most:
                self._kept, size = self._end()
                os.truncate(self._file, 0)
                self._emptied += size

    def close(self) -> None:
        self._closed.set()

    def _end(self) -> tuple[bytes, int]:
        """The last bytes printed, and the size of the file."""
        with suppress(OSError), self._file.open("rb") as file:
            file.seek(max(0, self._file.stat().st_size - KEPT_BYTES))
            return (self._kept + file.read(KEPT_BYTES))[-KEPT_BYTES:], file.tell()
        return self._kept, 0

    def _watch(self) -> None:
        while not self._closed.wait(_POLL_SECONDS):
            self.trim(MOST_WITHIN_A_REQUEST)
