"""Inductor's ahead-of-time compiler."""

import os
import re
import sys
import zipfile
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import msgspec
import torch
import torch._inductor
from torch import nn
from torch._inductor import config, cpp_builder, cpu_vec_isa
from torch.export.pt2_archive._package import load_pt2
from torch.utils import cpp_extension

from ...checking.capture.guards import Guards
from ...errors import fixable
from ...saved.domain import Condition
from ...saved.forms import SavedForm, copy_of
from ...system import machine
from ...worker.context import Context
from ..shared import build_cache, export
from ..shared.processor import portable_processor
from . import compiler

_COMPILER_VARIABLES = ("TORCHINDUCTOR_", "AOT", "ATEN_", "TRITON_", "TORCH_CUDA_", "CUDA_HOME", "CXX")
# Inductor adds these compiler flags where it can. The instructions serve only types narrower than 32 bits.
_EXTENSIONS = {"avx512vnni": "vnni", "avx512bf16": "avx512_bf16", "amx-tile": "amx_tile", "amx-fp16": "amx_fp16"}
_NARROW_TYPES = re.compile(rb"\b(BFloat16|Half|bfloat16|half|Float8\w*|u?int(8|16)_t)\b")


def compile_ahead(model: nn.Module, context: Context, *, mode: str = "default", **config: Any) -> Any:
    """`config` holds inductor's options."""
    if context.device.type == "cuda" and not torch.version.hip:
        _require_cuda_toolkit()
    own = portable_options()
    # A saved file's domain has the real bounds, which may include a size of 1 where torch.export's do not.
    if hasattr(torch._inductor.config.aot_inductor, "check_lowerbound"):  # torch 2.9 lacks it
        own["aot_inductor.check_lowerbound"] = False
    compiler.configure(context, {**own, **torch._inductor.list_mode_options(mode), **config})
    package = context.artifact("model.pt2", lambda path: _save(model, context, path))
    if context.inputs.saves:
        options = {"runners": context.settings.callers, **_needs(package)}
        context.saved_form = SavedForm("aot-inductor", copy_of(package), options)
    context.report.model_size = package.stat().st_size
    context.report.device_allocator = context.device.type == "cuda"
    loader = load_pt2(str(package), num_runners=context.settings.callers).aoti_runners["model"].loader
    context.verify(lambda _: "every call runs the shared library that AOTInductor built")
    # The package's Python wrapper parses its call specification on every call; our inputs are flat already.
    return lambda *tensors: loader.run(list(tensors))


def _require_cuda_toolkit() -> None:
    """Unlike torch.compile, this builds C++ against CUDA's headers and libraries."""
    if not (cpp_extension.CUDA_HOME and Path(cpp_extension.CUDA_HOME).is_dir()):
        raise fixable("needs the CUDA toolkit to build AOTInductor's library: install it, or set CUDA_HOME")


def _save(model: nn.Module, context: Context, path: Path) -> None:
    """Inductor has no cache of its own for these packages."""
    flat, names = context.flatten(model), context.adapter.names
    assert names is not None
    program = export.named_program(flat, context, names)
    cached = not torch._inductor.config.force_disable_caches
    conditions, inputs = path.with_name("conditions.json"), export.symbolic_inputs(program, names)
    ingredients = (path.name, conditions.name, names, _options(context), _toolchain(context))

    def build() -> None:
        """Inductor makes guards of its own, and the package checks none of them."""
        guards = Guards()
        with guards.gathered() if any(context.dynamic_dimensions) else nullcontext():
            torch._inductor.aoti_compile_and_package(program, package_path=str(path))
        conditions.write_bytes(msgspec.json.encode(guards.conditions(inputs)))

    build_cache.reuse_or_build(context, build_cache.key_of(program, *ingredients) if cached else None, path, build)
    context.store.record.add_export(msgspec.json.decode(conditions.read_bytes(), type=list[Condition]))


def _options(context: Context) -> list[object]:
    settings = torch._inductor.config.get_config_copy().items()
    variables = [item for item in os.environ.items() if item[0].startswith(_COMPILER_VARIABLES)]
    # These folders move with the working folder and the cache.
    chosen = sorted(item for item in (*settings, *variables) if not item[0].endswith(("cutlass_dir", "CACHE_DIR")))
    # The tag holds torch's state and the threads.
    return [chosen, torch.compiler.config.cache_key_tag, context.settings.tf32]


def _toolchain(context: Context) -> list[object]:
    """The library is tuned for this very processor, and a cache folder may be restored on another."""
    version = cpp_builder.get_compiler_version_info(cpp_builder.get_cpp_compiler())
    found: list[object] = [version, machine.cpu_name(), str(cpu_vec_isa.pick_vec_isa()), machine.versions(["triton"])]
    if context.device.type in ("cuda", "xpu"):
        found.append(getattr(torch, context.device.type).get_device_name(context.device))
    return found


def portable_options() -> dict[str, Any]:
    """Instead of -march=native. The kernels name their own vector instructions. Old releases lack the option."""
    processor = portable_processor()
    is_open = getattr(config.cpp, "march", "") is None
    return {"cpp.march": f"{processor} -mtune=native"} if processor and is_open else {}


def _needs(package: Path) -> dict[str, Any]:
    """Options for the saved build, while inductor is configured as it was for the package."""
    flags = cpu_vec_isa.pick_vec_isa().build_arch_flags().split()
    extensions = [name for flag, name in _EXTENSIONS.items() if f"-m{flag}" in flags]
    with zipfile.ZipFile(package) as archive:
        kernels = [archive.read(name) for name in archive.namelist() if name.endswith(".kernel.cpp")]
    is_narrow = not kernels or any(map(_NARROW_TYPES.search, kernels))
    target = str(getattr(config.cpp, "march", None) or "native").split()[0]
    # Only on Linux does inductor build for the processor that it finds.
    is_tied = sys.platform == "linux" and target not in (portable_processor(), "x86-64", "x86-64-v3")
    return {"instructions": extensions if is_narrow else [], "this_processor": is_tied}
