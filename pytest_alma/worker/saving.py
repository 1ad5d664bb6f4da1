"""Write the converted model that this worker checked and timed, and prove that the files give its outputs."""

from __future__ import annotations

import shutil
import tempfile
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import fx, nn

from ..checking.domain.finding import Originals
from ..checking.outputs import comparing
from ..checking.outputs.snapshots import answer
from ..conversions.chain import Conversion
from ..conversions.step import TOLERANCES, Backend
from ..errors import ConversionError, one_line
from ..jobs import trees
from ..jobs.calls import Call
from ..jobs.job import Job
from ..saved import attributes, hosts, manifest, relatives
from ..saved import loading as saved_loading
from ..saved.forms import NoFile, SavedForm
from ..saved.manifest import FORMATS, Build, Manifest, Node
from . import loading, models, saved_builds, self_checking, workload
from .context import Context
from .converting import Converted, Variant
from .observations import ModelFiles

_Part = tuple[SavedForm, Context, list[Call]]


def draft(job: Job, conversion: Conversion, converted: Converted, calls: Sequence[Call]) -> ModelFiles:
    """`calls` are the user's own."""
    original = partial(loading.fresh_model, job, calls=calls)
    return attempt(job, partial(write, conversion, original, converted, calls))


def write(
    conversion: Conversion,
    original: Callable[[torch.device], nn.Module],
    converted: Converted,
    calls: Sequence[Call],
    folder: Path,
) -> None:
    """Make a folder that `load` opens, or raise NoFile. Each `original(device)` is a new, unconverted module."""
    parts = [part for variant in converted.variants for part in _parts(variant, conversion, calls)]
    (first, context, _), originals, builds = parts[0], Originals(original), []
    # Before any call, which might leave its data in them.
    module = originals.shared(context.device)
    plain = attributes.described(
        module.module if isinstance(module, models.Method) else module, saved_builds.texts_of(calls, context)
    )
    for number, (form, own, served) in enumerate(parts, start=1):
        name = FORMATS[form.format].file
        file = name if len(parts) == 1 else f"shape-{number}/{name}"
        (folder / file).parent.mkdir(parents=True)
        builds.append(saved_builds.write(folder, file, form, own, served, converted, originals))
    written = seal(folder, conversion, first, context, builds, plain)
    fresh = original(context.device) if written.file_format.only_weights else None
    files = saved_loading.files_of(folder, written, fresh)
    _require_same_outputs(saved_loading.as_model(written, files), converted, calls)
    # On a GPU, an index beyond a table would end every later call of the process.
    has_indices = not all(tensor.is_floating_point() for call in calls for tensor in call.tensors())
    place = torch.device("cpu") if has_indices else context.device
    checks = [
        self_checking.of_build(build, file, originals.shared(place), place, served[0], own)
        for build, file, (_, own, served) in zip(written.builds, files, parts, strict=True)
    ]
    self_checking.add(folder, checks)


def attempt(job: Job, write: Callable[[Path], None]) -> ModelFiles:
    """A conversion without a file form is no error, and any other failure is."""
    folder = Path(tempfile.mkdtemp(dir=job.folder, prefix="draft-"), "model")
    try:
        write(folder)
    except NoFile as refusal:
        return ModelFiles(None, f"not saved: {refusal}")
    except Exception as error:
        shutil.rmtree(folder.parent, ignore_errors=True)  # the disk may be full
        if isinstance(error, ConversionError):
            raise
        traceback.print_exc()
        raise ConversionError(f"the model could not be saved: {one_line(error)}") from error
    return ModelFiles(folder)


def seal(
    folder: Path,
    conversion: Conversion,
    form: SavedForm,
    context: Context,
    builds: Sequence[Build],
    plain: Mapping[str, Node] | None = None,
) -> Manifest:
    """Write the manifest of a folder whose files are complete."""
    written = Manifest(
        conversion=conversion.name,
        format=form.format,
        device=context.device.type,
        threads=context.threads,
        instructions=hosts.instructions(),
        host=hosts.here(context.device.type),
        files=manifest.checksums(folder),
        builds=tuple(builds),
        parameters=tuple(map(saved_builds.parameter, context.parameters)),
        attributes=dict(plain or {}),
    )
    manifest.write(folder, manifest.sealed(written))
    return manifest.read(folder)


def _parts(variant: Variant, conversion: Conversion, calls: Sequence[Call]) -> Iterator[_Part]:
    """Each file of a variant, with the calls that it serves."""
    context, steps = variant.context, relatives.working_steps(conversion)
    served = [calls[position] for position in variant.positions]
    # A user's own step may have wrapped what the step before it built.
    offered = context.saved_form if steps and isinstance(steps[-1].convert, Backend) else None
    if callable(offered):
        for members in workload.group(served):
            first = served[members[0]]
            yield offered(context.adapter.adapt(first.clone())), context, [first]
    else:
        yield offered or _torch_form(variant, conversion), context, served


def _torch_form(variant: Variant, conversion: Conversion) -> SavedForm:
    model, steps = variant.model, relatives.working_steps(conversion)
    if isinstance(model, torch.jit.ScriptModule | torch.jit.ScriptFunction):
        module = "torchscript"
    elif isinstance(model, fx.GraphModule) and variant.context.adapter.names:
        module = "saved_programs"
    elif steps and all(map(relatives.edits_weights, steps)):
        module = "saved_weights"
    elif not steps:
        raise NoFile("the unconverted model is your own code and weights")
    else:
        raise NoFile(relatives.without_a_file(steps[-1]))
    form: SavedForm = Backend(f"pytorch.{module}", "form_of").load()(model, variant.context)
    return form


def _require_same_outputs(saved: Callable[..., Any], converted: Converted, calls: Sequence[Call]) -> None:
    # Far below what quantising costs. A runtime may still add up in another order once it is warm.
    precision = converted.report.precision
    tolerance = TOLERANCES[precision if precision in ("tf32", "fp16", "bf16") else "fp32"]
    pairs = ((answer(saved, call, trees.tensors), answer(converted, call, trees.tensors)) for call in calls)
    check = comparing.compare(pairs, tolerance)
    if check.mismatch:
        raise ConversionError(
            "the model could not be saved: its file does not give the outputs of the model that was measured."
            f" {check.mismatch}"
        )
