"""ONNX Runtime."""

import json
from dataclasses import replace

from ...conversions.step import DYNAMO_MODULES, Backend, Form, Package, Step
from ...saved.formats import Format
from ...saved.snippets import IMPORT_CPU_FEATURES, Snippet


def _in_either_extra(name: str, tested: str) -> tuple[Package, ...]:
    """A hint that named both extras would install both runtimes, which overwrite each other."""
    return Package(name, "onnx", tested, devices=("cpu", "mps")), Package(name, "onnx-gpu", tested, devices=("cuda",))


_ONNX = _in_either_extra("onnx", ">=1.23,<1.25")
_ONNXSCRIPT = _in_either_extra("onnxscript", ">=0.7,<0.8")
_RUNTIME = (
    Package("onnxruntime", "onnx", ">=1.23,<1.33", devices=("cpu", "mps"), alternatives=("onnxruntime-gpu",)),
    Package("onnxruntime-gpu", "onnx-gpu", ">=1.23,<1.33", devices=("cuda",)),
)
_NO_TELEMETRY = {"ORT_DISABLE_TELEMETRY": "1"}


def _session(name: str, summary: str, device: str, *, dynamo: bool = False, other: str | None = None) -> Step:
    return Step(
        name,
        Backend("onnx.runtime", "convert"),
        summary,
        devices=(device,),
        packages=(*_RUNTIME, *_ONNX, *_ONNXSCRIPT) if dynamo else (*_RUNTIME, *_ONNX),
        produces=Form.FINISHED,
        options={"dynamo": dynamo},
        fixes_shapes=True,
        supports_dynamic_shapes=True,
        preload=("torch._dynamo", "onnx"),
        environment=_NO_TELEMETRY,
        other_exporter=other,
    )


STEPS = (
    _session("ONNX_CPU", "the tracing exporter, then ONNX Runtime", "cpu", other="ONNX+DYNAMO_EXPORT"),
    _session("ONNX_GPU", "the tracing exporter, then ONNX Runtime's CUDA provider", "cuda"),
    _session(
        "ONNX+DYNAMO_EXPORT", "the `torch.export` exporter, then ONNX Runtime", "cpu", dynamo=True, other="ONNX_CPU"
    ),
    replace(
        _session("ONNX_INT8_DYNAMIC", "ONNX Runtime with int8 matmuls, their inputs quantised on the fly", "cpu"),
        convert=Backend("onnx.int8", "convert_dynamic"),
        precision="int8",
    ),
    replace(
        _session("ONNX_INT8_STATIC", "ONNX Runtime with calibrated int8 convolutions and matmuls", "cpu"),
        convert=Backend("onnx.static_int8", "convert"),
        calibrates=True,
        precision="int8",
    ),
    replace(
        _session("ONNX_INT8_TUNED", "ONNX Runtime in int8, with layers in float as the quality limit needs", "cpu"),
        convert=Backend("onnx.tuned_int8.quantizer", "convert"),
        calibrates=True,
        precision="int8",
    ),
    Step(
        "COMPILE_ONNXRT",
        Backend("onnx.runtime", "compile_model"),
        "`torch.compile`, with each graph run by ONNX Runtime",
        devices=("cpu", "cuda", "mps"),
        packages=(*_RUNTIME, *_ONNX, *_ONNXSCRIPT),
        produces=Form.FINISHED,
        preload=(*DYNAMO_MODULES, "onnx"),
        environment=_NO_TELEMETRY,
    ),
)


def _snippet(saved: Snippet) -> list[str]:
    extras = "" if saved.on_cpu else f', [("CUDAExecutionProvider", {{"use_tf32": {int(saved.options["tf32"])}}})]'
    if disabled := saved.options["disabled_optimizers"]:
        extras += f",\n    disabled_optimizers={json.dumps(disabled)}"
    exact_sums = 'options.add_session_config_entry("session.x64quantprecision", "0" if cpu["AVX512VNNI"] else "1")'
    return [
        "import onnxruntime as ort",
        "options = ort.SessionOptions()",
        f"options.intra_op_num_threads = {saved.threads}",
        *(IMPORT_CPU_FEATURES, exact_sums) * saved.manifest.needs_exact_sums,
        f"session = ort.InferenceSession({saved.file}, options{extras})",
        f"outputs = session.run(None, {saved.arrays()})",
    ]


FORMATS = {
    "onnx": Format(
        "model.onnx",
        Backend("onnx.saved", "open_file"),
        _snippet,
        ("onnxruntime", "onnxruntime-gpu"),
        environment=_NO_TELEMETRY,
        against_overflow=Backend("onnx.saved", "safe_options"),
    )
}
