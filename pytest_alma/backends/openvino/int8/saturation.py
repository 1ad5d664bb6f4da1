"""Keep a saved int8 model right on a processor whose 8-bit sums overflow."""

from __future__ import annotations

import warnings
from functools import cache
from typing import Any

import numpy as np

from ..running import openvino

_WIDTH = 64


def safe_options() -> dict[str, Any]:
    """OpenVINO has no exact int8 kernel there, so the model rounds as before and multiplies in floating point."""
    if not _saturates():
        return {}
    warnings.warn(
        "This int8 model was saved on a processor with VNNI, and its sums would overflow on this one. It runs in"
        " floating point, which is slower. Save it on a machine of this kind to run it in int8.",
        stacklevel=2,
    )
    return {"LP_TRANSFORMS_MODE": False, "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0}


@cache
def _saturates() -> bool:
    """Asks the kernel itself, since several instruction sets add exactly and variables can hide them."""
    ops = openvino.opset13

    def rounded(values: Any, low: int, high: int) -> Any:
        return ops.fake_quantize(values, *map(np.float32, (low, high, low, high)), high - low + 1)

    given = ops.parameter([_WIDTH, _WIDTH], np.float32)
    weights = ops.constant(np.full((_WIDTH, _WIDTH), 127, np.float32))
    product = ops.matmul(rounded(given, 0, 255), rounded(weights, -127, 127), False, True)
    settings = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": 1}
    compiled = openvino.Core().compile_model(openvino.Model([product], [given]), "CPU", settings)
    return not np.allclose(compiled(np.full((_WIDTH, _WIDTH), 255, np.float32))[0], 255 * 127 * _WIDTH, rtol=0.01)
