"""The test that pins a winner, so that the gate guards it."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from zlib import crc32

from ..errors import UsageError
from ..saved.snippets import literal
from ..system import atomic
from .plan import Plan


def require_free(file: Path) -> None:
    if os.path.lexists(file):
        raise UsageError(f"{file} exists, and --write-test overwrites nothing. Name a new file.")
    if file.suffix != ".py":
        raise UsageError(f"--write-test takes a Python file, such as test_fast.py, not {str(file)!r}.")
    atomic.ensure_writable(file)


def write(file: Path, plan: Plan, marker: str, options: Mapping[str, Any]) -> None:
    """`options` are those of `prepare` that differ from their defaults."""
    source = plan.prepared.source
    if source.factory:
        model = _path(source.factory.file, file, f":{source.factory.function}")
    else:
        model = _path(Path(source.name), file) if Path(source.name).is_dir() else literal(source.name)
    given = {name: _path(value, file) if isinstance(value, Path) else ascii(value) for name, value in options.items()}
    arguments = [model, *(f"{name}={value}" for name, value in given.items())]
    call = "alma.run(task.model, task.batches, calibration=task.calibration, metric=task.agreement)"
    if plan.prepared.generates:
        call = f"alma.generate(task.model, task.tokenizer, task.prompts, max_new_tokens={plan.new_tokens})"
    uses_paths = any(argument.partition("=")[2].startswith("HERE") for argument in arguments) or model.startswith(
        "HERE"
    )
    lines = [
        '"""Holds a conversion to its quality. With --alma-against=origin/main..., it also fails if it gets slower."""',
        "",
        *["from pathlib import Path", ""] * uses_paths,
        "import pytest",
        "",
        "import pytest_alma",
        *["", "HERE = Path(__file__).parent"] * uses_paths,
        "",
        "",
        marker,
        f"def test_{re.sub(r'[^a-z0-9]+', '_', _short_name(source.name).lower()).strip('_') or 'model'}(alma):",
        "    task = pytest_alma.prepare(",
        *(f"        {argument}," for argument in arguments),
        "    )",
        f"    {call}",
    ]
    file.parent.mkdir(parents=True, exist_ok=True)
    with file.open("x", encoding="utf-8") as stream:
        stream.write("\n".join(lines) + "\n")


def label(model: str) -> str:
    """Another model's folder is never replaced, also if it has the same short name."""
    whole = (
        os.path.abspath(model) if os.path.exists(model.rpartition(".py:")[0] + ".py") or os.path.isdir(model) else model
    )
    return f"{_short_name(model)}-{crc32(os.fsencode(whole)):08x}"


def _short_name(model: str) -> str:
    """Without the folders of this machine, or the model's owner."""
    return Path(os.path.abspath(model)).name.replace(".py:", "-")


def _path(path: Path, file: Path, ending: str = "") -> str:
    """One within the project is relative to the test, so that the gate's other checkout uses its own."""
    whole = Path(os.path.abspath(path.expanduser()))
    if not (whole.is_relative_to(Path.cwd()) or whole.is_relative_to(file.absolute().parent)):
        return literal(f"{whole}{ending}")
    return f"HERE / {literal(Path(os.path.relpath(whole, file.parent)).as_posix() + ending)}"
