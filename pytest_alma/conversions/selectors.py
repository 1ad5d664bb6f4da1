"""From what users write (a name, id, glob, group or chain) to conversions."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from fnmatch import fnmatchcase
from operator import methodcaller
from typing import TypeVar

from .. import scenarios
from ..errors import UsageError, suggestion
from .catalogue import APPLIED_RIGHT_TO_LEFT, CATALOGUE, QUICK
from .chain import AUTO, Conversion
from .parallelism import in_working_order
from .registry import known_steps, registered_steps
from .step import TOLERANCES, Form, Step

Value = TypeVar("Value")

_WHERE_TO_LOOK = " `pytest-alma list` shows them all, but for steps from a conftest.py, which only pytest loads."
_QUANTIZED = frozenset(name for name in TOLERANCES if name.startswith(("int", "fp8")))
GROUPS: dict[str, Callable[[Conversion], bool]] = {
    "@quick": lambda conversion: conversion.name in QUICK,
    "@lossless": lambda conversion: conversion.is_lossless,
    "@quantized": lambda conversion: conversion.precision in _QUANTIZED,
    **{
        f"@{name}": methodcaller("suits", spec)
        for name, spec in scenarios.SPECS.items()
        if spec is not scenarios.DEFAULT
    },
}


def listed_names() -> list[str]:
    """The catalogue in order of id, then users' own steps."""
    return [*CATALOGUE.values(), *map(_shortest_chain, registered_steps())]


def _shortest_chain(step: Step) -> str:
    if Form.MODULE in step.accepts:
        return step.name
    return f"{'EXPORT' if Form.EXPORTED in step.accepts else 'JIT_TRACE'}+{step.name}"


def select(selector: object) -> list[Conversion]:
    """The conversions that one selector names, in the catalogue's order. Never empty."""
    text = _normalised(selector)
    if not _is_pattern(text):
        return [parse(text)]
    if text.startswith("@"):
        found = list(filter(_group(text), map(parse, listed_names())))
    else:
        found = [parse(name) for name in listed_names() if fnmatchcase(name.upper(), text)]
    if not found:
        raise UsageError(f"{selector!r} matches no conversion.{suggestion(text, listed_names())}")
    return found


def matches(selector: object, name: str) -> bool:
    """Whether a selector covers a conversion. Globs and groups cover any chain, but not AUTO."""
    text = _normalised(selector)
    if name == AUTO.name:
        return text == name
    if text.startswith("@"):
        return _group(text)(parse(name))
    return fnmatchcase(name.upper(), text)


def look_up(by_selector: Mapping[object, Value], name: str) -> Value | None:
    """The value for a conversion: an exact name wins, then the last match. A limit for `*` holds for AUTO too."""
    matching = [selector for selector in by_selector if selector == "*" or matches(selector, name)]
    exact = [selector for selector in matching if not _is_pattern(_normalised(selector))]
    return by_selector[(exact or matching)[-1]] if matching else None


def parse(name: str) -> Conversion:
    if _normalised(name) == AUTO.name:
        return AUTO
    steps = _steps_of(_normalised(name))
    spelling = "+".join(step.name for step in steps)
    return Conversion(spelling, steps[::-1] if spelling in APPLIED_RIGHT_TO_LEFT else in_working_order(steps))


def _steps_of(text: str) -> tuple[Step, ...]:
    known = known_steps()
    words, steps = text.split("+"), []
    while words:
        # One step, ONNX+DYNAMO_EXPORT, has a plus in its name.
        length = 2 if "+".join(words[:2]) in known else 1
        name, words = "+".join(words[:length]), words[length:]
        if name == AUTO.name:
            raise UsageError(f"AUTO finds a whole conversion, so it cannot be a step of {text!r}.")
        if name not in known:
            near = suggestion(name, (step.name for step in known.values())) or _WHERE_TO_LOOK
            raise UsageError(f"unknown conversion {name!r}{f' in {text!r}' if name != text else ''}.{near}")
        steps.append(known[name])
    return tuple(steps)


def _normalised(selector: object) -> str:
    if isinstance(selector, str) and re.fullmatch(r"\s*-?[0-9]{1,9}\s*", selector):
        selector = int(selector)
    if isinstance(selector, int) and not isinstance(selector, bool):
        if selector not in CATALOGUE:
            raise UsageError(f"no conversion has the id {selector}. Ids run from 0 to {max(CATALOGUE)}.")
        return CATALOGUE[selector].upper()
    if not isinstance(selector, str):
        raise UsageError(f"a conversion is selected by a name, id, glob or @group, not by {selector!r}.")
    # alma-torch misspells the name of id 42.
    return "+".join(word.strip() for word in selector.upper().replace("OPTIMIM_", "OPTIMUM_").split("+"))


def _is_pattern(text: str) -> bool:
    return text.startswith("@") or any(character in text for character in "*?[")


def _group(text: str) -> Callable[[Conversion], bool]:
    if text.lower() not in GROUPS:
        hint = suggestion(text, GROUPS) or f" The groups are {', '.join(GROUPS)}."
        raise UsageError(f"unknown group {text.lower()!r}.{hint}")
    return GROUPS[text.lower()]
