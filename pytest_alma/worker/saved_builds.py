"""Write one build's file, and describe the calls that it takes and what it returns."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

import torch

from ..checking.domain import finding
from ..jobs import trees
from ..jobs.calls import Call
from ..results import texts
from ..saved import naming, structures
from ..saved.forms import Names, NoFile, SavedForm
from ..saved.manifest import Build, Node, Parameter, Port
from .context import Context

_Layout = Literal["contiguous_format", "channels_last", "channels_last_3d"]
_LAYOUTS: tuple[_Layout, ...] = ("contiguous_format", "channels_last", "channels_last_3d")


def write(
    folder: Path,
    file: str,
    form: SavedForm,
    context: Context,
    served: Sequence[Call],
    model: Callable[..., Any],
    originals: finding.Originals,
) -> Build:
    call, results = served[0], [one.on(model) for one in served]
    given = naming.arguments(context.parameters, call)
    names = naming.of(given, results[0])
    takes = range(len(names.inputs)) if form.takes is None else form.takes
    gives = range(len(names.outputs)) if form.gives is None else form.gives
    tensors, adapted = call.tensors(), context.adapter.adapt(call.clone()).tensors()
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
        structure["returns"] = structures.describe(results[0], iter(names.outputs), "the output", with_texts=True)
        passed = dict.fromkeys(texts_of([call], context), "")
        if any(text in passed or texts.masked(text, passed) != text for text in _texts(results[0])):
            raise NoFile("the model returns a text that it was given, and a file keeps no argument's text")
    else:
        with suppress(NoFile):  # it is only for show
            structure["example"] = structures.describe((call.args, call.kwargs), remaining, "")
    own = [
        names.outputs[gives.index(at)] if at in gives else f"unused_{at}" for at in range(max(gives, default=-1) + 1)
    ]
    ignored = form.write(folder / file, Names([names.inputs[place] for place in takes], own))
    if form.flat:
        structure["domain"] = finding.domain_of(model, originals, form, context, served, names.inputs, varying)
    return Build(file, inputs, ports, dict(form.options), tuple(ignored or ()), form.in_float32, **structure)


def texts_of(calls: Sequence[Call], context: Context) -> set[str]:
    """Those that the model gets, passed or by default."""
    return _texts([list(calls), [one.default for one in context.parameters]])


def _texts(tree: Any) -> set[str]:
    return {leaf for _, leaf in trees.leaves(tree) if isinstance(leaf, str) and leaf}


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


def parameter(parameter: inspect.Parameter) -> Parameter:
    has_default = parameter.default is not parameter.empty
    default = structures.leaf_node(parameter.default) or Node("code") if has_default else None
    return Parameter(parameter.name, parameter.kind.name, default)  # type: ignore[arg-type]
