"""One training step of a converted model: forward, backward and the optimizer."""

from __future__ import annotations

from collections.abc import Callable
from itertools import pairwise
from typing import Any

import torch
from torch import nn

from ...errors import ConversionError, UsageError, one_line
from ...system import clock
from ...worker.context import Context
from .objective import Objective
from .weights import Weights

PHASES = ("forward", "backward", "optimizer")
# The scale starts at 2**16 and is halved after each step that overflows.
MOST_OVERFLOWS = 24


class Trainer:
    """`model` is the converted objective. `steps` counts those made since someone last set it to 0."""

    def __init__(self, model: Callable[..., Any], objective: Objective, weights: Weights, context: Context) -> None:
        self.model = model
        self.weights = weights
        self.steps = 0
        self.last_loss: torch.Tensor | None = None
        self._objective = objective
        self._stopwatch = Stopwatch() if context.device.type == "cpu" else DeviceStopwatch(context.device)
        self._trained = [parameter for parameter in objective.model.parameters() if parameter.requires_grad]
        # Small gradients would vanish in float16. A scaler cannot serve weights that are float16 themselves.
        is_mixed = context.report.precision == "fp16" and all(p.dtype is not torch.float16 for p in self._trained)
        self.scaler = torch.amp.GradScaler(context.device.type) if is_mixed else None
        if self.scaler:
            context.note("the loss is scaled by a GradScaler, whose work is part of the optimizer's time")
        self.optimizer = self._new_optimizer()

    def step(self, /, *args: Any, **kwargs: Any) -> torch.Tensor:
        mark, scaler = self._stopwatch.mark, self.scaler
        mark()
        loss = self.loss(*args, **kwargs)
        mark()
        (scaler.scale(loss) if scaler else loss).backward()  # type: ignore[no-untyped-call]
        mark()
        self.update()
        mark()
        self.steps += 1
        self.last_loss = loss.detach()
        return self.last_loss

    def loss(self, /, *args: Any, **kwargs: Any) -> torch.Tensor:
        loss = self.model(*args, **kwargs)
        if not (isinstance(loss, torch.Tensor) and loss.numel() == 1 and loss.requires_grad):
            raise self._refusal(loss)
        return loss

    def update(self) -> None:
        if self.scaler:
            self.scaler.step(self.optimizer)
            self.scaler.update()
        else:
            self.optimizer.step()
        self.optimizer.zero_grad()

    def phases(self) -> list[dict[str, float]]:
        """The seconds of the parts of each step since the last time."""
        spans = self._stopwatch.taken()
        return [dict(zip(PHASES, spans[start:], strict=False)) for start in range(0, len(spans), len(PHASES) + 1)]

    def restart(self) -> None:
        """As before the first step. The loss keeps the scale that it has found."""
        self.weights.restore_parameters(frozen_too=True)
        self.weights.restore_state()
        self.optimizer = self._new_optimizer()

    def _new_optimizer(self) -> torch.optim.Optimizer:
        try:
            optimizer = self._objective.make_optimizer(list(self._trained))
        except Exception as error:
            raise UsageError(f"the optimizer= function raised {one_line(error)}") from error
        if not isinstance(optimizer, torch.optim.Optimizer):
            raise UsageError(f"the optimizer= function must return a torch optimizer, not {optimizer!r:.80}.")
        own = set(self._objective.parameters())
        if not all(parameter in own for group in optimizer.param_groups for parameter in group["params"]):
            raise UsageError(
                "the optimizer holds parameters that are not those of the model that is trained, which is a converted"
                " copy. Build it from the parameters that the optimizer= function is given."
            )
        return optimizer

    def _refusal(self, loss: Any) -> Exception:
        if isinstance(loss, torch.Tensor) and loss.numel() == 1:
            return RuntimeError("the loss has no gradient, as after detach() or under no_grad")
        given = f"a tensor of the shape {list(loss.shape)}" if isinstance(loss, torch.Tensor) else f"{loss!r:.60}"
        if self._objective.loss is not None:
            return RuntimeError(f"the loss must be a tensor with one value, and is {given}")
        return RuntimeError("the model's output has no `loss` with one value; give the batches labels, or pass loss=")


def objective_in(converted: Any, given: Objective) -> Objective:
    """A step may have copied the objective that it was given, or hidden it in a function."""
    parts = converted.modules() if isinstance(converted, nn.Module) else ()
    return next((part for part in parts if isinstance(part, Objective)), given)


def endless_overflow() -> ConversionError:
    return ConversionError("the gradients overflow in float16 at every scale of the loss. Try AUTOCAST_BF16")


class Stopwatch:
    """Times the parts of a step without waiting for the device between them."""

    def __init__(self) -> None:
        self._marks: list[Any] = []

    def mark(self) -> None:
        self._marks.append(clock.now())

    def taken(self) -> list[float]:
        """The seconds from each mark to the next, for all marks since the last time."""
        marks, self._marks = self._marks, []
        return [end - start for start, end in pairwise(marks)]


class DeviceStopwatch(Stopwatch):
    """The host runs ahead of an accelerator, so the marks go into its queue."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._backend = getattr(torch, device.type)
        self._spare: list[Any] = []

    def mark(self) -> None:
        event = self._spare.pop() if self._spare else self._backend.Event(enable_timing=True)
        event.record()
        self._marks.append(event)

    def taken(self) -> list[float]:
        self._backend.synchronize()
        marks, self._marks = self._marks, []
        self._spare += marks
        return [start.elapsed_time(end) / 1000 for start, end in pairwise(marks)]
