"""Export to ONNX and run in ONNX Runtime."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any

import onnxruntime
import torch
from torch import nn

from ..errors import ConversionError
from ..worker.context import Context
from . import export


def convert(model: nn.Module, context: Context, *, dynamo: bool, **exporter_options: Any) -> Callable[..., Any]:
    flat = context.flatten(model)
    names = [f"input_{position}" for position in range(len(context.example.args))]

    def build(path: Path) -> None:
        if dynamo:
            source, shapes = export.program_of(flat, context), {}
        else:
            source = flat
            axes = zip(names, context.dynamic_dimensions, strict=True)
            shapes = {"dynamic_axes": {name: {axis: f"{name}_{axis}" for axis in found} for name, found in axes}}
        with export.without_fused_attention():
            torch.onnx.export(
                source,
                context.example.args,
                str(path),
                input_names=names,
                dynamo=dynamo,
                **shapes,
                **exporter_options,
            )

    path = context.artifact("model.onnx", build)
    context.facts.model_size = sum(file.stat().st_size for file in path.parent.iterdir())
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = context.threads
    provider = "CUDAExecutionProvider" if context.device.type == "cuda" else "CPUExecutionProvider"
    session = onnxruntime.InferenceSession(str(path), options, providers=[provider])
    if session.get_providers()[0] != provider:
        raise ConversionError(f"ONNX Runtime could not load its {provider}, and would have run on the CPU")
    context.verify(lambda _: f"every call runs in ONNX Runtime's {provider}")
    # The exporter drops inputs that the model does not use.
    used = [(entry.name, names.index(entry.name)) for entry in session.get_inputs()]

    def call(*tensors: torch.Tensor) -> list[torch.Tensor]:
        results = session.run(None, {name: tensors[position].numpy() for name, position in used})
        return [torch.from_numpy(result) for result in results]

    return call
