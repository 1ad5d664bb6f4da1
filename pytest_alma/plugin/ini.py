"""Ini keys, read as they were written: pytest allows one type for each, and ours take text, numbers and tables."""

from __future__ import annotations

import ast
import re
import sys
from collections.abc import Mapping
from contextlib import suppress
from difflib import get_close_matches
from typing import Any, Literal

import pytest

from ..errors import UsageError, suggestion
from ..settings import DEFINITIONS, checked, from_text
from ..system import private_apis

CONVERSIONS = "alma_conversions"
SETTINGS = {f"alma_{name}": name for name, definition in DEFINITIONS.items() if definition.kind.ini_type}
# The flags that describe the project rather than one run, with the types of their keys.
FLAGS: dict[str, Literal["string", "args", "bool"]] = {
    "alma_against_build": "string",
    "alma_share": "args",
    "alma_measure_all": "bool",
}
_KEYS = [CONVERSIONS, *SETTINGS, *FLAGS]
# Without the prefix, any other name may belong to a plugin that is not installed.
_OURS_WITHOUT_PREFIX = {name for name in DEFINITIONS if name.startswith(("min_", "max_"))}


def settings(config: pytest.Config) -> dict[str, Any]:
    """The checked settings. A key that is meant for this plugin and would have no effect is an error."""
    written = _written(config)
    for key in written:
        if key not in _KEYS and _is_meant_for_us(key) and not _is_declared(config, key):
            raise UsageError(f"unknown ini key {key}.{suggestion(_respelt(key), _KEYS)}")
    _reject_unread_tables(config, written)
    found = {}
    for key, name in SETTINGS.items():
        if key in written:
            try:
                found[name] = _setting(name, written[key])
            except UsageError as error:
                raise UsageError(f"ini key {key}: {error}") from None
    return found


def conversions(config: pytest.Config) -> list[Any]:
    """The selectors for tests that name none."""
    value = _written(config).get(CONVERSIONS, [])
    entries = value if isinstance(value, list) else [value]
    found = [one for entry in entries for one in (split_selectors(entry) if isinstance(entry, str) else [entry])]
    return found or ["EAGER"]


def split_selectors(text: str) -> list[str]:
    return re.sub(r"\s*\+\s*", "+", text).replace(",", " ").split()


def _written(config: pytest.Config) -> dict[str, Any]:
    in_file = {key: getattr(value, "value", value) for key, value in private_apis.ini_values(config).items()}
    # Before version 9, pytest keeps the values of -o apart.
    return in_file | dict(text.split("=", 1) for text in config.option.override_ini or ())


def _setting(name: str, value: Any) -> Any:
    # Under ini_options, pytest turns a table into its repr.
    if isinstance(value, str) and value.startswith("{"):
        with suppress(ValueError, SyntaxError, TypeError):
            value = ast.literal_eval(value)
    return from_text(name, value) if isinstance(value, str) else checked({name: value})[name]


def _respelt(key: str) -> str:
    return re.sub(r"[\W_]+", "_", key.lower()).strip("_").removeprefix("pytest_")


def _is_meant_for_us(key: str) -> bool:
    word = _respelt(key)
    if word.partition("_")[0] == "alma" or word in _OURS_WITHOUT_PREFIX:
        return True
    # The prefix itself is misspelt, or runs into the name.
    return bool(get_close_matches(word, _KEYS, cutoff=0.9))


def _is_declared(config: pytest.Config, key: str) -> bool:
    try:
        config.getini(key)
    except ValueError:
        return False
    return True


def _reject_unread_tables(config: pytest.Config, written: Mapping[str, Any]) -> None:
    """pytest passes over a table of our own name in silence, and before version 9 over [tool.pytest] too."""
    if not config.inipath or config.inipath.name != "pyproject.toml":
        return
    if sys.version_info >= (3, 11):
        import tomllib
    else:
        import tomli as tomllib

    tools = tomllib.loads(config.inipath.read_text(encoding="utf-8")).get("tool", {})
    for table in ("pytest", "alma", "pytest-alma", "pytest_alma"):
        for key in tools.get(table, ()):
            meant = _respelt(key) if table == "pytest" else f"alma_{_respelt(key).removeprefix('alma_')}"
            if meant in _KEYS and meant not in written:
                raise UsageError(
                    f"pytest {pytest.__version__} does not read [tool.{table}] in {config.inipath}, so {key} would"
                    f" have no effect. Set {meant} in [tool.pytest.ini_options]."
                )
