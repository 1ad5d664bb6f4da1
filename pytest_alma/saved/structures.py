"""Nested arguments and outputs as plain data, so that they can be taken apart and built without their classes."""

from __future__ import annotations

import dataclasses
import math
import sys
from collections import OrderedDict, deque, namedtuple
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import torch

from ..jobs import trees
from ..results import texts
from .forms import NoFile
from .manifest import Node

Builder = Callable[[Sequence[torch.Tensor]], Any]

_PLAIN = (bool, int, float, str, type(None))


class Mismatch(Exception):
    """A call is not one that a build takes."""


class Fields(OrderedDict[Any, Any]):
    """Stands in for a mapping of a class that is not imported. As in transformers, attributes and indices work."""

    def __getitem__(self, key: Any) -> Any:
        by_place = isinstance(key, slice) or (isinstance(key, int) and key not in self)
        return self.to_tuple()[key] if by_place else super().__getitem__(key)

    def to_tuple(self) -> tuple[Any, ...]:
        return tuple(self.values())


def describe(tree: Any, names: Iterator[str], path: str, *, with_texts: bool = False) -> Node:
    """`names` are those of its tensors, in order. A text may be a secret, so it is kept only `with_texts`."""
    if with_texts and type(tree) is str:
        return Node("value", tree)
    if isinstance(tree, torch.Tensor):
        return Node("tensor", next(names))
    children = trees.children_of(tree)
    if children is None:
        if (leaf := leaf_node(tree)) is None:
            raise NoFile(f"{path} is a {type(tree).__name__}, and a file holds only tensors and plain values")
        return leaf
    if any(leaf is tree for _, leaf in trees.leaves(tree)):
        raise NoFile(f"{path} refers back to itself, which a file cannot hold")
    if odd := [key for key in children if type(key) not in _PLAIN]:
        raise NoFile(f"{path} has a {type(odd[0]).__name__} as a key, which a file cannot hold")
    nodes = tuple(
        describe(child, names, path + trees.label(key), with_texts=with_texts) for key, child in children.items()
    )
    kind = type(tree)
    own = None if kind in (dict, OrderedDict) else f"{kind.__module__}:{kind.__qualname__}"
    if isinstance(tree, Mapping):
        return Node("dict", own, tuple(children), nodes)
    if isinstance(tree, tuple):
        fields = getattr(tree, "_fields", None) or getattr(tree, "__match_args__", ())
        return Node("tuple", own if fields else None, tuple(fields), nodes)
    return (
        Node("list", children=nodes) if isinstance(tree, list | deque) else Node("object", own, tuple(children), nodes)
    )


def leaf_node(leaf: Any) -> Node | None:
    if isinstance(leaf, float) and not math.isfinite(leaf):
        return Node("float", str(leaf))
    if type(leaf) is str:
        return Node("digest", texts.digest(leaf))
    if type(leaf) in _PLAIN:
        return Node("value", leaf)
    if isinstance(leaf, torch.dtype):
        return Node("dtype", type_name(leaf))
    if isinstance(leaf, torch.device):
        return Node("device", str(leaf))
    # A key-value cache keeps the class of its layers.
    return Node("code", leaf.__qualname__) if isinstance(leaf, type) else None


def leaf_value(node: Node) -> Any:
    makers: dict[str, Callable[[Any], Any]] = {"float": float, "dtype": type_named, "device": torch.device}
    return makers[node.kind](node.value) if node.kind in makers else node.value


def is_value(node: Node, value: Any) -> bool:
    return leaf_node(value) == node or (node.kind == "value" and type(value) in _PLAIN and value == node.value)


def type_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def type_named(name: str) -> torch.dtype:
    dtype = vars(torch).get(name)
    if not isinstance(dtype, torch.dtype):
        raise ValueError(f"torch has no type {name!r}")
    return dtype


def gather(node: Node, value: Any, path: str, found: dict[Any, torch.Tensor]) -> None:
    """Put the value's tensors into `found`, by name. All else must be as it was when the model was converted."""
    if node.kind == "tensor":
        if not isinstance(value, torch.Tensor):
            raise Mismatch(f"{path} must be a tensor, not {type(value).__name__}")
        found[node.value] = value
    elif node.kind in ("value", "float", "digest", "dtype"):
        if not is_value(node, value):
            fixed = "another text" if node.kind == "digest" else repr(leaf_value(node))
            is_shown = isinstance(value, bool | int | float | torch.dtype | None)
            shown = (
                f", and is {value!r}"
                if is_shown
                else ""
                if type(value) is str
                else f", and is a {type(value).__name__}"
            )
            raise Mismatch(f"{path} was fixed at {fixed} when the model was converted{shown}")
    elif node.kind in ("tuple", "list", "dict", "object"):
        keys = node.keys if node.kind in ("dict", "object") else range(len(node.children))
        children = trees.children_of(value)
        if children is None or children.keys() != set(keys):
            raise Mismatch(f"{path} must hold {', '.join(map(repr, keys)) or 'nothing'}, as it did when it was saved")
        for key, child in zip(keys, node.children, strict=True):
            gather(child, children[key], path + trees.label(key), found)


def builder(node: Node, positions: Mapping[Any, int]) -> Builder:
    """A function that puts flat tensors into the structure. `positions` says where each name is among them."""
    if node.kind == "tensor":
        position = positions[node.value]
        return lambda tensors: tensors[position]
    if node.kind not in ("tuple", "list", "dict", "object"):
        value = leaf_value(node)
        return lambda _: value
    make, parts = _container(node), [builder(child, positions) for child in node.children]
    return lambda tensors: make([part(tensors) for part in parts])


def _container(node: Node) -> Callable[[list[Any]], Any]:
    keys: Any = node.keys
    if node.value is None:
        plain: dict[str, Any] = {"tuple": tuple, "list": list}
        return plain.get(node.kind) or (lambda values: dict(zip(keys, values, strict=True)))
    module, _, name = str(node.value).partition(":")
    # Nothing is imported, and only classes that are records are used, so a manifest cannot have code run.
    known: Any = sys.modules.get(module)
    for part in name.split("."):
        known = getattr(known, "__dict__", {}).get(part)
    known = known if isinstance(known, type) else None
    if node.kind == "tuple":
        is_same = known and issubclass(known, tuple) and getattr(known, "_fields", None) == keys
        record = known if is_same else namedtuple(name.rpartition(".")[2], keys, rename=True)  # type: ignore[misc]
        return lambda values: tuple.__new__(record, values)
    if not (dataclasses.is_dataclass(known) and {field.name for field in dataclasses.fields(known)} >= set(keys)):
        known = None
    if node.kind == "dict":
        return lambda values: _mapping(known if known and issubclass(known, OrderedDict) else Fields, keys, values)
    return lambda values: _with_attributes(object.__new__(known) if known else SimpleNamespace(), keys, values)


def _mapping(kind: Any, keys: Sequence[Any], values: Sequence[Any]) -> Any:
    made: Any = OrderedDict.__new__(kind)
    for key, value in zip(keys, values, strict=True):
        OrderedDict.__setitem__(made, key, value)
        # A key such as `values` must not hide the method.
        if kind is not Fields or not hasattr(Fields, str(key)):
            made.__dict__[str(key)] = value
    return made


def _with_attributes(made: Any, keys: Sequence[str], values: Sequence[Any]) -> Any:
    for key, value in zip(keys, values, strict=True):
        object.__setattr__(made, key, value)
    return made
