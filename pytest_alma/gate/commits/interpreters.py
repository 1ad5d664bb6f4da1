"""The Python that runs the ref."""

from __future__ import annotations

import os
import shutil
import subprocess
import sys

import pytest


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


def named(given: str | None) -> str:
    if given is None:
        return sys.executable
    found = shutil.which(os.path.expanduser(given))
    if found is None:
        raise pytest.UsageError(
            f"--alma-against-python: {given!r} is not a program. Name an interpreter, such as .venv-old/bin/python."
        )
    # Not resolved: an environment's interpreter is a link, and its place selects the packages.
    return os.path.abspath(found)
