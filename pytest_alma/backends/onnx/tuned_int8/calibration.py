"""Scales for int8: the ranges of a graph's activations on calibration data, and its weights as integers."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ....jobs.calls import Call
from ...shared import graphs
from ...shared.graphs import Runner
from .editing import Source, node_for

_FIGURES = ("ReduceMin", "ReduceMax", "ReduceL2")
SEVEN_BITS, EIGHT_BITS = 64, 127


@dataclass(frozen=True)
class Statistics:
    """For an activation, or for each of its channels: the least and the greatest value, and the mean square."""

    low: Any
    high: Any
    power: Any


def observed(
    source: Source, load: Callable[[Any], Runner], calls: Sequence[Call], names: Collection[str], *, by_channel: bool
) -> dict[str, Statistics]:
    """The graph reduces the activations itself, since all of them at once may not fit in memory."""
    if not names:
        return {}
    names, nodes = sorted(names), list(source.nodes)
    for name in names:
        if by_channel:
            nodes.append(node_for("Flatten", [name], f"{name}/rows", axis=-1))
            nodes += [source.reduction(kind, f"{name}/rows", f"{name}/{kind}", 0) for kind in _FIGURES]
        else:
            nodes += [node_for(kind, [name], f"{name}/{kind}", keepdims=0) for kind in _FIGURES]
    nodes += [node_for("Shape", [name], f"{name}/shape") for name in names]
    run = load(source.variant(nodes, [f"{name}/{kind}" for name in names for kind in (*_FIGURES, "shape")]))
    answers = [run(*graphs.as_float32(call.args)) for call in calls]
    found = {}
    for position, name in enumerate(names):
        *figures, shapes = ([answer[4 * position + part].numpy() for answer in answers] for part in range(4))
        low, high, norm = (np.nan_to_num(np.stack(same).astype(np.float64), posinf=0, neginf=0) for same in figures)
        values = sum(int(shape.prod()) for shape in shapes) / low[0].size
        found[name] = Statistics(low.min(0), high.max(0), np.square(norm).sum(0) / max(values, 1))
    return found


def rounded(weight: Any, axis: int, largest: int) -> tuple[Any, Any]:
    """The integers, and a scale for each index of `axis`."""
    others = tuple(other for other in range(weight.ndim) if other != axis)
    sizes = np.abs(weight).max(others, keepdims=True)
    scales = np.where(sizes > 0, sizes / largest, (sizes.max() or 1) / largest).astype(np.float32)
    return np.rint(weight / scales).astype(np.int8), scales.reshape(-1)
