"""Apache TVM behind torch.compile."""

from __future__ import annotations

import os
import shutil
import tempfile
import threading
from importlib import import_module
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
import tvm
import tvm_ffi
from torch import nn
from tvm import relax
from tvm.support import nvcc

from ...errors import fixable
from ...saved.forms import Opening, SavedForm, copy_of
from ...worker.context import Context
from ..shared import build_cache, captured, graphs, processor, workarounds
from ..shared.graphs import Graph, Runner
from . import compiler, cpu_kernels, scheduling

_RUNTIME = "TVM"
_ALIGNMENT = 64


def compile_model(model: nn.Module, context: Context) -> Any:
    if context.device.type == "cuda":
        _require_cuda_software()
    model = graphs.off_mps(model, context, _RUNTIME)
    context.keep(patch.dict(os.environ, TVM_NUM_THREADS=str(context.threads)))
    # With isolate=False, an earlier test may have started the pool.
    if context.device.type == "cpu" and (started := tvm.runtime.num_threads()) != context.threads:
        context.note(f"TVM ran on {started} threads, not {context.threads}: a process starts its pool only once")
    context.report.device_allocator = context.device.type == "cuda"

    forms: dict[str, SavedForm] = {}

    def build(graph: Graph) -> Runner:
        def load(wide: Graph) -> Runner:
            path = context.artifact(f"{wide.name}.so", lambda target: _save(wide, context, target))
            graphs.add_size(context, path.stat().st_size)
            options = {"threads": context.threads, "this_processor": processor.portable_processor() is None}
            forms[graph.name] = SavedForm("tvm", copy_of(path), options, in_float32=wide is not graph)
            return _open(path, context.device)

        # The importer gives convolutions and matmuls float32 results, whatever their inputs are.
        if graph.half_type:
            graphs.record_precision(context, _RUNTIME, "fp32")
        return graphs.in_float32(graph, load)

    return captured.compile_for(_RUNTIME, build, model, context, forms)


def open_saved(path: Path, opening: Opening) -> Runner:
    # TVM reads this when it starts a calling thread's pool.
    if opening.threads or "TVM_NUM_THREADS" not in os.environ:
        os.environ["TVM_NUM_THREADS"] = str(opening.thread_count)
    # The system knows a loaded library by its path, and would give an earlier model that was saved there.
    with tempfile.TemporaryDirectory() as scratch:
        return _open(Path(shutil.copy(path, scratch)), opening.device)


def _require_cuda_software() -> None:
    # TVM says nothing when its CUDA library does not load.
    if not tvm.runtime.enabled("cuda"):
        raise fixable(
            "needs libcudart.so.13 for TVM's CUDA runtime: use a torch built for CUDA 13,"
            " or add the CUDA 13 toolkit's lib64 folder to LD_LIBRARY_PATH"
        )
    if not _has_toolkit():
        raise fixable("needs the CUDA toolkit to build TVM's kernels: install it, or set CUDA_PATH")
    if os.environ.get("TVM_CUDA_COMPILE_MODE", "nvrtc").lower() == "nvrtc":
        try:
            import_module("cuda.bindings.nvrtc")
        except ImportError as error:
            raise fixable("needs cuda-bindings to build TVM's kernels: pip install cuda-bindings") from error


def _has_toolkit() -> bool:
    try:
        return Path(nvcc.find_cuda_path()).is_dir()
    except RuntimeError:
        return False


def _open(path: Path, device: torch.device) -> Runner:
    library = tvm.runtime.load_module(str(path))
    if device.type != "cuda":
        return _per_thread(library, tvm.cpu())
    run = _per_thread(library, tvm.cuda(torch.cuda.current_device()))

    def on_torch_stream(*tensors: torch.Tensor) -> Any:
        with tvm_ffi.use_torch_stream():
            return run(*tensors)

    return on_torch_stream


def _save(graph: Graph, context: Context, path: Path) -> None:
    program, target = graph.program(), compiler.target_for(context.device)
    rules = [Path(str(module.__file__)).read_text() for module in (compiler, cpu_kernels, scheduling, workarounds)]
    key = build_cache.key_of(program, path.name, tvm.__version__, str(target), rules)
    build_cache.reuse_or_build(context, key, path, lambda: compiler.build(program, target, path))


def _per_thread(library: Any, device: Any) -> Runner:
    """A virtual machine serves one call at a time."""
    local = threading.local()

    def call(*tensors: torch.Tensor) -> list[torch.Tensor]:
        if not hasattr(local, "main"):
            local.machine = relax.VirtualMachine(library, device)
            local.main = local.machine["main"]
        return [torch.from_dlpack(output) for output in local.main(*map(_shared, tensors))]

    return call


def _shared(tensor: torch.Tensor) -> Any:
    """TVM's kernels take dense, aligned memory for granted, and crash on any other."""
    if tensor.data_ptr() % _ALIGNMENT or not tensor.is_contiguous():
        tensor = tensor.clone(memory_format=torch.contiguous_format)
    return tvm.runtime.from_dlpack(tensor.detach())
