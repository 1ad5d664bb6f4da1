"""NVIDIA TensorRT, through Torch-TensorRT."""

import json

from ...conversions.step import DYNAMO_MODULES, Backend, Form, Package, Step
from ...saved.formats import Format
from ...saved.snippets import Snippet

STEPS = (
    Step(
        "COMPILE_TENSORRT",
        Backend("tensorrt.compiler", "compile_model"),
        "TensorRT engines, through `torch.compile` or, after `EXPORT`, ahead of time",
        devices=("cuda",),
        packages=(Package("torch-tensorrt", "tensorrt", ">=2.11,<2.14"),),
        produces=Form.FINISHED,
        fixes_shapes=True,
        preload=DYNAMO_MODULES,
    ),
)


def _snippet(saved: Snippet) -> list[str]:
    takes, gives = (json.dumps(saved.options[name]) for name in ("input_bindings", "output_bindings"))
    return [
        "import torch, torch_tensorrt.runtime as runtime",
        f'engine = open({saved.file}, "rb").read()',
        f"model = runtime.TorchTensorRTModule(engine, {takes}, {gives})",
        f"outputs = model({', '.join(map(saved.tensor, saved.fed))})",
    ]


FORMATS = {
    "tensorrt": Format(
        "model.engine",
        Backend("tensorrt.saved", "open_file"),
        _snippet,
        ("torch-tensorrt",),
        native=True,
        only_gpu_code=True,
        checks_shapes=False,
    )
}
