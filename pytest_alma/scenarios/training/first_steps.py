"""Take the first steps of training on each side, from the same state, and compare them.

Adam makes a full-size update even of a gradient that is only rounding noise, so two sound models would soon part.
Once its gradients have been compared, the converted model therefore goes on with the unconverted model's.
"""

from __future__ import annotations

from contextlib import nullcontext
from typing import TypedDict

import torch

from ...errors import UsageError
from ...jobs.calls import Call
from ...system import torch_state
from ...worker.observations import Check
from ...worker.workload import group
from . import judging, perturbation, randomness
from .judging import Reference, Seen
from .trainer import MOST_OVERFLOWS, Trainer, endless_overflow
from .weights import Tensors, read

_LEAST_STEPS, _MOST_STEPS = 3, 4
# The nudge as a share of the tolerance, which makes it about one rounding at each reduced precision.
_NUDGE, _LARGEST_NUDGE = 1 / 8, 0.01


class Course(TypedDict):
    """The unconverted model's first steps: on which calls, what each showed, and the weights after the last."""

    is_random: bool
    positions: list[int]
    steps: list[Reference]
    weights: Tensors


class FirstSteps:
    def __init__(self, trainer: Trainer, calls: list[Call], device: torch.device) -> None:
        self._trainer = trainer
        self._weights = trainer.weights
        self._calls = calls
        self._device = device

    def recorded(self, tolerance: float) -> Course:
        positions, steps = self._positions(), list[Reference]()
        self._trainer.restart()
        is_random = any(self._draws(self._calls[position]) for position in set(positions))
        self._trainer.restart()
        for position in positions:
            call = self._calls[position]
            nudged = self._nudged(call, min(tolerance * _NUDGE, _LARGEST_NUDGE), alike=is_random)
            seen = self._vetted(self._observed(call, alike=is_random))
            steps.append(judging.reference(seen, nudged, steps[0] if steps else None))
            self._update(seen["gradients"])
        return Course(is_random=is_random, positions=positions, steps=steps, weights=self._weights.values())

    def checked(self, course: Course, tolerance: float) -> Check:
        if problem := judging.of_shapes(self._weights, course["weights"]):
            return problem
        self._trainer.restart()
        checks = []
        for number, (position, right) in enumerate(zip(course["positions"], course["steps"], strict=True), start=1):
            seen = self._observed(self._calls[position], alike=course["is_random"])
            checks.append(judging.of_step(number, seen, right, tolerance))
            if checks[0].mismatch:
                return checks[0]
            self._update(right["values"]["gradients"])
        # Wrong weights come before the later steps, which they would explain.
        updates = judging.of_weights(self._weights, course["weights"], len(checks), tolerance)
        return judging.worst([updates, *checks])

    def checked_alone(self) -> Check:
        self._trainer.restart()
        for position in self._positions():
            self._vetted(self._observed(self._calls[position], alike=False))
            self._trainer.update()
        return Check(0.0)

    def _positions(self) -> list[int]:
        """Each shape first, since a compiler builds each apart."""
        firsts = [members[0] for members in group(self._calls)][:_MOST_STEPS]
        others = [position for position in range(len(self._calls)) if position not in firsts]
        return ((firsts + others) * _LEAST_STEPS)[: max(_LEAST_STEPS, len(firsts))]

    def _draws(self, call: Call) -> bool:
        before = randomness.state(self._device)
        call.on(self._trainer.loss)
        return randomness.state(self._device) != before

    def _observed(self, call: Call, *, alike: bool) -> Seen:
        """The forward and the backward pass, at a scale of the loss that does not overflow."""
        trainer, scaler = self._trainer, self._trainer.scaler
        for _ in range(MOST_OVERFLOWS):
            self._weights.restore_state()
            torch_state.seed()
            with randomness.drawn_alike() if alike else nullcontext():
                loss = call.on(trainer.loss)
                # Before the backward pass, in which checkpointing counts the batch once more.
                buffers = {name: read(buffer) for name, buffer in self._weights.buffers().items()}
                _backward(scaler.scale(loss) if scaler else loss)
            value, scale = read(loss), scaler.get_scale() if scaler else 1
            gradients = self._weights.gradients()
            for gradient in gradients.values() if scaler else ():
                gradient.div_(scale)
            if not scaler or not value.isfinite() or all(map(judging.is_finite, gradients.values())):
                return {"loss": {"loss": value}, "gradients": gradients, "buffers": buffers}
            scaler.update(scale / 2)
        raise endless_overflow()

    def _update(self, gradients: Tensors) -> None:
        if self._trainer.scaler:
            self._trainer.scaler.unscale_(self._trainer.optimizer)
        self._weights.set_gradients(gradients)
        torch_state.seed()
        self._trainer.update()

    def _nudged(self, call: Call, share: float, *, alike: bool) -> list[Seen]:
        """With each weight moved a little, one way and then the other. A ReLU that is about to flip does so in one."""
        values, found = self._weights.values(), []
        for sign in (1, -1):
            with perturbation.nudged(self._weights, values, sign * share):
                found.append(self._observed(call, alike=alike))
        self._weights.set_values(values)
        return found

    def _vetted(self, seen: Seen) -> Seen:
        if not seen["gradients"]:
            raise UsageError("the loss reaches none of the model's parameters. Compute it with the model that it gets.")
        for kind in ("loss", "gradients"):
            if broken := next((name for name, value in seen[kind].items() if not judging.is_finite(value)), None):
                raise UsageError(
                    f"{judging.described(kind, broken)} is NaN or infinite in the unconverted model's first steps."
                    " Check the batches and the weights, or lower the learning rate."
                )
        return seen


def _backward(loss: torch.Tensor) -> None:
    """Given a tensor, torch would leave the mode of `drawn_alike`, which a checkpoint's second run needs too."""
    torch.autograd.backward(torch.autograd.graph.get_gradient_edge(loss), torch.ones_like(loss))
