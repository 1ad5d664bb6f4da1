"""A plugin for the ref's pytest, which stops a test that writes to the work tree by a path that no redirect reaches."""

from __future__ import annotations

import errno
import os
import sys
from functools import wraps
from pathlib import Path
from typing import Any

import pytest

from ...gate.ref import advice, places
from ...gate.ref.redirect import Redirect
from ...gate.ref.untracked import Record

_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
# Python's audit events, with the number of leading arguments that are paths.
_ON_ENTRIES = {"os.remove": 1, "os.rmdir": 1, "os.mkdir": 1, "shutil.rmtree": 1, "os.rename": 2, "os.link": 2}
_ON_CONTENTS = ("os.truncate", "os.chmod")


class _Guard:
    def __init__(self, redirect: Redirect) -> None:
        self._redirect = redirect
        shared = (redirect.live / name for name in Record.of(redirect).shared)
        self._open = [redirect.checkout.parents[2], *shared, *places.common_folders(redirect.live)]

    def __call__(self, event: str, arguments: tuple[Any, ...]) -> None:
        if (event == "open" and arguments[2] & _WRITING) or event in _ON_CONTENTS:
            self.check(arguments[0])
        elif event in _ON_ENTRIES:
            for path in arguments[: _ON_ENTRIES[event]]:
                self.check(path, follow=False)

    def pytest_collection_finish(self) -> None:
        """torch.save opens its file from C++, which raises no audit event."""
        import torch

        save = torch.save

        @wraps(save)
        def checked(obj: Any, f: Any, *args: Any, **kwargs: Any) -> None:
            self.check(f)
            save(obj, f, *args, **kwargs)

        torch.save = torch.serialization.save = checked

    def check(self, given: Any, *, follow: bool = True) -> None:
        if not isinstance(given, str | bytes | os.PathLike):
            return
        path = Path(os.fsdecode(given))
        real = Path(os.path.realpath(path)) if follow else Path(os.path.realpath(path.parent), path.name)
        if self._redirect.is_live(real) and not any(map(real.is_relative_to, self._open)):
            raise PermissionError(errno.EACCES, advice.NO_WRITING, str(path))


def pytest_addoption(pluginmanager: pytest.PytestPluginManager) -> None:
    """The earliest hook, so that conftest files are covered too."""
    guard = _Guard(next(finder for finder in sys.meta_path if isinstance(finder, Redirect)))
    sys.addaudithook(guard)
    pluginmanager.register(guard)
