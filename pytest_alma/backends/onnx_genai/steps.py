"""onnxruntime-genai."""

from ...conversions.step import GENERATION, Backend, Form, Package, Step

_PACKAGES = (
    Package("onnxruntime-genai", "onnx-genai", ">=0.18,<0.19", ("cpu",), alternatives=("onnxruntime-genai-cuda",)),
    Package("onnxruntime-genai-cuda", "onnx-genai-gpu", ">=0.18,<0.19", ("cuda",)),
    # Its builder needs these, and does not declare them.
    *(
        Package(name, extra, tested, (device,))
        for name, tested in (("onnx", ">=1.23,<1.25"), ("onnx-ir", ">=1,<2"))
        for extra, device in (("onnx-genai", "cpu"), ("onnx-genai-gpu", "cuda"))
    ),
)


def _step(name: str, summary: str, precision: str | None) -> Step:
    return Step(
        name,
        Backend("onnx_genai.converting", "convert"),
        summary,
        devices=("cpu", "cuda"),
        packages=_PACKAGES,
        precision=precision,
        precision_by_option={"precision": {"int8": "int8", "int4": "int4"}},
        accepts=frozenset({Form.MODULE}),
        produces=Form.FINISHED,
        options={"precision": precision} if precision else {},
        environment={"ORT_DISABLE_TELEMETRY": "1"},
        scenarios=GENERATION,
    )


STEPS = (
    _step("ONNX_GENAI", "onnxruntime-genai's builder and runtime, with float weights", None),
    _step("ONNX_GENAI_INT4", "onnxruntime-genai, with 4-bit weights in blocks of 32", "int4"),
)
