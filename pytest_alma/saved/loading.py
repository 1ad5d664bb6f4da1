"""`pytest_alma.load`."""

from __future__ import annotations

import os
import platform
import warnings
from pathlib import Path
from typing import Any

import torch
from packaging.version import InvalidVersion, Version

from ..errors import AlmaError, UsageError, one_line
from ..system import machine
from . import generators
from . import manifest as manifests
from .calling import SavedModel, in_file_order
from .formats import FORMATS, Format
from .forms import Names, Opening
from .manifest import Build, Manifest

_ALSO_RUNS = {"AVX512": ("AVX2", "DEFAULT"), "AVX2": ("DEFAULT",)}


def load(path: str | os.PathLike[str], model: Any = None, *, threads: int | None = None) -> Any:
    """The model that `--alma-save` wrote to this folder, as a callable with the original's signature.

    One from `alma.generate` also has a greedy `generate`.
    A folder that holds only weights also needs `model`, the unconverted model, which is changed in place.
    `threads` replaces the number that the model was measured with. For torch's own formats it is torch's
    process-wide setting, which stays as it is unless `threads` is given.
    """
    if not isinstance(path, str | os.PathLike):
        raise UsageError(f"load takes a folder, not {path!r}. Result.artifact is None unless --alma-save saved it.")
    if threads is not None and (type(threads) is not int or threads < 1):
        raise UsageError(f"threads must be a whole number of at least 1, not {threads!r}.")
    folder = Path(path).expanduser()
    manifest = manifests.read(folder)
    chosen = FORMATS[manifest.format]
    manifests.require_whole(folder, manifest)
    _require_versions(folder, manifest, chosen)
    _require_hardware(folder, manifest, chosen)
    if threads and "torch" in chosen.runtimes:
        torch.set_num_threads(threads)
    for name, value in chosen.environment.items():
        os.environ.setdefault(name, value)
    try:
        return opened(folder, manifest, model, threads)
    except UsageError:
        raise
    except Exception as error:
        cause = str(error) if isinstance(error, AlmaError) else one_line(error)
        raise UsageError(f"{folder} cannot be loaded: {cause.removesuffix('.')}.") from error


def opened(folder: Path, manifest: Manifest, model: Any = None, threads: int | None = None) -> Any:
    """Without the checks of the folder and the machine."""
    # This gives a GPU its number, as the tensors on it have.
    device = torch.empty(0, device=machine.device_type(manifest.device)).device
    if "generation" in (first := manifest.builds[0]).options:
        return generators.opened(folder, manifest, Opening(None, first.options, device, threads, model))
    opener = FORMATS[manifest.format].opener.load()
    files = [
        opener(folder / build.file, Opening(_names(build), build.options, device, threads, model))
        for build in manifest.builds
    ]
    return SavedModel(manifest, files, device)


def instructions() -> tuple[str, str]:
    return platform.machine(), torch.backends.cpu.get_cpu_capability()


def _names(build: Build) -> Names | None:
    if build.arguments is None:
        return None
    return Names(*([port.name for port in in_file_order(ports)] for ports in (build.inputs, build.outputs)))


def _require_versions(folder: Path, manifest: Manifest, chosen: Format) -> None:
    for name in (name for name in chosen.runtimes if name in manifest.versions):
        saved, installed = manifest.versions[name], machine.installed_version(name)
        if name.startswith("onnxruntime") and manifest.device == "cpu":  # either build has the CPU's provider
            installed = next(filter(None, map(machine.installed_version, chosen.runtimes)), None)
        try:
            then, now = Version(saved), Version(installed or "0")
        except InvalidVersion as error:
            raise UsageError(f"{folder} is damaged: {error}. {manifests.SAVE_AGAIN}") from None
        found = f"{folder} was saved with {name} {saved}, and {installed or 'none'} is installed"
        fix = f"pip install {name}=={then.public}, or save the model again."
        if chosen.native or name in chosen.pinned:
            if now.public != then.public:
                raise UsageError(f"{found}. This format loads only in the release that wrote it: {fix}")
        elif now.release[:2] < then.release[:2] or not installed:
            raise UsageError(f"{found}. It needs that release or a later one: {fix}")
        elif now.release[:2] != then.release[:2]:
            warnings.warn(f"{found}, so its outputs and speed may differ from those measured.", stacklevel=3)


def _require_hardware(folder: Path, manifest: Manifest, chosen: Format) -> None:
    kind = machine.device_type(manifest.device)
    if kind != "cpu" and not machine.has_device(kind):
        raise UsageError(f"{folder} was built for {kind}, and this machine has no such device.")
    (built_on, needed), (architecture, offered) = manifest.instructions, instructions()
    if chosen.native and (built_on != architecture or needed not in (offered, *_ALSO_RUNS.get(offered, ()))):
        raise UsageError(
            f"{folder} holds machine code for {built_on} with {needed}, and this is {architecture} with {offered}."
            " Save the model on a machine of this kind."
        )
