"""ONNX Runtime."""

from dataclasses import replace

from ..step import Backend, Form, Package, Step

_ONNX = Package("onnx", "onnx", ">=1.23,<1.25")
_ONNXSCRIPT = Package("onnxscript", "onnx", ">=0.7,<0.8")
_RUNTIME = (
    Package("onnxruntime", "onnx", ">=1.30,<1.33", devices=("cpu", "mps"), alternatives=("onnxruntime-gpu",)),
    Package("onnxruntime-gpu", "onnx-gpu", ">=1.30,<1.33", devices=("cuda",)),
)
_NO_TELEMETRY = {"ORT_DISABLE_TELEMETRY": "1"}


def _session(name: str, summary: str, device: str, *, dynamo: bool = False) -> Step:
    return Step(
        name,
        Backend("onnx", "convert"),
        summary,
        devices=(device,),
        packages=(*_RUNTIME, _ONNX, _ONNXSCRIPT) if dynamo else (*_RUNTIME, _ONNX),
        produces=Form.FINISHED,
        options={"dynamo": dynamo},
        fixes_shapes=True,
        supports_dynamic_shapes=True,
        preload=("torch._dynamo",) if dynamo else (),
        environment=_NO_TELEMETRY,
    )


STEPS = (
    _session("ONNX_CPU", "the tracing exporter, then ONNX Runtime", "cpu"),
    _session("ONNX_GPU", "the tracing exporter, then ONNX Runtime's CUDA provider", "cuda"),
    _session("ONNX+DYNAMO_EXPORT", "the `torch.export` exporter, then ONNX Runtime", "cpu", dynamo=True),
    replace(
        _session("ONNX_INT8_DYNAMIC", "ONNX Runtime with int8 matmuls, their inputs quantised on the fly", "cpu"),
        convert=Backend("onnx_int8", "convert"),
        precision="int8",
    ),
    Step(
        "COMPILE_ONNXRT",
        Backend("onnx", "compile_model"),
        "`torch.compile`, with each graph run by ONNX Runtime",
        devices=("cpu", "cuda", "mps"),
        packages=(*_RUNTIME, _ONNX, _ONNXSCRIPT),
        produces=Form.FINISHED,
        preload=("torch._dynamo",),
        environment=_NO_TELEMETRY,
    ),
)
