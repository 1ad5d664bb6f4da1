"""A scenario's half in the worker."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any, Generic, TypeVar

import torch
from torch import nn

from ..conversions.chain import Conversion
from ..conversions.step import Step
from ..jobs.calls import Call
from ..jobs.data import Data
from ..jobs.job import Job
from ..parts.hybrid import Subject
from ..settings import Settings
from ..worker import saving
from ..worker.context import BuildInputs
from ..worker.converting import Converted
from ..worker.observations import Check, ModelFiles
from ..worker.runnable import Runnable
from ..worker.timing.timers import Callers
from ..worker.workload import Workload

R = TypeVar("R", bound=Runnable)


class Scenario(ABC, Generic[R]):
    """Says what a call is, what it counts, and how its outputs are checked. Timing and probes are the same for all."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings

    @abstractmethod
    def mode(self) -> AbstractContextManager[Any]:
        """The state of torch that the model is loaded and called in."""

    @abstractmethod
    def prepare(self, model: nn.Module, data: Data, device: torch.device) -> Workload:
        """Get the unconverted model ready, and make calls of the batches."""

    def adapted(self, steps: Sequence[Step]) -> Sequence[Step]:
        """The steps as they are applied to the prepared model."""
        return steps

    def by_parts(self, subject: Subject, inputs: BuildInputs) -> Converted | None:
        """The model with some of its modules converted. None leaves it to be converted whole."""
        return None

    @abstractmethod
    def runnable(self, converted: Converted, workload: Workload) -> R:
        """Bind the converted model to the calls that will be timed."""

    @abstractmethod
    def expected(self, runnable: R, tolerance: float) -> Any:
        """What the unconverted model gives, in a form that `torch.save` takes."""

    @abstractmethod
    def check(self, runnable: R, expected: Any, tolerance: float, callers: Callers | None) -> Check:
        """`expected` is None for a model that is its own reference."""

    def brief(self, job: Job) -> object:
        """What the steps need to know besides the calls. They ask for it by its class."""
        return None

    def draft(self, job: Job, conversion: Conversion, runnable: R) -> ModelFiles:
        """The files for --alma-save."""
        return saving.draft(job, conversion, runnable.converted, runnable.workload.calls)

    def shown(self, call: Call, model: nn.Module) -> Any:
        """What the unconverted model gives, as it is compared between two commits."""
        return call.on(model)

    def for_metric(self, runnable: R) -> nn.Module | None:
        """What the user's metric gets, if that is not the converted model as it is called."""
        return None
