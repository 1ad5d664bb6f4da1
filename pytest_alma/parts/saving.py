"""Write a hybrid: a folder for each part, which is a saved model like any other, and a manifest that places them."""

from __future__ import annotations

import inspect
import re
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
import torch

from ..checking.outputs import comparing, snapshots
from ..conversions import availability
from ..conversions.chain import Conversion
from ..conversions.step import TOLERANCES
from ..errors import ConversionError, UsageError
from ..jobs.calls import Call
from ..jobs.job import Job
from ..saved import hosts, loading, manifest, structures
from ..saved import parts as saved_parts
from ..saved.forms import NoFile
from ..saved.manifest import Build, Manifest
from ..system import machine
from ..worker import models, saving
from ..worker.loading import fresh_model
from ..worker.observations import ModelFiles
from . import names, setups, weights
from .hybrid import Hybrid
from .part import Part, Plan


def draft(job: Job, conversion: Conversion, hybrid: Hybrid, calls: Sequence[Call]) -> ModelFiles:
    """`calls` are the user's own."""
    write = partial(_write, job, conversion, hybrid, calls)
    return saving.attempt(job, write)


def _write(job: Job, conversion: Conversion, hybrid: Hybrid, calls: Sequence[Call], folder: Path) -> None:
    device = hybrid.inputs.device
    original = models.unwrapped(fresh_model(job, device, calls))
    modules, builds = names.modules_of(original), list[Build]()
    folder.mkdir(parents=True)
    method = original.__name__ if inspect.ismethod(original) else None
    read = zip(hybrid.parts, hybrid.setups, strict=True)
    set_up = {plan.name: setups.from_the_start(setup, modules[plan.path]) for (plan, _), setup in read}
    measured = saved_parts.Original(method, weights.checksums(original), tuple(hybrid.freed), set_up)
    saved_parts.write_original(folder, measured)
    for number, (plan, part) in enumerate(hybrid.parts, start=1):
        own = folder / f"{number}-{re.sub(r'[^A-Za-z0-9_.]', '_', plan.name)[-80:]}"
        try:
            part.save(own, modules[plan.path])
        except (NoFile, ConversionError) as error:
            error.args = (f"{plan.name}: {error}",)
            raise
        builds.append(_placed(own, plan, part, device))
    written = Manifest(
        conversion=conversion.name,
        format=manifest.OF_PARTS,
        device=device.type,
        threads=hybrid.inputs.settings.threads or 1,
        instructions=hosts.instructions(),
        host=hosts.here(device.type),
        files=manifest.checksums(folder),
        builds=tuple(builds),
        parameters=(),
    )
    manifest.write(folder, manifest.sealed(written))
    _require_same_outputs(folder, original, hybrid, [call.to(device) for call in calls])


def _placed(folder: Path, plan: Plan, part: Part, device: torch.device) -> Build:
    """Complete the part's own manifest, by which it is admitted to another machine."""
    installed = filter(None, map(availability.installed_name, plan.conversion.packages(device.type)))
    facts = {"versions": machine.versions(installed), "measured": {"precision": part.report.precision}}
    own = msgspec.structs.replace(manifest.read(folder), **facts)
    manifest.write(folder, own)
    takes = " and ".join(f"{one.shapes}{one.domain or ''}" for one in own.builds if one.arguments is not None)
    returns = list(map(structures.type_name, part.returns))
    options = {"name": plan.name, "module": plan.path, "method": plan.method, "returns": returns, "takes": takes}
    return Build(f"{folder.name}/{manifest.FILE}", (), (), options | {"has_cache": plan.has_cache})


def _require_same_outputs(folder: Path, original: Any, hybrid: Hybrid, calls: Sequence[Call]) -> None:
    precision = hybrid.report.precision
    tolerance = TOLERANCES[precision if precision in ("tf32", "fp16", "bf16") else "fp32"]
    try:
        saved = loading.load(folder, original)
        pairs = ((snapshots.answer(saved, call), snapshots.answer(hybrid, call)) for call in calls)
        mismatch = comparing.compare(pairs, tolerance).mismatch
    except UsageError as error:
        mismatch = str(error)
    if mismatch:
        raise ConversionError(
            f"the model could not be saved: its parts do not give the outputs of the call that was measured. {mismatch}"
        )
