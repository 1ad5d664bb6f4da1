"""Rebuild a job's model in the worker."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from contextlib import suppress
from importlib import import_module
from typing import Any, TypeGuard

import torch
from torch import nn

from ..conversions.step import Form, Step
from ..errors import UsageError, one_line
from ..jobs import patches, pickling
from ..jobs.calls import Call
from ..jobs.job import MODEL_FILE, Job
from ..jobs.lazyload import LazyModel
from ..results.cautions import Caution
from ..system import torch_state
from . import arguments, models
from .context import BuildInputs
from .observations import Loaded
from .workload import Workload


def import_ahead(job: Job, steps: Sequence[Step]) -> None:
    """Import code before the memory meter starts. An error here comes again where it has context."""
    for module in job.origin.imports:
        with suppress(Exception):
            import_module(module)
    for step in steps:
        with suppress(Exception):
            step.function()


def take_on_the_tests_state(job: Job) -> list[Caution]:
    """After the imports, whose effects the test may have undone."""
    if job.settings.isolate:
        torch_state.set_to(job.origin.torch_settings)
        try:
            exec(job.origin.compiler_options, {})
        except Exception as error:
            raise UsageError(
                f"the test's options for torch.compile cannot be set in a worker: {one_line(error)}."
                " Set them in a step of your own, or set isolate=False."
            ) from error
    return [*job.cautions, *patches.apply(job.carried)]


def load_model(job: Job, device: torch.device) -> tuple[nn.Module, Form]:
    given = pickling.load(job.folder / MODEL_FILE, device)
    model, form = models.as_module(_built(given) if isinstance(given, LazyModel) else given)
    if any(hasattr(part, "_orig_mod") or getattr(part, "_compiled_call_impl", None) for part in model.modules()):
        raise UsageError("the model is already compiled, so EAGER would not be eager. Pass it uncompiled.")
    return model.to(device), form


def fresh_model(job: Job, device: torch.device, calls: Sequence[Call] = ()) -> nn.Module:
    """Another copy, ready for inference. The steps may have changed the one that they were given."""
    model, _ = load_model(job, device)
    models.set_mode(model, training=False)
    models.initialise_lazy_layers(model, [call.to(device) for call in calls])
    return model


def describe(model: nn.Module, workload: Workload, inputs: BuildInputs) -> Loaded:
    first, device = workload.calls[0], inputs.device
    return Loaded(
        batch_size=workload.batch_size,
        labels=workload.labels or tuple(map(_label, workload.timed, workload.samples)),
        data_dtype=next((str(array.dtype) for array in first.arrays()), None),
        weights=models.fingerprint(model),
        gpu=getattr(torch, device.type).get_device_name(device) if device.type in ("cuda", "xpu") else None,
        is_module=models.unwrapped(model) is model,
        cautions=(*workload.binding, *workload.cautions),
        binding=tuple(remark.text for remark in workload.binding),
        arguments=arguments.described(workload.timed),
        code_files=_code_files(model),
        samples_per_call=sum(workload.samples) / len(workload.samples),
    )


def _code_files(model: nn.Module) -> tuple[str, ...]:
    functions = [inspect.getattr_static(module, "forward", None) for module in model.modules()]
    if next(model.parameters(), None) is None:
        functions.append(models.unwrapped(model))
    return tuple({inspect.unwrap(one).__code__.co_filename for one in functions if _is_written_in_python(one)})


def _is_written_in_python(function: Any) -> TypeGuard[Callable[..., Any]]:
    return inspect.isfunction(function) and inspect.isfunction(inspect.unwrap(function))


def _label(call: Call, samples: int) -> str:
    """Two figures compare only if they count samples alike."""
    return call.shapes() if samples == (call.batch_size() or 1) else f"{call.shapes()} as {samples} samples"


def _built(lazy: LazyModel) -> Any:
    torch_state.seed()
    try:
        with torch.enable_grad():
            return lazy.build()
    except Exception as error:
        raise UsageError(f"lazyload's factory raised {one_line(error)}") from error
