"""Keep a process of the ref, and the Python processes that it starts, from importing or changing the work tree."""

from __future__ import annotations

import errno
import os
import sys
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from functools import wraps
from pathlib import Path
from typing import Any

from ..ref import advice
from .redirect import Redirect

_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
# Python's audit events, with the number of leading arguments that are paths.
_ON_ENTRIES = {"os.remove": 1, "os.rmdir": 1, "os.mkdir": 1, "shutil.rmtree": 1, "os.rename": 2, "os.link": 2}
_ON_CONTENTS = ("os.truncate", "os.chmod")

# Any Python may run this, and may have a sitecustomize of its own.
_START_UP = """\
import sys
sys.path[:] = [entry for entry in sys.path if entry != {folder!r}]
if sys.prefix == {prefix!r}:
    from importlib import util
    spec = util.spec_from_file_location("pytest_alma", {package!r})
    sys.modules["pytest_alma"] = util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules["pytest_alma"])
    from pytest_alma.gate.checkout.confinement import Confinement, Path, Redirect
    Confinement(Redirect(Path({live!r}), Path({checkout!r}), {roots!r}), {writable!r}).install()
this = sys.modules.pop("sitecustomize")
try:
    import sitecustomize
finally:
    sys.modules.setdefault("sitecustomize", this)
"""


@dataclass(frozen=True)
class Confinement:
    """`writable` has the places in the work tree that both sides use. Calling it prepares a worker."""

    redirect: Redirect
    writable: tuple[str, ...] = ()

    def __call__(self) -> None:
        self.install()
        self.pass_on(Path(tempfile.mkdtemp()))

    def idle(self) -> Confinement:
        """One that changes nothing and costs as much, for the side that is timed against this one."""
        return Confinement(Redirect(self.redirect.live, self.redirect.live))

    def install(self) -> None:
        self.redirect.install()
        guard = _Guard(self)
        guard.cover_torch()
        sys.addaudithook(guard)

    def pass_on(self, folder: Path) -> None:
        """Put the folder on PYTHONPATH, with a module that Python runs as it starts."""
        redirect = self.redirect
        text = _START_UP.format(
            folder=str(folder),
            prefix=sys.prefix,
            package=str(Path(__file__).parents[2] / "__init__.py"),
            live=str(redirect.live),
            checkout=str(redirect.checkout),
            roots=redirect.roots,
            writable=self.writable,
        )
        folder.mkdir(exist_ok=True)
        (folder / "sitecustomize.py").write_text(text, encoding="utf-8")
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))


def without(folder: Path, environment: Mapping[str, str]) -> dict[str, str]:
    """The variables as they would be, had that folder not been passed on."""
    variables = dict(environment)
    entries = variables.pop("PYTHONPATH", str(folder)).split(os.pathsep)
    rest = [entry for entry in entries if entry != str(folder)]
    return variables | ({"PYTHONPATH": os.pathsep.join(rest)} if rest else {})


class _Guard:
    """Stops a write to the work tree by a path that no redirect reaches."""

    def __init__(self, confinement: Confinement) -> None:
        self._redirect = confinement.redirect
        self._writable = confinement.writable
        self._covers_torch = False

    def __call__(self, event: str, arguments: tuple[Any, ...]) -> None:
        if (event == "open" and arguments[2] & _WRITING) or event in _ON_CONTENTS:
            self._check(arguments[0])
        elif event in _ON_ENTRIES:
            for path in arguments[: _ON_ENTRIES[event]]:
                self._check(path, follow=False)
        elif event == "import":
            self.cover_torch()

    def cover_torch(self) -> None:
        """torch.save opens its file from C++, which raises no audit event. torch imports more after defining it."""
        torch: Any = sys.modules.get("torch")
        if self._covers_torch or "save" not in getattr(torch, "__dict__", ()):
            return
        save, self._covers_torch = torch.save, True

        @wraps(save)
        def checked(obj: Any, f: Any, *args: Any, **kwargs: Any) -> None:
            self._check(f)
            save(obj, f, *args, **kwargs)

        torch.save = torch.serialization.save = checked

    def _check(self, given: Any, *, follow: bool = True) -> None:
        if not isinstance(given, str | bytes | os.PathLike):
            return
        path = Path(os.fsdecode(given))
        real = Path(os.path.realpath(path)) if follow else Path(os.path.realpath(path.parent), path.name)
        if self._redirect.is_live(real) and not any(map(real.is_relative_to, self._writable)):
            raise PermissionError(errno.EACCES, advice.NO_WRITING, str(path))
