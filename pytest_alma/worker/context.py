"""What a conversion's steps are given, and the context through which each of them works."""

from __future__ import annotations

import copy
import inspect
import math
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import nn

from ..conversions.step import Step
from ..errors import Unavailable
from ..jobs.calls import Call
from ..jobs.job import Job
from ..saved.forms import SavedForm
from ..settings import Settings
from ..system import clock, machine
from .adapter import CallAdapter
from .build_store import BuildStore
from .observations import BuildReport

T = TypeVar("T")


@dataclass(frozen=True)
class Quality:
    """The unconverted model's metric, the least value that passes, and the function that scores a model's answers."""

    reference: float
    limit: float
    score: Callable[[Callable[[Call], Any]], float]


@dataclass(frozen=True)
class BuildInputs:
    """All that converting one module needs besides the module. Without `calibration`, the `calls` calibrate.

    `resources` are released with the model. A step that tunes aims at `quality`, and ends by `deadline`.
    `brief` is what the scenario tells the steps that know it. If it `is_part`, other work runs between its calls.
    If it `is_steady`, the first of the `calls` has the sizes that nearly every call will have.
    """

    steps: Sequence[Step]
    calls: Sequence[Call]
    device: torch.device
    settings: Settings
    store: BuildStore
    resources: ExitStack
    calibration: Sequence[Call] = ()
    saves: bool = False
    deadline: float = math.inf
    quality: Quality | None = None
    brief: object = None
    is_part: bool = False
    is_steady: bool = False

    @classmethod
    def of(cls, job: Job, steps: Sequence[Step], calls: Sequence[Call], resources: ExitStack) -> BuildInputs:
        cache = job.cold_cache_folder if job.settings.cold_cache else machine.cache_folder()
        device = torch.device("cpu" if job.device == "xla" else job.device)
        return cls(
            steps, calls, device, job.settings, BuildStore(job.built_folder, cache), resources, saves=job.needs_files
        )

    def for_calls(self, name: str, calls: Sequence[Call], *, dynamic: bool, **changes: Any) -> BuildInputs:
        """For a further build, with a folder of this name. It is neither tuned by the metric nor saved by default."""
        settings, store = replace(self.settings, dynamic_shapes=dynamic), self.store.below(name)
        plain = replace(self, calls=calls, settings=settings, store=store, saves=False, quality=None, brief=None)
        return replace(plain, **{"is_steady": False, **changes})

    @property
    def own_steps(self) -> list[str]:
        """The names of the steps that are users' functions, which may change a compiler in any way."""
        return [step.name for step in self.steps if callable(step.convert)]

    def seconds_left(self) -> float:
        return self.deadline - clock.now()


class Context:
    """Users' steps may rely on `device`, `threads`, `args`, `kwargs`, `dynamic_dimensions`, `calibration`, `note`,
    `verify`, `artifact` and `flatten`. Built-in ones also read `inputs`, and use `adapter`, `store` and `report`.

    `parameters` are the original model's. A step that builds a file offers it as `saved_form`, or offers a function
    that finds it for a call. `edits` lists what was done to weights. `synchronize` waits for a runtime that torch's
    own synchronisation does not cover. `compiled_operators` counts those that torch.compile has captured so far.
    """

    def __init__(self, inputs: BuildInputs, report: BuildReport, parameters: Sequence[inspect.Parameter] = ()) -> None:
        self.inputs, self.report, self.parameters = inputs, report, parameters
        self.device, self.settings, self.store = inputs.device, inputs.settings, inputs.store
        self.threads: int = inputs.settings.threads or 1
        self.adapter = CallAdapter(inputs.calls, inputs.device, self.note)
        self.saved_form: SavedForm | Callable[[Call], SavedForm] | None = None
        self.edits: list[dict[str, Any]] = []
        self.synchronize: Callable[[], None] | None = None
        self.compiled_operators = Counter[str]()
        self.verifications: list[Callable[[Callable[[], Any]], str | None]] = []
        self.guards: list[Callable[[], AbstractContextManager[Any]]] = []

    @property
    def calls(self) -> list[Call]:
        """As the converted model will get them, on its device."""
        return self.adapter.calls

    @property
    def calibration(self) -> list[Call]:
        return [self.adapter.adapt(call) for call in self.inputs.calibration] or self.calls

    @property
    def args(self) -> tuple[Any, ...]:
        return self.adapter.example.args

    @property
    def kwargs(self) -> dict[str, Any]:
        return self.adapter.example.kwargs

    @property
    def dynamic_dimensions(self) -> list[list[int]]:
        return self.adapter.dynamic_dimensions

    def flatten(self, model: Any) -> nn.Module:
        return self.adapter.flatten(model, self.parameters)

    def artifact(self, name: str, build: Callable[[Path], object]) -> Path:
        return self.store.artifact(name, build)

    def note(self, text: str) -> None:
        """Say something about this result in the reports."""
        if text not in self.report.notes:
            self.report.notes.append(text)

    def verify(self, check: Callable[[Callable[[], Any]], str | None]) -> None:
        """After the first calls, `check(call_model)` returns its evidence or raises a ConversionError."""
        self.verifications.append(check)

    def brief(self, kind: type[T]) -> T | None:
        """What the scenario tells the steps, if it is of this kind."""
        return self.inputs.brief if isinstance(self.inputs.brief, kind) else None

    def record_edit(self, edit: str, **how: Any) -> None:
        """So that `load` can do the same to the user's model, and fill it with the saved weights."""
        self.edits.append({"edit": edit, **how})

    def keep(self, manager: AbstractContextManager[T]) -> T:
        """Enter a context, such as a patched config, for as long as the model lives."""
        return self.inputs.resources.enter_context(manager)

    def guard(self, manager: Callable[[], AbstractContextManager[Any]]) -> None:
        """Enter `manager()` around each timed turn."""
        self.guards.append(manager)

    def require_single_caller(self, reason: str) -> None:
        if self.settings.callers > 1:
            raise Unavailable(f"cannot serve {self.settings.callers} callers at once: {reason}")

    def branch(self, name: str, positions: list[int], kind: Callable[[Call], Hashable]) -> Context:
        """A context for the calls of one kind, which get a conversion of their own."""
        other, calls = copy.copy(self), [self.inputs.calls[position] for position in positions]
        calibration = [call for call in self.inputs.calibration if kind(call) == kind(calls[0])]
        other.store = self.store.below(name)
        other.inputs = replace(self.inputs, calls=calls, calibration=calibration, store=other.store)
        other.adapter = self.adapter.with_calls([self.calls[position] for position in positions])
        other.edits, other.verifications, other.guards = list(self.edits), list(self.verifications), list(self.guards)
        return other
