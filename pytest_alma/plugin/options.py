"""Flags and ini keys."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import pytest

from ..errors import UsageError, suggestion
from ..settings import DEFINITIONS, from_text
from . import ini

_PLAIN = {name: DEFINITIONS[name] for name in ini.SETTINGS.values()}

# Each flag with the name of its value, or None for a switch, and its help.
_FLAGS: dict[str, tuple[str | None, str]] = {
    "report": (None, "print the ranked table of conversions"),
    "select": ("SELECTOR,...", "deselect the other conversions"),
    "skip": (None, "leave the benchmarks out"),
    "only": (None, "run nothing but the benchmarks"),
    "check-only": (None, "convert and check outputs, without timing"),
    "against": ("REF", "time each benchmark in turns with the same benchmark at a git ref"),
    "against-python": ("PATH", "the interpreter for the ref's side"),
    "against-build": ("COMMAND", "a shell command that builds the ref's checkout, and each commit that bisect visits"),
    "measure-all": (None, "also time the benchmarks that used nothing that differs from the ref"),
    "same-tests": (None, "measure the ref's code with this checkout's test and conftest files"),
    "baseline": ("PATH", "compare with stored results"),
    "update-baseline": (None, "merge this run into the baseline"),
    "strict": (None, "fail on a missing package or device, and on anything that the gate could not compare"),
    "save": ("DIR", "write each passing conversion's model to a folder of its own"),
    "profile": ("DIR", "write one Chrome trace per item"),
}
_REPEATABLE = {
    "output": ("[FORMAT:]PATH", "write the results; the suffix gives the format unless one is named"),
    "accept": ("PATTERN", "measure and show the items whose node id matches, but do not let the gate fail them"),
    "share": ("GLOB", "untracked paths that the ref's tests use in place, for data that is too large to copy"),
}


class Layers(NamedTuple):
    command_line: dict[str, Any]
    ini: dict[str, Any]


LAYERS = pytest.StashKey[Layers]()
# The variables that pytest started with, before any conftest changed them.
ENVIRONMENT = pytest.StashKey[dict[str, str]]()


def add(parser: pytest.Parser) -> None:
    group = parser.getgroup("alma", "benchmarks of PyTorch model conversions")
    for name, (value, text) in _FLAGS.items():
        how: dict[str, Any] = {"metavar": value} if value else {"action": "store_true"}
        group.addoption(f"--alma-{name}", help=text, **how)
    for name, (value, text) in _REPEATABLE.items():
        group.addoption(f"--alma-{name}", action="append", default=[], metavar=value, help=f"{text}; repeatable")
    for key, kind in ini.FLAGS.items():
        parser.addini(key, f"the default of {_flag(key.removeprefix('alma_'))}", type=kind)
    parser.addini(ini.CONVERSIONS, "conversions for tests without a marker (default: EAGER)", default="EAGER")
    for name, definition in _PLAIN.items():
        group.addoption(_flag(name), metavar="VALUE", help=definition.help)
        parser.addini(f"alma_{name}", definition.help, type=definition.kind.ini_type, default=None)


def reject_misspelt_flags(parser: pytest.Parser, args: list[str]) -> None:
    if not any(str(argument).startswith("--alma") for argument in args):
        return
    known = [name for option in parser.getgroup("alma").options for name in option.names()]
    for argument in parser.parse_known_and_unknown_args(args)[1]:
        flag = argument.partition("=")[0]
        if flag.startswith("--alma") and flag not in known:
            raise pytest.UsageError(f"unknown option {flag}.{suggestion(flag, known)}")


def load(config: pytest.Config) -> None:
    """Check what the user configured, before anything runs."""
    command_line = {}
    for name in _PLAIN:
        if (text := config.getoption(f"alma_{name}")) is not None:
            with as_usage_error(f"{_flag(name)}: "):
                command_line[name] = from_text(name, text)
    with as_usage_error():
        config.stash[LAYERS] = Layers(command_line, ini.settings(config))
    for key in ini.FLAGS:
        try:
            setattr(config.option, key, config.getoption(key) or config.getini(key))
        except (TypeError, ValueError) as error:
            raise pytest.UsageError(f"ini key {key}: {error}") from None
    if config.option.alma_skip and config.option.alma_only:
        raise pytest.UsageError("--alma-skip and --alma-only together leave nothing to run. Drop one.")


def is_reporting(config: pytest.Config) -> bool:
    """Whether this process has to write or print results."""
    option = config.option
    return bool(option.alma_report or option.alma_output or option.alma_profile) and not hasattr(config, "workerinput")


def is_gating(config: pytest.Config) -> bool:
    option = config.option
    given = (option.alma_against, option.alma_against_python, option.alma_baseline)
    switches = (option.alma_update_baseline, option.alma_same_tests, option.alma_accept)
    return any(switches) or any(value is not None for value in given)


def is_selecting(config: pytest.Config) -> bool:
    return bool(config.option.alma_only or config.option.alma_select is not None)


@contextmanager
def as_usage_error(prefix: str = "") -> Iterator[None]:
    try:
        yield
    except UsageError as error:
        raise pytest.UsageError(f"{prefix}{error}") from None


def _flag(setting: str) -> str:
    return f"--alma-{setting.replace('_', '-')}"
