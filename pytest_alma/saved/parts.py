"""A folder of parts: each is a saved model, and goes into the user's own pipeline in place of a module's method."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec
import torch
from torch import nn

from ..errors import UnsupportedInput, UsageError
from ..parts import caches, names, setups, stand_ins, weights
from ..results import units
from ..worker import models
from . import calling, structures
from . import manifest as manifests
from .manifest import Build, Manifest

_FILE = "original.json"


class Original(msgspec.Struct, frozen=True):
    """What was measured: the `method`, if it was one, a checksum of each weight, and those that the parts replace.

    `setups` holds what each part's module read of its own attributes.
    """

    method: str | None
    weights: dict[str, str]
    freed: tuple[str, ...]
    setups: dict[str, setups.Setup]


def write_original(folder: Path, original: Original) -> None:
    (folder / _FILE).write_bytes(msgspec.json.encode(original) + b"\n")


def folders(folder: Path, manifest: Manifest) -> list[Path]:
    return [(folder / build.file).parent for build in manifest.builds]


def opened(folder: Path, manifest: Manifest, given: Any, open_part: Callable[[Path, Any], Any]) -> list[Any]:
    """What `open_part(folder, module)` gives for each part. `given` is unchanged, and None if no part needs it."""
    modules = {} if given is None else names.modules_of(_measured(folder, _original(folder), given))
    return _opened(folder, manifest, modules, open_part)


def _opened(
    folder: Path, manifest: Manifest, modules: dict[str, nn.Module], open_part: Callable[[Path, Any], Any]
) -> list[Any]:
    def module_for(own: Path, build: Build) -> nn.Module | None:
        if not modules or not manifests.read(own).file_format.only_weights:
            return None
        twin = stand_ins.own_copy(modules[build.options["module"]])
        return caches.as_graph(twin, build.options["method"]) if build.options["has_cache"] else twin

    pairs = zip(folders(folder, manifest), manifest.builds, strict=True)
    return [open_part(own, module_for(own, build)) for own, build in pairs]


def installed(folder: Path, manifest: Manifest, given: Any, open_part: Callable[[Path, Any], Any]) -> Any:
    """The callable that was measured. Nothing in `given` changes until every part has loaded and passed its check."""
    if given is None:
        raise UsageError(
            f"{folder} holds the converted parts of a model, so it needs the rest: pass the unconverted model or"
            " pipeline, as in load(path, original)."
        )
    original = _original(folder)
    function = _measured(folder, original, given)
    modules = names.modules_of(function)
    places = [(build.options["module"], build.options["method"]) for build in manifest.builds]
    if lacking := [names.joined(*place) for place in places if not hasattr(modules.get(place[0]), place[1])]:
        raise UsageError(f"the model is not the one in {folder}: it lacks {units.listed(lacking)}.")
    parts = _opened(folder, manifest, modules, open_part)
    for module in modules.values():
        models.set_mode(module, training=False)
        module.requires_grad_(False)
    if manifest.device != "cpu":  # not yet run on a GPU
        nn.ModuleList(modules.values()).to(manifest.device)
    weights.free(function, original.freed)
    for build, part, (path, method) in zip(manifest.builds, parts, places, strict=True):
        guard = setups.Guard(modules[path], original.setups[build.options["name"]])
        names.replace_method(modules[path], method, _stand_in(build, part, guard))
    return names.looked_up_again(function)


def _stand_in(build: Build, part: nn.Module, guard: setups.Guard) -> Callable[..., Any]:
    run = stand_ins.with_outputs_in(list(map(structures.type_named, build.options["returns"])), part.forward)
    run = caches.around(run) if build.options["has_cache"] else run

    def call(*args: Any, **kwargs: Any) -> Any:
        try:
            guard()
            with torch.no_grad():
                outputs = run(*args, **kwargs)
        except UnsupportedInput as error:
            text = f"{build.options['name']}: {calling.for_a_part(str(error))}"
            raise UnsupportedInput(text) from error.__cause__
        return stand_ins.refusing_gradients(build.options["name"], outputs, (args, kwargs))

    return call


def _original(folder: Path) -> Original:
    return msgspec.json.decode((folder / _FILE).read_bytes(), type=Original)


def _measured(folder: Path, original: Original, given: Any) -> Any:
    """The callable. If a method was measured, the object that has it stands for it.

    Its other modules go on running, so other weights would give answers that nobody checked.
    """
    method = original.method
    function = given if not method or inspect.ismethod(given) else getattr(given, method, None)
    if not callable(function):
        lack = f"has no method {method}" if method else "cannot be called"
        raise UsageError(f"the model is not the one in {folder}: this {type(given).__name__} {lack}.")
    saved, found = original.weights, weights.checksums(function)
    if weights.FREED in found.values():
        raise UsageError(f"the model already holds converted parts. Pass a new one to load {folder}.")
    for differing, fault in (
        ([name for name in saved if name not in found], "it lacks {}"),
        ([name for name in found if name not in saved], "it also has {}"),
        ([name for name in saved if found.get(name) != saved[name]], "it has other values, shapes or types in {}"),
    ):
        if differing:
            raise UsageError(
                f"the model is not the one in {folder}: {fault.format(units.listed(differing))}."
                " Pass the one that was measured, with the same weights."
            )
    return function
