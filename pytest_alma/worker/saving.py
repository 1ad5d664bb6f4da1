"""Write the converted model that this worker checked and timed, and prove that the files give its outputs."""

from __future__ import annotations

import inspect
import tempfile
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

import torch
from torch import fx

from ..conversions.chain import Conversion
from ..conversions.step import TOLERANCES, Backend, Form
from ..errors import ConversionError, lack_of_room, one_line
from ..jobs import trees
from ..jobs.calls import Call
from ..jobs.job import Job
from ..saved import loading as saved_loading
from ..saved import manifest, naming, relatives, structures
from ..saved.formats import FORMATS
from ..saved.forms import Names, NoFile, SavedForm
from ..saved.manifest import Build, Manifest, Node, Parameter, Port
from ..system import torch_state
from . import loading, workload
from .checking import outputs
from .context import Context
from .converting import Converted, Variant
from .observations import Draft

_Layout = Literal["contiguous_format", "channels_last", "channels_last_3d"]
_LAYOUTS: tuple[_Layout, ...] = ("contiguous_format", "channels_last", "channels_last_3d")


def draft(job: Job, conversion: Conversion, converted: Converted, calls: Sequence[Call]) -> Draft:
    """`calls` are the user's own."""
    if job.scenario == "training":
        return Draft(None, "not saved: a training item times steps on a copy, and gives no model to deploy")

    def write(folder: Path) -> None:
        _require_same_outputs(folder, _write(folder, conversion, converted, calls), job, converted, calls)

    return attempt(job, write, relatives.nearest(conversion, job.device))


def attempt(job: Job, write: Callable[[Path], None], relative: str | None) -> Draft:
    """A model that cannot be saved is still measured, so that is no error. `relative` is one that can be."""
    folder = Path(tempfile.mkdtemp(dir=job.folder, prefix="draft-"), "model")
    try:
        write(folder)
    except NoFile as refusal:
        reason = str(refusal)
    except Exception as error:
        if lack_of_room(error):
            raise ConversionError(f"the model could not be saved: {one_line(error)}") from error
        traceback.print_exc()
        reason = f"its file could not be written and read back ({one_line(error, 200)})"
    else:
        return Draft(folder)
    return Draft(
        None, f"not saved: {reason}" + (f"; its nearest relative with a file is {relative}" if relative else "")
    )


def _write(folder: Path, conversion: Conversion, converted: Converted, calls: Sequence[Call]) -> Manifest:
    parts = [part for variant in converted.variants for part in _parts(variant, conversion, calls)]
    builds = []
    for number, (form, context, served) in enumerate(parts, start=1):
        name = FORMATS[form.format].file
        file = name if len(parts) == 1 else f"shape-{number}/{name}"
        (folder / file).parent.mkdir(parents=True)
        builds.append(_build(folder, file, form, context, served, converted))
    form, context, _ = parts[0]
    return seal(folder, conversion, form, context, builds)


def seal(folder: Path, conversion: Conversion, form: SavedForm, context: Context, builds: Sequence[Build]) -> Manifest:
    """Write the manifest of a folder whose files are complete."""
    written = Manifest(
        conversion=conversion.name,
        format=form.format,
        device=context.device.type,
        threads=context.threads,
        instructions=saved_loading.instructions(),
        files=manifest.checksums(folder),
        builds=tuple(builds),
        parameters=tuple(map(_parameter, context.parameters)),
    )
    manifest.write(folder, manifest.sealed(written))
    return manifest.read(folder)


def _parts(
    variant: Variant, conversion: Conversion, calls: Sequence[Call]
) -> Iterator[tuple[SavedForm, Context, list[Call]]]:
    """Each file of a variant, with the calls that it serves."""
    context, steps = variant.context, relatives.working_steps(conversion)
    served = [calls[position] for position in variant.positions]
    # A user's own step may have wrapped what the step before it built.
    offered = context.saved_form if steps and isinstance(steps[-1].convert, Backend) else None
    if callable(offered):
        for members in workload.group(served):
            first = served[members[0]]
            yield offered(context.adapt(first.clone())), context, [first]
    else:
        yield offered or _torch_form(variant, conversion), context, served


def _torch_form(variant: Variant, conversion: Conversion) -> SavedForm:
    model, steps = variant.model, relatives.working_steps(conversion)
    if isinstance(model, torch.jit.ScriptModule | torch.jit.ScriptFunction):
        module = "saved_scripts"
    elif isinstance(model, fx.GraphModule) and variant.context.names:
        module = "saved_programs"
    elif steps and all(map(relatives.edits_weights, steps)):
        module = "saved_weights"
    elif not steps:
        raise NoFile("the unconverted model is your own code and weights")
    else:
        is_compiler = steps[-1].produces is Form.FINISHED and isinstance(steps[-1].convert, Backend)
        raise NoFile(f"{'torch.compile' if is_compiler else steps[-1].name} has no file form")
    form: SavedForm = Backend(f"pytorch.{module}", "form_of").load()(model, variant.context)
    return form


def _build(
    folder: Path, file: str, form: SavedForm, context: Context, served: Sequence[Call], model: Callable[..., Any]
) -> Build:
    call, results = served[0], [one.on(model) for one in served]
    given = naming.arguments(context.parameters, call)
    names = naming.of(given, results[0])
    takes = range(len(names.inputs)) if form.takes is None else form.takes
    gives = range(len(names.outputs)) if form.gives is None else form.gives
    tensors, adapted = call.tensors(), context.adapt(call.clone()).tensors()
    if not form.flat:
        varying: Sequence[Sequence[int]] = [range(tensor.ndim) for tensor in tensors]
    else:
        varying = [()] * len(tensors) if callable(context.saved_form) else context.dynamic_dimensions
    inputs = tuple(
        _input(name, tensor, changed, axes, takes.index(place) if place in takes else None, form.flat)
        for place, (name, tensor, changed, axes) in enumerate(zip(names.inputs, tensors, adapted, varying, strict=True))
    )
    returned = [trees.tensors(result) for result in results] if form.flat else [trees.tensors(results[0])]
    ports = tuple(map(_output, names.outputs, zip(*returned, strict=True), gives))
    remaining, structure = iter(names.inputs), dict[str, Any]()
    if form.flat:
        structure["arguments"] = {name: structures.describe(value, remaining, name) for name, value in given.items()}
        structure["returns"] = structures.describe(results[0], iter(names.outputs), "the output")
    else:
        with suppress(NoFile):  # it is only for show
            structure["example"] = structures.describe((call.args, call.kwargs), remaining, "")
    own = [
        names.outputs[gives.index(at)] if at in gives else f"unused_{at}" for at in range(max(gives, default=-1) + 1)
    ]
    ignored = form.write(folder / file, Names([names.inputs[place] for place in takes], own))
    return Build(file, inputs, ports, dict(form.options), tuple(ignored or ()), form.in_float32, **structure)


def _input(
    name: str, given: torch.Tensor, adapted: torch.Tensor, varying: Sequence[int], position: int | None, flat: bool
) -> Port:
    layout = next((one for one in _LAYOUTS if adapted.is_contiguous(memory_format=getattr(torch, one))), None)
    return Port(
        name,
        structures.type_name(given.dtype),
        tuple(None if axis in varying else size for axis, size in enumerate(given.shape)),
        position,
        cast=None if adapted.dtype is given.dtype else structures.type_name(adapted.dtype),
        layout=layout or "contiguous_format",
        strides=adapted.stride() if flat and not layout and not varying and all(adapted.stride()) else None,
    )


def _output(name: str, seen: Sequence[torch.Tensor], position: int) -> Port:
    sizes = zip(*(tensor.shape for tensor in seen), strict=False)
    shape = tuple(same[0] if len(set(same)) == 1 else None for same in sizes)
    return Port(name, structures.type_name(seen[0].dtype), shape, position)


def _parameter(parameter: inspect.Parameter) -> Parameter:
    has_default = parameter.default is not parameter.empty
    default = structures.leaf_node(parameter.default) or Node("code") if has_default else None
    return Parameter(parameter.name, parameter.kind.name, default)  # type: ignore[arg-type]


def _require_same_outputs(
    folder: Path, written: Manifest, job: Job, converted: Converted, calls: Sequence[Call]
) -> None:
    context = converted.variants[0].context
    fresh = None
    if written.format == "safetensors":
        placed = [call.map_tensors(lambda tensor: tensor.to(context.device)) for call in calls]
        fresh = loading.fresh_model(job, context.device, placed)
    saved = saved_loading.opened(folder, written, fresh)

    def answer(model: Callable[..., Any], call: Call) -> outputs.Snapshot:
        torch_state.seed()
        return outputs.snapshot(trees.tensors(call.on(model)))

    # Far below what quantising costs. A runtime may still add up in another order once it is warm.
    precision = context.facts.precision
    tolerance = TOLERANCES[precision if precision in ("tf32", "fp16", "bf16") else "fp32"]
    check = outputs.compare(((answer(saved, call), answer(converted, call)) for call in calls), tolerance)
    if check.mismatch:
        raise NoFile("its file does not give the outputs of the model that was measured")
