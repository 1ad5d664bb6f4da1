"""ONNX Runtime."""

from ..step import Backend, Form, Package, Step

ONNX = Package("onnx", "onnx", ">=1.23,<1.25")
ONNXSCRIPT = Package("onnxscript", "onnx", ">=0.7,<0.8")
RUNTIME = (
    Package("onnxruntime", "onnx", ">=1.30,<1.33", devices=("cpu",), alternatives=("onnxruntime-gpu",)),
    Package("onnxruntime-gpu", "onnx-gpu", ">=1.30,<1.33", devices=("cuda",)),
)


def _session(name: str, summary: str, device: str, *, dynamo: bool) -> Step:
    return Step(
        name,
        Backend("onnx", "convert"),
        summary,
        devices=(device,),
        packages=(*RUNTIME, ONNX, ONNXSCRIPT) if dynamo else (*RUNTIME, ONNX),
        produces=Form.FINISHED,
        options={"dynamo": dynamo},
        fixes_shapes=True,
        supports_dynamic_shapes=True,
        preload=("torch._dynamo",) if dynamo else (),
    )


STEPS = (
    _session("ONNX_CPU", "the tracing exporter, then ONNX Runtime", "cpu", dynamo=False),
    _session("ONNX_GPU", "the tracing exporter, then ONNX Runtime's CUDA provider", "cuda", dynamo=False),
    _session("ONNX+DYNAMO_EXPORT", "the `torch.export` exporter, then ONNX Runtime", "cpu", dynamo=True),
)
