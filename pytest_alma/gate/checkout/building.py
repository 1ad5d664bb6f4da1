"""--alma-against-build: compile a checkout's own code."""

from __future__ import annotations

import re
import subprocess
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from ...errors import UsageError
from ...processes.fork_server import kill_tree
from ...processes.pool import Pool
from .path_translation import PathTranslator
from .redirect import Redirect

_SHOWN_LINES = 20
_INSTALLS = re.compile(
    r"\bpip[\d.]* +install\b(?![^;&|]* (-t|--target|--prefix|--root)\b)[^;&|]* ['\"]?(-\w*e\b|--editable|\.(?![\w.]))"
    r"|setup\.py +(develop|install)\b|maturin +develop\b"
)


class BuildFailed(UsageError):
    """The first line says what failed, and the others are the end of its output."""


def refuse_installing(command: str) -> None:
    if found := _INSTALLS.search(command):
        raise UsageError(
            f"`{found[0]}` in --alma-against-build would replace your own install of the project with the ref's."
            " Build in place, as `python setup.py build_ext --inplace` or `make` does."
        )


@dataclass(frozen=True)
class Build:
    """`folder` is the place in the work tree whose counterpart the command runs in."""

    command: str
    folder: Path
    variables: Mapping[str, str]
    timeout: float
    pool: Pool

    def run(self, commit: str, redirect: Redirect) -> None:
        translator, folder = PathTranslator(redirect), redirect.moved(self.folder)
        folder.mkdir(parents=True, exist_ok=True)
        log = redirect.checkout.parents[1] / "build.log"
        with log.open("wb") as output:
            process = subprocess.Popen(
                translator.word(self.command),
                shell=True,
                cwd=folder,
                env={**translator.variables(self.variables), "PWD": str(folder)},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
        try:
            self.pool.adopt(process.pid)
            with suppress(subprocess.TimeoutExpired):
                process.wait(self.timeout)
        finally:
            if (status := process.poll()) is None:
                kill_tree(process.pid)
                process.wait()
        if status != 0:
            slow = f"took more than {self.timeout:g} s, which --alma-timeout raises"
            ending = slow if status is None else f"exited with status {status}"
            lines = log.read_text(errors="replace").splitlines()[-_SHOWN_LINES:]
            first = f"at {commit[:10]}, the command of --alma-against-build, `{self.command}`, {ending}."
            raise BuildFailed("\n".join([first, *lines]))
