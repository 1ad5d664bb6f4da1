"""What a step knows about the job, and where it records what it did."""

from __future__ import annotations

import copy
import inspect
import math
import shutil
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass
from operator import methodcaller
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import nn

from ..checking.capture import frozen
from ..checking.capture.record import Record
from ..checking.outputs import padding
from ..conversions.step import Step
from ..errors import ConversionError, Unavailable, UsageError
from ..jobs import trees
from ..jobs.calls import Call
from ..jobs.job import Job
from ..results import DEFAULT_ERROR_BUDGET
from ..results.cautions import OPTIMISTIC, Caution
from ..saved import naming
from ..saved.forms import Names, SavedForm
from ..scenarios.generation.generating import Generating
from ..system import clock, machine
from .observations import BuildReport

Entered = TypeVar("Entered")

_MADE_CONTIGUOUS = "the inputs were made contiguous before timing, so that copy is not in the figures"


class Flat(nn.Module):
    """A model that takes and gives flat tuples of tensors, which every exporter can handle."""

    def __init__(self, model: Callable[..., Any], example: Call, outputs: Any) -> None:
        super().__init__()
        self.model = model
        self.training = False
        skeleton = example.map_tensors(lambda _: torch.empty(0))
        # In a closure, the placeholders stay hidden from exporters that scan a module's attributes.
        self.nest = lambda tensors: trees.with_tensors((skeleton.args, skeleton.kwargs), tensors)
        self.tensors_of = frozen.tensors_as_in(outputs)

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        args, kwargs = self.nest(tensors)
        return tuple(self.tensors_of(self.model(*args, **kwargs)))


@dataclass(frozen=True)
class Quality:
    """The unconverted model's metric, the least value that passes, and the function that scores a model's answers."""

    reference: float
    limit: float
    score: Callable[[Callable[[Call], Any]], float]


class Context:
    """Users' steps may rely on `device`, `threads`, `args`, `kwargs`, `dynamic_dimensions`, `note`, `verify`,
    `artifact` and `flatten`.

    `calls` holds the inputs that the converted model will get, on its device, and `calibration` those to calibrate
    on, with `call.on(model)`. `synchronize` waits for a runtime that torch's own synchronisation does not cover.
    A step that tunes aims at `quality`, or else at `error_budget`.

    `parameters` are the original model's, and `names` those of its tensors once it is flat. A step that builds a file
    offers it as `saved_form`, or offers a function that finds it for a call. `edits` lists what was done to weights.
    `compiled_operators` counts those in the graphs that torch.compile has captured so far.
    """

    def __init__(self, job: Job, facts: BuildReport, resources: ExitStack) -> None:
        self.device = torch.device("cpu" if job.device == "xla" else job.device)
        self.threads: int = job.settings.threads or 1
        self.callers = job.settings.callers
        self.tf32 = job.settings.tf32
        self.dynamic_shapes = job.settings.dynamic_shapes
        self.cold_cache = job.settings.cold_cache
        self.isolate = job.settings.isolate
        self.steps: Sequence[Step] = ()
        self.calls: list[Call] = []
        self.saves = job.saves
        self.trains = job.scenario == "training"
        self.batches_of_ranks = job.batches_of_ranks
        self.parameters: list[inspect.Parameter] = []
        self.names: Names | None = None
        self.saved_form: SavedForm | Callable[[Call], SavedForm] | None = None
        self.edits: list[dict[str, Any]] = []
        self.compiled_operators = Counter[str]()
        self.facts = facts
        self.synchronize: Callable[[], None] | None = None
        self.verifications: list[Callable[[Callable[[], Any]], str | None]] = []
        self.guards: list[Callable[[], AbstractContextManager[Any]]] = []
        self.job = job
        self._resources = resources
        self._built = job.built_folder
        self._calibration: list[Call] = []
        self._given: list[Call] = []
        self._end = math.inf
        self.quality: Quality | None = None
        self.generation: Generating | None = None
        self.outputs, self.tolerance = job.settings.outputs, job.settings.tolerance
        self.error_budget = DEFAULT_ERROR_BUDGET if job.settings.tolerance is None else job.settings.tolerance
        self.input_names: list[str] = []
        self._adapters: list[Callable[[Call], Call]] = []
        self._output_skeleton: list[Any] | None = None

    @property
    def example(self) -> Call:
        """A copy of a call, to trace or export with."""
        return self.calls[self.typical_position].clone()

    @property
    def own_steps(self) -> list[str]:
        """The names of the chain's steps that are users' functions, which may change a compiler in any way."""
        return [step.name for step in self.steps if callable(step.convert)]

    @property
    def record(self) -> Record:
        """Where a step that captures a graph leaves what that took for granted."""
        return Record(self._built)

    @property
    def calibration(self) -> list[Call]:
        return [self.adapt(call) for call in self._calibration] or self.calls

    @property
    def args(self) -> tuple[Any, ...]:
        return self.example.args

    @property
    def kwargs(self) -> dict[str, Any]:
        return self.example.kwargs

    @property
    def dynamic_dimensions(self) -> list[list[int]]:
        """For each input tensor, the dimensions that vary between the calls."""
        return [
            [axis for axis, sizes in enumerate(zip(*(t.shape for t in same), strict=True)) if len(set(sizes)) > 1]
            for same in zip(*(call.tensors() for call in self.calls), strict=True)
        ]

    @property
    def typical_position(self) -> int:
        """That of the first call with the fewest varying sizes of 1, which exporters take for constants."""
        if len({call.signature(sizes=False) for call in self.calls}) > 1:
            return 0
        varying = self.dynamic_dimensions

        def ones(call: Call) -> int:
            pairs = zip(call.tensors(), varying, strict=True)
            return sum(tensor.shape[axis] < 2 for tensor, axes in pairs for axis in axes)

        return self.calls.index(min(self.calls, key=ones))

    def note(self, text: str) -> None:
        """Say something about this result in the reports."""
        if text not in self.facts.notes:
            self.facts.notes.append(text)

    def record_edit(self, edit: str, **how: Any) -> None:
        """So that `load` can do the same to the user's model, and fill it with the saved weights."""
        self.edits = [*self.edits, {"edit": edit, **how}]

    def metric_of(self, candidate: Callable[..., Any]) -> float:
        """The user's metric for a model that takes calls as `calls` are now."""
        assert self.quality is not None
        self.note_tuned_on_the_metric()

        def answer(call: Call) -> Any:
            if call.signature(sizes=False) != self._given[0].signature(sizes=False):
                raise UsageError("to tune by the metric, it must pass the model the same arguments as the batches do.")
            return self.restore(self.adapt(call).on(candidate))

        return self.quality.score(answer)

    def note_tuned_on_the_metric(self) -> None:
        text = "the metric is optimistic, as it decided when to stop tuning; confirm it on other data"
        self.facts.cautions.append(Caution(OPTIMISTIC, text))

    def seconds_left(self) -> float:
        """Of the item's timeout."""
        return self._end - clock.now()

    def end_in(self, seconds: float) -> None:
        self._end = clock.now() + seconds

    def map_inputs(self, function: Callable[[torch.Tensor], Any]) -> None:
        """Change every input tensor once, outside the timed region."""
        self.map_calls(lambda call: call.map_tensors(function))

    def map_calls(self, function: Callable[[Call], Call]) -> None:
        """Change the calls, and every later one that `adapt` is given."""

        def adapter(call: Call) -> Call:
            changed = function(call)
            trees.keep_requires_grad(call, changed)
            return changed

        self._adapters = [*self._adapters, adapter]  # a new list, since branches share the old one
        self.calls = list(map(adapter, self.calls))

    def make_contiguous(self) -> None:
        """For a runtime that takes no other layout, and would copy the inputs in every call."""
        if not all(tensor.is_contiguous() for call in self.calls for tensor in call.tensors()):
            self.note(_MADE_CONTIGUOUS)
        self.map_inputs(torch.Tensor.contiguous)

    def adapt(self, call: Call) -> Call:
        """A call of the user's model as the converted model takes it."""
        for adapter in self._adapters:
            call = adapter(call)
        return call

    def take_on(self, calls: list[Call], calibration: list[Call]) -> None:
        self.calls, self._calibration, self._given = calls, calibration, calls
        self.map_inputs(methodcaller("to", self.device))

    def flatten(self, model: Any) -> nn.Module:
        """The model with flat tensors in and out. From here on, `calls` hold only positional tensors."""
        if self._output_skeleton is not None:
            return model  # type: ignore[no-any-return]
        outputs = self.calls[0].on(model)
        if not trees.tensors(outputs):
            raise ConversionError("the model returns no tensor, so there is no graph to capture")
        frozen.require_tensor_inputs(model, self.calls[0])
        self._output_skeleton = [trees.map_tensors(lambda _: torch.empty(0), outputs)]
        self.names = naming.of(naming.arguments(self.parameters, self.calls[0]), outputs)
        flat, self.input_names = Flat(model, self.calls[0], outputs), padding.input_names(self.calls[0], model)
        given = [call.tensors() for call in self.calls]
        layouts = [_common_layout(same) for same in zip(*given, strict=True)]

        def flattened(call: Call) -> Call:
            return Call(tuple(arrange(tensor) for tensor, arrange in zip(call.tensors(), layouts, strict=True)), {})

        self.map_calls(flattened)
        pairs = zip(trees.tensors(given), trees.tensors(self.calls), strict=True)
        if any(new is not old and new.is_contiguous() for old, new in pairs):
            self.note(_MADE_CONTIGUOUS)
        return flat

    def restore(self, outputs: Any) -> Any:
        """The converted model's outputs in the structure that the user's model gives them."""
        if self._output_skeleton is None:
            return outputs
        given, expected = trees.tensors(outputs), trees.tensors(self._output_skeleton)
        return trees.with_tensors(self._output_skeleton[0], given) if len(given) == len(expected) else outputs

    def artifact(self, name: str, build: Callable[[Path], object]) -> Path:
        """A file that `build(path)` writes once per job and shape, with any side files in its folder."""
        if Path(name).name != name or name in ("", ".."):
            raise ConversionError(f"an artifact's name is a file name, such as model.onnx, and {name!r} is not one")
        folder = self._built / name
        if not folder.exists():
            draft = folder.with_name(f"draft-{name}")
            shutil.rmtree(draft, ignore_errors=True)
            draft.mkdir(parents=True)
            build(draft / name)
            if not (draft / name).exists():
                raise ConversionError(f"the function that builds the artifact {name} wrote nothing to its path")
            draft.rename(folder)
        return folder / name

    def cache(self, name: str) -> Path:
        """A folder that outlives the run and is shared between processes; empty under `cold_cache`."""
        root = self.job.cold_cache_folder if self.cold_cache else machine.cache_folder()
        (root / name).mkdir(parents=True, exist_ok=True)
        return root / name

    def keep(self, manager: AbstractContextManager[Entered]) -> Entered:
        """Enter a context, such as a patched config, for as long as the model lives."""
        return self._resources.enter_context(manager)

    def verify(self, check: Callable[[Callable[[], Any]], str | None]) -> None:
        """After the first calls, `check(call_model)` returns its evidence or raises a ConversionError."""
        self.verifications.append(check)

    def guard(self, manager: Callable[[], AbstractContextManager[Any]]) -> None:
        """Enter `manager()` around each timed turn."""
        self.guards.append(manager)

    def require_single_caller(self, reason: str) -> None:
        if self.callers > 1:
            raise Unavailable(f"cannot serve {self.callers} callers at once: {reason}")

    def branch(self, name: str, positions: list[int], kind: Callable[[Call], Hashable]) -> Context:
        """A context for the calls of one kind, which get a conversion of their own."""
        other = copy.copy(self)
        other.calls = [self.calls[position] for position in positions]
        other._given = [self._given[position] for position in positions]
        other._calibration = [call for call in self._calibration if kind(call) == kind(other._given[0])]
        other.verifications, other.guards = list(self.verifications), list(self.guards)
        other._built = self._built / name
        return other

    @property
    def has_calibration(self) -> bool:
        """Otherwise `calibration` falls back on `calls`."""
        return bool(self._calibration)

    def for_other_calls(self, name: str, calls: list[Call], *, dynamic: bool) -> Context:
        """A fresh context for a further build, whose facts stay out of the result."""
        other = Context(self.job.with_settings(dynamic_shapes=dynamic), BuildReport(), self._resources)
        other.facts.precision, other._end, other._built = self.facts.precision, self._end, self._built / name
        other.parameters, other.saves = self.parameters, False
        other.take_on(calls, self._calibration)
        return other


def _common_layout(tensors: Sequence[torch.Tensor]) -> Callable[[torch.Tensor], torch.Tensor]:
    """A captured graph may rely on its example's strides, so every call gets those of the first where it can."""
    if any(tensor.layout is not torch.strided for tensor in tensors):
        return lambda tensor: tensor
    for layout in (torch.contiguous_format, torch.channels_last, torch.channels_last_3d):
        if all(tensor.is_contiguous(memory_format=layout) for tensor in tensors):
            return methodcaller("contiguous", memory_format=layout)
    shape, strides = tensors[0].shape, tensors[0].stride()
    kinds = {(t.shape, *sorted((axis for axis in range(t.ndim) if t.shape[axis] > 1), key=t.stride)) for t in tensors}
    if len(kinds) > 1 or _overlaps(shape, strides):
        return torch.Tensor.contiguous
    return lambda given: given if given.stride() == strides else given.new_empty_strided(shape, strides).copy_(given)


def _overlaps(shape: Sequence[int], strides: Sequence[int]) -> bool:
    """Whether elements may share memory, as in an expanded tensor, so that other values would not fit."""
    reach = 0
    for stride, size in sorted(zip(strides, shape, strict=True)):
        if size > 1 and stride <= reach:
            return True
        reach += (size - 1) * stride
    return False
