"""Keep a long timing among the first steps of training.

Thousands of steps on a few batches end in NaN or in denormal numbers, and neither has the speed of real training.
"""

from __future__ import annotations

import math

import torch

from ...errors import ConversionError, UsageError
from ...results import units
from ...worker.timing.pacing import Phases, UntimedWork
from ...worker.timing.timers import Request
from . import weights
from .trainer import MOST_OVERFLOWS, Trainer, endless_overflow

STEPS = 8


class Rewinding(UntimedWork):
    """The weights go back to their first values, and the optimizer's averages to those after one step.

    Counters run on, so that work which a model or an optimizer does only every so often is timed too.
    """

    def __init__(self, trainer: Trainer, first: Request, phases: Phases, *, is_eager: bool) -> None:
        self._trainer = trainer
        self._first = first
        self._phases = phases
        self._is_eager = is_eager
        self._optimizer: torch.optim.Optimizer | None = None
        self._averages: dict[tuple[int, str], torch.Tensor] = {}

    @property
    def kept_bytes(self) -> int:
        return weights.dense_bytes(self._averages.values())

    def before_calls(self) -> int:
        trainer = self._trainer
        if trainer.optimizer is not self._optimizer:
            self._start()
        elif trainer.steps >= STEPS:
            trainer.weights.restore_parameters()
            self._restore_averages()
            trainer.steps = 0
        trainer.phases()  # those of untimed steps
        return STEPS - trainer.steps

    def after_calls(self) -> None:
        for seconds in self._trainer.phases():
            self._phases.record(**seconds)
        assert self._trainer.last_loss is not None
        if not math.isfinite(loss := float(weights.read(self._trainer.last_loss))):
            raise (UsageError if self._is_eager else ConversionError)(
                f"the loss is {loss} within {units.counted(self._trainer.steps, 'step')} of the first weights, so"
                " these are not the steps of a real training. Check the batches, or lower the learning rate."
            )

    def _start(self) -> None:
        trainer = self._trainer
        trainer.restart()
        for _ in range(MOST_OVERFLOWS):
            scale = trainer.scaler.get_scale() if trainer.scaler else 1
            self._first.ready()()
            if not trainer.scaler or trainer.scaler.get_scale() >= scale:
                break
        else:
            raise endless_overflow()
        self._optimizer, self._averages, trainer.steps = trainer.optimizer, {}, 1
        self._restore_averages()

    def _restore_averages(self) -> None:
        """An average that is new, as that of a layer which few batches reach, is noted for the next time."""
        for parameter, state in self._trainer.optimizer.state.items():
            for name, value in state.items() if isinstance(state, dict) else ():
                if name == "step" or not isinstance(value, torch.Tensor) or not value.is_floating_point():
                    continue
                earlier = self._averages.get((id(parameter), name))
                if earlier is not None and earlier.shape == value.shape:
                    weights.write(value, earlier)
                else:
                    self._averages[id(parameter), name] = weights.read(value)
