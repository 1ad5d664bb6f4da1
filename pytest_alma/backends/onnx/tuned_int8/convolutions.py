"""Convolutions in int8, with calibrated scales. ONNX Runtime has no fast kernel for any others."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from ...shared.processor import sums_can_overflow
from .calibration import EIGHT_BITS, SEVEN_BITS, Statistics, rounded
from .editing import Source, names_read_by, node_for, rewired

_CLAMPS = ("Relu", "Clip")


def weight_of(node: Any, source: Source) -> Any:
    """None if the node is no convolution with constant float32 weights."""
    values = [source.value(name) for name in node.input[1:] if name] if node.op_type == "Conv" else [None]
    return values[0] if all(value is not None and value.dtype == np.float32 for value in values) else None


def carriers(nodes: Sequence[Any], layers: Collection[str]) -> dict[str, list[str]]:
    """The layers and the operators between them that can stay in int8: their activations, by their output."""
    found: dict[str, list[str]] = {}
    for node in nodes:
        given = list(node.input if node.op_type in ("Add", "Concat") else node.input[:1])
        can_follow = node.op_type in (*_CLAMPS, "MaxPool", "Add", "Concat") and len(node.output) == 1
        if node.output[0] in layers or (can_follow and all(name in found for name in given)):
            found[node.output[0]] = given
    return found


class Convolutions:
    """Layers go by the name of their output.

    Where sums can overflow, weights have 7 bits. With `bold` they keep 8 after a ReLU, whose values are mostly small.
    """

    def __init__(self, source: Source, layers: Sequence[Any], seen: Mapping[str, Statistics], *, bold: bool) -> None:
        self._outputs = source.outputs
        grids = {name: _grid(one) for name, one in seen.items()}
        for node in source.nodes:
            if node.op_type == "MaxPool" and node.input[0] in grids:  # it then works on the integers as they are
                grids[node.output[0]] = grids[node.input[0]]
        self._grids = {name: [source.constant(part) for part in grid] for name, grid in grids.items()}
        self._weights = {}
        for node in layers:
            scale, zero = grids[node.input[0]]
            largest = SEVEN_BITS if sums_can_overflow() and (zero or not bold) else EIGHT_BITS
            self._weights[node.output[0]] = _weights(node, source, scale, largest)

    def applied(self, nodes: Sequence[Any], in_int8: Collection[str]) -> list[Any]:
        chosen = carriers(nodes, self._weights.keys() & in_int8)
        readers = Counter([*names_read_by(nodes), *self._outputs])
        # A clamp becomes part of the kernel before it, since rounding to its range clamps too.
        fused = {node.input[0] for node in nodes if node.op_type in _CLAMPS and readers[node.input[0]] == 1}
        result, entered = [], set()
        for node in nodes:
            out = node.output[0]
            if out not in chosen:
                result += _kept_in_float(node) if node.op_type == "Conv" and node.input[0] in chosen else [node]
                continue
            inputs = list(node.input)
            if out in self._weights:
                result += self._weights[out]
                inputs[1:] = [weights.output[0] for weights in self._weights[out]]
                if (name := inputs[0]) not in chosen:
                    inputs[0] = f"{name}/rounded"
                    result += [] if name in entered else self._rounding(name, name, inputs[0])
                    entered.add(name)
            if out in fused and node.op_type in ("Conv", "Add"):
                result.append(rewired(node, inputs, [out]))
            else:
                result += [rewired(node, inputs, [f"{out}/exact"]), *self._rounding(out, f"{out}/exact", out)]
        return result

    def _rounding(self, name: str, given: str, output: str) -> list[Any]:
        return [
            node_for("QuantizeLinear", [given, *self._grids[name]], f"{name}/on_grid"),
            node_for("DequantizeLinear", [f"{name}/on_grid", *self._grids[name]], output),
        ]


def _kept_in_float(node: Any) -> list[Any]:
    """ONNX Runtime would itself quantise a convolution that stands right between two roundings. A copy parts them."""
    copy = node_for("Sum", node.input[:1], f"{node.output[0]}/in_float")
    return [copy, rewired(node, [*copy.output, *node.input[1:]], node.output)]


def _grid(seen: Statistics) -> tuple[Any, Any]:
    """The scale and the zero point."""
    low, high = min(float(seen.low.min()), 0), max(float(seen.high.max()), 0)
    scale = (high - low) / 255 or 1
    return np.array(scale, np.float32), np.array(round(-low / scale), np.uint8)


def _weights(node: Any, source: Source, input_scale: Any, largest: int) -> list[Any]:
    weight, *biases = (source.value(name) for name in node.input[1:] if name)
    integers, scales = rounded(weight, 0, largest)
    parts = [(integers, scales)]
    for bias in biases:
        # Batch norm leaves channels with almost no weights, whose bias would not fit in 32 bits at their scale.
        wider = np.maximum(scales, np.abs(bias) / input_scale / 2**30)
        integers = np.rint(weight / wider.reshape(-1, *[1] * (weight.ndim - 1))).astype(np.int8)
        parts = [(integers, wider), (np.rint(bias / (wider * input_scale)).astype(np.int32), wider * input_scale)]
    return [
        node_for(
            "DequantizeLinear",
            [source.constant(array) for array in (values, steps, np.zeros(len(steps), values.dtype))],
            f"{node.output[0]}/weights_{position}",
            axis=0,
        )
        for position, (values, steps) in enumerate(parts)
    ]
