"""A model as one XLA executable that JAX runs."""

from __future__ import annotations

import os
import re
from collections import Counter
from collections.abc import Callable
from functools import cache, partial
from hashlib import sha256
from pathlib import Path
from typing import Any, NoReturn

import jax
import jax.extend.backend
import torch
from torch import nn

from ...errors import ConversionError, Unavailable
from ...results import units
from ...saved.forms import NoFile
from ...system import machine
from ...worker.context import Context
from ..shared import evidence, graphs
from ..shared.graphs import Runner

_HEAVY_OPERATION = re.compile(r"stablehlo\.(dot_general|convolution)\b")
_CALLBACK = re.compile(r"python_[cg]pu_callback")


def convert(model: nn.Module, context: Context) -> Runner:
    if not context.settings.isolate:
        raise Unavailable("needs isolate=True, as importing torchax changes torch for the rest of its process")
    _prepare(context)
    from . import tracing

    graph = graphs.whole(model, context)
    pure = tracing.pure(graph.program())
    share = through_dlpack if context.device.type == "cuda" else through_numpy
    weights, changes = [jax.device_put(share(tensor)) for tensor in pure.weights], pure.changes
    context.report.model_size = sum({tensor.data_ptr(): tensor.nbytes for tensor in pure.weights}.values()) or None
    lowered = jax.jit(pure.function).lower(weights, *map(share, graph.example))
    context.verify(partial(_verify, _describe(lowered.as_text())))
    context.saved_form = _no_file
    executable = lowered.compile()  # unlike a jitted function, it can never compile again while it is timed

    def call(*tensors: torch.Tensor) -> list[torch.Tensor]:
        results = jax.block_until_ready(executable(weights, *map(share, tensors)))
        for position, value in zip(changes, results, strict=False):
            if position is not None:
                weights[position] = value
        return [torch.from_dlpack(result) for result in results[len(changes) :]]

    return call


def through_numpy(tensor: torch.Tensor) -> Any:
    """On a CPU, this takes a fraction of DLPack's time. Neither copies."""
    if tensor.dtype is torch.bfloat16:
        return tensor.view(torch.int16).numpy().view(jax.numpy.bfloat16)
    return tensor.numpy(force=True)


def through_dlpack(tensor: torch.Tensor) -> Any:
    return jax.dlpack.from_dlpack(tensor.detach().contiguous())


def _prepare(context: Context) -> None:
    threads = context.threads * context.settings.callers
    _start(context.device.type, threads, context.settings.tf32, context.store.cache("jax"))
    if context.device.type == "cuda":
        context.report.device_allocator = True
        return
    # The calling thread works beside XLA's pool, so the pool's size alone does not limit the cores in use.
    context.report.exceeds_threads = True
    if not hasattr(os, "sched_setaffinity"):
        context.note("XLA may have used more cores than `threads`, as this system cannot keep a process to some")
    if context.settings.callers > 1:
        context.note(f"JAX's callers share {threads} threads, so a call that is alone can use all of them")


@cache
def _start(device: str, threads: int, tf32: bool, kept: Path) -> None:
    # By default, JAX takes most of a GPU's memory at once, which the other worker needs too.
    os.environ.update(PJRT_NPROC=str(threads), XLA_PYTHON_CLIENT_PREALLOCATE="false")
    # Executables hold no weights, but are built for this processor and this many threads.
    folder = kept / sha256(repr((machine.cpu_name(), threads)).encode()).hexdigest()[:16]
    options = {
        "jax_platforms": device,
        "jax_enable_x64": True,  # or int64 and float64 would silently lose half of their bits
        "jax_cpu_enable_async_dispatch": False,  # each call waits anyway, and need not wake a thread for that
        "jax_compilation_cache_dir": str(folder),
        "jax_persistent_cache_min_compile_time_secs": 0,
    }
    if device == "cuda":
        options["jax_default_matmul_precision"] = "tensorfloat32" if tf32 else "float32"
    for name, value in options.items():
        jax.config.update(name, value)
    jax.extend.backend.clear_backends()  # the user's modules may have started one, on all cores


def _no_file(_: object) -> NoReturn:
    raise NoFile("JAX has no file form")


def _describe(stablehlo: str) -> str:
    if _CALLBACK.search(stablehlo):
        raise ConversionError("part of the model would run in Python, through a callback, and not in XLA")
    found = Counter(_HEAVY_OPERATION.findall(stablehlo))
    heavy = f"{units.counted(found['dot_general'], 'matmul')} and {units.counted(found['convolution'], 'convolution')}"
    return f"JAX runs one XLA executable per call on the {jax.default_backend().upper()}, with {heavy}"


def _verify(description: str, call_model: Callable[[], Any]) -> str:
    evidence.require_no_torch_kernels("JAX", call_model)
    return description
