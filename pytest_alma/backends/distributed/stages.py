"""Cut a model's graph into runs of about equal cost."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import fx
from torch.utils.flop_counter import FlopCounterMode

from ...errors import Unavailable
from ...jobs import trees
from ...results import units

# As a share of one stage's cost: how much less even a cut may be, if less data then has to cross it.
_LEEWAY = 0.1


@dataclass(frozen=True)
class Stage:
    """`module(*received, *model_inputs)` returns the tensors to send on, and then the model's outputs that it makes.

    `received` and `sent` are examples. `gives` holds those outputs' positions among the model's.
    """

    module: fx.GraphModule
    received: tuple[torch.Tensor, ...]
    sent: tuple[torch.Tensor, ...]
    gives: tuple[int, ...]


def cut(model: fx.GraphModule, inputs: Sequence[torch.Tensor], count: int) -> list[Stage]:
    """`model` takes and returns flat tuples of tensors."""
    run = _Run(model)
    with run.flops:
        run.run(*trees.clone(list(inputs)))
    nodes = [node for node in model.graph.nodes if node.op.startswith("call_")]
    place = {node: index for index, node in enumerate(nodes)}
    last_use = {node: max((place.get(user, -1) for user in node.users), default=-1) for node in nodes}
    crossing: list[list[fx.Node]] = [[]]
    for index, node in enumerate(nodes):
        crossing.append([one for one in (*crossing[-1], node) if last_use[one] > index])
    widths = [run.bytes_of(live) for live in crossing]
    bounds = [0, *_cuts([0, *accumulate(run.costs[node] for node in nodes)], widths, count), len(nodes)]
    outputs: list[fx.Node] = list(model.graph.output_node().args[0])  # type: ignore[arg-type]
    stages = []
    for start, end in pairwise(bounds):
        # An output that is an input or a weight comes from the first stage.
        gives = tuple(index for index, node in enumerate(outputs) if start <= place.get(node, 0) < end)
        module = _module(model, crossing[start], nodes[start:end], crossing[end], [outputs[at] for at in gives])
        received, sent = (tuple(map(run.example, crossing[at])) for at in (start, end))
        stages.append(Stage(module, received, sent, gives))
    return stages


class _Run(fx.Interpreter):
    """Notes each node's cost, and the shape of its value if that is one tensor."""

    def __init__(self, model: fx.GraphModule) -> None:
        super().__init__(model)
        self.flops = FlopCounterMode(display=False)
        self.costs: dict[fx.Node, int] = {}
        self._kinds: dict[fx.Node, tuple[torch.Size, torch.dtype, torch.device]] = {}

    def run_node(self, node: fx.Node) -> Any:
        before = self.flops.get_total_flops()
        value = super().run_node(node)
        # The counter knows only products, and other operators cost about one step for each value.
        self.costs[node] = self.flops.get_total_flops() - before + sum(t.numel() for t in trees.tensors(value))
        if isinstance(value, torch.Tensor):
            self._kinds[node] = value.shape, value.dtype, value.device
        return value

    def example(self, node: fx.Node) -> torch.Tensor:
        shape, dtype, device = self._kinds[node]
        return torch.zeros(shape, dtype=dtype, device=device)

    def bytes_of(self, nodes: Sequence[fx.Node]) -> int | None:
        """None unless they can be sent."""
        if not nodes or not all(node in self._kinds for node in nodes):
            return None
        return sum(self._kinds[node][0].numel() * self._kinds[node][1].itemsize for node in nodes)


def _cuts(spent: Sequence[int], widths: Sequence[int | None], count: int) -> list[int]:
    """The nodes that begin a stage, but for the first. `spent` and `widths` have an entry for each gap."""
    possible = [index for index, width in enumerate(widths) if width is not None]
    if len(possible) < count - 1:
        places = units.counted(len(possible), "place")
        raise Unavailable(f"the model cannot be cut into {count} stages: it has {places} where only tensors pass")
    found = []
    for remaining in range(count - 1, 0, -1):
        target = spent[-1] * (count - remaining) / count
        misses = {index: abs(spent[index] - target) for index in possible[: len(possible) - remaining + 1]}
        allowed = min(misses.values()) + _LEEWAY * spent[-1] / count
        found.append(min((widths[index], miss, index) for index, miss in misses.items() if miss <= allowed)[2])
        possible = [index for index in possible if index > found[-1]]
    return found


def _module(
    model: fx.GraphModule,
    received: Sequence[fx.Node],
    nodes: Sequence[fx.Node],
    sent: Sequence[fx.Node],
    outputs: Sequence[fx.Node],
) -> fx.GraphModule:
    graph = fx.Graph()
    taken = (*received, *model.graph.find_nodes(op="placeholder"))
    copies = {node: graph.placeholder(f"given_{index}") for index, node in enumerate(taken)}

    def copy_of(node: fx.Node) -> fx.Node:
        if node not in copies:
            copies[node] = graph.node_copy(node, copy_of)
            # What was received is contiguous, and may not have been so where the graph was captured.
            if node.target is torch.ops.aten.view.default:
                copies[node].target = torch.ops.aten.reshape.default
        return copies[node]

    for node in nodes:
        copy_of(node)
    packed = [graph.call_method("contiguous", (copy_of(node),)) for node in sent]
    graph.output((*packed, *map(copy_of, outputs)))
    return fx.GraphModule(model, graph)
