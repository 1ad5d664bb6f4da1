"""What an unconverted callable gives for some calls, to judge a converted one by in the same process."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from torch import nn

from ...jobs.calls import Call
from ...jobs.reachable import modules_used_by
from ...worker.finishing import finished
from ...worker.models import without_fused_attention
from ...worker.observations import Check
from . import comparing, padding
from .selection import Selection
from .snapshots import Snapshot, answer


class Reference:
    """It leaves out what the output check does: padded positions, a rounded cache, and all but the `names`."""

    def __init__(self, model: Callable[..., Any], calls: Sequence[Call], names: Sequence[str] | None = None) -> None:
        self.calls, self._names = calls, names
        self._answers = [[_answer(model, call)] for call in calls]
        # nn.TransformerEncoder gives zeros at padded positions on its fused path only. Either answer is right.
        if any(isinstance(one, nn.TransformerEncoder) for used in modules_used_by(model) for one in used.modules()):
            with without_fused_attention():
                self._answers = [[*known, _answer(model, c)] for known, c in zip(self._answers, calls, strict=True)]
        self._masks = [padding.visible(call, model) for call in calls]
        self._axes: padding.Axes = {}
        if masked := [(at, mask) for at, mask in enumerate(self._masks) if mask is not None]:
            at, mask = max(masked, key=lambda one: int((~one[1]).sum()))
            if other := padding.with_other_padding(calls[at], model, mask):
                with suppress(Exception):  # our call need not suit the model
                    self._axes = padding.lined_up(self._answers[at][0], _answer(model, other), mask)

    def check_one(self, candidate: Callable[..., Any], position: int, tolerance: float) -> Check:
        selection, actual = Selection(self._names, tolerance, self._axes), _answer(candidate, self.calls[position])
        pairs = (selection.of(actual, right, self._masks[position]) for right in self._answers[position])
        return min((comparing.compare([pair], tolerance) for pair in pairs), key=badness)

    def check(self, candidate: Callable[..., Any], tolerance: float) -> Check:
        return max((self.check_one(candidate, at, tolerance) for at in range(len(self.calls))), key=badness)


def badness(check: Check) -> tuple[bool, bool, float]:
    return bool(check.mismatch), check.error is None, check.error or 0


def _answer(model: Callable[..., Any], call: Call) -> Snapshot:
    return answer(model, call, finished)
