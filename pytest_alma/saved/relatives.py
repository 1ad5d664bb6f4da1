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
    is_compiler = step.produces is Form.FINISHED and isinstance(step.convert, Backend)
    return f"{'torch.compile' if is_compiler else step.name} has no file form"


def nearest(conversion: Conversion, device: str, *, generates: bool) -> str | None:
    """It may be one that cannot take the model, so try it before it is recommended."""
    steps = working_steps(conversion)
    if not steps or conversion.of_parts:
        return None
    relative = _for_generation(steps) if generates else _for_inference(conversion, steps, device)
    return None if relative == conversion.name else relative


def up_to_its_compiler(name: str) -> str:
    """The compiler takes minutes, and has just taken the same operators. In doubt is whether they make one graph."""
    before, export, _ = name.partition("EXPORT+")
    return f"{before}EXPORT+EAGER" if export else name


def _for_generation(steps: list[Step]) -> str:
    return "+".join(step.name for step in steps if edits_weights(step)) or "CTRANSLATE2"


def _for_inference(conversion: Conversion, steps: list[Step], device: str) -> str:
    *before, last = steps
    names = [step.name for step in before if step.name != "EXPORT"]
    if last.produces is not Form.FINISHED:
        is_python = all(step.produces in (None, Form.MODULE) for step in steps)
        return f"{conversion.name}+JIT_TRACE" if is_python else "JIT_TRACE"
    if any(edits_weights(step) and _backend(step) != "pytorch" for step in before):
        return "+".join(names)  # quantised tensors seldom survive an export
    whole = _WHOLE.get(_backend(last), _AHEAD_OF_TIME)
    if whole == "ONNX_CPU" and device.startswith("cuda"):
        whole = "ONNX_GPU"
    kept = [step.name for step in before if edits_weights(step)]
    return "+".join([*kept, whole])


def _backend(step: Step) -> str:
    return step.convert.module.partition(".")[0] if isinstance(step.convert, Backend) else ""
