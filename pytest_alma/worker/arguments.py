"""Describe what a call holds besides arrays. `steps=5` and `steps=50` are not the same benchmark."""

from __future__ import annotations

import inspect
import json
import os
from collections.abc import Iterator, Sequence
from enum import Enum
from numbers import Number
from pathlib import Path
from typing import Any

import torch

from ..jobs import trees
from ..jobs.calls import Call
from ..results import texts
from ..saved import naming
from ..system import atomic

# Beyond these, values are data and no options: they may be random, and only their amount bears on the speed.
_MOST_ITEMS = 4
_MOST_CHARACTERS = 24
_MOST_DEPTH = 3


def described(calls: Sequence[Call]) -> tuple[str, ...]:
    found = [
        text
        for call in calls
        for name, value in [*((f"#{place}", one) for place, one in enumerate(call.args, 1)), *call.kwargs.items()]
        for text in _texts(name, value, _MOST_DEPTH)
    ]
    return tuple(sorted(set(found)))


def leave_texts(folder: Path, calls: Sequence[Call], parameters: Sequence[inspect.Parameter]) -> None:
    """Write down the texts that the model gets, passed or by default, for the parent to keep out of messages."""
    named = [(one.name, one.default) for one in parameters if one.default is not one.empty]
    named += [pair for call in calls for pair in naming.arguments(parameters, call).items()]
    found = {
        spelling: name
        for name, value in named
        for _, leaf in trees.leaves(value)
        if isinstance(leaf, str | bytes) and not isinstance(leaf, Enum)
        for spelling in texts.spellings(leaf)
    }
    if found:
        atomic.write_text(folder / texts.FILE, json.dumps(found))


def _texts(name: str, value: Any, depth: int) -> Iterator[str]:
    if trees.is_array(value) or value is None:
        return
    children = trees.children_of(value)
    if children is None:
        yield _described(name, value)
    elif isinstance(value, list | tuple) and (len(value) > _MOST_ITEMS or not depth):
        leaves = [leaf for _, leaf in trees.leaves(value) if not trees.is_array(leaf) and leaf is not None]
        if leaves:
            yield f"{name}=({len(leaves)} values)"
    elif depth:
        for key, child in children.items():
            if not str(key).startswith("_"):
                yield from _texts(name + trees.label(key), child, depth - 1)


def _described(name: str, value: Any) -> str:
    shown = _leaf(value)
    return texts.concealed(name, value) if shown is None else f"{name}={shown}"


def _leaf(value: Any) -> str | None:
    """None for a short text, which may be an option and may be a secret."""
    if isinstance(value, str) and os.path.isabs(value):
        return "(a path)"
    if isinstance(value, str | bytes) and len(value) > _MOST_CHARACTERS:
        return f"({len(value)} characters)"
    if isinstance(value, Enum):
        return value.name
    if isinstance(value, str | bytes):
        return None
    if isinstance(value, Number | torch.dtype):
        return str(value)
    return f"(a {type(value).__name__})"
