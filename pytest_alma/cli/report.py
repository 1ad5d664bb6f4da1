"""`pytest-alma report`: print or convert results files."""

from __future__ import annotations

import argparse
import shutil
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from ..errors import UsageError
from ..reports import outputs, terminal
from ..reports.contents import Contents, merge
from ..reports.text import printable
from ..results import results_file

HELP = "merge results files into one report, with trends if they are from several commits"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("files", nargs="+", type=Path, metavar="FILE.json", help="written by --alma-output")
    parser.add_argument("-v", "--verbose", action="store_true", help="print every row's sizes and causes of noise")
    parser.add_argument(
        "--output",
        action="append",
        default=[],
        metavar="[FORMAT:]PATH",
        help=f"write this file instead of printing; repeatable; formats: {', '.join(outputs.FORMATS)}",
    )


def run(arguments: argparse.Namespace) -> int:
    wanted = outputs.checked(arguments.output, Path(), dict.fromkeys(arguments.files, "an input"))
    contents = _merged({path: results_file.load(path) for path in arguments.files})
    if problems := outputs.write(wanted, contents):
        raise UsageError("; ".join(problems.values()))
    if not wanted:
        width = max(80, shutil.get_terminal_size().columns)
        sections = (
            contents.notices,
            terminal.render_comparison(contents.results, width),
            terminal.render_trends(contents.trends, width),
            terminal.render(contents.results, width, brief=not arguments.verbose),
        )
        print("\n\n".join("\n".join(lines) for lines in sections if lines))
    return 0


def _merged(files: Mapping[Path, results_file.ResultsFile]) -> Contents:
    contents = merge(result for file in files.values() for result in file.results)
    notices = [
        f"The run that wrote {printable(path.name)} was interrupted, so results may be missing."
        for path, file in files.items()
        if file.interrupted
    ]
    return replace(contents, notices=[*notices, *contents.notices], interrupted=bool(notices))
