"""Turn what the user passed into a self-contained job, and leave the user's objects as they were."""

from __future__ import annotations

import copy
import os
import sys
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from ..conversions.chain import Conversion
from ..errors import UsageError, lack_of_room, one_line
from ..scenarios import SPECS
from ..settings import Settings
from ..system import atomic, machine, source, torch_state
from . import patches, pickling
from .data import Data
from .job import BATCHES_FILE, CONVERSION_FILE, EXAMPLES_FILE, METRIC_FILE, MODEL_FILE, Job, Origin
from .reachable import modules_used_by

# What to do about a file that cannot be written.
_FIXES = {
    CONVERSION_FILE: "Define the step's function in a module",
    BATCHES_FILE: "Pass tensors, numbers and containers of them",
    MODEL_FILE: "Build it there with lazyload(factory, ...)",
    METRIC_FILE: "Let it hold its data as a list or a DataLoader, or load the data itself",
}


def pack(
    folder: Path,
    model: Any,
    data: Data,
    conversion: Conversion,
    device: str,
    settings: Settings,
    scenario: str,
) -> Job:
    if settings.timer == "cuda-events" and (machine.device_type(device) != "cuda" or settings.callers > 1):
        raise UsageError(
            f"timer=cuda-events needs one caller on a CUDA device, and this item has {settings.callers} on {device}."
            " Use timer=auto."
        )
    if settings.timer == "cuda-events" and conversion.spreads:
        raise UsageError("timer=cuda-events would miss the streams on which ranks communicate. Use timer=auto.")
    remarks = torch_state.vet_contexts(
        machine.device_type(device), isolate=settings.isolate, tf32=settings.tf32, trains=SPECS[scenario].trains
    )
    references = pickling.References()
    for name, value in ((CONVERSION_FILE, conversion), (BATCHES_FILE, data), (MODEL_FILE, model)):
        _store(value, folder / name, references, isolate=settings.isolate)
    if settings.metric:
        _store(settings.metric, folder / METRIC_FILE, references, isolate=settings.isolate)
    late = list(SPECS[scenario].imports)
    return Job(
        folder,
        conversion.name,
        device,
        replace(
            settings, inputs=None, metric=None, calibration=None, threads=settings.threads or machine.allowed_cpus()
        ),
        _origin(references.modules() + late, conversion, late),
        conversion.environment,
        scenario,
        patches.record(references, folder) if settings.isolate else (),
        remarks,
        has_metric=settings.metric is not None,
        spread=conversion.spreads,
    )


def repack(job: Job, folder: Path, data: Data, conversion: Conversion) -> Job:
    """The job's model, which is not written again, with another conversion and data."""
    references, own = pickling.References(), {CONVERSION_FILE: conversion, BATCHES_FILE: data}
    for name in (*_FIXES, EXAMPLES_FILE):
        if name in own:
            _store(own[name], folder / name, references, isolate=True)
        elif (job.folder / name).exists():
            atomic.link(job.folder / name, folder / name)
    imports = list(dict.fromkeys([*job.origin.imports, *references.modules()]))
    return replace(
        job,
        folder=folder,
        conversion=conversion.name,
        origin=_origin(imports, conversion, job.spec.imports),
        environment=conversion.environment,
        carried=tuple({one.slot: one for one in (*patches.record(references, folder), *job.carried)}.values()),
    )


def _store(value: Any, file: Path, references: pickling.References, *, isolate: bool) -> None:
    try:
        pickling.save(value, file, references)
    except Exception as error:
        if fault := lack_of_room(error):
            raise UsageError(f"cannot write {file}: {fault.strerror}. Point TMPDIR at a folder with room.") from None
        if isolate:
            raise UsageError(
                f"the {file.stem} cannot be sent to a worker process: {one_line(error)}."
                f" {_FIXES[file.name]}, or set isolate=False."
            ) from error
        pickling.kept_in_process[file] = partial(copied, value)


def copied(value: Any) -> Any:
    """A deep copy that shares the attributes that cannot be copied, such as locks and open files."""
    shared: dict[int, Any] = {}
    for module in (part for used in modules_used_by(value) for part in used.modules()):
        for name, attribute in vars(module).items():
            if name not in ("_modules", "_parameters", "_buffers"):
                try:
                    copy.deepcopy(attribute)
                except Exception:
                    shared[id(attribute)] = attribute
    try:
        return copy.deepcopy(value, shared)
    except Exception as error:
        raise UsageError(f"the model cannot be copied: {one_line(error)}. Use lazyload(factory, ...).") from error


def _origin(imports: list[str], conversion: Conversion, late: Sequence[str]) -> Origin:
    preload = [*(module for step in conversion.all_steps for module in step.preload), *late]
    modules = _modules_outside_libraries()
    # transformers takes seconds to import. On an accelerator, these imports could start it and spoil a fork.
    heavy = [name for name in imports if name.startswith("transformers.")]
    shared = [
        name for name in ("pytest", "torch._dynamo", "transformers.modeling_utils", *heavy) if name in sys.modules
    ]
    forkable = [name for name in (*shared, *preload) if name not in modules]
    return Origin(
        python=sys.executable,
        folder=os.getcwd(),
        path=tuple(os.path.abspath(entry) if not entry else str(entry) for entry in sys.path),
        environment=dict(os.environ),
        modules=modules,
        imports=tuple(imports),
        preload=tuple(name for name in forkable if name == "pytest" or machine.best_device() == "cpu"),
        torch_settings=torch_state.current(),
        compiler_options=torch_state.compiler_options(),
    )


def _modules_outside_libraries() -> dict[str, tuple[str | None, tuple[str, ...] | None]]:
    libraries, found = source.library_folders(), {}
    for name, attributes in source.module_namespaces().items():
        file = attributes.get("__file__")
        if attributes.get("__name__") != name or name.partition(".")[0] in (
            "__main__",
            "pytest_alma",
            "torch",
        ):
            continue
        if isinstance(file, str) and (file.startswith(libraries) or not os.path.isfile(file)):
            continue
        folders = tuple(map(str, attributes["__path__"])) if "__path__" in attributes else None
        if file or (folders and not folders[0].startswith(libraries)):
            found[name] = (file, folders)
    return found
