"""Refuse to capture a graph that would hold the answer to its example, in place of the work that gives it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from ...errors import ConversionError
from ...jobs import trees
from ...jobs.calls import Call
from ..outputs import comparing
from ..outputs.snapshots import answer
from .lines import Line

_FIX = "Pass the module that takes the tensors, with batches that are tensors already, or use a COMPILE_ conversion"


def require_tensor_inputs(model: Callable[..., Any], call: Call) -> None:
    """A graph takes only tensors. Other arguments are fixed, which is right for options and wrong for data."""
    if not call.tensors():
        raise ConversionError(
            f"the call has no tensor, so its graph would have no inputs and return a constant. {_FIX}"
        )
    for name, value in (*((f"argument {at}", one) for at, one in enumerate(call.args, 1)), *call.kwargs.items()):
        others = {id(leaf): _other_data(leaf, is_listed=path[-1:] == "]") for path, leaf in trees.leaves(value)}
        others = {key: other for key, other in others.items() if other is not None}
        if others and _changes_the_answer(model, call, others):
            raise ConversionError(
                f"the model computes on {name}, which a graph would freeze as it is no tensor. {_FIX}"
            )


def tensors_as_in(example: Any) -> Callable[[Any], list[torch.Tensor]]:
    """A function that lists the tensors in a model's outputs while it is captured.

    A file returns the example's plain numbers. One that follows from a size or a value is by then a tensor or a
    symbol, and reading it makes it a condition of the file.
    """
    kinds = {path: type(leaf) for path, leaf in trees.leaves(example) if type(leaf) in (bool, int, float)}

    def tensors(tree: Any, path: str = "") -> list[torch.Tensor]:
        if path in kinds:
            _read(tree, kinds[path], path)
            return []
        children = trees.children_of(tree) if any(one.startswith((f"{path}.", f"{path}[")) for one in kinds) else None
        if children is None:
            return trees.tensors(tree)
        return [tensor for key, child in children.items() for tensor in tensors(child, path + trees.label(key))]

    return tensors


def _read(number: Any, kind: type, path: str) -> None:
    try:
        kind(number)
    except GuardOnDataDependentSymNode as error:
        raise ConversionError(
            f"the model's output{path} is a number that it read from a tensor, and a file would always return that of"
            " its example batch. Return the tensor, or use a COMPILE_ conversion"
        ) from error


def unused_inputs(line: Line | None = None) -> ConversionError:
    place = f"{line}: " if line else ""
    return ConversionError(
        f"{place}the captured graph does not depend on the call's tensors, so it would return a constant. Compute the"
        " outputs from them with torch's operators, or use a COMPILE_ conversion"
    )


def _other_data(leaf: Any, *, is_listed: bool) -> Any:
    """None for what may be an option, such as a lone word."""
    if isinstance(leaf, str):
        return leaf[::-1] if is_listed or " " in leaf else None
    if isinstance(leaf, np.ndarray):
        return np.roll(leaf, 1) if leaf.ndim else None
    return leaf.rotate(180) if hasattr(leaf, "__array_interface__") and hasattr(leaf, "rotate") else None


def _changes_the_answer(model: Callable[..., Any], call: Call, others: dict[int, Any]) -> bool:
    changed = Call(*trees.map_leaves(lambda leaf: others.get(id(leaf), leaf), (call.args, call.kwargs)))
    try:
        pair = answer(model, changed, trees.tensors), answer(model, call, trees.tensors)
        return bool(comparing.compare([pair], 1e-6).mismatch)
    except Exception:
        return False  # it takes only certain values, as an option does
