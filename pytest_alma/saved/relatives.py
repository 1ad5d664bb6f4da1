"""For a conversion that cannot be saved, the most similar one that can."""

from __future__ import annotations

from ..conversions.chain import Conversion
from ..conversions.step import Backend, Form, Step

# What these steps do to a model can be done again, to take stored weights.
_WEIGHT_EDITORS = ("pytorch.casts", "torchao.quantizer", "quanto.quantizer")
_AHEAD_OF_TIME = "EXPORT+AOT_INDUCTOR"
_WHOLE = {
    "onnx": "ONNX_CPU",
    "openvino": "OPENVINO",
    "tvm": "EXPORT+COMPILE_TVM",
    "tensorrt": "EXPORT+COMPILE_TENSORRT",
    "pt2e": "ONNX_INT8_STATIC",
}


def working_steps(conversion: Conversion) -> list[Step]:
    return [step for step in conversion.steps if step.convert is not None]


def edits_weights(step: Step) -> bool:
    return isinstance(step.convert, Backend) and step.convert.module in _WEIGHT_EDITORS


def without_a_file(step: Step) -> str:
    """Why a chain that ends in this step cannot be saved."""
    return f"{'torch.compile' if _is_compiler(step) else step.name} has no file form"


def nearest(conversion: Conversion, device: str, *, generates: bool) -> str | None:
    """For a chain that ends in torch.compile. It can take only a model that is one graph."""
    if not (steps := working_steps(conversion)) or conversion.of_parts or not _is_compiler(steps[-1]):
        return None
    editors = [step for step in steps if edits_weights(step)]
    names = [step.name for step in editors]
    # Quantised tensors seldom survive an export, and neither does a loop that generates.
    if generates or any(_backend(step) != "pytorch" for step in editors):
        return "+".join(names) or None
    whole = _WHOLE.get(_backend(steps[-1]), _AHEAD_OF_TIME)
    relative = "+".join([*names, "ONNX_GPU" if whole == "ONNX_CPU" and device.startswith("cuda") else whole])
    return None if relative == conversion.name else relative


def _is_compiler(step: Step) -> bool:
    return step.produces is Form.FINISHED and isinstance(step.convert, Backend)


def _backend(step: Step) -> str:
    return step.convert.module.partition(".")[0] if isinstance(step.convert, Backend) else ""
