"""Refuse to capture a graph that would hold the answer to its example, in place of the work that gives it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from ...errors import ConversionError
from ...jobs import trees
from ...jobs.calls import Call
from ...system import torch_state
from ..checking import outputs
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
    def answer(given: Call) -> outputs.Snapshot:
        with torch_state.random_state_kept():
            torch_state.seed()
            return outputs.snapshot(trees.tensors(given.on(model)))

    changed = Call(*trees.map_leaves(lambda leaf: others.get(id(leaf), leaf), (call.args, call.kwargs)))
    try:
        return bool(outputs.compare([(answer(changed), answer(call))], 1e-6).mismatch)
    except Exception:
        return False  # it takes only certain values, as an option does
