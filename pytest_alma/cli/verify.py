"""`pytest-alma verify FOLDER...`."""

from __future__ import annotations

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ..errors import UsageError
from ..reports.text import printable
from ..tasks.factories import Factory

HELP = "Load saved models on this machine, and run their self-checks."

_HOLDS, _WRONG, _UNREADABLE = 0, 1, 2


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folders", nargs="+", type=Path, metavar="FOLDER", help="a folder that --alma-save wrote")
    parser.add_argument(
        "--model", metavar="FILE.py:FUNCTION", help="what makes the unconverted model, for a folder of weights"
    )


def run(arguments: argparse.Namespace) -> int:
    make = Factory.named(arguments.model) if arguments.model else None
    statuses = []
    for folder in arguments.folders:
        status, text = _verified(folder.expanduser(), make)
        print(printable(text), flush=True)
        statuses.append(status)
    return max(statuses)


def _verified(folder: Path, make: Callable[[], Any] | None) -> tuple[int, str]:
    from ..saved import hosts, loading, manifest

    try:
        saved = manifest.read(folder)
        needs_model = loading.needs_a_model(folder, saved)
        if needs_model and not make:
            raise UsageError(f"{folder} holds only weights. Pass --model=FILE.py:FUNCTION, which makes their model.")
        checked = loading.verify(folder, make() if make and needs_model else None)
    except hosts.WrongMachine as error:
        return _WRONG, f"wrong here: {error}"
    except UsageError as error:
        return _UNREADABLE, f"unreadable: {error}"
    if checked:
        return _HOLDS, f"holds: {folder} gives the outputs that it was saved with."
    unchecked = f"unchecked: {folder} is whole and loads, but has no self-check."
    if differences := loading.differences_from(saved):
        return _UNREADABLE, f"{unchecked} {differences} Save it again here, or compare its outputs yourself."
    return _HOLDS, f"{unchecked} It was checked on this kind of machine, with these runtimes, when it was saved."
