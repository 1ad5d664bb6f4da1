"""From the model that NNCF quantised throughout to one with some layers in float."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import numpy as np

from ...shared.processor import sums_can_overflow
from .layers import operators, readers_of, source_of

ROUNDING = "FakeQuantize"
# The plugin takes this order for a change of layout, for which it has a fast kernel.
_CHANNELS_FIRST = [0, 3, 1, 2]


def with_only(quantized: Any, layers: Collection[str], in_int8: Collection[str]) -> Any:
    """A copy in which, of the named `layers`, only those `in_int8` are quantised. Their weights become integers."""
    model = quantized.clone()
    _remove_unneeded_rounding(model, layers, in_int8)
    for node in model.get_ordered_ops():
        if node.get_friendly_name() in in_int8 and source_of(node, 1).get_type_name() == ROUNDING:
            integers, scales = _integers(source_of(node, 1))
            if _is_faster_as_convolution(node, scales):
                _replace_by_convolution(node, _weights(integers[..., None, None], scales[..., None, None]))
            else:
                node.input(1).replace_source_output(_weights(integers, scales).output(0))
    model.validate_nodes_and_infer_types()
    return model


def with_int8_weights(source: Any, in_int8: Collection[str]) -> Any:
    """A copy of the float model in which these matmuls keep their weights as integers, with a scale for each output."""
    model = source.clone()
    for node in model.get_ordered_ops():
        if node.get_friendly_name() in in_int8:
            weight = source_of(node, 1).data
            largest = np.abs(weight).max(-1 if node.get_attributes()["transpose_b"] else -2, keepdims=True)
            scales = np.where(largest > 0, largest / 127, 1).astype(np.float32)
            integers = np.rint(weight / scales).astype(np.int8)
            node.input(1).replace_source_output(_weights(integers, scales).output(0))
    model.validate_nodes_and_infer_types()
    return model


def _remove_unneeded_rounding(model: Any, layers: Collection[str], in_int8: Collection[str]) -> None:
    """Rounding is for the layers that it leads to, or, as before a residual sum, for those of the next rounding."""
    direct: dict[str, bool] = {}
    after_one: dict[str, bool] = {}
    for node in reversed(model.get_ordered_ops()):
        key, kind = node.get_name(), node.get_type_name()
        readers = [(port, port.get_node().get_name()) for port in readers_of(node)]
        if node.get_friendly_name() in layers or kind == "ShapeOf":
            direct[key] = after_one[key] = node.get_friendly_name() in in_int8
            continue
        leads_to_int8 = any(direct.get(reader) for _, reader in readers)
        if kind != ROUNDING:
            direct[key], after_one[key] = leads_to_int8, any(after_one.get(reader) for _, reader in readers)
            continue
        direct[key], after_one[key] = False, leads_to_int8
        for port, reader in readers:
            if not after_one.get(reader):
                port.replace_source_output(node.input_value(0))


def _integers(rounding: Any) -> tuple[Any, Any]:
    """NNCF rounds weights to an odd number of levels around zero."""
    weight, _, high, *_ = (value.get_node().data for value in rounding.input_values())
    largest = rounding.get_attributes()["levels"] // 2
    scales = (high / largest).astype(np.float32)
    return np.clip(np.rint(weight / scales), -largest, largest).astype(np.int8), scales


def _weights(integers: Any, scales: Any) -> Any:
    return operators.multiply(operators.convert(operators.constant(integers), "f32"), operators.constant(scales))


def _is_faster_as_convolution(node: Any, scales: Any) -> bool:
    """Without VNNI, OpenVINO's int8 matmul is hardly faster than its float one. A 1x1 convolution is twice as fast."""
    if node.get_type_name() != "MatMul" or not sums_can_overflow():
        return False
    given = node.get_attributes()
    is_linear = given["transpose_b"] and not given["transpose_a"] and len(node.get_input_shape(1)) == 2
    return bool(is_linear and scales.ndim == 2)


def _replace_by_convolution(matmul: Any, weights: Any) -> None:
    """`weights` has the convolution's shape. The bias moves too, so that it stays part of the kernel."""
    given, (outputs, inputs) = matmul.input_value(0), matmul.get_input_shape(1)
    image = operators.transpose(operators.reshape(given, [1, 1, -1, inputs], False), _CHANNELS_FIRST)
    result, last = operators.convolution(image, weights, [1, 1], [0, 0], [0, 0], [1, 1]), matmul
    if add := _bias_after(matmul, outputs):
        result, last = operators.add(result, operators.constant(source_of(add, 1).data.reshape(1, -1, 1, 1))), add
    # This only undoes the kernel's own layout, which costs nothing if the shapes are fixed, and else one copy.
    rows = operators.transpose(result, [0, 2, 3, 1])
    if given.get_partial_shape().is_static:
        shape = list(last.get_output_shape(0))
    else:
        leading = operators.slice(operators.shape_of(given), [0], [-1], [1])
        shape = operators.concat([leading, operators.constant(np.array([outputs], np.int64))], 0)
    output = operators.reshape(rows, shape, False).output(0)
    output.get_tensor().set_names(last.output(0).get_names())
    for port in readers_of(last):
        port.replace_source_output(output)


def _bias_after(matmul: Any, outputs: int) -> Any:
    readers = [port.get_node() for port in readers_of(matmul)]
    if len(readers) != 1 or readers[0].get_type_name() != "Add":
        return None
    add, bias = readers[0], source_of(readers[0], 1)
    rank = len(matmul.get_output_partial_shape(0))
    is_bias = bias.get_type_name() == "Constant" and 0 < bias.data.ndim <= rank
    return add if is_bias and bias.data.size == bias.data.shape[-1] == outputs else None
