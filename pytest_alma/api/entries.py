"""Results as plain dictionaries, to index, print and save."""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import msgspec

from ..reports import terminal
from ..results import Result, results_file
from ..system import atomic

Entry = dict[str, Any]


def entry_of(result: Result, traceback: str = "") -> Entry:
    entry: Entry = json.loads(results_file.encode(result))
    if result.status != "success":
        entry.update(error=entry["reason"], traceback=results_file.without_user_name(traceback) or entry["reason"])
    return entry


def display_all_results(
    results: Mapping[str, Entry],
    display_function: Callable[[str], object] = print,
    include_errors: bool = True,
    include_traceback_for_errors: bool = False,
) -> None:
    """Show the ranked table, one line for each call of `display_function`."""
    shown = {name: entry for name, entry in results.items() if include_errors or entry["status"] != "error"}
    lines = terminal.render([msgspec.convert(entry, Result) for entry in shown.values()])
    for name, entry in shown.items():
        if include_traceback_for_errors and entry["status"] == "error":
            lines += ["", f"{name}:", *entry["traceback"].splitlines()]
    for line in lines:
        display_function(line)


def save_dict_to_json(
    data: Mapping[str, Any], file_name: str | os.PathLike[str], dir_path: str | os.PathLike[str] = "."
) -> None:
    """Write the dictionary as JSON. Values that JSON lacks, such as a `torch.device`, become text."""
    path = Path(dir_path, file_name)
    atomic.ensure_writable(path)
    atomic.write_text(path, json.dumps(dict(data), indent=2, default=str) + "\n")
