"""The commit that a run measures."""

import os
import subprocess
from datetime import datetime, timezone
from pathlib import Path

from .results import Source


def describe(folder: Path) -> Source:
    time = datetime.now(timezone.utc).isoformat(timespec="seconds")
    commit = _git(folder, "rev-parse", "--verify", "HEAD")
    if commit is None:
        return Source(time)
    changes = _git(folder, "status", "--porcelain", "--untracked-files=no")
    return Source(time, commit, _git(folder, "branch", "--show-current") or None, bool(changes))


def _git(folder: Path, *arguments: str) -> str | None:
    # Without this variable, `git status` refreshes the user's index.
    environment = {**os.environ, "GIT_OPTIONAL_LOCKS": "0"}
    try:
        done = subprocess.run(["git", *arguments], cwd=folder, env=environment, capture_output=True, timeout=30)
    except (OSError, subprocess.TimeoutExpired):
        return None
    return done.stdout.decode(errors="replace").strip() if done.returncode == 0 else None
