"""What a model returned, as tensors and text that can be stored and compared."""

from __future__ import annotations

import datetime
import numbers
from collections.abc import Callable, Iterator
from enum import Enum
from pathlib import PurePath
from typing import Any
from uuid import UUID

import numpy as np
import torch

from ...jobs import trees
from ...jobs.calls import Call
from ...system import torch_state

# Each leaf by its name, such as `output.logits`. None stands for one whose value cannot be read.
Snapshot = dict[str, Any]

ROOT = "output"
PIXELS = "pixels"
_KNOWN_BY_REPR = (numbers.Number, datetime.date, datetime.time, datetime.timedelta, PurePath, UUID, range, slice)


def snapshot(outputs: Any) -> Snapshot:
    """A copy on the CPU, since runtimes overwrite their outputs."""
    return dict(_entries(outputs, ROOT, ()))


def answer(model: Callable[..., Any], call: Call, part: Callable[[Any], Any] = lambda outputs: outputs) -> Snapshot:
    """Of this `part` of a model's outputs. Every answer draws the same random numbers, and takes none from others."""
    with torch_state.random_state_kept():
        torch_state.seed()
        return snapshot(part(call.on(model)))


def _entries(node: Any, path: str, above: tuple[Any, ...]) -> Iterator[tuple[str, Any]]:
    # Where an output lies and which floating type it has are what conversions change.
    placement = isinstance(node, torch.device) or (isinstance(node, torch.dtype) and node.is_floating_point)
    if node is None or placement or any(node is ancestor for ancestor in above):
        return
    if (value := _value(node)) is not None:
        yield path, value
        return
    children = trees.children_of(node)
    if children is None and (children := _hidden_state(node)) is None:
        yield path, None
        return
    for key, child in children.items():
        yield from _entries(child, path + trees.label(key), (*above, node))


def _value(leaf: Any) -> Any:
    if isinstance(leaf, torch.Tensor):
        return _plain(leaf.detach()).to("cpu", copy=True)
    if isinstance(leaf, Enum):
        return f"{type(leaf).__name__}.{leaf.name or leaf.value}"
    if isinstance(leaf, str):
        return str.__str__(leaf)  # a subclass could not be stored
    if isinstance(leaf, bytes | bytearray | memoryview):
        return bytes(leaf)
    if trees.is_array(leaf) or isinstance(leaf, np.generic | int | float | complex):
        return _from_foreign(np.array(leaf))
    if isinstance(leaf, (*_KNOWN_BY_REPR, torch.dtype)):
        return repr(leaf)
    return f"the class {leaf.__qualname__}" if isinstance(leaf, type) else None


def _hidden_state(leaf: Any) -> dict[Any, Any] | None:
    """The parts of a leaf that has no attributes to show its value, or None if it does not give them."""
    if isinstance(leaf, torch.nn.Module):  # a part of the model, which the conversion may have changed
        return None
    if isinstance(leaf, int):  # too large for an array
        return {"digits": str(leaf)}
    if isinstance(leaf, np.ndarray | np.generic):
        return {"items": leaf.tolist()}
    if isinstance(leaf, set | frozenset):
        # Its order differs between processes.
        members = [snapshot(member) for member in leaf]
        return {"size": len(leaf), "members": sorted(members, key=repr)}
    try:
        if hasattr(leaf, "__array_interface__"):
            return {PIXELS if getattr(leaf, "mode", None) in ("RGB", "RGBA", "L") else "array": np.asarray(leaf)}
        reduced = leaf.__reduce_ex__(4)  # what pickle would store
    except Exception:
        return None
    if isinstance(reduced, str):
        return {"name": reduced}
    state = [list(part) if isinstance(part, Iterator) else part for part in reduced[1:5]]
    return {"state": state}


def _plain(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.is_nested:
        return tensor.to_padded_tensor(0.0)
    if tensor.is_quantized or hasattr(tensor, "qtype"):
        return tensor.dequantize()
    if tensor.is_mkldnn or tensor.layout is torch.strided:
        return tensor.to_dense()
    return tensor.to_sparse().coalesce()  # its dense form may not fit in memory


def _from_foreign(array: np.ndarray[Any, Any]) -> Any:
    if array.dtype.kind == "O" or array.dtype.names:
        return None
    if array.dtype.kind in "SUTMm":
        return repr(array.tolist())
    kind = {"b": np.bool_, "i": np.int64, "u": np.int64, "c": np.complex128}.get(array.dtype.kind, np.float64)
    return torch.from_numpy(array.astype(kind))
