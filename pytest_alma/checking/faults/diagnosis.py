"""Why a conversion failed. Each cause is named only after an experiment on a fresh copy of the model has shown it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import mkdtemp
from typing import Any

import torch
from torch import nn

from ...conversions.step import TOLERANCES, Form, Step
from ...errors import ConversionError, ran_out_of_memory
from ...jobs import trees
from ...jobs.calls import Call
from ...jobs.job import Job
from ...system import clock, torch_state
from ...worker import converting, loading
from ...worker.context import BuildInputs
from ...worker.converting import Converted
from ...worker.observations import Check
from ..outputs import comparing
from ..outputs.selection import Selection

Model = Callable[..., Any]

# The types that runtimes often have no kernels for, each with the one to try in its place.
_USUAL_TYPES = {
    torch.float64: torch.float32,
    **dict.fromkeys((torch.int8, torch.int16, torch.uint8, torch.uint16, torch.uint32, torch.uint64), torch.int64),
}
# A step at another precision may calibrate, and then suits the batch that it is built for without baking anything in.
_FLOATING = (None, "fp64", "fp32", "fp16", "bf16")
_REPEATS = 8


class Diagnosis:
    """Make it before converting. It does nothing until something has failed."""

    def __init__(
        self,
        job: Job,
        steps: Sequence[Step],
        calls: Sequence[Call],
        device: torch.device,
        tolerance: Callable[[], float],
    ) -> None:
        self._job = job
        self._steps = steps
        self._calls = calls
        self._device = device
        self._tolerance = tolerance
        self._start = clock.now()

    @contextmanager
    def of_errors(self, converted: Converted | None = None) -> Iterator[None]:
        """Around the steps, or around the first calls of what they made."""
        try:
            yield
        except ConversionError as error:
            shapes = partial(self._baked_in, converted) if converted else self._varying_shapes
            if not ran_out_of_memory(error) and (cause := self._first(self._missing_type, shapes)):
                error.args = (f"{cause}. The error was: {error}",)
            raise

    def of_check(self, check: Check, converted: Converted) -> Check:
        if not check.mismatch:
            return check
        cause = self._first(self._state, self._randomness, partial(self._baked_in, converted), self._missing_type)
        if cause is None:
            return check
        return replace(check, mismatch=f"{check.mismatch.removesuffix('.')}. {cause[0].upper()}{cause[1:]}")

    def _first(self, *experiments: Callable[[], str | None]) -> str | None:
        if self._job.rank and self._job.settings.processes > 1:
            return None  # the other ranks would not join in
        for experiment in experiments if self._steps and not self._job.spec.trains else ():
            with suppress(Exception):  # an experiment that fails shows nothing
                if cause := experiment():
                    return cause
        return None

    def _state(self) -> str | None:
        model, call = self._fresh_model(), self._calls[0]
        first, before = _answer(model, call), marks(model)
        # Outputs that fail against themselves, such as NaN, say nothing about state.
        for _ in range(_REPEATS if self._agree(first, first) else 0):
            later = _answer(model, call)
            changed = [name for name, mark in marks(model).items() if before.get(name) != mark]
            if not self._agree(later, first):
                fact = "unconverted, it answers the same input differently"
                if not changed:
                    return f"the model does not repeat itself: {fact}. Set check=False to time it unchecked"
                return (
                    f"the model keeps state between calls: {fact} and changes {comparing.listed(changed)}."
                    " Pass the state in and return it, or set check=False to time it unchecked"
                )
            if not changed:
                break
        return None

    def _randomness(self) -> str | None:
        if not any(step.produces is Form.FINISHED for step in self._steps):
            return None
        model, call = self._fresh_model(), self._calls[0]
        seeded, unseeded = _answer(model, call), comparing.snapshot(call.on(model))
        if self._agree(unseeded, seeded) or not self._agree(_answer(model, call), seeded):
            return None
        return (
            "the outputs depend on random numbers, which a compiled model draws in its own way."
            " Pass the noise in as an input, or set check=False"
        )

    def _missing_type(self) -> str | None:
        call = self._calls[0]
        # Only other runtimes and compilers lack types.
        if not any(step.produces is Form.FINISHED for step in self._steps):
            return None
        model = self._fresh_model()
        weights = [tensor for tensor in (*model.parameters(), *model.buffers()) if tensor.is_floating_point()]
        unusual = [dtype for dtype in _USUAL_TYPES if any(t.dtype is dtype for t in (*weights, *call.tensors()))]
        for suspects in [[dtype] for dtype in unusual] + ([unusual] if len(unusual) > 1 else []):
            if self._converts_without(suspects, call):
                had, needed = _named(suspects), _named([_USUAL_TYPES[dtype] for dtype in suspects])
                # If this call converts as it is, something else made the conversion fail.
                return (
                    None
                    if self._converts(model, call)
                    else (
                        f"{self._job.conversion} cannot take this model in {had}, and converts it in {needed}."
                        f" Cast to {needed}"
                    )
                )
        return None

    def _converts_without(self, types: list[torch.dtype], call: Call) -> bool:
        model = self._fresh_model()
        usual = call.map_tensors(
            lambda tensor: tensor.to(_USUAL_TYPES[tensor.dtype]) if tensor.dtype in types else tensor
        )
        with suppress(RuntimeError):  # the model itself may refuse the other type
            return self._converts(model.float() if torch.float64 in types else model, usual)
        return False

    def _varying_shapes(self) -> str | None:
        varies = self._job.settings.dynamic_shapes and len({call.signature() for call in self._calls}) > 1
        if not varies or not self._captures():
            return None
        if not all(self._converts(self._fresh_model(), call) for call in _one_per_shape(self._calls)[:2]):
            return None
        return "the model converts with fixed shapes, but not with dynamic ones. Set dynamic_shapes=False"

    def _baked_in(self, converted: Converted) -> str | None:
        if not self._captures():
            return None
        for variant in converted.variants:
            calls = [self._calls[position] for position in variant.positions]
            if len(calls) < 2:
                continue
            model = self._fresh_model()
            right = [call for call in calls if self._is_right(converted, call, _answer(model, call))]
            wrong = next((call for call in calls if call not in right), None)
            if not right or wrong is None or not self._converts(model, wrong):
                continue
            if wrong.signature() in {call.signature() for call in right}:
                return (
                    "the conversion baked in a value of its example batch, as a branch or an .item() on a tensor"
                    " does: it is wrong for another batch of that shape, and right when built for that batch."
                    " Use torch.where or torch.cond there, or a COMPILE_ conversion"
                )
            return (
                f"the conversion baked in the shape of its example batch, or a value of it: it is right for"
                f" {right[0].shapes()} and wrong for {wrong.shapes()}, unless it is built for that batch."
                " Set dynamic_shapes=False to convert once for each shape"
            )
        return None

    def _captures(self) -> bool:
        return any(step.fixes_shapes for step in self._steps) and all(s.precision in _FLOATING for s in self._steps)

    def _converts(self, model: nn.Module, call: Call) -> bool:
        """Whether the steps, applied to this model for this call alone, give the right outputs. They use it up."""
        expected = _answer(model, call)
        job = replace(self._job, folder=Path(mkdtemp(dir=self._job.folder))).with_settings(dynamic_shapes=False)
        with ExitStack() as resources, suppress(ConversionError):
            converted = converting.convert(model, BuildInputs.of(job, self._steps, [call], resources))
            return self._is_right(converted, call, expected)
        return False

    def _is_right(self, converted: Model, call: Call, expected: comparing.Snapshot) -> bool:
        try:
            return self._agree(_answer(converted, call), expected)
        except Exception:
            return False

    def _agree(self, actual: comparing.Snapshot, expected: comparing.Snapshot) -> bool:
        tolerance = max(self._tolerance(), TOLERANCES["fp32"])
        pair = Selection(self._job.settings.outputs, tolerance).of(actual, expected)
        return not comparing.compare([pair], tolerance).mismatch

    def _fresh_model(self) -> nn.Module:
        # A timeout would replace the error that is being explained.
        if clock.now() - self._start > self._job.settings.timeout / 4:
            raise TimeoutError
        return loading.fresh_model(self._job, self._device, self._calls)


def _answer(model: Model, call: Call) -> comparing.Snapshot:
    torch_state.seed()
    return comparing.snapshot(call.on(model))


def _named(types: list[torch.dtype]) -> str:
    return " and ".join(dict.fromkeys(str(dtype).removeprefix("torch.") for dtype in types))


def _one_per_shape(calls: Sequence[Call]) -> list[Call]:
    return list({call.signature(): call for call in calls}.values())


def marks(model: nn.Module) -> dict[str, list[Any]]:
    """For each buffer, weight and attribute, something that changes when it does."""

    def mark(leaf: Any) -> Any:
        if isinstance(leaf, nn.Parameter):
            return id(leaf), leaf._version
        if isinstance(leaf, torch.Tensor):
            return leaf.shape, repr(leaf.sum().item()), leaf._version
        return repr(leaf) if isinstance(leaf, int | float | str | None) else None

    held: dict[str, Any] = dict((*model.named_parameters(), *model.named_buffers()))
    torchs_own = vars(nn.Module()).keys()
    for prefix, module in model.named_modules():
        held |= {
            f"{prefix}.{name}".lstrip("."): value for name, value in vars(module).items() if name not in torchs_own
        }
    return {name: [mark(leaf) for _, leaf in trees.leaves(value)] for name, value in held.items()}
