"""Matmuls in int8. Their inputs are scaled in each call, which costs little and is more exact than a fixed scale."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import onnx

from ...shared.processor import sums_can_overflow
from .calibration import EIGHT_BITS, SEVEN_BITS, Statistics, rounded
from .editing import Source, attributes, node_for

_STRENGTHS = (0.4, 0.5, 0.6, 0.7, 0.8, 0.9)
# Smoothing costs a pass over the input.
_LEAST_GAIN = 1.25
# A channel that was quiet during calibration may not always be, and must not be amplified without bound.
_QUIETEST = 0.1


def weight_of(node: Any, source: Source) -> Any:
    """With a row for each input channel. None if the node is no plain product with float32 weights."""
    given = attributes(node) if node.op_type == "Gemm" else {}
    is_plain = (given.get("transA", 0), given.get("alpha", 1), given.get("beta", 1)) == (0, 1, 1)
    weight = source.value(node.input[1]) if node.op_type in ("MatMul", "Gemm") and is_plain else None
    if weight is None or weight.ndim != 2 or weight.dtype != np.float32:
        return None
    return weight.T if given.get("transB") else weight


class Matmuls:
    """Layers go by the name of their output. Those that share an input share its smoothing and its rounding."""

    def __init__(self, source: Source, layers: Sequence[Any], seen: Mapping[str, Statistics]) -> None:
        self._preparations: dict[str, list[Any]] = {}
        self._products: dict[str, list[Any]] = {}
        largest = SEVEN_BITS if sums_can_overflow() else EIGHT_BITS
        for name in dict.fromkeys(node.input[0] for node in layers):
            sharing = [node for node in layers if node.input[0] == name]
            weights = [weight_of(node, source) for node in sharing]
            divisors = _smoothing(seen[name], np.concatenate(weights, 1), largest)
            self._preparations[name] = _preparation(name, divisors, source)
            for node, weight in zip(sharing, weights, strict=True):
                integers, scales = rounded(weight if divisors is None else weight * divisors[:, None], 1, largest)
                self._products[node.output[0]] = _product(node, source.constant(integers), source.constant(scales))

    def applied(self, nodes: Sequence[Any], in_int8: Collection[str]) -> list[Any]:
        result, waiting = [], dict(self._preparations)
        for node in nodes:
            if node.output[0] in in_int8 and node.output[0] in self._products:
                result += waiting.pop(node.input[0], []) + self._products[node.output[0]]
            else:
                result.append(node)
        return result


def _preparation(name: str, divisors: Any, source: Source) -> list[Any]:
    parts = f"{name}/integers", f"{name}/scale", f"{name}/zero"
    if divisors is None:
        return [node_for("DynamicQuantizeLinear", [name], *parts)]
    smoothed = node_for("Mul", [name, source.constant(1 / divisors)], f"{name}/smoothed")
    return [smoothed, node_for("DynamicQuantizeLinear", smoothed.output, *parts)]


def _product(node: Any, integers: str, scales: str) -> list[Any]:
    """ONNX Runtime makes one kernel of these."""
    name, out, bias = node.input[0], node.output[0], list(filter(None, node.input[2:]))
    nodes = [
        node_for("MatMulInteger", [f"{name}/integers", integers, f"{name}/zero"], f"{out}/sums"),
        node_for("Cast", [f"{out}/sums"], f"{out}/unscaled", to=onnx.TensorProto.FLOAT),
        node_for("Mul", [f"{name}/scale", scales], f"{out}/scales"),
        node_for("Mul", [f"{out}/unscaled", f"{out}/scales"], f"{out}/unbiased" if bias else out),
    ]
    return [*nodes, node_for("Add", [f"{out}/unbiased", *bias], out)] if bias else nodes


def _smoothing(seen: Statistics, weight: Any, largest_weight: int) -> Any:
    """Moves the outliers of a matmul's input into its weights, as far as that lowers the rounding noise.

    It gives what to divide each input channel by, and to multiply its row of `weight` by. None if it does not pay.
    """
    sizes = np.abs(weight)
    inputs, weights = _floored(np.maximum(seen.high, -seen.low)), _floored(sizes.max(1))
    energy = np.square(weight).sum(1, dtype=np.float64)

    def noise(by: Any) -> float:
        input_step = (max((seen.high / by).max(), 0) - min((seen.low / by).min(), 0)) / 255
        weight_steps = (sizes * by[:, None]).max(0).astype(np.float64) / largest_weight
        return float(input_step**2 * (energy * by**2).sum() + (seen.power / by**2).sum() * (weight_steps**2).sum())

    best = min((inputs**strength / weights ** (1 - strength) for strength in _STRENGTHS), key=noise)
    return best if _LEAST_GAIN * noise(best) < noise(np.ones_like(best)) else None


def _floored(sizes: Any) -> Any:
    positive = sizes[sizes > 0]
    return np.maximum(sizes, _QUIETEST * np.median(positive) if positive.size else 1).astype(np.float32)
