"""The `pytest-alma` command."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence
from importlib import import_module, metadata
from pkgutil import iter_modules

from . import commands
from .errors import UsageError

_USAGE_ERROR = 2


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="pytest-alma", description="List conversions, and work with results files.")
    parser.add_argument("--version", action="version", version=metadata.version("pytest-alma"))
    subparsers = parser.add_subparsers(dest="command", required=True)
    for entry in iter_modules(commands.__path__):
        command = import_module(f"{commands.__name__}.{entry.name}")
        subparser = subparsers.add_parser(entry.name, help=command.HELP, description=command.HELP)
        command.add_arguments(subparser)
        subparser.set_defaults(run=command.run)
    arguments = parser.parse_args(argv)
    try:
        return int(arguments.run(arguments))
    except UsageError as error:
        print(f"pytest-alma: {error}", file=sys.stderr)
        return _USAGE_ERROR
