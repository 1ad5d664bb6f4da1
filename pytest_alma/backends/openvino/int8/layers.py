"""The operators of an OpenVINO model that have weights. This imports NNCF with its usage reports off."""

from __future__ import annotations

import os
from typing import Any
from unittest.mock import patch

from ..runtime import NO_TELEMETRY, openvino

with patch.dict(os.environ, {**NO_TELEMETRY, "NNCF_CI": "1"}):
    import nncf
    from nncf.quantization import range_estimator
    from nncf.quantization.algorithms.smooth_quant.algorithm import SmoothQuant
    from openvino import opset13 as operators

__all__ = ["SmoothQuant", "nncf", "openvino", "operators", "range_estimator"]

QUANTIZABLE = ("MatMul", "Convolution", "GroupConvolution")
OTHERS = (
    *("ConvolutionBackpropData", "GroupConvolutionBackpropData"),
    *("LSTMSequence", "GRUSequence", "RNNSequence", "LSTMCell", "GRUCell", "RNNCell"),
)


def quantizable(model: Any) -> list[Any]:
    return [node for node in model.get_ordered_ops() if node.get_type_name() in QUANTIZABLE and _has_weights(node)]


def is_linear(node: Any) -> bool:
    return bool(node.get_type_name() == "MatMul" and source_of(node, 1).data.ndim == 2)


def count(model: Any) -> int:
    """With those that stay in float in any case."""
    constants, found = set(), 0
    for node in model.get_ordered_ops():
        kind, given = node.get_type_name(), [value.get_node().get_name() in constants for value in node.input_values()]
        if kind == "Constant" or (given and all(given)):
            constants.add(node.get_name())
        else:
            found += kind in OTHERS or (kind in QUANTIZABLE and any(given))
    return found


def source_of(node: Any, position: int) -> Any:
    return node.input_value(position).get_node()


def readers_of(node: Any) -> list[Any]:
    """The input ports that take one of its outputs."""
    return [port for output in node.outputs() for port in output.get_target_inputs()]


def _has_weights(node: Any) -> bool:
    weight = source_of(node, 1)
    return bool(weight.get_type_name() == "Constant" and weight.get_element_type().get_type_name() == "f32")
