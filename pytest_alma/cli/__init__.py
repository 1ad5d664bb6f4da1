"""The `pytest-alma` command. Each module here is a subcommand, with `HELP`, `add_arguments` and `run`."""

from __future__ import annotations

import argparse
import io
import os
import sys
from collections.abc import Sequence
from importlib import import_module, metadata
from pkgutil import iter_modules

from ..errors import UsageError

_USAGE_ERROR = 2
_READER_LEFT = 141  # what a shell reports for a command that SIGPIPE ended


def main(argv: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        return _run(argv)
    except UsageError as error:
        print(f"pytest-alma: {error}", file=sys.stderr)
        return _USAGE_ERROR
    except OSError as error:
        # Python would try again to write what is left in the buffer.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if isinstance(error, BrokenPipeError):
            return _READER_LEFT
        print(f"pytest-alma: {error}", file=sys.stderr)
        return _USAGE_ERROR


def _run(argv: Sequence[str] | None) -> int:
    parser = argparse.ArgumentParser(
        prog="pytest-alma",
        description="Optimize a model, list conversions, work with results, bisect, and verify saved models.",
    )
    parser.add_argument("--version", action="version", version=metadata.version("pytest-alma"))
    subparsers = parser.add_subparsers(dest="command", required=True)
    for entry in iter_modules(__path__):
        command = import_module(f"{__name__}.{entry.name}")
        subparser = subparsers.add_parser(entry.name, help=command.HELP, description=command.HELP)
        command.add_arguments(subparser)
        subparser.set_defaults(run=command.run)
    try:
        arguments = _parsed(parser, [*(sys.argv[1:] if argv is None else argv)])
        return int(arguments.run(arguments))
    finally:
        print(end="", flush=True)  # so that a failure to write shows here, and not while Python exits


def _parsed(parser: argparse.ArgumentParser, words: list[str]) -> argparse.Namespace:
    if words[:1] != ["bisect"] or "--" not in words:
        return parser.parse_args(words)
    # argparse would take the first of pytest's arguments for the optional commit.
    end = words.index("--")
    arguments = parser.parse_args(words[:end])
    arguments.passed_on = words[end + 1 :]
    return arguments
