"""The torch modules that a callable uses, through its closure, its globals or its attributes."""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from itertools import islice
from types import CodeType, FunctionType
from typing import Any

from torch import nn


def modules_used_by(value: Any, depth: int = 4) -> Iterator[nn.Module]:
    if isinstance(value, nn.Module):
        yield value
    elif depth:
        for _, member in members_of(value):
            yield from modules_used_by(member, depth - 1)


def members_of(value: Any) -> list[tuple[str, Any]]:
    """What it holds, by name. A method's owner and a partial's function have the empty name."""
    if isinstance(value, partial):
        return [("", value.func), *((str(at), one) for at, one in enumerate(value.args)), *value.keywords.items()]
    if inspect.ismethod(value):
        return [("", value.__self__)]
    if inspect.isfunction(value):
        return [*((name, value.__globals__.get(name)) for name in names_in(value.__code__)), *_enclosed(value)]
    if isinstance(value, list | tuple | dict):
        items = value.items() if isinstance(value, dict) else enumerate(value)
        return [(str(key), member) for key, member in islice(items, 100)]
    return [] if inspect.ismodule(value) or isinstance(value, type) else list(getattr(value, "__dict__", {}).items())


def enclosed_by(function: FunctionType) -> list[Any]:
    """The values in its closure, and its defaults."""
    return [value for _, value in _enclosed(function)]


def _enclosed(function: FunctionType) -> list[tuple[str, Any]]:
    code, defaults, found = function.__code__, function.__defaults__ or (), []
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # a cell that is still empty
            found.append((name, cell.cell_contents))
    return [*found, *zip(code.co_varnames[code.co_argcount - len(defaults) :], defaults, strict=False)]


def names_in(code: CodeType) -> list[str]:
    """Also those that only a comprehension or an inner function uses."""
    inner = [name for constant in code.co_consts if isinstance(constant, CodeType) for name in names_in(constant)]
    return list(dict.fromkeys([*code.co_names, *inner]))
