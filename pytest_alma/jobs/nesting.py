"""Refuse a batch that could not be copied, pickled or flattened."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn, TypeVar

from ..errors import UsageError
from . import trees

# Copying and pickling take several frames for each level, of Python's thousand.
_DEEPEST = 150
# A part is copied once for each way to it, and the ways through a dense graph are beyond counting.
_MOST_WAYS = 100_000

Batch = TypeVar("Batch")


def vetted(batch: Batch) -> Batch:
    """An object may refer back to one that holds it, as a child does to its parent. A list or a dict may not."""
    _walk(batch, "batch", [], Counter(), [])
    return batch


def _walk(node: Any, path: str, above: list[Any], ways: Counter[int], alive: list[Any]) -> None:
    """`alive` keeps each part, so that no id in `ways` is used again."""
    children = trees.children_of(node)
    if not children:
        return
    ways[id(node)] += 1
    alive.append(node)
    if len(alive) - len(ways) > _MOST_WAYS:
        _refuse(f"refers to its own parts in over {_MOST_WAYS:,} ways", path)
    if len(above) >= _DEEPEST:
        _refuse(f"is nested more than {_DEEPEST} levels deep", path)
    loop = next((above[start:] for start, holder in enumerate(above) if holder is node), None)
    if loop is None:
        for key, child in children.items():
            _walk(child, path + trees.label(key), [*above, node], ways, alive)
    elif isinstance(node, tuple) or all(isinstance(part, Mapping | Sequence) for part in loop):
        _refuse(f"holds a {type(node).__name__} that contains itself", path)


def _refuse(fault: str, path: str) -> NoReturn:
    place = path if len(path) <= 60 else f"{path[:57]}..."
    raise UsageError(
        f"an input {fault}, at {place}. Pass only the values that the model reads, or build the structure in a"
        " function that wraps the model."
    )
