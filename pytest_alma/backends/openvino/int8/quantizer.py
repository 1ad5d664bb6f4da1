"""Quantise with NNCF, and offer the result's variants to the search."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
from torch import nn

from ....parts.part import WholeCall
from ....worker.context import Context
from ...shared import graphs
from ...shared.graphs import Graph, Runner
from ...shared.layers import report_kernels, require_some
from ...shared.processor import sums_can_overflow
from ...shared.tuning.artifact import LayerNames, tuned_file
from .. import runtime
from . import layers, variants
from .layers import nncf, openvino, range_estimator

# Rounding an embedding gains no speed.
_LEFT_ALONE = (*layers.OTHERS, "Gather")
# With VNNI, rounding attention's queries and keys gains a twentieth at 128 tokens, and loses as much at 25.
_LONG_ATTENTION = 64


@dataclass(frozen=True)
class _Scheme:
    """`smoothing` is the share of an outlier that moves into the weights.

    Only without it does NNCF keep the activations in int8 between the layers, as suits a CNN.
    `quiet` is the share of a layer's input channels that all count as large as the largest of them.
    """

    smoothing: float | None
    quiet: float = 0.75
    with_convolutions: bool = False
    with_attention: bool = False


_FOR_MATMULS = (_Scheme(0.7), _Scheme(0.6))
_FOR_LONG_ATTENTION = (_Scheme(0.7, with_attention=True), _Scheme(0.6))
_FOR_CONVOLUTIONS = (_Scheme(None), _Scheme(0.5, quiet=0.5, with_convolutions=True))


def convert(model: nn.Module, context: Context, **properties: Any) -> Runner:
    """`properties` go to `Core.compile_model`."""
    # The hint would otherwise follow a half-precision model, which the tuning did not.
    properties = {"INFERENCE_PRECISION_HINT": "f32", **properties}
    totals: list[int] = []
    files: list[Path] = []

    def file_of(graph: Graph, context: Context) -> Path:
        source = openvino.Core().read_model(runtime.file_of(graph, context))
        totals.append(layers.count(source))
        files.append(tuned_file("tuned-int8.xml", graph, context, lambda: _makers(source, graph, context, properties)))
        return files[0]

    def inspect(compiled: Any) -> None:
        operators = {node.get_type_name() for node in openvino.Core().read_model(files[0]).get_ops()}
        _record_kernels(compiled, totals[0], context, only_weights=variants.ROUNDING not in operators)

    return runtime.runner(graphs.whole(model, context), context, properties, file_of, inspect)


class _Quantization:
    def __init__(
        self, variant: Callable[[set[str]], Any], names: Mapping[str, str], load: Callable[[Any], Runner]
    ) -> None:
        """`variant` makes the model with some of OpenVINO's layers in int8. `names` has the user's name for each."""
        self.layers: Sequence[str] = list(names.values())
        self._variant, self._nodes, self._load = variant, list(names), load

    def runner(self, in_float: Collection[int]) -> Runner:
        return self._load(self._model(in_float))

    def write(self, in_float: Collection[int], path: Path) -> None:
        openvino.save_model(self._model(in_float), path, compress_to_fp16=False)

    def _model(self, in_float: Collection[int]) -> Any:
        return self._variant({name for index, name in enumerate(self._nodes) if index not in in_float})


def _makers(
    source: Any, graph: Graph, context: Context, properties: Mapping[str, Any]
) -> list[Callable[[], _Quantization]]:
    found, known = layers.quantizable(source), LayerNames(graph.module)
    require_some(len(found), layers.count(source))
    names = {
        node.get_friendly_name(): known.of(layers.source_of(node, 1).data, node.get_friendly_name().partition("/")[0])
        for node in found
    }
    settings = runtime.settings_for(source, graph, context, properties)

    def load(model: Any) -> Runner:
        return runtime.opened(model, settings)[1]

    def make(scheme: _Scheme) -> _Quantization:
        with _smoothing_only_outliers(scheme.quiet):
            quantized = _quantized(source, names, scheme, context)
        return _Quantization(partial(variants.with_only, quantized, names), names, load)

    # For one token, rounding the activations gains no time and costs the most quality.
    whole = context.brief(WholeCall)
    if whole and whole.once_a_token and all(map(layers.is_linear, found)):
        return [partial(_Quantization, partial(variants.with_int8_weights, source), names, load)]
    return [partial(make, scheme) for scheme in _schemes(source, found, graph)]


def _schemes(source: Any, found: Sequence[Any], graph: Graph) -> Sequence[_Scheme]:
    if 2 * sum(node.get_type_name() == "MatMul" for node in found) <= len(found):
        return _FOR_CONVOLUTIONS
    lengths = [] if sums_can_overflow() else runtime.attention_lengths(source, graph)
    pays = any(keys >= _LONG_ATTENTION for _, keys in lengths)
    return _FOR_LONG_ATTENTION if pays else _FOR_MATMULS


def _smoothing_only_outliers(quiet: float) -> AbstractContextManager[Any]:
    """NNCF would magnify a channel that was quiet in calibration, and then cut it off when other data wakes it.

    Most channels after a ReLU or GELU are such. The calibration data cannot show the harm, so tuning would miss it.
    """
    scales = layers.SmoothQuant._calculate_scale_and_ratio

    def floored(sizes: Any, *others: Any) -> Any:
        return scales(type(sizes)(np.maximum(sizes.data, np.quantile(sizes.data, quiet))), *others)

    return patch.object(layers.SmoothQuant, "_calculate_scale_and_ratio", staticmethod(floored))


def _quantized(source: Any, names: Collection[str], scheme: _Scheme, context: Context) -> Any:
    positions = runtime.positions_of(source)
    calls = [graphs.as_float32(call.args) for call in context.calibration]
    others = [node.get_friendly_name() for node in source.get_ops() if node.get_type_name() in layers.QUANTIZABLE]
    left_alone = [*_LEFT_ALONE] if scheme.with_attention else [*_LEFT_ALONE, runtime.ATTENTION]
    strength = scheme.smoothing or -1
    # After a ReLU most values are small, and their sums seldom overflow.
    overflow = nncf.OverflowFix.FIRST_LAYER if scheme.smoothing is None else nncf.OverflowFix.ENABLE
    return nncf.quantize(
        source.clone(),
        nncf.Dataset([[call[position].numpy(force=True) for position in positions] for call in calls]),
        subset_size=len(calls),
        model_type=None if scheme.smoothing is None else nncf.ModelType.TRANSFORMER,
        ignored_scope=nncf.IgnoredScope(
            names=[name for name in others if name not in names], types=left_alone, validate=False
        ),
        advanced_parameters=nncf.AdvancedQuantizationParameters(
            overflow_fix=overflow if sums_can_overflow() else nncf.OverflowFix.DISABLE,
            smooth_quant_alphas=nncf.AdvancedSmoothQuantParameters(
                matmul=strength, convolution=strength if scheme.with_convolutions else -1
            ),
            # The default, a mean over the batches, cuts off the largest values of half of them.
            activations_range_estimator_params=range_estimator.RangeEstimatorParametersSet.MINMAX,
            # Each layer must be able to return to float as it was.
            disable_bias_correction=True,
            backend_params={"compress_weights": False},
        ),
    )


def _record_kernels(compiled: Any, total: int, context: Context, *, only_weights: bool) -> None:
    count = _reads_int8_weights if only_weights else _int8_layers_in
    evidence = report_kernels(context, "OpenVINO", sum(map(count, compiled.get_runtime_model().get_ops())), total)
    context.verify(lambda _: evidence)
    if only_weights:
        context.note("only the weights are int8, since it runs once for each token")


def _reads_int8_weights(kernel: Any) -> int:
    return int(_described(kernel)[0].startswith("FullyConnected") and _is_int8_weight(kernel.input_value(1)))


def _int8_layers_in(kernel: Any) -> int:
    kind, precision = _described(kernel)
    if precision not in ("i8", "u8"):
        return 0
    # These may be attention, which has no weights. With VNNI a subgraph may also be several small matmuls in a row.
    if kind in ("MatMul", "Subgraph"):
        return sum(map(_is_int8_weight, kernel.input_values()))
    return int(kind.startswith(("FullyConnected", "Convolution")))


def _is_int8_weight(value: Any) -> bool:
    return _described(value.get_node()) == ("Const", "i8") and math.prod(value.get_shape()) > 1


def _described(kernel: Any) -> tuple[str, str]:
    info = kernel.get_rt_info()
    return info["layerType"].astype(str), info["runtimePrecision"].astype(str)
