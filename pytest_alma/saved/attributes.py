"""The original's plain attributes, which the code around a model reads: `config`, `dtype`, a number of classes."""

from __future__ import annotations

import os
from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch
from torch import nn

from ..jobs import trees
from ..results import texts
from . import structures
from .manifest import Node

# Beyond this many values, an attribute is data.
_MOST_VALUES = 64
_DEPTH = 4
_FIELDS = f"{structures.__name__}:{structures.Fields.__name__}"


def described(module: nn.Module, given_texts: Collection[str]) -> dict[str, Node]:
    """A text may be a secret, so only a `config` that Hugging Face's libraries would publish keeps any."""
    found = {}
    for name, value in vars(module).items():
        leaves = [leaf for _, leaf in trees.leaves(value)] if _is_public(name) and _is_plain(value) else [""]
        if len(leaves) <= _MOST_VALUES and not any(isinstance(leaf, str) for leaf in leaves):
            found[name] = structures.describe(value, iter(()), name)
    if weight := [one for one in module.parameters() if one.is_floating_point()][:1]:
        found["dtype"] = Node("dtype", structures.type_name(weight[0].dtype))
    config, hidden = getattr(module, "config", None), dict.fromkeys(given_texts, "")
    is_published = hasattr(config, "to_json_string") or hasattr(module, "to_json_string")

    def may_stay(text: str) -> bool:
        return is_published and not os.path.isabs(text) and texts.masked(text, hidden) == text

    if config is not None and (node := _config(config, may_stay, _DEPTH)):
        found["config"] = node
    return found


def rebuilt(nodes: Mapping[str, Node]) -> dict[str, Any]:
    return {name: structures.builder(node, {})(()) for name, node in nodes.items() if _is_public(name)}


def _is_public(name: object) -> bool:
    return not str(name).startswith("_") and name != "training" and not hasattr(nn.Module, str(name))


def _is_plain(value: Any) -> bool:
    if type(value) in (list, tuple):
        return all(map(_is_plain, value))
    return type(value) in (bool, int, float, str, type(None), torch.dtype)


def _config(value: Any, may_stay: Callable[[str], bool], depth: int) -> Node | None:
    """A configuration's entries can be read as keys and as attributes, whatever class it had."""
    if isinstance(value, str):
        return Node("value", value) if may_stay(value) else None
    children = value.to_dict() if hasattr(type(value), "to_dict") else trees.children_of(value)
    if children is None or not depth:
        return structures.leaf_node(value) if _is_plain(value) else None
    nodes = {
        key: _config(child, may_stay, depth - 1) for key, child in children.items() if not str(key).startswith("_")
    }
    kept = {key: node for key, node in nodes.items() if node and isinstance(key, str | int)}
    if isinstance(value, list | tuple):
        kind: Any = "list" if isinstance(value, list) else "tuple"
        return Node(kind, children=tuple(kept.values())) if len(kept) == len(value) else None
    return Node("dict", _FIELDS, tuple(kept), tuple(kept.values()))
