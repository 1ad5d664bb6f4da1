"""From an exported program to a TVM library."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import torch
import tvm
from tvm import relax
from tvm.relax.backend.cpu_generic import pipeline
from tvm.target import codegen

from ..shared import machine_code
from . import cpu_kernels, importing, scheduling


def target_for(device: torch.device) -> Any:
    # LLVM goes by the processor's model, and would use instructions that a virtual machine has switched off.
    processor = machine_code.portable_processor() or codegen.llvm_get_system_cpu()
    host = tvm.target.Target({"kind": "llvm", "mtriple": codegen.llvm_get_system_triple(), "mcpu": processor})
    if device.type != "cuda":
        return host
    return tvm.target.Target.from_device(tvm.cuda(torch.cuda.current_device())).with_host(host)


def build(program: torch.export.ExportedProgram, target: Any, path: Path) -> None:
    module = importing.relax_module(program)
    passes = _cpu_passes(target) if target.kind.name == "llvm" else relax.get_default_pipeline(target)
    tvm.compile(module, target, relax_pipeline=passes).export_library(str(path))


def _cpu_passes(target: Any) -> Any:
    steps = relax.transform
    return tvm.transform.Sequential(
        [
            *pipeline.library_dispatch_passes(target),
            steps.DecomposeOpsForInference(),
            steps.CanonicalizeBindings(),
            steps.ConvertLayout({"relax.nn.conv2d": ["NHWC", "OIHW"]}),
            steps.LegalizeOps(cpu_kernels.legalizers()),
            *pipeline.legalize_passes(target),
            steps.DeadCodeElimination(),
            tvm.transform.module_pass(lambda module, _: scheduling.scheduled(module), opt_level=0, name="Schedule"),
            *pipeline.dataflow_lower_passes(target),
            *pipeline.finalize_passes(target),
        ]
    )
