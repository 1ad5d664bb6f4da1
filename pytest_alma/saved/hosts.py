"""The machine that saved a folder, and whether this one can run its files."""

from __future__ import annotations

import os
import platform
import warnings
from pathlib import Path

import safetensors
import torch

from ..errors import UsageError
from ..system import machine
from .manifest import Host, Manifest

_ALSO_RUNS = {"AVX512": ("AVX2", "DEFAULT"), "AVX2": ("DEFAULT",)}
# torch asks the processor itself, so an emulator or a hypervisor that hides instructions is noticed.
_INSTRUCTIONS = ("avx2", "avx512", "vnni", "avx512_bf16", "amx_tile", "amx_fp16")
_LIMITS = ("ONEDNN_MAX_CPU_ISA", "DNNL_MAX_CPU_ISA", "MKL_ENABLE_INSTRUCTIONS", "CT2_FORCE_CPU_ISA", "CT2_USE_MKL")
_SAVE_HERE = "Save the model on a machine of this kind."


class WrongMachine(UsageError):
    """A folder is whole, but its model cannot run here or gives other outputs."""


def instructions() -> tuple[str, str]:
    return platform.machine(), torch.backends.cpu.get_cpu_capability()


def here(device: str) -> Host:
    kind, gpu, capability = machine.device_type(device), None, None
    if kind in ("cuda", "xpu"):
        gpu = getattr(torch, kind).get_device_name()
    if kind == "cuda":
        capability = ".".join(map(str, torch.cuda.get_device_capability()))
    offered = tuple(name for name in _INSTRUCTIONS if getattr(torch.cpu, f"_is_{name}_supported")())
    limits = {name: os.environ[name] for name in _LIMITS if name in os.environ}
    return Host(platform.system(), machine.cpu_name(), offered, limits, gpu, capability)


def is_the_same(manifest: Manifest) -> bool:
    if manifest.host is None:  # version 1 names only the processor
        return (manifest.instructions, _cpu_in_version_1(manifest)) == (instructions(), machine.cpu_name())
    return (manifest.instructions, manifest.host) == (instructions(), here(manifest.device))


def shown(host: Host, vectors: str) -> str:
    kernels = [vectors, *(name.upper() for name in host.instructions if name not in ("avx2", "avx512"))]
    limits = [f"{name}={value}" for name, value in host.limits.items()]
    return host.gpu or f"{host.cpu} with {', '.join([*kernels, *limits])}"


def require_fit(folder: Path, manifest: Manifest) -> None:
    """Before anything runs, since an unknown instruction kills the process."""
    kind, chosen = machine.device_type(manifest.device), manifest.file_format
    if kind != "cpu" and not machine.has_device(kind):
        raise WrongMachine(f"{folder} was built for {kind}, and this machine has no such device.")
    if chosen.native and (difference := _unfit_for_machine_code(manifest)):
        raise WrongMachine(
            f"{folder} holds machine code for {difference[0]}, and this is {difference[1]}. {_SAVE_HERE}"
        )
    if manifest.host is None:
        _require_fit_for_version_1(folder, manifest)


def _unfit_for_machine_code(manifest: Manifest) -> tuple[str, str] | None:
    """What the code needs, and what is here instead."""
    (built_on, needed), (architecture, offered) = manifest.instructions, instructions()
    then, now = manifest.host, here(manifest.device)
    lacks_vectors = not manifest.file_format.only_gpu_code and needed not in (offered, *_ALSO_RUNS.get(offered, ()))
    if built_on != architecture or lacks_vectors:
        return f"{built_on} with {needed}", f"{architecture} with {offered}"
    if then is None:
        return None
    if then.system != now.system:
        return then.system, now.system
    for options in (build.options for build in manifest.builds):
        if not _gpu_fits(then, now, or_later=options.get("hardware_compatible", False)):
            wanted, found = (f"{one.gpu} (compute capability {one.compute_capability})" for one in (then, now))
            return wanted, found
        if options.get("this_processor") and (then.cpu, then.instructions) != (now.cpu, now.instructions):
            return shown(then, needed), shown(now, offered)
        if missing := [name.upper() for name in options.get("instructions", ()) if name not in now.instructions]:
            return f"a processor with {', '.join(missing)}", shown(now, offered)
    return None


def _gpu_fits(then: Host, now: Host, *, or_later: bool) -> bool:
    if then.compute_capability is None or now.compute_capability is None:
        return then.gpu == now.gpu
    return float(now.compute_capability) >= 8 if or_later else then.compute_capability == now.compute_capability


def _require_fit_for_version_1(folder: Path, manifest: Manifest) -> None:
    """Such a folder has no self-check, and was made for the very processor that saved it."""
    then, now = manifest.instructions[1], instructions()[1]
    if then != now and _holds_packed_int4(folder, manifest):
        raise WrongMachine(
            f"{folder} holds int4 weights that are packed for {then}, and this machine uses {now}."
            " Save the model again: this release writes them for any processor."
        )
    cpu = _cpu_in_version_1(manifest)
    if manifest.format == "aot-inductor" and cpu != machine.cpu_name():
        warnings.warn(
            f"{folder} was built for the very processor that saved it, {cpu}, and may crash on this one."
            " Save the model again.",
            stacklevel=5,
        )


def _cpu_in_version_1(manifest: Manifest) -> object:
    return manifest.measured.get("machine", {}).get("cpu")


def _holds_packed_int4(folder: Path, manifest: Manifest) -> bool:
    if manifest.device != "cpu" or manifest.measured.get("precision") != "int4":
        return False
    if not manifest.file_format.only_weights:
        return "torch" in manifest.file_format.runtimes
    with safetensors.safe_open(folder / manifest.builds[0].file, "pt") as stored:
        return any(name.endswith((".scale_and_zero", "._scale_shift")) for name in stored.keys())  # noqa: SIM118
