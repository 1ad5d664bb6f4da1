"""`pytest_alma.load`."""

from __future__ import annotations

import os
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from packaging.version import InvalidVersion, Version

from ..errors import AlmaError, UsageError, one_line
from ..system import machine
from . import generators, hosts, originals, parts, self_check
from . import manifest as manifests
from .calling import SavedModel, in_file_order
from .forms import Names, Opening
from .manifest import Build, Manifest


def load(path: str | os.PathLike[str], model: Any = None, *, threads: int | None = None) -> Any:
    """The model that `--alma-save` wrote to this folder, as a callable with the original's signature.

    One from `alma.generate` also has `generate`. On another machine or runtime, it has to pass its self-check.
    A folder of parts, or of only weights, also needs `model`, the unconverted model, which is changed in place.
    One that `pytest-alma optimize` wrote for a model of transformers holds its own.
    `threads` replaces the number that the model was measured with. For torch's own formats it is torch's
    process-wide setting, which stays as it is unless `threads` is given.
    """
    if not isinstance(path, str | os.PathLike):
        raise UsageError(f"load takes a folder, not {path!r}. Result.artifact is None unless --alma-save saved it.")
    if threads is not None and (type(threads) is not int or threads < 1):
        raise UsageError(f"threads must be a whole number of at least 1, not {threads!r}.")
    folder = Path(path).expanduser()
    manifest = _admitted(folder)
    if model is None and originals.is_in(manifest):
        with _explained(folder):
            return originals.as_module(_loaded(folder, manifest, originals.opened(folder), threads))
    return _loaded(folder, manifest, model, threads)


def _loaded(folder: Path, manifest: Manifest, model: Any, threads: int | None) -> Any:
    if manifest.format == manifests.OF_PARTS:
        with _explained(folder):
            return parts.installed(folder, manifest, model, partial(load, threads=threads))
    if threads and "torch" in manifest.file_format.runtimes:
        torch.set_num_threads(threads)
    differences = differences_from(manifest)
    # The code of a model that the caller passes cannot be compared, so it may always differ.
    checks = _self_checks(folder, manifest) if differences or manifest.file_format.only_weights else []
    if manifest.host and differences and len(checks) < len(manifest.builds):
        warnings.warn(f"{folder} has no self-check, so its outputs here are unchecked. {differences}", stacklevel=2)
    with _explained(folder):
        if not manifest.file_format.only_weights and not all(check.repeatable for check in checks):
            # The check may change the state inside a file, so it gets a copy of its own.
            _require_passing(folder, manifest, checks, files_of(folder, manifest, model, threads))
            checks = []
        files = files_of(folder, manifest, model, threads)
        with self_check.state_kept(model):
            _require_passing(folder, manifest, checks, files)
        return as_model(manifest, files)


def verify(folder: Path, model: Any = None) -> bool:
    """Raises what `load` would on another machine. Returns whether each file has a self-check."""
    manifest = _admitted(folder)
    if model is None and originals.is_in(manifest):
        with _explained(folder):
            model = originals.opened(folder)
    if manifest.format == manifests.OF_PARTS:
        with _explained(folder):
            return all(parts.opened(folder, manifest, model, verify))
    checks = _self_checks(folder, manifest)
    with _explained(folder):
        _require_passing(folder, manifest, checks, files_of(folder, manifest, model))
    return len(checks) == len(manifest.builds)


def needs_a_model(folder: Path, manifest: Manifest) -> bool:
    """Whether some of it is only weights, which cannot run without the model's code."""
    inner = parts.folders(folder, manifest) if manifest.format == manifests.OF_PARTS else []
    is_weights = any(one.file_format.only_weights for one in (manifest, *map(manifests.read, inner)))
    return is_weights and not originals.is_in(manifest)


def needs_the_original(folder: Path) -> bool:
    """Whether `load` has to be given the unconverted model."""
    manifest = manifests.read(folder)
    return (manifest.format == manifests.OF_PARTS or manifest.file_format.only_weights) and not originals.is_in(
        manifest
    )


def differences_from(manifest: Manifest) -> str:
    """Sentences on how this machine and its runtimes differ from those that saved the folder. Empty if none does."""
    found = [
        f"It was saved with {name} {saved}, and {now} is installed." for name, saved, now in _other_runtimes(manifest)
    ]
    if not hosts.is_the_same(manifest):
        then = hosts.shown(manifest.host, manifest.instructions[1]) if manifest.host else "another machine"
        now = hosts.shown(hosts.here(manifest.device), hosts.instructions()[1])
        found.append(f"It was saved on {then}, and this is {now}.")
    return " ".join(found)


def opened(folder: Path, manifest: Manifest, model: Any = None, threads: int | None = None) -> Any:
    """Without the checks of the folder and the machine."""
    return as_model(manifest, files_of(folder, manifest, model, threads))


def files_of(folder: Path, manifest: Manifest, model: Any = None, threads: int | None = None) -> list[Any]:
    """What the format's opener gives for each build."""
    device = _device(manifest)
    if "generation" in (first := manifest.builds[0]).options:
        return [generators.opened(folder, manifest, Opening(None, first.options, device, threads, model))]
    chosen = manifest.file_format
    safe = chosen.against_overflow.load()() if chosen.against_overflow and manifest.needs_exact_sums else {}
    return [
        chosen.opener.load()(folder / build.file, Opening(_names(build), build.options | safe, device, threads, model))
        for build in manifest.builds
    ]


def as_model(manifest: Manifest, files: Sequence[Any]) -> Any:
    return files[0] if "generation" in manifest.builds[0].options else SavedModel(manifest, files, _device(manifest))


def _admitted(folder: Path) -> Manifest:
    manifest = manifests.read(folder)
    manifests.require_whole(folder, manifest)
    _require_versions(folder, manifest)
    hosts.require_fit(folder, manifest)
    for name, value in manifest.file_format.environment.items():
        os.environ.setdefault(name, value)
    return manifest


@contextmanager
def _explained(folder: Path) -> Iterator[None]:
    try:
        yield
    except UsageError:
        raise
    except Exception as error:
        cause = str(error) if isinstance(error, AlmaError) else one_line(error)
        raise UsageError(f"{folder} cannot be loaded: {cause.removesuffix('.')}.") from error


def _self_checks(folder: Path, manifest: Manifest) -> list[self_check.SelfCheck]:
    return self_check.read(folder) if self_check.FILE in manifest.files else []


def _require_passing(
    folder: Path, manifest: Manifest, checks: Sequence[self_check.SelfCheck], files: Sequence[Any]
) -> None:
    device = _device(manifest)
    by_file = {build.file: (build, file) for build, file in zip(manifest.builds, files, strict=True)}
    for check in checks:
        if problem := self_check.problem(check, self_check.runner(*by_file[check.file], device, check.call), device):
            raise hosts.WrongMachine(f"{folder} fails its self-check: {problem}. {_likely_causes(manifest)}")


def _likely_causes(manifest: Manifest) -> str:
    fix = "Save the model again on a machine of this kind."
    if manifest.file_format.only_weights:
        fix = "Pass a model with the code and settings of the one that was saved, or save it again."
    return f"{differences_from(manifest)} {fix}".lstrip()


def _device(manifest: Manifest) -> torch.device:
    """This gives a GPU its number, as the tensors on it have."""
    return torch.empty(0, device=machine.device_type(manifest.device)).device


def _names(build: Build) -> Names | None:
    if build.arguments is None:
        return None
    return Names(*([port.name for port in in_file_order(ports)] for ports in (build.inputs, build.outputs)))


def _runtimes(manifest: Manifest) -> Iterator[tuple[str, str, str | None]]:
    """Each one's name, with the version that saved the folder and the one that is installed."""
    names = manifest.file_format.runtimes
    for name in (name for name in names if name in manifest.versions):
        installed = machine.installed_version(name)
        if name.startswith("onnxruntime") and manifest.device == "cpu":  # either build has the CPU's provider
            installed = installed or next(filter(None, map(machine.installed_version, names)), None)
        yield name, manifest.versions[name], installed


def _other_runtimes(manifest: Manifest) -> list[tuple[str, str, str | None]]:
    """A converter counts too, since onnxruntime-genai runs on it."""
    converters = (name for name in manifest.file_format.converters if name in manifest.versions)
    found = [(name, manifest.versions[name], machine.installed_version(name)) for name in converters]
    return [(name, saved, now) for name, saved, now in (*_runtimes(manifest), *found) if now and saved != now]


def _require_versions(folder: Path, manifest: Manifest) -> None:
    for name, saved, installed in _runtimes(manifest):
        try:
            then, now = Version(saved), Version(installed or "0")
        except InvalidVersion as error:
            raise UsageError(f"{folder} is damaged: {error}. {manifests.SAVE_AGAIN}") from None
        found = f"{folder} was saved with {name} {saved}, and {installed or 'none'} is installed"
        fix = f"pip install {name}=={then.public}, or save the model again."
        if manifest.file_format.native or name in manifest.file_format.pinned:
            if now.public != then.public:
                raise UsageError(f"{found}. This format loads only in the release that wrote it: {fix}")
        elif now.release[:2] < then.release[:2] or not installed:
            raise UsageError(f"{found}. It needs that release or a later one: {fix}")
        elif now.release[:2] != then.release[:2]:
            warnings.warn(f"{found}, so its outputs and speed may differ from those measured.", stacklevel=4)
