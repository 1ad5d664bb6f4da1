"""Post-training quantisation of exported graphs (PT2E)."""

from __future__ import annotations

from typing import Any

import torch
from torch import fx
from torch._higher_order_ops.out_dtype import out_dtype
from torchao.quantization.pt2e import HistogramObserver, MinMaxObserver
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e
from torchao.quantization.pt2e.quantizer import QuantizationAnnotation, QuantizationSpec, Quantizer
from torchao.quantization.pt2e.reference_representation_rewrite import reference_representation_rewrite

from ...worker.context import Context
from ..shared import layers
from ..shared.workarounds import with_inert_modes

aten = torch.ops.aten
_QUANTIZABLE = (aten.linear.default, aten.conv1d.default, aten.conv2d.default, aten.conv3d.default)
_OTHER_LAYERS = (
    *("conv1d", "conv2d", "conv3d", "conv_transpose1d", "conv_transpose2d", "conv_transpose3d", "convolution"),
    *("bilinear", "lstm", "gru", "rnn_tanh", "rnn_relu"),
)


class PerTensorQuantizer(Quantizer):  # type: ignore[misc]
    """int8 inputs and weights for each linear layer and convolution, with one scale per tensor."""

    activation = QuantizationSpec(
        torch.int8, HistogramObserver.with_args(eps=2**-20), -128, 127, torch.per_tensor_affine
    )
    weight = QuantizationSpec(torch.int8, MinMaxObserver.with_args(eps=2**-20), -127, 127, torch.per_tensor_symmetric)

    def __init__(self, *, linear_outputs: bool) -> None:
        self.outputs = {aten.linear.default: self.activation} if linear_outputs else {}

    def annotate(self, model: fx.GraphModule) -> fx.GraphModule:
        for node in model.graph.nodes:
            if node.target in _QUANTIZABLE and _is_stored(node.args[1]):
                inputs = {node.args[0]: self.activation, node.args[1]: self.weight}
                output = self.outputs.get(node.target)
                node.meta["quantization_annotation"] = QuantizationAnnotation(inputs, output, _annotated=True)
        return model

    def validate(self, model: fx.GraphModule) -> None:
        """Required of a quantizer; `quantized` counts the result instead."""


def simulate(model: fx.GraphModule, context: Context, *, integer_arithmetic: bool) -> fx.GraphModule:
    # The integer form of a linear layer ends in int8, so it needs a scale for its output too.
    model = quantized(model, context, PerTensorQuantizer(linear_outputs=integer_arithmetic))
    if integer_arithmetic:
        model = reference_representation_rewrite(model)
        _round_through_float(model, torch.float32 if context.device.type == "mps" else torch.float64)
    context.note("int8 is only simulated: this shows its error, not its speed")
    return with_inert_modes(model)


def quantized(model: fx.GraphModule, context: Context, quantizer: Quantizer) -> fx.GraphModule:
    """The graph with quantise and dequantise operators, calibrated on the workload."""
    _express_as_linear(model)
    _label_linear_layers(model)
    total = sum(map(_is_layer, model.graph.nodes))
    observed = prepare_pt2e(model, quantizer)
    layers.run_watching(observed, context)
    converted: fx.GraphModule = convert_pt2e(observed)
    _drop_unread_weights(converted)
    changed = sum(node.target in _QUANTIZABLE and _is_dequantized(node.args[1]) for node in converted.graph.nodes)
    layers.require_some(changed, total, "a linear layer or a convolution")
    layers.report(context, changed, total, "have int8 weights and calibrated int8 inputs")
    return with_inert_modes(converted)


def _express_as_linear(model: fx.GraphModule) -> None:
    """GPT-2 and its kin multiply by a transposed weight with `addmm`, which no quantizer looks at."""
    for number, node in enumerate(model.graph.find_nodes(op="call_function", target=aten.addmm.default)):
        bias, rows, weight = node.args
        if _is_stored(weight) and bias.meta["val"].ndim == 1 and not node.kwargs:
            name = f"transposed_weight_{number}"
            transposed = fx.graph_module._get_attr(model, weight.target).t().contiguous()
            model.register_parameter(name, torch.nn.Parameter(transposed, requires_grad=False))
            with model.graph.inserting_before(node):
                stored = model.graph.get_attr(name)
            stored.meta["val"] = weight.meta["val"].t().contiguous()
            node.target, node.args = aten.linear.default, (rows, stored, bias)
    model.recompile()


def _label_linear_layers(model: fx.GraphModule) -> None:
    """torchao's quantizers go by the source of a node, and miss the linear layers inside attention."""
    for node in model.graph.find_nodes(op="call_function", target=aten.linear.default):
        if _is_stored(node.args[1]):
            node.meta["source_fn_stack"] = [(node.name, torch.nn.functional.linear)]


def _round_through_float(model: fx.GraphModule, dtype: torch.dtype) -> None:
    """Compute the reference's int32 operators in float64, which holds their integers exactly.

    GPUs have no int32 matrix product. And the reference truncates where int8 kernels round, which doubles the error.
    """
    graph = model.graph
    for node in graph.find_nodes(op="call_function", target=out_dtype):
        operator, integers, *operands = node.args
        with graph.inserting_before(node):
            if operands[0] is None:  # the reference scales a bias even where the layer has none
                operands[0] = graph.call_function(aten.zeros_like.default, (operands[1],))
            widened = fx.map_arg(tuple(operands), lambda operand: graph.call_function(aten.to.dtype, (operand, dtype)))
            rounded = graph.call_function(aten.round.default, (graph.call_function(operator, widened),))
        node.target, node.args = aten.to.dtype, (rounded, integers)
    model.recompile()


def _drop_unread_weights(model: fx.GraphModule) -> None:
    """PT2E leaves the float weights in the module, beside their int8 copies."""
    read = set()
    for node in model.graph.find_nodes(op="get_attr"):
        if node.users:
            read.add(node.target)
        else:
            model.graph.erase_node(node)
    model.recompile()
    for name, _ in list(model.named_parameters(remove_duplicate=False)):
        if name not in read:
            owner, _, attribute = name.rpartition(".")
            delattr(model.get_submodule(owner), attribute)


def _is_stored(argument: Any) -> bool:
    return isinstance(argument, fx.Node) and argument.op == "get_attr"


def _is_dequantized(argument: Any) -> bool:
    return "dequantize_per" in str(getattr(argument, "target", ""))


def _is_layer(node: fx.Node) -> bool:
    return node.target in _QUANTIZABLE or getattr(node.target, "_opname", None) in _OTHER_LAYERS
