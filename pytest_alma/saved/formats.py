"""The file formats that a model can be saved in."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from ..conversions.step import Backend


@dataclass(frozen=True)
class Format:
    """`opener(file, opening)` returns the callable in a file. `runtimes` are the distributions that it needs.

    A format that holds machine code is `native`. It needs the very release of its runtime, as do those that are
    `pinned`. `environment` is set before the runtime is imported. `converters` only write the files.
    `against_overflow()` gives the options that keep 8-bit weights right on this processor.
    """

    file: str
    opener: Backend
    runtimes: tuple[str, ...]
    native: bool = False
    pinned: tuple[str, ...] = ()
    environment: Mapping[str, str] = field(default_factory=dict)
    converters: tuple[str, ...] = ()
    against_overflow: Backend | None = None


FORMATS = {
    "onnx": Format(
        "model.onnx",
        Backend("onnx.saved", "open_file"),
        ("onnxruntime", "onnxruntime-gpu"),
        environment={"ORT_DISABLE_TELEMETRY": "1"},
        against_overflow=Backend("onnx.saturation", "safe_options"),
    ),
    "openvino": Format(
        "model.xml",
        Backend("openvino.running", "open_saved"),
        ("openvino",),
        environment={"OPENVINO_TELEMETRY_OPTOUT": "1"},
        against_overflow=Backend("openvino.int8.saturation", "safe_options"),
    ),
    "export": Format("model.pt2", Backend("pytorch.saved_programs", "open_file"), ("torch",)),
    "aot-inductor": Format(
        "model.pt2",
        Backend("inductor.saved", "open_file"),
        ("torch",),
        native=True,
        environment={"AOTI_RUNTIME_CHECK_INPUTS": "1"},
    ),
    "torchscript": Format("model.pt", Backend("pytorch.saved_scripts", "open_file"), ("torch",)),
    "safetensors": Format(
        "model.safetensors",
        Backend("pytorch.saved_weights", "open_file"),
        ("torch", "torchao", "optimum-quanto"),
        pinned=("torchao", "optimum-quanto"),  # how they pack weights is their private matter
        environment={"HF_HUB_DISABLE_TELEMETRY": "1"},
    ),
    "tvm": Format(
        "model.so",
        Backend("tvm.running", "open_saved"),
        ("apache-tvm",),
        native=True,
        environment={"TVM_BIND_THREADS": "0"},
    ),
    "executorch": Format("model.pte", Backend("executorch.running", "open_saved"), ("executorch",)),
    "tensorrt": Format("model.engine", Backend("tensorrt.saved", "open_file"), ("torch-tensorrt",), native=True),
    "gguf": Format(
        "model.gguf", Backend("llama_cpp.running", "open_file"), ("llama-cpp-python",), converters=("gguf",)
    ),
    "onnx-genai": Format(
        "model.onnx",
        Backend("onnx_genai.running", "open_file"),
        ("onnxruntime-genai", "onnxruntime-genai-cuda"),
        environment={"ORT_DISABLE_TELEMETRY": "1"},
        converters=("onnxruntime", "onnxruntime-gpu", "onnx-ir"),
    ),
    "ctranslate2": Format("model.bin", Backend("ctranslate2.running", "open_file"), ("ctranslate2",)),
}
