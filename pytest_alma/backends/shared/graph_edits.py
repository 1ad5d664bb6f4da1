"""Edited copies of fx graphs. The source and its weights stay as they are."""

from __future__ import annotations

import copy
from collections.abc import Callable
from operator import attrgetter
from typing import Any

import torch
from torch import fx, nn

HALF_TYPES = (torch.float16, torch.bfloat16)

_ASSERTIONS = ("aten._assert_", "aten.sym_constrain_range", "_guards_fn")


def widened(module: fx.GraphModule) -> fx.GraphModule:
    """An exported graph with float32 wherever it had a half type."""
    return _edited(
        module,
        lambda tensor: tensor.float() if tensor.dtype in HALF_TYPES else tensor,
        lambda value: torch.float32 if isinstance(value, torch.dtype) and value in HALF_TYPES else value,
    )


def moved(model: nn.Module, device: torch.device) -> nn.Module:
    """`model.to(device)`, which alone would miss the devices and constants that a graph has baked in."""
    if not isinstance(model, fx.GraphModule):
        return model.to(device)
    return _edited(
        model, lambda tensor: tensor.to(device), lambda value: device if isinstance(value, torch.device) else value
    )


def without_assertions(module: fx.GraphModule) -> fx.GraphModule:
    """torch.export's checks of shapes and types are operators that other runtimes lack."""
    return _edited(module, lambda tensor: tensor, lambda value: value)


def _edited(
    module: fx.GraphModule, edit_weight: Callable[[torch.Tensor], torch.Tensor], edit_argument: Callable[[Any], Any]
) -> fx.GraphModule:
    graph, attributes = copy.deepcopy(module.graph), {}
    for node in list(graph.nodes):
        if str(node.target).startswith(_ASSERTIONS) and not node.users:
            graph.erase_node(node)
            continue
        if node.target is torch.ops.aten.view.default:
            node.target = torch.ops.aten.reshape.default  # strides differ between devices and types
        node.args, node.kwargs = fx.node.map_aggregate((node.args, node.kwargs), edit_argument)
        if node.op in ("get_attr", "call_module") and node.target not in attributes:
            held = attrgetter(node.target)(module)
            if isinstance(held, fx.GraphModule):
                held = _edited(held, edit_weight, edit_argument)
            elif isinstance(held, torch.Tensor):
                held = edit_weight(held.detach())
            attributes[node.target] = held
    return fx.GraphModule(attributes, graph).eval()
