"""Take the first steps of training on each side, from the same state, and compare them.

Adam makes a full-size update even of a gradient that is only rounding noise, so two sound models would soon part.
Once its gradients have been compared, the converted model therefore goes on with the unconverted model's.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import TypedDict

import numpy as np
import torch

from ...errors import UsageError
from ...jobs.calls import Call
from ...system import torch_state
from ...worker.observations import Check
from ...worker.workload import group
from . import judging, perturbation, randomness
from .judging import Reference, Seen
from .modulewise import Activations, Pins, Recorder
from .trainer import MOST_OVERFLOWS, Trainer, endless_overflow
from .weights import Tensors, read

_LEAST_STEPS, _MOST_STEPS = 3, 4
# The nudge as a share of the tolerance, which makes it about one rounding at each reduced precision.
_NUDGE, _LARGEST_NUDGE = 1 / 8, 0.01
_MOST_RECORDED_BYTES = 2**29
# A module whose values are further from the recorded ones does other work, as after a step that fuses layers.
_NEAR, _FURTHEST = 10, 0.5
# A ReLU that is no module can still flip by chance. A fault shows again when the recorded values move by a nudge.
_MOVES = (0, 1, -1)


class Modulewise(TypedDict):
    """A step for each move, on the first call or its first `rows`. `reached` tells which values have a gradient."""

    rows: int | None
    activations: Activations
    reached: list[bool]
    steps: list[Reference]


class Course(TypedDict):
    """The unconverted model's first steps: on which calls, what each showed, and the weights after the last."""

    is_random: bool
    positions: list[int]
    steps: list[Reference]
    weights: Tensors
    modulewise: Modulewise | None


class FirstSteps:
    def __init__(self, trainer: Trainer, calls: list[Call], device: torch.device) -> None:
        self._trainer = trainer
        self._weights = trainer.weights
        self._calls = calls
        self._device = device
        self._needs_allowance = False

    def recorded(self, tolerance: float) -> Course:
        positions, steps = self._positions(), list[Reference]()
        self._trainer.restart()
        is_random = any(self._draws(self._calls[position]) for position in set(positions))
        self._trainer.restart()
        for position in positions:
            call = self._calls[position]
            nudged = self._nudged(call, tolerance, alike=is_random)
            seen = self._vetted(self._observed(call, alike=is_random))
            steps.append(judging.reference(seen, nudged, steps[0] if steps else None))
            self._update(seen["gradients"])
        weights = self._weights.values()
        return Course(is_random=is_random, positions=positions, steps=steps, weights=weights, modulewise=None)

    def recorded_by_module(self, course: Course, tolerance: float) -> Modulewise | None:
        """None where the whole is checked finely enough, or where the model cannot be run on recorded values."""
        if judging.is_coarse(course["steps"][0], tolerance):
            with suppress(Exception):
                return self._by_module(course, tolerance)
        return None

    def checked_by_module(self, whole: Check, course: Course, tolerance: float) -> Check:
        """`whole` is what `checked` found. It stands, with its notes, if the modules are no longer the same."""
        right = course["modulewise"]
        if whole.mismatch or right is None or not self._needs_allowance:
            return whole
        call, checks = self._first_call(course, right["rows"]), []
        try:
            for move, step in zip(_MOVES, right["steps"], strict=True):
                pins = Pins(right["activations"], self._device, move * _nudge(tolerance))
                seen = self._pinned(call, pins, alike=course["is_random"])
                if not _held(pins, right["reached"], tolerance):
                    return whole
                checks.append(judging.by_module(whole, seen, step, tolerance))
                if not checks[-1].mismatch:
                    return checks[-1]
        except Exception:
            return whole
        finally:
            self._trainer.restart()
        return checks[0]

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
            if number == 1:
                self._needs_allowance = judging.needs_allowance(seen, right, tolerance)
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

    def _by_module(self, course: Course, tolerance: float) -> Modulewise | None:
        leaves, alike, rows = self._weights.leaves(), course["is_random"], None
        while True:
            self._trainer.restart()
            call, recorder = self._first_call(course, rows), Recorder(_MOST_RECORDED_BYTES)
            with recorder.watching(leaves):
                seen = self._observed(call, alike=alike)
            if recorder.size <= _MOST_RECORDED_BYTES:
                break
            rows = (call.batch_size() or 0) * _MOST_RECORDED_BYTES // recorder.size
            if not rows:
                return None
        activations, seens = recorder.activations(), [seen]
        for move in _MOVES[1:]:
            pins = Pins(activations, self._device, move * _nudge(tolerance))
            seens.append(self._pinned(call, pins, alike=alike))
        reached = [distance is not None for distance in pins.distances()]
        if not any(reached) or not _held(pins, reached, tolerance):
            return None
        nudged = self._nudged(
            call, tolerance, alike=alike, within=lambda share: Pins(activations, self._device, share).placed(leaves)
        )
        first = judging.reference(seen, nudged, None)
        steps = [Reference(values=one, noise=first["noise"], sizes=first["sizes"]) for one in seens]
        return Modulewise(rows=rows, activations=activations, reached=reached, steps=steps)

    def _pinned(self, call: Call, pins: Pins, *, alike: bool) -> Seen:
        self._trainer.restart()
        with pins.placed(self._weights.leaves()):
            return self._observed(call, alike=alike)

    def _first_call(self, course: Course, rows: int | None) -> Call:
        call = self._calls[course["positions"][0]]
        return call if rows is None else call.take(np.arange(rows))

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

    def _nudged(
        self,
        call: Call,
        tolerance: float,
        *,
        alike: bool,
        within: Callable[[float], AbstractContextManager[object]] = nullcontext,
    ) -> list[Seen]:
        """With each weight moved a little, one way and then the other. A ReLU that is about to flip does so in one."""
        values, found, share = self._weights.values(), [], _nudge(tolerance)
        for sign in (1, -1):
            with perturbation.nudged(self._weights, values, sign * share), within(sign * share):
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


def _nudge(tolerance: float) -> float:
    return min(tolerance * _NUDGE, _LARGEST_NUDGE)


def _held(pins: Pins, reached: list[bool], tolerance: float) -> bool:
    """Whether every recorded value took the place of one that was near it."""
    near = min(_NEAR * tolerance, _FURTHEST)
    return all(one is not None and one <= near for one, needed in zip(pins.distances(), reached, strict=True) if needed)


def _backward(loss: torch.Tensor) -> None:
    """Given a tensor, torch would leave the mode of `drawn_alike`, which a checkpoint's second run needs too."""
    torch.autograd.backward(torch.autograd.graph.get_gradient_edge(loss), torch.ones_like(loss))


class AveragedSteps(FirstSteps):
    """This process takes the batches of `ranks`: a rank its own, and the unconverted model all, one after another.

    A loss and batch norm's statistics belong to one batch, so each rank's are compared apart.
    """

    def __init__(self, trainer: Trainer, calls: list[Call], device: torch.device, ranks: Sequence[int]) -> None:
        super().__init__(trainer, calls, device)
        self._ranks = ranks

    def _draws(self, call: Call) -> bool:
        draws = super()._draws
        return any(draws(self._of_rank(rank, call)) for rank in self._ranks)

    def _observed(self, call: Call, *, alike: bool) -> Seen:
        found: Seen = {"loss": {}, "gradients": {}, "buffers": {}}
        means = found["gradients"]
        for rank in self._ranks:
            seen = super()._observed(self._of_rank(rank, call), alike=alike)
            for kind in ("loss", "buffers"):
                found[kind] |= {f"{name} of rank {rank}": value for name, value in seen[kind].items()}
            for name, gradient in seen["gradients"].items():
                share = gradient.div_(len(self._ranks))
                means[name] = means[name] + share if name in means else share
        return found

    def _of_rank(self, rank: int, call: Call) -> Call:
        first = next(position for position, known in enumerate(self._calls) if known is call)
        return self._calls[(first + rank) % len(self._calls)]
