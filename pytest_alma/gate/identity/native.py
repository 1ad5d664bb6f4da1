"""Have Linux report each file of the project that is opened, also by C or Rust code and by other processes."""

from __future__ import annotations

import ctypes
import errno
import os
import struct
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from ..checkout.places import TOOL_FOLDERS, is_environment
from .tracing import Use

_OPENED, _MOVED_HERE, _CREATED, _OVERFLOW, _IS_FOLDER = 0x20, 0x80, 0x100, 0x4000, 0x40000000
_EVENT = struct.Struct("iIII")
_GONE_OR_CLOSED = (errno.ENOENT, errno.ENOTDIR, errno.EACCES)


class Opens:
    """Raises OSError where inotify cannot watch the whole tree. `links` has the symbolic links that it passed."""

    def __init__(self, root: Path) -> None:
        if sys.platform != "linux":
            raise OSError("that needs Linux")
        self.links: set[str] = set()
        self._folders: dict[int, str] = {}
        self._libc = ctypes.CDLL(None, use_errno=True)
        self._descriptor: int = self._libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)
        if self._descriptor < 0:
            raise OSError("fs.inotify.max_user_instances is used up")
        try:
            self._watch(str(root))
            # The walk has opened the folders, which shows whether this file system reports anything.
            if not list(self._events()):
                raise OSError("its file system does not report them")
        except OSError:
            self.close()
            raise

    def taken(self) -> set[Use]:
        """Since the last call. Python files are left to the tracer, which also knows who imported them."""
        uses = set()
        for mask, path in list(self._events()):
            if mask & _OVERFLOW:
                uses.add(Use("doubt", "more files were opened than can be traced"))
            elif mask & _IS_FOLDER and not mask & _OPENED:
                try:
                    self._watch(path)
                except OSError as error:
                    uses.add(Use("doubt", f"a new folder cannot be traced: {error}"))
            elif mask == _OPENED and not path.endswith(".py"):
                uses.add(Use("read", path))
        return uses

    def close(self) -> None:
        os.close(self._descriptor)

    def _watch(self, folder: str) -> None:
        if os.path.basename(folder) in TOOL_FOLDERS or (self._folders and is_environment(Path(folder))):
            return
        number = self._libc.inotify_add_watch(self._descriptor, os.fsencode(folder), _OPENED | _MOVED_HERE | _CREATED)
        if number < 0 and ctypes.get_errno() not in _GONE_OR_CLOSED:
            raise OSError("it has more folders than fs.inotify.max_user_watches allows")
        self._folders[number] = folder
        inner = []
        with suppress(OSError), os.scandir(folder) as entries:
            for entry in entries:
                if entry.is_symlink():
                    self.links.add(entry.path)
                elif entry.is_dir():
                    inner.append(entry.path)
        for path in inner:
            self._watch(path)

    def _events(self) -> Iterator[tuple[int, str]]:
        with suppress(BlockingIOError):
            while block := os.read(self._descriptor, 2**16):
                start = 0
                while start < len(block):
                    number, mask, _, length = _EVENT.unpack_from(block, start)
                    start += _EVENT.size + length
                    name = os.fsdecode(block[start - length : start].rstrip(b"\0"))
                    yield mask, os.path.join(self._folders.get(number, ""), name)
