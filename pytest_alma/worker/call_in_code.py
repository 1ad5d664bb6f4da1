"""Spell out the measured call, for the recipes."""

from __future__ import annotations

import inspect
import keyword
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from ..conversions.recipes import CallInCode
from ..jobs import trees
from ..jobs.calls import Call
from ..saved import naming, structures


class _NoLiteral(Exception):
    pass


def of(calls: Sequence[Call], parameters: Sequence[inspect.Parameter]) -> CallInCode | None:
    """None if an argument is more than tensors and plain values in plain containers."""
    first = calls[0]
    given = _in_declared_order(first, parameters)
    names, tensors = naming.of(given, ()).inputs, dict[str, str]()
    remaining, texts = iter(names), list[str]()
    if not all(name.isidentifier() and not keyword.iskeyword(name) and name != "self" for name in given):
        return None
    try:
        values = {name: _text(value, name, remaining, tensors, texts) for name, value in given.items()}
    except _NoLiteral:
        return None
    count = len(first.args)
    arguments = [text if place < count else f"{name}={text}" for place, (name, text) in enumerate(values.items())]
    structure = first.signature(sizes=False)
    alike = [trees.tensors(_in_declared_order(c, parameters)) for c in calls if c.signature(sizes=False) == structure]
    varying = {
        name: [axis for axis in range(same[0].ndim) if len({tensor.shape[axis] for tensor in same}) > 1]
        for name, same in zip(names, zip(*alike, strict=True), strict=True)
    }
    return CallInCode(_declared(list(given), count, parameters), tensors, ", ".join(arguments), varying, tuple(texts))


def _in_declared_order(call: Call, parameters: Sequence[inspect.Parameter]) -> dict[str, Any]:
    """So that a traced model takes by position what the original does, however the batch ordered its keys."""
    given = naming.arguments(parameters, call)
    declared = [parameter.name for parameter in parameters if parameter.name in call.kwargs]
    return {name: given[name] for name in (*list(given)[: len(call.args)], *declared, *call.kwargs)}


def _declared(given: list[str], count: int, parameters: Sequence[inspect.Parameter]) -> str:
    """After the first parameter that the call left out, the others can only be keywords."""
    order = naming.positional_names(parameters, len(given))
    length = next((place for place, name in enumerate(order) if name not in given), len(order))
    leading = order[: max(length, count)]
    rest = [name for name in given if name not in leading]
    return ", ".join([*leading, *["*"] * bool(rest), *rest])


def _text(value: Any, way: str, names: Iterator[str], tensors: dict[str, str], texts: list[str]) -> str:
    if isinstance(value, torch.Tensor):
        tensors[name := next(names)] = way
        return name
    if isinstance(value, str | bytes):  # it may be a secret
        texts.append(way)
        return f"text_arguments[{len(texts) - 1}]"
    if type(value) is dict and all(isinstance(key, str | int) for key in value):
        items = (f"{key!r}: {_text(child, f'{way}[{key!r}]', names, tensors, texts)}" for key, child in value.items())
        return "{" + ", ".join(items) + "}"
    if type(value) in (list, tuple):
        parts = [_text(child, f"{way}[{place}]", names, tensors, texts) for place, child in enumerate(value)]
        return f"[{', '.join(parts)}]" if type(value) is list else f"({' '.join(f'{part},' for part in parts)})"
    node = structures.leaf_node(value)
    if node is None or node.kind not in ("value", "dtype"):
        raise _NoLiteral
    return repr(value)
