"""Inductor's ahead-of-time compiler."""

from pathlib import Path
from typing import Any

import torch
import torch._inductor
from torch import nn
from torch.export.pt2_archive._package import load_pt2

from ..worker.context import Context
from . import export, inductor


def compile_ahead(model: nn.Module, context: Context, **config: Any) -> Any:
    """`config` holds inductor's options."""
    inductor.configure(context, config)

    def build(path: Path) -> None:
        torch._inductor.aoti_compile_and_package(export.program_of(model, context), package_path=str(path))

    package = context.artifact("model.pt2", build)
    context.facts.model_size = package.stat().st_size
    context.facts.device_allocator = context.device.type == "cuda"
    loader = load_pt2(str(package), num_runners=context.callers).aoti_runners["model"].loader
    context.verify(lambda _: "every call runs the shared library that AOTInductor built")
    # The package's Python wrapper parses its call specification on every call; our inputs are flat already.
    return lambda *tensors: loader.run(list(tensors))
