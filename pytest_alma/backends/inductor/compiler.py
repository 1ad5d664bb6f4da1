"""torch.compile with inductor or CUDA graphs."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any
from unittest.mock import patch

import torch
import torch._inductor.codecache
import torch._inductor.config
from torch import nn

from ...errors import ConversionError
from ...results import units
from ...system import torch_state
from ...worker import models
from ...worker.context import Context
from ..shared import dynamo, evidence
from . import start_up


def compile_model(
    model: nn.Module, context: Context, *, mode: str = "default", fallback: bool = False, **config: Any
) -> Any:
    """`config` holds inductor's options, such as `freezing`."""
    configure(context, config)
    context.report.model_size = models.weights_size(model)
    failures = _frames_given_up()
    compiler = dynamo.Compiler(
        "inductor", torch._TorchCompileInductorWrapper(mode, None, context.settings.dynamic_shapes)
    )
    compiled = dynamo.compile_with(model, context, compiler, fallback=fallback)

    def verify(call_model: Callable[[], Any]) -> str | None:
        events = evidence.events_in(call_model).items() if compiler.graphs else ()
        graphs = sum(count for name, count in events if "CompiledFxGraph" in name)
        if not graphs and not fallback:
            raise ConversionError("inductor ran no compiled graph: the model fell back to eager")
        if fallback and (not graphs or failures()):
            context.report.fell_back = True
            context.note(f"fell back to eager {'in part' if graphs else 'entirely'}")
        return f"inductor ran {units.counted(graphs, 'compiled graph')} per call" if graphs else None

    context.verify(verify)
    if context.device.type == "cuda" and torch._inductor.list_mode_options(mode).get("triton.cudagraphs"):
        return _replayed(compiled, context, required=False)
    return compiled


def cuda_graphs(model: nn.Module, context: Context) -> Any:
    configure(context, {})
    context.report.model_size = models.weights_size(model)
    return _replayed(dynamo.compile_with(model, context, dynamo.Compiler("cudagraphs")), context, required=True)


def configure(context: Context, config: dict[str, Any]) -> None:
    """Patch inductor's options, since `options=` comes too late for some, and place its caches."""
    context.keep(torch._inductor.config.patch(config))
    # Inductor's own key misses the choice of attention kernels, and in older releases the thread count.
    tag = repr((torch.compiler.config.cache_key_tag, torch_state.current(), context.threads, context.inputs.own_steps))
    context.keep(torch.compiler.config.patch(cache_key_tag=tag))  # type: ignore[attr-defined]
    # Inductor defaults to the temporary folder, which is deleted with the worker. Importing it sets that default.
    chosen = os.environ.get("TORCHINDUCTOR_CACHE_DIR", "torchinductor_")
    if context.settings.cold_cache or os.path.basename(chosen).startswith("torchinductor_"):
        context.keep(patch.dict(os.environ, TORCHINDUCTOR_CACHE_DIR=str(context.store.cache("inductor"))))
    if context.settings.cold_cache:
        context.keep(patch.dict(os.environ, TRITON_CACHE_DIR=str(context.store.cache("triton"))))
    headers = context.store.cache("inductor") / "precompiled_headers"
    for name, folder in (("_HEADER_DIR", headers), ("_HEADER_LOCK_DIR", headers / "locks")):
        context.keep(patch.object(torch._inductor.codecache, name, str(folder), create=True))
    context.keep(start_up.probes_remembered(context.store.cache("inductor") / "probes"))


def _frames_given_up() -> Callable[[], int]:
    tried, compiled = dynamo.counted("frames", "total"), dynamo.counted("frames", "ok")
    return lambda: tried() - compiled()


def _replayed(compiled: Callable[..., Any], context: Context, *, required: bool) -> Callable[..., Any]:
    context.require_single_caller("CUDA graphs replay into one set of buffers")
    skips = dynamo.counted("inductor", "cudagraph_skips")

    def verify(call_model: Callable[[], Any]) -> str | None:
        with patch.object(
            torch.cuda.CUDAGraph, "replay", autospec=True, side_effect=torch.cuda.CUDAGraph.replay
        ) as replay:
            call_model()
        if not replay.call_count and required:
            raise ConversionError("no CUDA graph was replayed: the model fell back to eager")
        if skips() or not replay.call_count:
            extent = "partly without" if replay.call_count else "without"
            context.note(f"ran {extent} CUDA graphs, which torch skipped")
        return f"{replay.call_count} CUDA graph replays per call" if replay.call_count else None

    def call(*args: Any, **kwargs: Any) -> Any:
        torch.compiler.cudagraph_mark_step_begin()
        return compiled(*args, **kwargs)

    context.verify(verify)
    return call
