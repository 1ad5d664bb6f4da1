"""The parts of the user's command line that the ref's pytest gets: those that shape a benchmark, and no others."""

from __future__ import annotations

import inspect
import re
import shlex
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import takewhile
from pathlib import Path
from typing import Any

import pytest

from ...plugin import options
from ..checkout.redirect import Redirect

# How many values a flag takes. None stands for all up to the next flag.
Arities = Mapping[str, int | None]

_FILES = dict.fromkeys(("-c", "--config-file", "--confcutdir"), 1)
_PYTESTS: Arities = {
    **_FILES,
    **dict.fromkeys(("-p", "-o", "--override-ini", "--import-mode"), 1),
    **dict.fromkeys(("--noconftest", "--pyargs", "--disable-plugin-autoload"), 0),
}
_LIMITS = ("max_regression", "gate_on", "max_metric_drop")
_MARK_FLAG = re.compile("-[lqsvx]*m")
_TAKE_NO_VALUE = ("store_true", "store_false", "store_const", "append_const", "count")


def command_line(config: pytest.Config, variables: Mapping[str, str]) -> list[str]:
    """All that does not come from the project's own files."""
    return [*shlex.split(variables.get("PYTEST_ADDOPTS", "")), *map(str, config.invocation_params.args)]


def limits_in(words: Sequence[str]) -> set[str]:
    """The gate's limits that these words set, by a flag or with -o."""
    return {name for name in _LIMITS if any(re.search(f"alma.{name.replace('_', '.')}(=|$)", word) for word in words)}


def for_pytest(words: Sequence[str], redirect: Redirect, config: pytest.Config) -> Iterator[str]:
    for flag, values in _picked(words, _PYTESTS):
        if flag not in _FILES:
            yield from (flag, *values)
        elif values and (moved := redirect.moved(config.invocation_params.dir / values[0])).exists():
            yield from (flag, str(moved))
    # A conftest may skip or ignore the benchmarks without these. What they deselect stays on offer.
    if config.option.alma_only:
        yield "--alma-only"
    if any(map(_MARK_FLAG.match, words)):
        yield from ("-m", config.option.markexpr)
    for name in config.stash[options.LAYERS].command_line:
        flag = f"--alma-{name.replace('_', '-')}"
        # A limit in addopts is the commit's own. The ref keeps its own too, so that a raised one shows.
        if name not in _LIMITS or _names(words, flag) or not _names(config.getini("addopts"), flag):
            yield f"{flag}={config.getoption(f'alma_{name}')}"


def for_project(words: Sequence[str], plugins: Iterable[object], checkout: Path) -> Iterator[str]:
    """The options that the ref's own conftest files and plugins define."""
    declared = _DeclaredOptions()
    for plugin in plugins:
        hook = getattr(plugin, "pytest_addoption", None)
        if (inspect.isfunction(hook) or inspect.ismethod(hook)) and Path(hook.__code__.co_filename).is_relative_to(
            checkout
        ):
            hook(*[declared] * (hook.__code__.co_argcount - hasattr(hook, "__self__")))
    for flag, values in _picked(words, declared.arities):
        yield from [f"{flag}={values[0]}"] if len(values) == 1 and flag.startswith("--") else [flag, *values]


def _names(words: Iterable[str], flag: str) -> bool:
    return any(word.partition("=")[0] == flag for word in words)


def _picked(words: Sequence[str], arities: Arities) -> Iterator[tuple[str, Sequence[str]]]:
    for position, word in enumerate(words):
        flag, joined, value = word.partition("=")
        following = words[position + 1 :]
        if word in arities:
            values = list(takewhile(lambda value: not value.startswith("-"), following))
            yield word, values if arities[word] is None else following[: arities[word]]
        elif joined and flag in arities:
            yield flag, [value]
        elif arities.get(word[:2]):
            yield word[:2], [word[2:]]


class _DeclaredOptions:
    """Stands in for pytest's parser, its groups and its plugin manager, and notes the flags."""

    def __init__(self) -> None:
        self.arities: dict[str, int | None] = {}

    def addoption(self, *flags: str, action: Any = None, nargs: Any = None, **_: Any) -> None:
        count = 0 if action in _TAKE_NO_VALUE else 1 if nargs is None else nargs
        self.arities.update(dict.fromkeys(flags, count if isinstance(count, int) else None))

    def __getattr__(self, name: str) -> Any:
        return lambda *_, **__: self
