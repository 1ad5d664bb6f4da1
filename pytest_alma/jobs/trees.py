"""Nested inputs and outputs: sequences, mappings, dataclasses and plain objects such as KV caches."""

from __future__ import annotations

import copy
import dataclasses
import random
import sys
from collections import UserDict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from enum import Enum
from types import FunctionType, MemberDescriptorType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch

from . import pending

_MOST_GAP_BYTES = 64 * 2**20


def is_array(value: Any) -> bool:
    """True for torch, NumPy and JAX arrays."""
    return isinstance(value, torch.Tensor | np.ndarray) or hasattr(value, "block_until_ready")


def leaves(tree: Any, path: str = "", _above: tuple[int, ...] = ()) -> Iterator[tuple[str, Any]]:
    """Each leaf with its path, such as `.past_key_values.layers[0].keys`."""
    children = None if id(tree) in _above else children_of(tree)
    if children is None:
        yield path, tree
        return
    for key, child in children.items():
        yield from leaves(child, path + label(key), (*_above, id(tree)))


def label(key: Any) -> str:
    """What a child adds to its parent's path."""
    return f".{key}" if isinstance(key, str) and key.isidentifier() else f"[{key!r}]"


def tensors(tree: Any, _above: tuple[int, ...] = ()) -> list[torch.Tensor]:
    """In the order of `leaves`, whose paths would cost a decoder's step more than all the rest."""
    if isinstance(tree, torch.Tensor):
        return [tree]
    children, above = None if id(tree) in _above else children_of(tree), (*_above, id(tree))
    return [tensor for child in children.values() for tensor in tensors(child, above)] if children else []


def map_leaves(function: Callable[[Any], Any], tree: Any, _above: Mapping[int, Any] | None = None) -> Any:
    """A copy of the tree, in new containers, with `function` applied to each leaf.

    What refers back to a container above it refers to that container's copy.
    """
    if _above and id(tree) in _above:
        return _above[id(tree)]
    children = children_of(tree)
    if children is None:
        return function(tree)
    twin = _to_fill(tree)
    above = {**(_above or {}), id(tree): twin}
    return _filled(twin, {key: map_leaves(function, child, above) for key, child in children.items()})


def map_tensors(function: Callable[[torch.Tensor], Any], tree: Any) -> Any:
    return map_leaves(lambda leaf: function(leaf) if isinstance(leaf, torch.Tensor) else leaf, tree)


def with_tensors(tree: Any, replacements: Iterable[Any]) -> Any:
    """The tree with its tensors replaced, in the order that `tensors` gives them."""
    remaining = iter(replacements)
    return map_tensors(lambda _: next(remaining), tree)


def with_children(node: Any, children: dict[Any, Any]) -> Any:
    """A new container like this one, which holds these in place of what `children_of` gives."""
    return _filled(_to_fill(node), children)


def clone(tree: Any) -> Any:
    """A copy whose arrays share no memory with the tree's. Tensors keep their strides and `requires_grad`.

    Generators of random numbers are copied too, so that each call with a seeded one draws the same numbers.
    """

    def copied(leaf: Any) -> Any:
        if isinstance(leaf, torch.Tensor):
            return _with_same_strides(leaf.detach()).requires_grad_(leaf.requires_grad)
        if isinstance(leaf, torch.Generator | np.random.Generator | np.random.RandomState | random.Random):
            return copy.deepcopy(leaf)
        return leaf.copy(order="K") if isinstance(leaf, np.ndarray) else leaf

    return map_leaves(copied, tree)


def keep_requires_grad(before: Any, after: Any) -> None:
    """Without gradients, a tensor that is moved, cast or indexed forgets that the model differentiates by it."""
    for old, new in zip(tensors(before), tensors(after), strict=False):
        if old.requires_grad and not new.requires_grad and (new.is_floating_point() or new.is_complex()):
            new.requires_grad_()


def _with_same_strides(tensor: torch.Tensor) -> torch.Tensor:
    """`Tensor.clone` packs a sliced or expanded tensor, on which a model runs at another speed."""
    plain = type(tensor) is torch.Tensor and tensor.layout is torch.strided and not tensor.is_nested
    if not plain or tensor.is_quantized or tensor.is_contiguous():
        return tensor.clone()
    span = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    if (span - tensor.numel()) * tensor.element_size() > _MOST_GAP_BYTES:
        return _with_narrow_gaps(tensor)
    return tensor.as_strided((span,), (1,)).clone().as_strided(tensor.shape, tensor.stride()).detach()


def _with_narrow_gaps(tensor: torch.Tensor) -> torch.Tensor:
    """A batch cut across a large data set spans all of it. Its copy keeps the order of its strides, and some gaps."""
    distinct = tensor[tuple(slice(None if stride else 1) for stride in tensor.stride())]
    strides, span = list(distinct.stride()), 1
    for axis in sorted(range(distinct.ndim), key=distinct.stride):
        strides[axis] = max(span, min(strides[axis], 2 * span))
        span += (distinct.shape[axis] - 1) * strides[axis]
    return distinct.new_empty_strided(distinct.shape, strides).copy_(distinct).expand(tensor.shape).detach()


def children_of(node: Any) -> dict[Any, Any] | None:
    """None for a leaf."""
    # The commonest nodes are spared the tests below, which a decoder would pay for at every step.
    if (kind := type(node)) is tuple:
        return dict(enumerate(node))
    if kind is torch.Tensor or node is None:
        return None
    if kind is dict:
        return dict(node)
    if is_array(node) or callable(node) or isinstance(node, Enum | ModuleType | str | int | float):
        return None
    if isinstance(node, Mapping):
        return dict(node.items())
    if isinstance(node, tuple | list | deque):
        return dict(enumerate(node))
    if pending.finisher(node):
        return None
    if dataclasses.is_dataclass(node):
        return {field.name: getattr(node, field.name, None) for field in dataclasses.fields(node)}
    # An image or a foreign array is one value, whatever attributes it has.
    if hasattr(node, "__array_interface__") or not _is_only_attributes(node):
        return None
    slots = _slots(type(node))
    if not slots and not hasattr(node, "__dict__"):
        return None
    return {name: getattr(node, name) for name in slots if hasattr(node, name)} | getattr(node, "__dict__", {})


def _is_only_attributes(node: Any) -> bool:
    """False for the heirs of a type written in C, such as a set or a date, whose value is in no attribute."""
    makers: Iterator[Any] = (base.__new__ for base in type(node).__mro__)
    return isinstance(node, SimpleNamespace) or all(
        maker is object.__new__ or isinstance(maker, FunctionType) for maker in makers
    )


def _slots(kind: type) -> list[str]:
    # The standard library's values, such as paths, keep caches in their slots.
    own = (base for base in kind.__mro__ if base.__module__.partition(".")[0] not in sys.stdlib_module_names)
    members = (item for base in own if "__slots__" in vars(base) for item in vars(base).items())
    return [name for name, member in members if isinstance(member, MemberDescriptorType)]


def _to_fill(node: Any) -> Any:
    """A tuple's copy cannot exist before its members do."""
    if isinstance(node, Mapping) and not isinstance(node, dict | UserDict):
        return {}
    return node if isinstance(node, tuple) else copy.copy(node)


def _filled(twin: Any, children: dict[Any, Any]) -> Any:
    if isinstance(twin, tuple):
        return twin._make(children.values()) if hasattr(twin, "_make") else type(twin)(children.values())
    if isinstance(twin, UserDict):
        twin.data = children
        return twin
    for key, child in children.items():
        if isinstance(twin, dict | list | deque):
            twin[key] = child
        else:
            object.__setattr__(twin, key, child)  # works on frozen dataclasses too
    return twin
