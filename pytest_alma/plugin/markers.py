"""Read the `conversions` marks that apply to a test."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import Any, NamedTuple

import pytest

from ..conversions.chain import Conversion
from ..conversions.selectors import select
from ..errors import UsageError
from ..settings import checked
from . import MARKER

_PARAMETER_SET = type(pytest.param())


class Choice(NamedTuple):
    """A conversion, and the marks that `pytest.param` put on it."""

    conversion: Conversion
    marks: tuple[Any, ...] = ()


def chosen(node: pytest.Item) -> list[Choice]:
    """The conversions that the nearest marked level selects. Marks that are stacked there add up."""
    for level in _levels(node):
        # Decorators are stored from the bottom up, and read from the top down.
        if found := choices(selector for mark in reversed(level) for selector in mark.args):
            return found
    return []


def choices(selectors: Iterable[Any]) -> list[Choice]:
    """Each conversion once, where it first appears, with the marks of all its appearances."""
    merged: dict[Conversion, tuple[Any, ...]] = {}
    for conversion, marks in _expanded(selectors, ()):
        merged[conversion] = (*merged.get(conversion, ()), *marks)
    return [Choice(*entry) for entry in merged.items()]


def layers(node: pytest.Item, conversion: Conversion, parameter_marks: Iterable[Any] = ()) -> list[dict[str, Any]]:
    """The checked settings of each mark, nearest first."""
    marks = _ours(parameter_marks)
    for level in _levels(node):
        # Among stacked marks, one that selects other conversions has no say over this one.
        own = [mark for mark in level if conversion in (choice.conversion for choice in choices(mark.args))]
        marks += [mark for mark in level if mark in own or not own or not mark.args]
    return [checked(mark.kwargs, sweeps=True) for mark in marks]


def _levels(node: pytest.Item) -> Iterator[list[pytest.Mark]]:
    for owner, pairs in groupby(node.iter_markers_with_node(MARKER), key=lambda pair: pair[0]):
        marks = [mark for _, mark in pairs]
        if not isinstance(owner, pytest.Class):
            yield marks
            continue
        # One node holds the marks of a class and of its bases. A subclass is nearer.
        for cls in owner.obj.__mro__:
            declared = vars(cls).get("pytestmark", [])
            yield _ours(declared if isinstance(declared, list) else [declared])


def _ours(marks: Iterable[Any]) -> list[pytest.Mark]:
    return [mark.mark if isinstance(mark, pytest.MarkDecorator) else mark for mark in marks if mark.name == MARKER]


def _expanded(selectors: Iterable[Any], marks: tuple[Any, ...]) -> Iterator[Choice]:
    for selector in selectors:
        if isinstance(selector, _PARAMETER_SET):
            yield from _expanded(selector.values, (*marks, *selector.marks))
        elif isinstance(selector, set | frozenset):
            yield from _expanded(sorted(selector, key=str), marks)
        elif isinstance(selector, list | tuple | range):
            if not selector:
                raise UsageError("the list of conversions is empty, so nothing would be measured.")
            yield from _expanded(selector, marks)
        else:
            yield from (Choice(conversion, marks) for conversion in select(selector))
